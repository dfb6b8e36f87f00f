"""/skill, /prompts, /extensions and /interop."""

from quire.chat.controller import ChatController
from quire.chat.registry import command, commands
from quire.core.screen import PickerRow, Table


@command("skill [name [task] | install SOURCE]", words=("install",))
async def skill(chat: ChatController, argument: str) -> None:
    """Use a skill for a task. With no name, browse those installed and those of the index."""
    from quire.extensions import skill_installer

    first, _, rest = argument.partition(" ")
    if first.lower() == "install" and rest.strip():
        return await _install(chat, rest.strip())
    if argument:
        return await chat.run_template(f"/skill {argument}")
    skills = chat.skills.skills
    choices = [
        PickerRow(s.name, s.name, "untrusted" if s.untrusted_reason else s.origin, s.description)
        for s in skills.values()
    ]
    listed = (e for e in skill_installer.read_index(chat.services.paths) if e.name not in skills)
    for entry in listed:
        detail = f"{entry.description} {entry.source_url}"
        choices.append(PickerRow(entry.name, entry.name, "install", detail))
    if (name := await chat.screen.pick("Skills", choices)) is None:
        return None
    return (
        chat.screen.set_input(f"/skill {name} ") if name in skills else await _install(chat, name)
    )


async def _install(chat: ChatController, source: str) -> None:
    from quire.extensions import skill_installer

    paths = chat.services.paths
    runner = chat.services.tool_env.runner
    folder = paths.config / "skills"
    made = await skill_installer.install(
        paths, runner, source, folder, name=None, pin=None, force=False
    )
    chat.notify(f"Installed {made.name} in {made.path.parent}.")


@command("prompts", anytime=True)
async def prompts(chat: ChatController, _: str) -> None:
    """List the prompt templates. Each is a command."""
    rows = []
    for each in chat.templates.values():
        origin = "untrusted" if each.untrusted_reason else each.origin
        state = "hidden by a command" if each.name in commands() else origin
        rows.append((f"/{each.name} {each.hint}".strip(), state, each.description))
    chat.show_tables(Table("Prompts", rows), empty="There are no templates.")


@command("extensions", anytime=True)
async def extensions(chat: ChatController, _: str) -> None:
    """List the extensions, the MCP servers and the hooks that are in use."""
    from quire.extensions.hooks import load_hooks
    from quire.extensions.mcp_config import load_servers

    folders = chat.skills.folders
    rows = [
        (e.manifest.id, f"{e.scope} extension", e.manifest.description) for e in folders.extensions
    ]
    servers = load_servers(folders)
    rows += ((name, "MCP server", each.command or "by HTTP") for name, each in servers.items())
    rows += ((hook.id, "hook", hook.on) for hook in load_hooks(folders))
    chat.show_tables(Table("Extensions", rows), empty="There are none.")


@command("interop")
async def interop(chat: ChatController, _: str) -> None:
    """Look for other coding agents, and choose which may be delegates."""
    from quire.extensions.interop import detect_agents, record_decision

    found = await detect_agents(chat.services.paths, chat.root, chat.services.tool_env.runner)
    rows = [(each.kind, each.state, each.version) for each in found]
    chat.show_tables(Table("Other agents", rows), empty="None was found.")
    for agent in found:
        if agent.is_undecided and (answer := await chat.confirm(agent.question)) is not None:
            record_decision(chat.services.paths, agent, accepted=answer)
            await chat.session.configure({})
