"""`ask_user` and `artifact`."""

import pytest
from support.server import calls

from quire import Respond, events
from quire.testing import ScriptedModel, call, say

QUESTIONS = [
    {"question": "Which solver?", "options": [{"label": "CG"}], "multi_select": True},
    {"question": "Why?"},
]


@pytest.mark.parametrize(
    ("answers", "told"),
    [
        (("CG",), "Which solver?\nAnswer: CG\nWhy?\nAnswer: (none)"),
        ((), "The user did not answer."),
    ],
)
async def test_the_user_is_asked_and_the_model_hears_the_answers(rig, answers, told):
    model = ScriptedModel(call("ask_user", questions=QUESTIONS), say("Ok."))
    async with rig.open(model, attended=True) as session:
        async for event in session.stream("Go."):
            if isinstance(event, events.QuestionsAsked):
                assert event.questions[0].multi_select
                session.send(Respond(event.id, answers))
    assert model.requests[1].messages[-1].text.startswith(told)


async def test_with_nobody_there_the_tool_is_absent(rig):
    assert "There is no tool `ask_user`" in await rig.use("ask_user", questions=QUESTIONS)


@pytest.mark.system
def test_an_artifact_ends_the_turn_and_needs_no_check(rig):
    server = rig.serve(calls("artifact", kind="plan", content="1. Measure.", title="Plan"))
    done = rig.quire("run", "Plan it.")
    assert done.stdout == "Wrote the plan to .quire/artifacts/PLAN.md (3 lines).\n"
    assert rig.text(".quire/artifacts/PLAN.md") == "# Plan\n\n1. Measure.\n"
    assert len(server.requests) == 1
    assert "Not verified" not in done.stderr


async def test_an_artifact_does_not_overwrite_an_unread_file(rig):
    rig.put({"notes.md": "mine"})
    assert "you have not read it" in await rig.use(
        "artifact", kind="report", content="x", path="notes.md"
    )
