"""JSON Schema: deriving it from types, simplifying it for models, and fitting values to it."""

import json
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

from quire.core.text import did_you_mean, fold_name

Schema = dict[str, Any]

_T = TypeVar("_T")
_KEPT_KEYWORDS = ("type", "description", "enum", "required", "rare")
_SCALARS = ("integer", "number", "boolean")

RARE = msgspec.Meta(extra_json_schema={"rare": True})
"""Marks an optional value that is accepted, but that the prompt does not mention."""

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
# Of a union's members, the one that can say the most is offered.
_PREFERRED_TYPES = ("array", "object", "string", "number", "integer", "boolean")


class SchemaError(ValueError):
    """A value that does not fit its type. The message names the path of the fault."""


def schema_of(kind: Any) -> Schema:
    """Return a short, self-contained schema.

    References are inlined, because many servers cannot follow them. Bounds, defaults and
    nullability are left out to save tokens: validation is by the type, not by this schema.
    """
    return schemas_of([kind])[0]


def schemas_of(kinds: Sequence[Any]) -> list[Schema]:
    roots, shared = msgspec.json.schema_components(
        kinds, ref_template="{name}", schema_hook=_path_schema
    )

    def shorten(schema: Schema, within: tuple[str, ...]) -> Schema:
        options = [s for s in schema.get("anyOf", ()) if s.get("type") != "null"]
        if len(options) == 1:
            return shorten(options[0], within) | _pick(schema, "description")
        if name := schema.get("$ref"):
            if name in within:
                return {"type": "object"}
            named = {key: value for key, value in shared[name].items() if key != "description"}
            return shorten(named, (*within, name)) | _pick(schema, "description")
        short = _pick(schema, *_KEPT_KEYWORDS)
        for key, members in (("anyOf", options), ("prefixItems", schema.get("prefixItems"))):
            short |= {key: [shorten(each, within) for each in members]} if members else {}
        if all(isinstance(choice, str) for choice in schema.get("enum", [None])):
            short = {"type": "string"} | short
        if "properties" in schema:
            short["properties"] = {k: shorten(s, within) for k, s in schema["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(schema.get(key), dict):
                short[key] = shorten(schema[key], within)
        return short

    return [shorten(root, ()) for root in roots]


def _path_schema(kind: type) -> Schema:
    if not issubclass(kind, PurePath):
        raise TypeError(f"{kind.__name__} cannot be written as JSON")
    return {"type": "string"}


def _pick(schema: Schema, *keys: str) -> Schema:
    return {key: schema[key] for key in keys if schema.get(key)}


def fit_to_schema(value: Any, schema: Schema, *, convert: bool, path: str = "") -> Any:
    """Return `value` with the letter case of its keys and choices as the schema has them.

    With `convert`, also mend the wrong types that models send: JSON as text, text as JSON,
    one item for a list, `snake_case` for `camelCase`. An unknown key or choice raises
    `SchemaError`.
    """
    if convert:
        value = coerce(value, schema.get("type"))
    if isinstance(value, dict):
        return _fit_keys(value, schema, convert, path)
    if isinstance(value, list):
        kinds = chain(schema.get("prefixItems", ()), repeat(schema.get("items", {})))
        return [
            fit_to_schema(v, next(kinds), convert=convert, path=f"{path}[{i}]")
            for i, v in enumerate(value)
        ]
    if isinstance(value, str) and schema.get("type") == "string" and "enum" in schema:
        if choice := _match_choice(value, schema["enum"], loosely=convert):
            return choice
        raise SchemaError(f"`{path}` cannot be `{value}`. {did_you_mean(value, schema['enum'])}")
    return value


def _fit_keys(value: Schema, schema: Schema, convert: bool, path: str) -> Schema:
    known = schema.get("properties")
    fitted: Schema = {}
    for given, item in value.items():
        where = f"{path}.{given}".lstrip(".")
        key = given if known is None else _match_choice(str(given), known, loosely=convert)
        if key is None:
            raise SchemaError(f"`{where}` is unknown. {did_you_mean(str(given), known or ())}")
        if key in fitted:
            raise SchemaError(f"`{where}` is given twice, in different letter case. Keep one.")
        if known is None:
            each = schema.get("additionalProperties", {})
            fitted[key] = fit_to_schema(item, each, convert=convert, path=where)
        elif item is not None and not (convert and _is_left_blank(item, key, schema)):
            fitted[key] = fit_to_schema(item, known[key], convert=convert, path=where)
    return fitted


def _is_left_blank(item: Any, key: str, schema: Schema) -> bool:
    """Tell whether text stands for no value, in an optional parameter that is not text."""
    kind = schema["properties"][key].get("type", "string")
    is_blank = isinstance(item, str) and item.strip().lower() in ("", "null", "none")
    return is_blank and kind != "string" and key not in schema.get("required", ())


def _match_choice(word: str, choices: Any, *, loosely: bool) -> str | None:
    """Return the choice that a word stands for, ignoring case and, if `loosely`, underscores."""
    if word in choices:
        return word
    fold = fold_name if loosely else lambda name: name.strip().casefold()
    return next((choice for choice in choices if fold(choice) == fold(word)), None)


def coerce(value: Any, kind: str | None) -> Any:
    """Return the value as this JSON type where that loses nothing, and else as it is."""
    if kind == "string" and isinstance(value, dict | list):
        return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    if kind == "string" and isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, str) and kind in ("array", "object", *_SCALARS):
        with suppress(ValueError):  # left as text, which validation reports
            value = parse_literal(value.lower() if kind in _SCALARS else value)
    if kind == "boolean" and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if kind == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    return [value] if kind == "array" and not isinstance(value, list) else value


def parse_literal(text: str) -> Any:
    """Read a JSON value, or the same as Python would write it, or raise `ValueError`."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if not text.lstrip().startswith(("[", "{", "'", '"')):
        raise ValueError("it is not a literal")
    from ast import literal_eval

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an unknown escape, as in a regular expression
            return json.loads(json.dumps(literal_eval(text.strip())))
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("it is not a literal") from None


def convert_user_input(value: Any, kind: type[_T]) -> _T:
    """Convert what a person wrote, in any letter case, to `kind`, or raise `SchemaError`."""
    result: _T = convert_strictly(fit_to_schema(value, schema_of(kind), convert=False), kind)
    return result


def convert_strictly(value: Any, kind: Any) -> Any:
    """Convert to `kind`, or raise `SchemaError`."""
    try:
        return msgspec.convert(value, kind, dec_hook=lambda path_type, text: path_type(text))
    except msgspec.ValidationError as error:
        fault, _, where = str(error).partition(" - at `$")
        where = where.strip("`.")
        raise SchemaError(f"`{where}`: {fault}." if where else f"{fault}.") from None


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


def schema_of_value(value: object) -> Schema:
    """Return the type of a scalar, for a parameter of which only the default is known."""
    return {"type": _JSON_TYPES[type(value)]} if type(value) in _JSON_TYPES else {}
