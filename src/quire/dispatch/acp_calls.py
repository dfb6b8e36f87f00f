"""What another agent says of a tool call, in Quire's terms."""

import shlex
from pathlib import Path
from typing import Any

from quire.core import effects
from quire.core.messages import ToolCall
from quire.core.text import one_line
from quire.workspace.files import resolve

_TOOLS = {
    **dict.fromkeys(("edit", "delete", "move"), "edit write"),
    "execute": "bash",
    "search": "grep find",
    "fetch": "web_fetch",
}


class AcpToolCall:
    """It is told in pieces, each of which replaces some fields of the protocol's."""

    def __init__(self, name: str) -> None:
        self.id, self.fields = name, dict[str, Any]()
        self.denial: str | None = None
        self.was_approved = False

    @property
    def kind(self) -> str:
        return str(self.fields.get("kind", "other"))

    @property
    def call(self) -> ToolCall:
        said = {"title": one_line(self.fields.get("title", ""), 300), "command": self._command}
        said["path"] = next(iter(self._paths), "")
        return ToolCall(self.id, self.kind, {key: text for key, text in said.items() if text})

    @property
    def tools(self) -> list[str]:
        """Quire's tools that do the same."""
        return _TOOLS.get(self.kind, self.kind).split()

    @property
    def output(self) -> str:
        blocks = (each.get("content", {}) for each in self.fields.get("content", ()))
        return "\n".join(block["text"] for block in blocks if "text" in block)

    def effects(self, agent: str, folder: Path) -> tuple[effects.Effect, ...]:
        """A read, a change or a command that does not say what it is about might be anything."""
        paths = list(dict.fromkeys(str(resolve(folder, path)) for path in self._paths))
        match self.kind:
            case "read" | "search" if paths:
                return tuple(map(effects.Reads, paths))
            case "edit" | "delete" | "move":
                return tuple(map(effects.Writes, paths)) or (effects.Unknown(),)
            case "execute" if self._command:
                inner = str(resolve(folder, str(self._input.get("cwd") or ".")))
                return (effects.Runs(self._command, inner),)
            case "read" | "execute" | "switch_mode":
                return (effects.Unknown(),)
            case "think":
                return (effects.Attends(),)
            case _:
                return (effects.Calls(f"{agent}/{self.kind}"), *map(effects.Writes, paths))

    @property
    def _input(self) -> dict[str, Any]:
        return given if isinstance(given := self.fields.get("raw_input"), dict) else {}

    @property
    def _command(self) -> str:
        given = self._input.get("command", "")
        return shlex.join(map(str, given)) if isinstance(given, list) else str(given)

    @property
    def _paths(self) -> list[str]:
        placed = (*self.fields.get("locations", ()), *self.fields.get("content", ()))
        named = (
            value for key, value in self._input.items() if key.lower().endswith(("path", "file"))
        )
        found = (*(each.get("path") for each in placed), *named)
        return list(dict.fromkeys(path for path in found if isinstance(path, str) and path))
