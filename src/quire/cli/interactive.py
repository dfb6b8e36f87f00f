"""Bare `quire`."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quire.cli.loading import loading
from quire.cli.options import session_options
from quire.core.errors import UsageError


def interact(flags: Mapping[str, Any]) -> int:
    """Open the terminal, and return the exit status."""
    if flags["resume"] is not None and flags["newest"]:
        raise UsageError("Give --resume or --continue, not both.")
    options = {name: flags[name] for name in ("target", "model", "thinking", "autonomy")}
    options |= session_options(flags)
    first_command = "/resume" if flags["resume"] == "" else ""
    return _visit(options, flags["resume"] or flags["newest"], first_command)


def set_up() -> int:
    """Ask the questions that set up a target, and return the exit status."""
    return _visit({}, None, "")


def _visit(options: Mapping[str, Any], resume: str | bool | None, first: str) -> int:
    if os.environ.get("TERM", "dumb") in ("dumb", "unknown"):
        raise UsageError("This terminal cannot move its cursor. Set TERM, or see `quire --help`.")
    with loading():
        from quire.tui.main import TerminalApp

    async def visit() -> int:
        return await TerminalApp(Path.cwd(), options, resume, first).run()

    return asyncio.run(visit())
