import asyncio
import re
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import pytest
from support.folders import ROOT
from support.server import calls, refuses, says

import quire
from quire.testing import ScriptedModel, call, say


@dataclass
class Cell:
    size: float
    children: list["Cell"]


@quire.tool(effects=lambda _: [quire.Reads()])
def energy(mesh: Cell, unit: Literal["J", "eV"] = "J") -> dict:
    """Return the energy
    of a mesh.

    The rest is shown on request.
    """
    return {"value": mesh.size + len(mesh.children), "unit": unit}


def test_every_exported_name_exists():
    assert all(getattr(quire, name) for name in quire.__all__)
    assert not hasattr(quire, "Gate")


async def test_a_typed_function_is_a_tool(rig):
    mesh = {"size": "1.5", "children": [{"size": 1, "children": []}]}
    (ended,) = await rig.play(call("energy", mesh=mesh, unit="EV"), tools=[energy])
    assert ended.message.text == '{"value":2.5,"unit":"eV"}'
    assert energy.spec.description == "Return the energy of a mesh."
    assert energy.spec.parameters["required"] == ["mesh"]
    assert "$ref" not in str(energy.spec)


async def test_a_tool_may_take_the_place_of_a_built_in_one(rig):
    @quire.tool(effects=lambda _: [quire.Reads()])
    def ls() -> str:
        """List."""
        return "mine"

    (ended,) = await rig.play(call("ls"), tools=[ls])
    assert ended.message.text == "mine"


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"autonomy": "fullauto"}, "Did you mean `full-auto`"),
        ({"tools": [len]}, r"@quire.tool\(\)"),
    ],
)
async def test_a_bad_argument_is_explained(rig, options, told):
    with pytest.raises(quire.UsageError, match=told):
        await rig.run(ScriptedModel(), **options)


async def test_events_come_in_order_and_survive_serialisation(rig):
    async with rig.open(ScriptedModel(call("ls"), say("Ok."))) as session:
        seen = [event async for event in session.stream("Go.")]
    assert [type(event).__name__ for event in seen] == [
        *("TurnStarted", "MessageAdded", "StepStarted", "MessageAdded", "ToolStarted", "ToolEnded"),
        *("StepStarted", "TextDelta", "MessageAdded", "TurnEnded"),
    ]
    assert msgspec.json.decode(msgspec.json.encode(seen), type=list[quire.events.Event]) == seen


@pytest.mark.system
async def test_closing_the_stream_cancels_the_turn(rig):
    async with (
        rig.open(ScriptedModel(call("bash", command="sleep 999"))) as session,
        aclosing(session.stream("Go.")) as stream,
    ):
        async for event in stream:
            if isinstance(event, quire.events.ToolStarted):
                break
    assert rig.entries("turnEnd")[0]["status"] == "cancelled"


@pytest.mark.system
async def test_leaving_the_session_ends_a_turn_that_still_runs(rig):
    async with rig.open(ScriptedModel(call("bash", command="sleep 999"))) as session:
        turn = asyncio.create_task(session.run("Go."))
        await asyncio.sleep(0.1)
    assert (await turn).status == "cancelled"
    with pytest.raises(quire.UsageError, match="closed"):
        await session.run("More.")


@pytest.mark.system
async def test_the_blocking_wrapper_works_inside_a_running_loop(rig):
    def approve(event):
        if isinstance(event, quire.events.ApprovalRequested):
            session.send(quire.Answer(event.id, allow=True))

    model = ScriptedModel(call("bash", command="touch f"), say("Ok."))
    options = {"model": model, "attended": True, "on_event": approve}
    with quire.open_blocking_session(rig.project, **options) as session:
        assert session.run("Go.").text == "Ok."
        assert "no reply for request 3" in session.run("More.").reason
    assert (rig.project / "f").exists()


def test_the_examples_in_the_manual_run(rig, monkeypatch):
    manual = (ROOT / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(rig.project)
    assert len(examples) >= 2
    for example in examples:
        exec(example, {"__name__": "example"})


async def test_paths_are_parameters_and_faulty_tools_are_named(rig):
    @quire.tool(effects=lambda args: [quire.Reads(args.file)] if args.file.suffix else ["x"])
    def suffix(file: Path) -> str:
        """Give a suffix."""
        return file.suffix

    @quire.tool()
    def odd(model: ScriptedModel) -> str:
        """Take what JSON cannot carry."""

    good, bad = await rig.play(
        call("suffix", file="a.h5"), call("suffix", file="a"), tools=[suffix]
    )
    assert good.message.text == ".h5"
    assert "effects must return" in bad.message.text
    with pytest.raises(quire.UsageError, match=r"`odd`.*ScriptedModel"):
        await rig.play(tools=[odd])


@pytest.mark.parametrize("roots", ["./src", "src/", Path("src"), ["src"]])
async def test_a_lone_write_root_is_a_list_of_one(rig, roots):
    steps = (call("write", path=path, content="1") for path in ("src/a", "b"))
    assert [each.outcome for each in await rig.play(*steps, write_roots=roots)] == ["ok", "blocked"]


async def test_a_cancel_holds_while_the_settings_are_read_but_not_for_a_later_turn(rig):
    server = rig.serve(says("Done."))
    async with rig.open() as session:
        rig.serve(says("Done."))
        running = asyncio.create_task(session.run("Go."))
        await asyncio.sleep(0)
        session.send(quire.Cancel())
        assert (await running).status == "cancelled"
        assert (await session.run("Go.")).status == "completed"
    assert not server.requests


async def test_a_closed_session_says_so_and_a_listener_can_leave_twice(rig):
    async with rig.open(ScriptedModel()) as session:
        leave = session.subscribe(print)
        leave()
        leave()
    for method in (session.tell, session.protect, session.release, session.recall):
        with pytest.raises(quire.UsageError, match="is closed"):
            method(".")


async def test_a_window_that_the_server_has_shown_outlasts_a_change_of_settings(rig):
    rig.put({"a": "some words\n" * 3_000})
    refusal = refuses(400, "prompt is too long: 9000 tokens > 8000 maximum")
    rig.serve(calls("read", path="a"), says("Read."), refusal, says("Done."), says("Done."))
    async with rig.open(window=128_000) as session:
        await session.run("Read.")
        await session.run("Go.")
        await session.configure({"autonomy": "suggest"})
        assert session.services.window.size == 8_000
