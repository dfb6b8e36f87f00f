"""Fitting a history to a server that may not be the one that made it."""

import base64
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from quire.core.messages import Image, Message
from quire.core.model import ToolSpec
from quire.core.schema import Schema

_PLAIN_KEYWORDS = ("type", "description", "enum", "required")


def pictured(
    text: str, messages: Iterable[Message], blobs: Path, vision: bool
) -> tuple[str, list[tuple[str, str]]]:
    """Return the text, and each image as media type and base64. The text tells of any left out."""
    images = [block for m in messages for block in m.content if isinstance(block, Image)]
    files = [(image, blobs / image.blob) for image in images if vision]
    pictures = [
        (image.media_type, base64.b64encode(path.read_bytes()).decode())
        for image, path in files
        if path.exists()
    ]
    return text + "\n\n[An image is left out here.]" * (len(images) - len(pictures)), pictures


def short_id(given: str) -> str:
    """Return nine letters or digits, always the same for one id, so that its result matches."""
    if re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    digest = hashlib.sha256(given.encode(errors="replace")).digest()
    return base64.b32encode(digest).decode()[:9]


def plain_tool(tool: ToolSpec) -> Schema:
    """Describe a tool in the part of JSON Schema that Gemini takes."""
    has_arguments = tool.parameters.get("properties")
    parameters = {"parameters": _plain(tool.parameters)} if has_arguments else {}
    return {"name": tool.name, "description": tool.description, **parameters}


def _plain(schema: Schema) -> Schema:
    if schema.get("type") == "object" and not schema.get("properties"):
        # The text becomes an object again when the call is fitted to the tool's own schema.
        told = f"{schema.get('description', '')} A JSON object, as text."
        return {"type": "string", "description": told.strip()}
    plain = {key: schema[key] for key in _PLAIN_KEYWORDS if key in schema}
    if "properties" in schema:
        plain["properties"] = {name: _plain(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        plain["items"] = _plain(schema["items"])
    return plain
