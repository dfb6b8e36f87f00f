"""Flags and set-up that several commands share."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from quire.cli.output import complain
from quire.settings.paths import Paths

if TYPE_CHECKING:
    from quire.core.process import Runner
    from quire.extensions.places import ResourceFolders
    from quire.extensions.skills import Skill

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])


def session_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the flags that go before a command mean to `open_session`."""
    return {
        "api_key": flags["api_key"],
        "context_files": not flags["no_context_files"],
        "skills": flags["skills"],
        "find_skills": not flags["no_skills"],
    }


def places_here() -> "ResourceFolders":
    from quire.extensions.places import ResourceFolders
    from quire.settings.layers import load_configuration

    paths, root = Paths.from_environment(), Path.cwd()
    return ResourceFolders(paths, root, load_configuration(paths, root).settings, complain)


def skill_at(name: str) -> "Skill":
    """Find a skill by its path or its name."""
    from quire.extensions.skills import find_skills, read_skill, skill_named

    is_path = "/" in name or name.endswith(".md") or name == "."
    return read_skill(Path(name)) if is_path else skill_named(find_skills(places_here()), name)


def trust_advice(scope: str) -> str:
    return " Run `quire trust`, so that the project's files are used." if scope == "project" else ""


def with_runner(work: "Callable[[Runner], Awaitable[_T]]") -> _T:
    import asyncio

    from quire.workspace.processes import Processes

    async def run() -> _T:
        async with aclosing(Processes(Path.cwd())) as runner:
            return await work(runner)

    return asyncio.run(run())


def scope_option(default: str | None) -> Callable[[_F], _F]:
    """Add `--user` and `--project`, which arrive as `scope`."""

    def added(command: _F) -> _F:
        for name, place in (("project", "the project's .quire"), ("user", "your config folder")):
            usual = " This is the default." if name == default else ""
            extra: dict[str, Any] = {"default": name} if name == default else {}
            about = f"In {place}.{usual}"
            click.option(f"--{name}", "scope", flag_value=name, help=about, **extra)(command)
        return command

    return added
