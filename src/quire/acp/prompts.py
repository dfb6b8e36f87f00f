"""Translation of what an editor sends: prompts and MCP servers."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import schema

from quire.agent.attachments import UnsavedFile
from quire.core.errors import UsageError
from quire.workspace.files import shown


def parse_prompt(blocks: Sequence[Any], root: Path) -> tuple[str, list[UnsavedFile]]:
    """Return a prompt's text and files. A link is only named, so that policy governs reading it."""
    words = []
    files = []
    for block in blocks:
        match block:
            case schema.TextContentBlock():
                words.append(block.text)
            case schema.ResourceContentBlock():
                words.append(_display_name(block.uri, root))
            case schema.ImageContentBlock():
                files.append(UnsavedFile("the image", _decode_base64(block.data)))
            case schema.EmbeddedResourceContentBlock(resource=inner):
                is_text = isinstance(inner, schema.TextResourceContents)
                data = (
                    inner.text.encode(errors="replace") if is_text else _decode_base64(inner.blob)
                )
                words.append(name := _display_name(inner.uri, root))
                files.append(UnsavedFile(name, data))
            case _:
                raise UsageError("Quire takes text, images and files, but not sound.")
    text = ""
    for piece in words:
        text += piece if text[-1:].isspace() or piece[:1].isspace() else f" {piece}"
    return text.strip() or ("Look at this." if files else ""), files


def parse_servers(given: Sequence[Any] | None) -> dict[str, dict[str, Any]]:
    """Return the editor's MCP servers as `mcpServers` would have them."""

    def to_config(server: Any) -> dict[str, Any]:
        values: dict[str, Any] = server.model_dump(include={"command", "args", "url", "type"})
        for key in ("env", "headers"):
            values[key] = {pair.name: pair.value for pair in getattr(server, key, ())}
        return values

    return {server.name: to_config(server) for server in given or ()}


def _display_name(uri: str, root: Path) -> str:
    if not uri.startswith("file://"):
        return uri
    parts = urlsplit(uri)
    return shown(root, Path(unquote(parts.path))) + (f"#{parts.fragment}" if parts.fragment else "")


def _decode_base64(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise UsageError("An attachment is not valid base64.") from None
