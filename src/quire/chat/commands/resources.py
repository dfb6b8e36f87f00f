"""/skill, /prompts, /extensions and /interop."""

from quire.chat.controller import ChatController
from quire.chat.registry import command, commands
from quire.core.screen import PickerRow, StyledText, Table
from quire.extensions.skills_plugin import SkillsPlugin


@command("skill [name [task] | install SOURCE]", words=("install",))
async def skill(chat: ChatController, argument: str) -> None:
    """Use a skill for a task. With no name, browse those installed and those of the index."""
    from quire.extensions import market

    skills_plugin, (first, _, rest) = (
        chat.session.services.plugin(SkillsPlugin),
        argument.partition(" "),
    )
    if first.lower() == "install" and rest.strip():
        return await _install(chat, rest.strip())
    if argument:
        return await chat.invoke(f"/skill {argument}")
    skills = skills_plugin.skills
    choices = [
        PickerRow(s.name, s.name, "untrusted" if s.distrust else s.origin, s.description)
        for s in skills.values()
    ]
    listed = (e for e in market.read_index(skills_plugin.places.paths) if e.name not in skills)
    choices += (
        PickerRow(e.name, e.name, "install", f"{e.description} {e.source_url}") for e in listed
    )
    if (name := await chat.screen.pick("Skills", choices)) is None:
        return None
    return chat.screen.compose(f"/skill {name} ") if name in skills else await _install(chat, name)


async def _install(chat: ChatController, source: str) -> None:
    from quire.extensions import market

    paths, runner = (
        chat.session.services.plugin(SkillsPlugin).places.paths,
        chat.session.services.tool_env.runner,
    )
    made = await market.install(
        paths, runner, source, paths.config / "skills", name=None, pin=None, force=False
    )
    chat.screen.show(StyledText(f"Installed {made.name} in {made.path.parent}.", "quiet"))


@command("prompts", anytime=True)
async def prompts(chat: ChatController, _: str) -> None:
    """List the prompt templates. Each is a command."""
    rows = [
        (
            f"/{each.name} {each.hint}".strip(),
            "hidden by a command"
            if each.name in commands()
            else "untrusted"
            if each.distrust
            else each.origin,
            each.description,
        )
        for each in chat.session.services.plugin(SkillsPlugin).templates.values()
    ]
    chat.screen.show(
        Table("Prompts", rows) if rows else StyledText("There are no templates.", "quiet")
    )


@command("extensions", anytime=True)
async def extensions(chat: ChatController, _: str) -> None:
    """List the extensions, the MCP servers and the hooks that are in use."""
    from quire.extensions.hooks import load_hooks
    from quire.extensions.mcp_config import load_servers

    places = chat.session.services.plugin(SkillsPlugin).places
    rows = [
        (e.manifest.id, f"{e.scope} extension", e.manifest.description) for e in places.extensions
    ]
    rows += (
        (name, "MCP server", s.command or "by HTTP") for name, s in load_servers(places).items()
    )
    rows += ((hook.id, "hook", hook.on) for hook in load_hooks(places))
    chat.screen.show(Table("Extensions", rows) if rows else StyledText("There are none.", "quiet"))


@command("interop")
async def interop(chat: ChatController, _: str) -> None:
    """Look for other coding agents, and choose which may be delegates."""
    from quire.extensions.interop import decide, detect

    paths, runner = (
        chat.session.services.plugin(SkillsPlugin).places.paths,
        chat.session.services.tool_env.runner,
    )
    found = await detect(paths, chat.root, runner)
    rows = [(each.kind, each.state, each.version) for each in found]
    chat.screen.show(
        Table("Other agents", rows) if rows else StyledText("None was found.", "quiet")
    )
    for agent in (each for each in found if each.is_on_offer):
        answer = await chat.screen.pick(
            agent.question, [PickerRow(False, "No"), PickerRow(True, "Yes")]
        )
        if answer is not None:
            decide(paths, agent, accepted=answer)
            await chat.session.configure({})
