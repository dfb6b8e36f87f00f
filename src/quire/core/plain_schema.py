"""The part of JSON Schema that every chat template and API takes."""

import json
from collections.abc import Sequence

from quire.core.schema import Schema

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
# Of a union's members, the one that can say the most is offered.
_PREFERRED_TYPES = ("array", "object", "string", "number", "integer", "boolean")


def plain_schema(schema: Schema) -> Schema:
    """Return a schema in which each value has one `type`, and each array has typed `items`.

    It has no unions, no tuples, no rare properties and no choices but of text. It is only what a
    model is shown: a call is validated by its parameters' own types.
    """
    plain = _merge_union(schema["anyOf"]) if "anyOf" in schema else _simplify_type(schema)
    if description := " ".join(filter(None, (schema.get("description"), plain.get("description")))):
        plain["description"] = description
    return plain


def _simplify_type(schema: Schema) -> Schema:
    choices = [choice for choice in schema.get("enum", ()) if choice is not None]
    if choices and all(isinstance(choice, str) for choice in choices):
        return {"type": "string", "enum": choices}
    if choices:
        kinds = [{"type": _JSON_TYPES[type(choice)]} for choice in choices]
        return _merge_union(kinds) | {"description": f"One of {json.dumps(choices)}."}
    if schema.get("type") == "array":
        items = schema.get("items") or {"anyOf": schema.get("prefixItems", ())}
        return {"type": "array", "items": plain_schema(items)}
    if schema.get("type") == "object":
        return _simplify_object(schema)
    return {"type": schema["type"] if schema.get("type") in _PREFERRED_TYPES else "string"}


def _simplify_object(schema: Schema) -> Schema:
    plain: Schema = {"type": "object"}
    if "properties" in schema:
        common = {name: each for name, each in schema["properties"].items() if "rare" not in each}
        plain["properties"] = {name: plain_schema(each) for name, each in common.items()}
    if schema.get("required"):
        plain["required"] = schema["required"]
    if schema.get("additionalProperties"):
        plain["additionalProperties"] = plain_schema(schema["additionalProperties"])
    return plain


def _merge_union(options: Sequence[Schema]) -> Schema:
    """Describe a union by its members of one type."""
    members = [plain_schema(option) for option in options] or [{"type": "string"}]
    kind = min((member["type"] for member in members), key=_PREFERRED_TYPES.index)
    alike = [member for member in members if member["type"] == kind]
    merged: Schema = {"type": kind}
    if all("enum" in member for member in alike):
        merged["enum"] = list(dict.fromkeys(c for member in alike for c in member["enum"]))
    if kind == "array":
        merged["items"] = _merge_union([member["items"] for member in alike])
    if all("properties" in member for member in alike):
        every = [member["properties"] for member in alike]
        names = dict.fromkeys(name for each in every for name in each)
        merged["properties"] = {
            n: _merge_union([each[n] for each in every if n in each]) for n in names
        }
        if required := [n for n in names if all(n in each.get("required", ()) for each in alike)]:
            merged["required"] = required
    return alike[0] if len(alike) == 1 else merged


def type_like(value: object) -> Schema:
    """Return the type of a scalar, for a parameter of which only the default is known."""
    return {"type": _JSON_TYPES[type(value)]} if type(value) in _JSON_TYPES else {}
