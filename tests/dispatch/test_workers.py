"""One worker, in a real process: its bounds, its route and every way that it can end."""

import asyncio
import json
import signal

import pytest
from support.rig import answering, json_lines, need, wait_for
from support.server import calls, refuses, says, stream
from support.workers import (
    asked_by_workers,
    makes,
    report,
    serve_dispatcher,
    settlements,
    told,
    tools_of,
    worker_processes,
)

from quire import events
from quire.dispatch import channel, connection, protocol

pytestmark = pytest.mark.system

SLEEP = calls("bash", command="sleep 600")


def run_as(rig, agent, *flags, expect=0):
    return rig.quire("run", "--agent", agent, *flags, "Go.", expect=expect)


def recipe(rig, keys):
    rig.put({".quire/agents/own.md": f"---\ndescription: d\n{keys}\n---\nYou are OWN.\n"})


def test_a_worker_has_the_sandbox_undo_and_a_signed_receipt(rig):
    need("make", "bwrap")
    rig.commit({"Makefile": "test:\n\ttest -e a\n"})
    server = rig.serve(makes("a")[0], calls("bash", command="make test"), report("a"))
    done = run_as(rig, "coder")
    (receipt,), (end,) = rig.receipts, settlements(rig)
    assert json.loads(done.stdout)["mutatedPaths"] == ["a"]
    assert [end[key] for key in ("outcome", "conformance", "quality")] == [
        "succeeded",
        "pass",
        "pass",
    ]
    assert end["attestation"]["tools"] == tools_of(server.last)
    assert end["attestation"]["pid"] != receipt["identity"]["pid"]
    assert (receipt["task"], receipt["sandbox"]["calls"]) == ("Go.", {"bubblewrap": 1})
    rig.quire("receipt", "verify", receipt["runId"])
    rig.quire("undo")
    assert not (rig.project / "a").exists()
    assert "no sessions" in rig.quire("session", "list").stdout


def test_the_budget_keeps_a_reserve_and_then_a_round_for_the_answer(rig):
    rig.put({"a": "alpha\n"})
    recipe(rig, "budget: {toolCalls: 3, readReserve: 2}")
    server = rig.serve(
        calls("ls"), calls("grep", pattern="a"), calls("read", path="a"), says("So.")
    )
    assert run_as(rig, "own").stdout == "So.\n"
    assert "You are OWN." in server.last.messages[0]["content"]
    assert ["may only read" in each for each in server.last.results] == [False, True, False]
    assert server.last.body["tool_choice"] == "none"


def test_without_synthesis_the_lower_cap_ends_the_run(rig):
    recipe(rig, "budget: {toolCalls: 9, synthesis: false}")
    server = rig.serve(calls("ls"), guardrails={"workerToolCallCap": 1})
    assert "worker_tool_call_cap_exhausted" in run_as(rig, "own", expect=1).stderr
    assert len(server.requests) == 1


@pytest.mark.parametrize("mends", [True, False])
def test_an_answer_gets_two_rounds_of_repair_without_tools(rig, mends):
    server = rig.serve(says("All done."), report("invented"), report() if mends else says("No."))
    run_as(rig, "coder", expect=not mends)
    assert "invented was never written" in told(server.last)
    assert [r.body.get("tool_choice") == "none" for r in server.requests] == [False, True, True]
    assert [end["code"] for end in settlements(rig)] == [
        None if mends else "result_contract_exhausted"
    ]


def test_an_architect_owes_a_plan(rig):
    rig.serve(calls("artifact", kind="plan", content="Steps."))
    run_as(rig, "architect")
    assert rig.text(".quire/artifacts/PLAN.md") == "Steps.\n"


def test_a_failure_is_retried_with_its_lineage_unless_files_may_have_changed(rig):
    rig.serve(
        refuses(400, "odd"),
        refuses(400, "odd"),
        makes("a")[0],
        refuses(400, "odd"),
        workers={"maxRetries": 5},
    )
    lines = json_lines(run_as(rig, "coder", "--json", expect=1).stdout)
    lineages, ids = [r["lineage"] for r in rig.receipts], [r["runId"] for r in rig.receipts]
    assert [(each["attempt"], each["previousRunId"]) for each in lineages] == list(
        enumerate([None, *ids[:2]])
    )
    assert [line["runId"] for line in lines if line["state"] == "failed"] == ids


def test_a_worker_that_cannot_start_says_why_once(rig):
    rig.serve(target={"auth": {"apiKeyEnvVar": "LAB_KEY"}})
    assert "LAB_KEY. Set it" in run_as(rig, "coder", expect=2).stderr
    assert [end["outcome"] for end in settlements(rig)] == ["spawn_failed"]


def test_a_given_key_reaches_the_worker_and_no_file(rig):
    server = rig.serve(report())
    rig.quire("--api-key", "made-up-4711", "run", "--agent", "coder", "Go.")
    assert server.last.headers["Authorization"] == "Bearer made-up-4711"
    assert not [p for p in rig.home.rglob("*") if p.is_file() and b"made-up" in p.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "model", "warned"),
    [
        ([], "bound", False),
        (["--agent-profile", "other"], "other", False),
        (["--agent-profile", "gone"], "bound", True),
        (["--target", "lab"], "m", False),
        (["--require", "vision"], "seeing", True),
    ],
)
def test_the_route_comes_from_pins_profiles_and_bindings(rig, flags, model, warned):
    server = rig.serve(report())
    lab = {"id": "lab", "runtime": "openai-compat", "url": server.url, "defaultModel": "m"}
    profiles = {name: {"target": "lab", "model": name} for name in ("bound", "other")}
    profiles["seeing"] = {"target": "eyes", "model": "seeing"}
    rig.configure(
        targets=[lab, lab | {"id": "eyes", "capabilities": {"vision": True}}],
        workers={"profiles": profiles, "agentBindings": {"coder": "bound"}},
    )
    assert ("uses" in run_as(rig, "coder", *flags).stderr) == warned
    assert server.last.body["model"] == model


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--agent", "codr"], "Did you mean `coder`"),
        (["--agent", "scout"], "Only the model"),
        (["--agent", "coder", "--target", "lab", "--require", "vision"], "No route will do"),
        (["--agent", "coder", "--continue"], "does not go with --agent"),
        (["--require", "tools"], "needs --agent"),
    ],
)
def test_a_slip_starts_nothing(rig, words, said):
    rig.serve()
    assert said in rig.quire("run", *words, "Go.", expect=2).stderr
    assert not rig.receipts


