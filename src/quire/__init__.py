"""Quire, a coding agent. These names and `quire.testing` are its whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quire.core.version import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from quire import events
    from quire.agent.session import Session
    from quire.core.commands import Answer, Cancel, Respond, Steer
    from quire.core.effects import Reads, Runs, Writes
    from quire.core.errors import QuireError, ToolError, UsageError
    from quire.core.events import Outcome
    from quire.core.tool import Tool, tool
    from quire.session.blocking import BlockingSession, open_blocking_session
    from quire.session.opening import open_session

__all__ = [
    "Answer",
    "BlockingSession",
    "Cancel",
    "Outcome",
    "QuireError",
    "Reads",
    "Respond",
    "Runs",
    "Session",
    "Steer",
    "Tool",
    "ToolError",
    "UsageError",
    "Writes",
    "__version__",
    "events",
    "open_blocking_session",
    "open_session",
    "tool",
]

# Each name is imported when first used, so that the command starts without them.
_HOMES = {
    "agent.session": ("Session",),
    "session.blocking": ("BlockingSession", "open_blocking_session"),
    "session.opening": ("open_session",),
    "core.commands": ("Answer", "Cancel", "Respond", "Steer"),
    "core.effects": ("Reads", "Runs", "Writes"),
    "core.errors": ("QuireError", "ToolError", "UsageError"),
    "core.events": ("Outcome",),
    "core.tool": ("Tool", "tool"),
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name == "events":
        return import_module("quire.events")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"quire.{home}"), name)
    raise AttributeError(f"module 'quire' has no attribute {name!r}")
