"""Flags that several commands share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

_F = TypeVar("_F", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


add_dir_option = click.option(
    "--add-dir",
    "add_dirs",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Let it write in this folder too.",
)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[_F], _F]:
    """Return one decorator that adds all these options, in the order that `--help` lists them."""

    def decorate(command: _F) -> _F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def scope_option(default: str | None) -> Callable[[_F], _F]:
    """Add `--user` and `--project`, which arrive as `scope`."""
    options = []
    for name, place in (("user", "your config folder"), ("project", "the project's .quire")):
        about = f"In {place}." + (" This is the default." if name == default else "")
        extra: dict[str, Any] = {"default": name} if name == default else {}
        options.append(click.option(f"--{name}", "scope", flag_value=name, help=about, **extra))
    return combine_options(*options)


def trust_advice(scope: str) -> str:
    """Return the sentence to append after a change to the files of this scope, if any."""
    return " Run `quire trust`, so that the project's files are used." if scope == "project" else ""


def session_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the flags that go before a command into arguments of `open_session`."""
    return {
        "api_key": flags["api_key"],
        "add_dirs": flags["add_dirs"],
        "context_files": not flags["no_context_files"],
        "skills": flags["skills"],
        "find_skills": not flags["no_skills"],
    }
