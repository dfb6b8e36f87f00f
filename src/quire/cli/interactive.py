"""The start of the interactive terminal, for `quire` with no command and for `quire configure`."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quire.cli.gc_pause import pause_gc
from quire.cli.options import session_options
from quire.core.errors import UsageError


def run_interactive(flags: Mapping[str, Any]) -> int:
    """Open the terminal, and return the exit status."""
    if flags["resume"] is not None and flags["newest"]:
        raise UsageError("Give --resume or --continue, not both.")
    options = {name: flags[name] for name in ("target", "model", "thinking", "autonomy")}
    options |= session_options(flags)
    first_command = "/resume" if flags["resume"] == "" else ""
    return _run_terminal(options, flags["resume"] or flags["newest"], first_command)


def run_setup() -> int:
    """Ask the questions that set up a target, and return the exit status."""
    return _run_terminal({}, None, "")


def _run_terminal(options: Mapping[str, Any], resume: str | bool | None, first_command: str) -> int:
    if os.environ.get("TERM", "dumb") in ("dumb", "unknown"):
        raise UsageError("This terminal cannot move its cursor. Set TERM, or see `quire --help`.")
    with pause_gc():
        from quire.tui.main import TerminalApp

    async def run() -> int:
        return await TerminalApp(Path.cwd(), options, resume, first_command).run()

    return asyncio.run(run())
