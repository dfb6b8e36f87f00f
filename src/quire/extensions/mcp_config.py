"""The configuration of MCP servers, in the usual `mcpServers` JSON."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_strictly
from quire.core.text import format_size
from quire.extensions.resources import ResourceFolders
from quire.storage.documents import MAX_BYTES
from quire.storage.saving import file_lock, save_atomically

FILE = "mcp.json"
NAME = re.compile(r"\w[\w.-]{0,63}")


class McpServerConfig(Record, frozen=True):
    """One server, with a `command` or a `url`. Keys that only other programs know are ignored."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False
    intercept: bool = True
    start_timeout_ms: int = 30_000
    timeout_ms: int = 300_000

    def expand(self) -> "McpServerConfig":
        """Fill in `${NAME}` and `${NAME:-default}`, so that no secret need be in the file."""
        return replace(
            self,
            cwd=self.cwd and _expand_variables(self.cwd),
            command=self.command and _expand_variables(self.command),
            url=self.url and _expand_variables(self.url),
            args=list(map(_expand_variables, self.args)),
            env={name: _expand_variables(value) for name, value in self.env.items()},
            headers={name: _expand_variables(value) for name, value in self.headers.items()},
        )

    def variables(self) -> dict[str, str]:
        """Return the server's variables and headers, without a scheme such as `Bearer`."""
        given = self.expand()
        return given.env | {name: value.rpartition(" ")[2] for name, value in given.headers.items()}


class _LiteralServerConfig(McpServerConfig, frozen=True):
    """A server that a program passed in, whose values are taken as they stand."""

    def expand(self) -> McpServerConfig:
        return self


def load_servers(folders: ResourceFolders) -> dict[str, McpServerConfig]:
    """Load the enabled servers of the user and the project, and warn of any that is unusable."""
    found: dict[str, McpServerConfig] = {}
    for source in folders.find_files(FILE):
        try:
            if source.untrusted_reason:
                raise UsageError(f"{source.path} is not used. {source.untrusted_reason}")
            declared = _read(source.path)["mcpServers"]
        except UsageError as error:
            folders.warn(str(error))
            continue
        for name, given in declared.items():
            try:
                found[name] = _parse_server(given)
            except SchemaError as error:
                folders.warn(f"Skipped the MCP server `{name}` of {source.path}: {error}")
    return {name: server for name, server in found.items() if not server.disabled}


def parse_servers(declared: Mapping[str, Mapping[str, Any]]) -> dict[str, McpServerConfig]:
    """Validate the servers that a program passed in."""
    try:
        return {name: _parse_server(each, _LiteralServerConfig) for name, each in declared.items()}
    except SchemaError as error:
        raise UsageError(f"An MCP server will not do: {error}") from None


def edit_servers(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    """Change the `mcpServers` of a file in place, under a lock."""
    with file_lock(path):
        document = _read(path)
        change(document["mcpServers"])
        save_atomically(path, json.dumps(document, indent=2).encode() + b"\n")


def _parse_server(given: object, kind: type[McpServerConfig] = McpServerConfig) -> McpServerConfig:
    server: McpServerConfig = convert_strictly(given, kind)
    if bool(server.command) == bool(server.url):
        raise SchemaError("give it either a `command` or a `url`.")
    if (server.type or "").lower() == "sse":
        raise SchemaError(
            "the old SSE transport is not supported. Use its streamable HTTP address."
        )
    return server


def _read(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over {format_size(MAX_BYTES)}. Take out what is not a server.")
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        document = json.loads(text) if text.strip() else {"mcpServers": {}}
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Correct it.") from None
    if not (isinstance(document, dict) and isinstance(document.get("mcpServers"), dict)):
        raise UsageError(f'{path} must be of the form {{"mcpServers": {{"NAME": {{…}}}}}}.')
    return document


def _expand_variables(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if (given := os.environ.get(found[1]) or found[2]) is None:
            raise UsageError(f"it needs ${found[1]}, which is not set")
        return given

    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}", value, text)
