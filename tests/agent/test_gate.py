import pytest
from support.rig import answering

from quire import Answer, Cancel, Reads, ToolError, Writes, events, tool
from quire.testing import ScriptedModel, call, say


@tool()
def undeclared() -> str:
    """Do something."""
    return "did it"


LEVELS = ("read-only", "suggest", "auto-edit", "full-auto")
MATRIX = {
    "read": (call("ls"), "allow allow allow allow"),
    "write": (call("write", path="f", content="x"), "deny ask allow allow"),
    "routine command": (call("bash", command="pwd && ls"), "deny ask allow allow"),
    "other command": (call("bash", command="touch f"), "deny ask allow allow"),
    "a new host": (call("bash", command="true", hosts=["example.org"]), "deny ask ask ask"),
    "write outside": (call("write", path="../f", content="x"), "deny ask ask ask"),
    "write through a link": (call("write", path="link/f", content="x"), "deny ask ask ask"),
    "write a hook": (call("write", path=".git/hooks/f", content="x"), "deny ask ask ask"),
    "command outside": (call("bash", command="ls", cwd=".."), "deny ask allow allow"),
    "leaving": (call("bash", command="ls", unsandboxed=True), "deny ask ask ask"),
    "outward": (call("ask_user", action="complete", exposure="outward"), "allow ask ask allow"),
    "unknown": (call("undeclared"), "deny ask ask ask"),
}


@pytest.mark.system
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", MATRIX)
async def test_the_autonomy_matrix(rig, case, level):
    reply, row = MATRIX[case]
    (rig.project / "link").symlink_to(rig.root)
    model = ScriptedModel(reply, say("Ok."))
    async with rig.open(model, autonomy=level, attended=True, tools=[undeclared]) as session:
        answering(session, allow=True)
        await session.run("Go.")
    (ended,) = rig.seen(events.ToolEnded)
    observed = (bool(rig.seen(events.ApprovalRequested)), ended.outcome)
    expected = {"allow": (False, "ok"), "ask": (True, "ok"), "deny": (False, "blocked")}
    assert observed == expected[row.split()[LEVELS.index(level)]]


async def test_a_refusal_changes_nothing_and_the_model_hears_the_reason(rig):
    model = ScriptedModel(call("write", path="f", content="x"), say("Ok."))
    async with rig.open(model, autonomy="suggest", attended=True) as session:
        answering(session, allow=False, reason="Name it g.")
        await session.run("Go.")
    assert rig.seen(events.ApprovalRequested)[0].effects == (Writes(str(rig.project / "f")),)
    assert "Name it g." in model.requests[1].messages[-1].text
    assert not (rig.project / "f").exists()


async def test_a_turn_can_be_cancelled_while_it_waits_for_approval(rig):
    model = ScriptedModel(call("write", path="f", content="x"))
    async with rig.open(model, autonomy="suggest", attended=True) as session:
        async for event in session.stream("Go."):
            if isinstance(event, events.ApprovalRequested):
                session.send(Cancel())
                session.send(Answer(event.id, True))
    assert event.outcome.status == "cancelled"
    assert not (rig.project / "f").exists()


@pytest.mark.system
async def test_a_link_made_earlier_in_the_step_is_seen_through(rig):
    await rig.play(call("bash", command="ln -s .. up") + call("write", path="up/f", content="x"))
    assert not (rig.root / "f").exists()
    assert "Denied write up/f" in rig.notices


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("reed", path="f"), "There is no tool `reed`. Did you mean `read`?"),
        (call("read"), "missing required field `path`"),
        (call("read", paht="f"), "`paht` is unknown. Did you mean `path`?"),
        (call("read", path="f", offset=-1), "`offset`: Expected `int` >= 1"),
        (call("edit", path="f", edits=[{"oldText": "a"}]), "`edits[0]`: Object missing"),
        (call("git", op="push"), "The choices are: diff, log, status."),
    ],
)
async def test_an_invalid_call_is_explained(rig, reply, told):
    (ended,) = await rig.play(reply)
    assert ended.outcome == "error"
    assert told in ended.message.text


async def test_rare_parameters_are_documented_on_demand_and_usable(rig):
    rig.put({"f": "TOL\n"})
    model = ScriptedModel(
        call("grep", pattern="tol", options={"help": True}),
        call("grep", pattern="tol", options={"ignore_case": True, "literal": True}),
        say("Ok."),
    )
    await rig.run(model)
    manual, found = (event.message.text for event in rig.seen(events.ToolEnded))
    assert "include_ignored" not in str(model.requests[0].prompt)
    assert "include_ignored" in manual
    assert found == "f:1: TOL"


async def test_each_call_gets_its_own_copy_of_a_default_list(rig):
    @tool(effects=lambda _: [Reads()])
    def extend(last: int, values: list[int] = [1]) -> list[int]:  # noqa: B006
        """Extend."""
        values.append(last)
        return values

    results = await rig.play(call("extend", last=2), call("extend", last=3), tools=[extend])
    assert [each.message.text for each in results] == ["[1,2]", "[1,3]"]


async def test_a_tool_that_raises_does_not_end_the_turn(rig):
    @tool(effects=lambda _: [Reads()])
    def divide(by: int) -> float:
        """Divide."""
        if by < 0:
            raise ToolError("Give a positive number.")
        return 1 / by

    expected, bug = await rig.play(call("divide", by=-1), call("divide", by=0), tools=[divide])
    assert expected.message.text == "Give a positive number."
    assert bug.message.text == rig.notices == "divide failed: ZeroDivisionError: division by zero"
    assert "return 1 / by" in bug.details["traceback"]
