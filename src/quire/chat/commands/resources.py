"""/skill, /prompts, /extensions and /interop."""

from quire.chat.controller import Desk
from quire.chat.registry import command, commands
from quire.core.screen import Choice, Table, Words
from quire.session.builder import librarian_of


@command("skill [name [task] | install SOURCE]", words=("install",))
async def skill(desk: Desk, argument: str) -> None:
    """Use a skill for a task. With no name, browse those installed and those of the index."""
    from quire.extensions import market

    librarian, (first, _, rest) = librarian_of(desk.session), argument.partition(" ")
    if first.lower() == "install" and rest.strip():
        return await _install(desk, rest.strip())
    if argument:
        return await desk.invoke(f"/skill {argument}")
    skills = librarian.skills
    choices = [
        Choice(s.name, s.name, "untrusted" if s.distrust else s.origin, s.description)
        for s in skills.values()
    ]
    listed = (e for e in market.read_index(librarian.places.paths) if e.name not in skills)
    choices += (
        Choice(e.name, e.name, "install", f"{e.description} {e.source_url}") for e in listed
    )
    if (name := await desk.screen.pick("Skills", choices)) is None:
        return None
    return desk.screen.compose(f"/skill {name} ") if name in skills else await _install(desk, name)


async def _install(desk: Desk, source: str) -> None:
    from quire.extensions import market

    paths, runner = (
        librarian_of(desk.session).places.paths,
        desk.session.insides.gate.workbench.runner,
    )
    made = await market.install(
        paths, runner, source, paths.config / "skills", name=None, pin=None, force=False
    )
    desk.screen.show(Words(f"Installed {made.name} in {made.path.parent}.", "quiet"))


@command("prompts", anytime=True)
async def prompts(desk: Desk, _: str) -> None:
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
        for each in librarian_of(desk.session).templates.values()
    ]
    desk.screen.show(Table("Prompts", rows) if rows else Words("There are no templates.", "quiet"))


@command("extensions", anytime=True)
async def extensions(desk: Desk, _: str) -> None:
    """List the extensions, the MCP servers and the hooks that are in use."""
    from quire.extensions.hooks import load_hooks
    from quire.extensions.mcp_config import load_servers

    places = librarian_of(desk.session).places
    rows = [
        (e.manifest.id, f"{e.scope} extension", e.manifest.description) for e in places.extensions
    ]
    rows += (
        (name, "MCP server", s.command or "by HTTP") for name, s in load_servers(places).items()
    )
    rows += ((hook.id, "hook", hook.on) for hook in load_hooks(places))
    desk.screen.show(Table("Extensions", rows) if rows else Words("There are none.", "quiet"))


@command("interop")
async def interop(desk: Desk, _: str) -> None:
    """Look for other coding agents, and choose which may be delegates."""
    from quire.extensions.interop import decide, detect

    paths, runner = (
        librarian_of(desk.session).places.paths,
        desk.session.insides.gate.workbench.runner,
    )
    found = await detect(paths, desk.root, runner)
    rows = [(each.kind, each.state, each.version) for each in found]
    desk.screen.show(Table("Other agents", rows) if rows else Words("None was found.", "quiet"))
    for agent in (each for each in found if each.is_on_offer):
        answer = await desk.screen.pick(agent.question, [Choice(False, "No"), Choice(True, "Yes")])
        if answer is not None:
            decide(paths, agent, accepted=answer)
            await desk.session.configure({})
