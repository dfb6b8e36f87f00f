"""Tool schemas for a server that takes only a part of JSON Schema."""

from quire.core.model import ToolSpec
from quire.core.schema import Schema

_PLAIN_KEYWORDS = ("type", "description", "enum", "required")


def plain_tool(tool: ToolSpec) -> Schema:
    """Describe a tool in the part of JSON Schema that Gemini takes."""
    has_arguments = tool.parameters.get("properties")
    parameters = {"parameters": _simplify(tool.parameters)} if has_arguments else {}
    return {"name": tool.name, "description": tool.description, **parameters}


def _simplify(schema: Schema) -> Schema:
    if schema.get("type") == "object" and not schema.get("properties"):
        # The text becomes an object again when the call is fitted to the tool's own schema.
        description = f"{schema.get('description', '')} A JSON object, as text."
        return {"type": "string", "description": description.strip()}
    plain = {key: schema[key] for key in _PLAIN_KEYWORDS if key in schema}
    if "properties" in schema:
        plain["properties"] = {name: _simplify(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        plain["items"] = _simplify(schema["items"])
    return plain
