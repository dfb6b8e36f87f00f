import asyncio
from itertools import count

import pytest
from support.server import calls, delta, says, stream

from quire import Cancel, Reads, Steer, UsageError, Writes, events, tool
from quire.agent.guards import LoopGuard
from quire.context.tokens import prompt_tokens
from quire.core.messages import ToolCall
from quire.testing import ScriptedModel, call, say


async def test_neighbouring_reads_run_together_and_a_write_waits_for_them(rig):
    log, both = [], asyncio.Barrier(2)

    @tool(effects=lambda _: [Reads()])
    async def look(name: str) -> str:
        """Look."""
        await asyncio.wait_for(both.wait(), 10)
        await asyncio.sleep(0.05 if name in "ac" else 0)
        log.append(name)
        return name

    @tool(effects=lambda _: [Writes("f")])
    async def change() -> str:
        """Change."""
        log.append("write")
        return "write"

    a, b, c, d = (call("look", name=name) for name in "abcd")
    model = ScriptedModel(a + b + call("change") + c + d, say("Done."))
    await rig.run(model, tools=[look, change])
    assert log == ["b", "a", "write", "d", "c"]
    assert [m.text for m in model.requests[1].messages[2:]] == ["a", "b", "write", "c", "d"]


async def test_the_calls_of_one_step_share_the_window(rig):
    rig.put(dict.fromkeys("abcd", "x = 1.0e-3 * y + 20\n" * 5000))
    a, b, c, d = (call("read", path=name) for name in "abcd")
    ended = await rig.play(a + b + c + d, window=32_000)
    assert 30_000 < sum(len(e.message.text) for e in ended) < 40_000


@pytest.mark.parametrize("during", [call("ls"), say("Finished.")])
async def test_steering_reaches_the_model_at_its_next_step(rig, during):
    def steer(_):
        session.send(Steer("Use SI units."))
        return during

    model = ScriptedModel(steer, say("In SI."))
    async with rig.open(model) as session:
        assert (await session.run("Go.")).text == "In SI."
    assert model.requests[1].messages[-1].text == "Use SI units."


@pytest.mark.system
async def test_cancelling_stops_the_command_and_pairs_every_call(rig):
    slow = call("bash", command="echo begun; exec sleep 999") + call("write", path="f", content="x")
    model = ScriptedModel(slow, say("Again."))
    async with rig.open(model) as session:
        session.subscribe(lambda e: isinstance(e, events.ToolOutput) and session.send(Cancel()))
        assert (await session.run("Go.")).status == "cancelled"
        assert not rig.sleepers()
        assert (await session.run("Go on.")).text == "Again."
    assert [entry["outcome"] for entry in rig.entries("toolResult")] == ["interrupted"] * 2
    assert not (rig.project / "f").exists()


async def test_cancelling_a_reply_keeps_what_was_seen(rig):
    server = rig.serve(stream(delta(content="So far"), 999), says("Ok."))
    async with rig.open() as session:
        stop = session.subscribe(
            lambda e: isinstance(e, events.TextDelta) and session.send(Cancel())
        )
        await session.run("Go.")
        stop()
        await session.run("Go on.")
    assert server.last.messages[2] == {"role": "assistant", "content": "So far"}


@pytest.mark.system
async def test_a_callers_timeout_cancels_the_turn(rig):
    async with rig.open(ScriptedModel(call("bash", command="sleep 999"))) as session:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.run("Go."), 0.3)
    assert rig.entries("turnEnd")[0]["status"] == "cancelled"


async def test_one_turn_runs_at_a_time(rig):
    async def again(_):
        with pytest.raises(UsageError, match="A turn is running"):
            await session.run("Another.")
        return say("Ok.")

    async with rig.open(ScriptedModel(again)) as session:
        assert (await session.run("Go.")).text == "Ok."


async def test_several_hundred_useful_calls_finish(rig):
    rig.put({f"f{n}": f"{n}\n" * 500 for n in range(300)})
    steps = [step for n in range(300) for step in (call("read", path=f"f{n}"), call("ls"))]
    ended = await rig.play(*steps)
    assert [e.outcome for e in ended] == ["ok"] * 600
    assert not any("[quire]" in e.message.text for e in ended)


async def test_changing_results_are_not_a_loop(rig):
    ticks = count()

    @tool(effects=lambda _: [Reads()])
    def poll() -> int:
        """Poll."""
        return next(ticks)

    ended = await rig.play(*[call("poll")] * 20, tools=[poll])
    assert [e.message.text for e in ended] == [str(n) for n in range(20)]