async def test_a_worker_has_no_more_authority_than_its_parent(rig):
    rig.put({"src/kept": "x"})
    tries = [calls("write", path=p, content="y") for p in ("top", "src/kept", "src/new")]
    script = [*tries, calls("bash", command="touch run"), report("src/new")]
    server = serve_dispatcher(rig, [calls("dispatch", task="TRY")], {"TRY": script})
    async with rig.open(autonomy="auto-edit", write_roots=["src"]) as session:
        session.protect("src/kept")
        await session.run("Go.")
    results = asked_by_workers(server)[-1].results
    assert [each.startswith("Denied") for each in results] == [True, True, False, True]
    assert "dispatch" not in tools_of(asked_by_workers(server)[-1])


@pytest.mark.parametrize(
    ("workers", "answer", "outcome", "ran"),
    [
        ({"onPermission": "fail"}, True, "denied_by_policy", False),
        ({"onPermission": "escalate"}, True, "succeeded", True),
        ({"onPermission": "escalate"}, False, "succeeded", False),
        (
            {"onPermission": "escalate", "escalation": {"timeoutMs": 50, "fallback": "fail"}},
            None,
            "denied_by_policy",
            False,
        ),
    ],
)
async def test_a_call_that_needs_approval(rig, workers, answer, outcome, ran):
    script = {"TRY": [calls("bash", command="touch ran", hosts=["example.org"]), report()]}
    serve_dispatcher(rig, [calls("dispatch", task="TRY")], script, workers=workers)
    async with rig.open(autonomy="auto-edit", attended=True) as session:
        if answer is not None:
            answering(session, allow=answer)
        await session.run("Go.")
    assert [end["outcome"] for end in settlements(rig)] == [outcome]
    assert (rig.project / "ran").exists() == ran
    assert all("worker coder" in each.asked_by for each in rig.seen(events.ApprovalRequested))


@pytest.mark.parametrize("victim", ["worker", "orchestrator", "signal"])
def test_a_kill_leaves_no_process_and_no_run_without_a_receipt(rig, victim):
    serve_dispatcher(rig, [calls("dispatch", task="SLEEP")], {"SLEEP": [SLEEP]})
    with rig.start("run", "Go.") as process:
        wait_for(rig.sleepers)
        if victim == "worker":
            worker_processes(rig)[0].kill()
        else:
            process.send_signal(signal.SIGKILL if victim == "orchestrator" else signal.SIGTERM)
        process.communicate()
    wait_for(lambda: not (rig.sleepers() or worker_processes(rig)))
    rig.quire("receipt", "list")
    expected = {"worker": ["completed", "failed"], "orchestrator": ["interrupted"] * 2}
    assert [r["outcome"] for r in rig.receipts] == expected.get(victim, ["cancelled"] * 2)


async def test_a_silent_worker_is_killed_and_a_slow_one_times_out(rig, monkeypatch):
    def freeze(_):
        worker_processes(rig)[0].suspend()
        return stream(999)

    monkeypatch.setattr(connection, "STALL_SECONDS", 3)
    main = [calls("dispatch", task="FREEZE"), calls("dispatch", task="SLOW", timeout_ms=300)]
    serve_dispatcher(
        rig, main, {"FREEZE": [freeze], "SLOW": [stream(999)]}, workers={"maxRetries": 0}
    )
    await rig.run()
    assert [end["outcome"] for end in settlements(rig)] == ["stalled", "timed_out"]
    assert not worker_processes(rig)


async def test_a_worker_that_attests_otherwise_never_reaches_the_model(rig, monkeypatch):
    monkeypatch.setattr(protocol, "digest_of", lambda _: "another")
    server = serve_dispatcher(rig, [calls("dispatch", task="X")])
    await rig.run()
    assert {end["detail"] for end in settlements(rig)} == {"the worker attested another spec"}
    assert not asked_by_workers(server)


async def test_a_worker_exits_when_its_input_closes(rig, monkeypatch):
    async def feed(self):
        for _ in ("spec", "admission"):
            yield await self._lines.get()
        await asyncio.to_thread(wait_for, rig.sleepers)

    monkeypatch.setattr(channel.ProcessChannel, "_feed", feed)
    serve_dispatcher(rig, [calls("dispatch", task="SLEEP")], {"SLEEP": [SLEEP]})
    await rig.run()
    assert "ended early (exit 0)" in settlements(rig)[0]["detail"]
    assert not rig.sleepers()


@pytest.mark.parametrize("first", [makes("a")[0], calls("bash", command="true")])
def test_a_change_that_was_not_made_fails_the_contract(rig, first):
    rig.put({"a": "unread"})
    named = "a" if "write" in str(first) else "invented"
    rig.serve(first, *[report(named)] * 3, autonomy="full-auto")
    assert "result_contract_exhausted" in run_as(rig, "coder", expect=1).stderr
