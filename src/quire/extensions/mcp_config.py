"""MCP servers, as the usual `mcpServers` JSON declares them."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import MisfitError, validated
from quire.core.text import size_label
from quire.extensions.places import ResourceFolders
from quire.storage.documents import MAX_BYTES
from quire.storage.saving import locked, save

FILE = "mcp.json"
NAME = re.compile(r"\w[\w.-]{0,63}")


class McpServerConfig(Record, frozen=True):
    """It has a `command` or a `url`. Keys that only other programs know are passed over."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False
    start_timeout_ms: int = 30_000
    timeout_ms: int = 300_000

    def expanded(self) -> "McpServerConfig":
        """Fill in `${NAME}` and `${NAME:-default}`, so that no secret need be in the file."""
        return replace(
            self,
            cwd=self.cwd and _filled(self.cwd),
            command=self.command and _filled(self.command),
            url=self.url and _filled(self.url),
            args=list(map(_filled, self.args)),
            env={name: _filled(value) for name, value in self.env.items()},
            headers={name: _filled(value) for name, value in self.headers.items()},
        )


class _Literal(McpServerConfig, frozen=True):
    """One that a program gave, whose values are taken as they stand."""

    def expanded(self) -> McpServerConfig:
        return self


def load_servers(places: ResourceFolders) -> dict[str, McpServerConfig]:
    found: dict[str, McpServerConfig] = {}
    for place in places.files(FILE):
        try:
            if place.distrust:
                raise UsageError(f"{place.path} is not used. {place.distrust}")
            declared = _read(place.path)["mcpServers"]
        except UsageError as error:
            places.warn(str(error))
            continue
        for name, given in declared.items():
            try:
                found[name] = _server(given)
            except MisfitError as error:
                places.warn(f"Skipped the MCP server `{name}` of {place.path}: {error}")
    return {name: server for name, server in found.items() if not server.disabled}


def given_servers(declared: Mapping[str, Mapping[str, Any]]) -> dict[str, McpServerConfig]:
    try:
        return {name: _server(given, _Literal) for name, given in declared.items()}
    except MisfitError as error:
        raise UsageError(f"An MCP server will not do: {error}") from None


def amend_servers(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    with locked(path):
        whole = _read(path)
        change(whole["mcpServers"])
        save(path, json.dumps(whole, indent=2).encode() + b"\n")


def _server(given: object, kind: type[McpServerConfig] = McpServerConfig) -> McpServerConfig:
    server: McpServerConfig = validated(given, kind)
    if bool(server.command) == bool(server.url):
        raise MisfitError("give it either a `command` or a `url`.")
    if (server.type or "").lower() == "sse":
        raise MisfitError(
            "the old SSE transport is not supported. Use its streamable HTTP address."
        )
    return server


def _read(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over {size_label(MAX_BYTES)}. Take out what is not a server.")
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        whole = json.loads(text) if text.strip() else {"mcpServers": {}}
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Correct it.") from None
    if not (isinstance(whole, dict) and isinstance(whole.get("mcpServers"), dict)):
        raise UsageError(f'{path} must be of the form {{"mcpServers": {{"NAME": {{…}}}}}}.')
    return whole


def _filled(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if (given := os.environ.get(found[1]) or found[2]) is None:
            raise UsageError(f"it needs ${found[1]}, which is not set")
        return given

    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}", value, text)