@pytest.mark.parametrize(
    "repeats",
    [[call("ls")] * 4, [call("ls", limit=n) for n in (5, 6, 7, 8)]],
    ids=["same", "paging"],
)
async def test_repetition_is_warned_of_and_then_the_model_must_answer(rig, repeats):
    model = ScriptedModel(*repeats, say("Stuck."))
    outcome = await rig.run(model)
    told = [event.message.text for event in rig.seen(events.ToolEnded)]
    assert ["[quire]" in text for text in told] == [False, False, True, True]
    assert [request.may_call for request in model.requests] == [True] * 4 + [False]
    assert (outcome.status, outcome.text) == ("stopped", "Stuck.")


async def test_a_cycle_of_calls_is_stopped_even_if_the_model_never_answers(rig):
    outcome = await rig.run(ScriptedModel(*[call("ls"), call("read", path="gone")] * 50))
    # Six calls to the warning, two to the lock, and two that are refused.
    assert (outcome.status, outcome.requests) == ("stopped", 10)
    assert "kept repeating" in outcome.reason


async def test_a_warning_that_is_heeded_has_no_further_effect(rig):
    ended = await rig.play(
        call("ls") + call("ls") + call("ls") + call("ls"), call("ls", path="x"), call("ls")
    )
    assert ended[-1].message.text == "No entries."


def test_waiting_on_a_job_has_ten_times_the_room():
    guard, wait = LoopGuard(100), ToolCall("1", "bash", {"command": "sleep 60; squeue"})
    assert [guard.observe(wait, "PENDING", is_polling=True, failed=False) for _ in range(25)] == [
        None
    ] * 25


async def test_the_call_budget_can_be_set(rig):
    script = [calls("write", path=name, content="") for name in "abc"]
    server = rig.serve(*script, says("Out of calls."), guardrails={"turnToolCallBudget": 2})
    assert "turnToolCallBudget" in (await rig.run()).reason
    assert sorted(path.name for path in rig.project.iterdir()) == ["a", "b"]
    assert server.last.body["tool_choice"] == "none"
    assert server.last.body["tools"] == server.requests[0].body["tools"]


async def test_the_prompt_only_grows_across_turns_restarts_and_autonomy(rig):
    server = rig.serve(calls("ls"), says("1"), calls("ls"), says("2"))
    await rig.run()
    await rig.run(resume=True, autonomy="read-only")
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        assert after.messages[: len(before.messages)] == before.messages
        assert after.body["tools"] == before.body["tools"]
    assert "read-only" in server.requests[2].messages[-1]["content"]
    assert not rig.notices


@pytest.mark.parametrize(
    ("window", "tools", "most"),
    [
        (4_096, 6, 700),
        (8_192, 6, 700),
        (12_000, 8, 1_100),
        (16_384, 12, 1_400),
        (16_385, 16, 2_000),
        (1_000_000, 16, 2_000),
    ],
)
async def test_the_fixed_prompt_is_small(rig, window, tools, most):
    model = ScriptedModel(say("Ok."), window=window)
    await rig.run(model)
    prompt = model.requests[0].prompt
    long_path = len(str(rig.project)[40:]) // 3  # which is the test runner's doing
    assert prompt_tokens(prompt) - long_path <= most
    assert len(prompt.tools) == tools if window <= 16_384 else len(prompt.tools) >= tools
    assert "verify" in [tool.name for tool in prompt.tools]
    assert "Never loosen a tolerance" in prompt.system


async def test_a_change_of_model_is_announced(rig):
    await rig.play()
    await rig.play(resume=True, window=8_000)
    assert "must read the session again" in rig.notices
    assert len(rig.entries("prompt")) == 2


@pytest.mark.parametrize("moment", [events.TurnStarted, events.StepStarted, events.ToolStarted])
async def test_nothing_starts_after_a_cancel_and_the_prompt_is_kept(rig, moment):
    async with rig.open(ScriptedModel(call("write", path="f", content="x"))) as session:
        session.subscribe(lambda event: isinstance(event, moment) and session.send(Cancel()))
        assert (await session.run("KEPT")).status == "cancelled"
    assert not (rig.project / "f").exists()
    assert "KEPT" in rig.ledger.read_text()


@pytest.mark.system
async def test_a_silent_command_may_be_making_progress(rig):
    await rig.play(*[call("bash", command="echo x >> n")] * 12)
    assert rig.text("n") == "x\n" * 12


async def test_advice_to_send_a_scout_comes_once_and_does_not_reset_the_guard(rig):
    rig.put(dict.fromkeys("abcdefg", "x"))
    missing = [calls("read"), calls("read", path=7.5)]
    distinct = [calls("read", path=name) for name in "abcdef"]
    server = rig.serve(
        *missing, *distinct, *[calls("read", path="g") for _ in range(4)], says("Ok.")
    )
    await rig.run()
    results = server.last.results
    assert [at for at, text in enumerate(results, 1) if "wide survey" in text] == [9]
    assert "keeps giving the same result" in results[10]
    assert "the tools are locked" in results[11]
