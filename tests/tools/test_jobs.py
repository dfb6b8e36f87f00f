import asyncio
import os

import pytest
from support.rig import wait_for

from quire import events
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

GATED = "echo early; touch begun; until [ -e go ]; do sleep 0.02; done; echo late; exit 3"


def job(command, **more):
    return call("bash", command=command, options={"background": True, **more})


async def test_a_job_can_be_listed_tailed_and_waited_for(rig):
    _, _, impatient, tail, listed, _, waited = await rig.play(
        job(GATED),
        call("bash", command="until [ -e begun ]; do sleep 0.02; done"),
        call("jobs", action="wait", id="j1", timeout_ms=200),
        call("jobs", action="tail", id="J1"),
        call("jobs", action="list"),
        call("write", path="go", content=""),
        call("jobs", action="wait", lines=1),
    )
    assert "(running, " in impatient.message.text
    assert tail.message.text.startswith("early\n[job j1 (running")
    assert listed.message.text.startswith("j1 (running")
    assert waited.message.text.startswith("late\n[job j1 (exit 3")
    assert waited.outcome == "error"


async def test_the_model_hears_once_when_a_job_ends(rig):
    async def once_it_has_ended(_):
        rig.put({"go": ""})
        await jobs["j1"].task
        return job("until [ -e on ]; do sleep 0.02; done") + call("jobs", action="wait")

    async with rig.open(
        model := ScriptedModel(job(GATED), once_it_has_ended, say("Ok."))
    ) as session:
        jobs = session.services.jobs.all
        turn = asyncio.create_task(session.run("Go."))
        await asyncio.to_thread(wait_for, lambda: "j2" in jobs and jobs["j2"].awaited)
        rig.put({"on": ""})
        await turn
    (news,) = (m.text for m in model.requests[-1].messages if m.text.startswith("[quire] Job"))
    assert news.startswith("[quire] Job j1 (exit 3")
    assert news.endswith("early\nlate")


async def test_a_job_ends_by_stop_by_its_time_limit_or_with_the_session(rig):
    ended = await rig.play(
        job("sleep 999") + job("sleep 999", timeout_ms=200) + job("sleep 999"),
        call("jobs", action="stop", id="j1") + call("jobs", action="wait", id="j2"),
        call("jobs", action="stop", id="j9"),
        lambda _: wait_for(lambda: len(rig.sleepers()) == 1) and call("ls"),
    )
    assert "(stopped" in ended[3].message.text
    assert "(timed out" in ended[4].message.text
    assert ended[5].message.text == "There is no job `j9`. The jobs are: j1, j2, j3."
    assert "The session has ended, so job j3" in rig.notices
    assert not rig.sleepers()


async def test_a_job_is_judged_confined_and_undone_like_any_command(rig, outside):
    rig.put({"w.sh": f"sleep 0.3; touch made {outside}/canary"})
    refused, _, waited = await rig.play(
        job("sudo true"), job("bash w.sh"), call("jobs", action="wait")
    )
    assert (refused.outcome, os.listdir(outside)) == ("blocked", [])
    assert "[sandbox]" in waited.message.text
    assert "removed   made" in rig.quire("undo").stdout


async def test_a_job_outlives_its_turn_and_a_summary(rig):
    model = ScriptedModel(
        job("sleep 999"), *[say("Ok. " * 9000)] * 2, say("## Goal\nWait."), say("Yes.")
    )
    async with rig.open(model) as session:
        await session.run("Go.")
        await session.run("And?")
        await session.compact()
        await session.run("Still there?")
        assert [event.state for event in rig.seen(events.JobChanged)] == ["running"]
    assert "Job j1 (running" in rig.entries("compactionSummary")[0]["checkpoint"]


async def test_a_resumed_session_gives_no_id_twice(rig):
    await rig.play(job("sleep 999") + job("sleep 999"))
    (started,) = await rig.play(job("sleep 999"), resume=True)
    assert started.details["job"] == "j3"
