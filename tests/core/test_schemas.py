"""Every schema that is offered is plain enough for any chat template and API."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import pytest

from quire import tool
from quire.dispatch.board import ledger_tool
from quire.extensions.mcp_servers import mcp_tool
from quire.models.chat.request import simplify_tool_schema
from quire.testing import ScriptedModel, call, say

KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items"},
    "string": {"enum"},
    **{kind: set() for kind in ("integer", "number", "boolean")},
}


class Circle(msgspec.Struct, tag=True):
    radius: float


class Group(msgspec.Struct, tag=True):
    members: "list[Circle | Group]"


@tool(effects=lambda _: [])
def awkward(
    untyped,
    bare: list,
    anything: list[Any],
    pair: tuple[int, str],
    nested: list[list],
    either: int | str,
    one_or_more: str | list[str] | None,
    order: Literal[1, 2],
    maybe: Literal["a", None],
    table: dict[str, list],
    shape: Circle | Group,
    unique: set[Path],
    steps=3,
):
    """Take values of every kind."""
    return repr((pair, either, order, shape, steps))


def assert_plain(schema):
    assert schema.keys() - {"type", "description"} <= KEYWORDS[schema["type"]], schema
    assert all(isinstance(choice, str) for choice in schema.get("enum", ()))
    assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
    inner = list(schema.get("properties", {}).values())
    inner += [schema["items"]] if schema["type"] == "array" else []
    inner += [schema["additionalProperties"]] if "additionalProperties" in schema else []
    for each in inner:
        assert_plain(each)


@pytest.fixture
async def offered(rig):
    model = ScriptedModel(say("Ok."))
    rig.serve(workers={"default": {"target": "lab"}})
    others = [mcp_tool(None), ledger_tool([], None)]
    await rig.run(model, attended=True, tools=[awkward, *others])
    return {spec.name: spec for spec in model.requests[0].prompt.tools}


async def test_every_offered_schema_is_plain(offered):
    assert offered.keys() >= {"dispatch", "monitor", "ask_user", "mcp", "ledger", "awkward"}
    for spec in offered.values():
        assert_plain(spec.parameters)
        assert_plain(simplify_tool_schema(spec)["parameters"])


async def test_what_is_needed_daily_is_offered(offered):
    names = {name: set(spec.parameters["properties"]) for name, spec in offered.items()}
    assert names["bash"] >= {"background", "timeout_ms"}
    assert names["grep"] >= {"context", "ignore_case", "limit"}
    assert names["edit"] == {"path", "edits", "replace_all"}
    assert "oldText" in offered["edit"].description
    assert "newText" in offered["edit"].description
    assert "apply_patch" not in offered


def test_a_plain_schema_says_what_it_can():
    shown = awkward.spec.parameters["properties"]
    assert shown["order"] == {"type": "integer", "description": "One of [1, 2]."}
    assert shown["steps"] == {"type": "integer"}
    assert shown["one_or_more"] == {"type": "array", "items": {"type": "string"}}
    assert shown["shape"]["properties"]["type"]["enum"] == ["Circle", "Group"]
    assert shown["shape"]["required"] == ["type"]


async def test_a_call_is_judged_by_the_types_and_not_by_the_plain_schema(rig):
    lists = {name: [] for name in ("bare", "anything", "nested", "unique")}
    others = {"untyped": 1, "one_or_more": "a", "maybe": "a", "table": {}, "order": 2}
    shape = {"type": "Circle", "radius": 1}
    made = call("awkward", pair=["1", "b"], either=5, shape=shape, **lists, **others)
    (ended,) = await rig.play(made, tools=[awkward])
    assert ended.message.text == "((1, 'b'), 5, 2, Circle(radius=1.0), 3)"
