"""The tools of a session, and how a tool that needs the session's services is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from quire.agent.services import SessionServices
from quire.core.records import Record
from quire.core.tool import Tool, ToolCapability, ToolKind

MakeTool = Callable[[SessionServices], Tool | None]


class Toolset(Record, frozen=True):
    """Every tool that may be called, and the names of those that the prompt offers."""

    tools: Mapping[str, Tool]
    offered: Sequence[str]


class ToolFactory(Record, frozen=True):
    """A tool that is made for each session. What is known of it beforehand is as in `Tool`."""

    name: str
    capability: ToolCapability
    kind: ToolKind
    make: MakeTool

    def build(self, services: SessionServices) -> Tool | None:
        """Return the tool for a session, or None if the session should not have it."""
        tool = self.make(services)
        return tool and replace(tool, capability=self.capability, kind=self.kind)


def tool_factory(
    *, capability: ToolCapability, kind: ToolKind = "other"
) -> Callable[[MakeTool], ToolFactory]:
    """Declare a function `NAME_tool`, which makes the tool NAME from a session's services.

    It returns None if the session should not have the tool. It is called again when the settings
    change.
    """
    return lambda make: ToolFactory(make.__name__.removesuffix("_tool"), capability, kind, make)
