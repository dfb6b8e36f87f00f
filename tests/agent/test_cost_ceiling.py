"""The cost ceiling, and the estimates that keep it when a server does not report usage."""

import json

import pytest
from support import anthropic_server, responses_server
from support.rig import json_lines
from support.server import Response, call_delta, calls, delta, refuses, says, stream, usage
from support.workers import asked_by_workers, serve_dispatcher, settlements, worker_receipts

from quire import Cancel, events

DOLLAR_A_THOUSAND = {"pricing": {"input": 1000, "output": 1000}}
OUTPUT_ONLY = {"pricing": {"input": 0, "output": 1000}}
WORDS = "word" * 1000
"""A text whose estimate is 1,000 tokens."""


def listing(number, *counts):
    made = call_delta("ls", json.dumps({"path": f"p{number}"}), index=0, id=f"call{number:05}")
    return stream(made, *counts, finish="tool_calls")


@pytest.mark.parametrize(
    "counts",
    [(), (usage(0, 0),), (usage(None, 9),), (usage(-9, 9),), (usage(0, 0, cost=0),)],
    ids=["none", "zeros", "output only", "negative", "no cost"],
)
async def test_the_ceiling_holds_on_an_estimate_that_is_signed_as_one(rig, counts):
    server = rig.serve(*(listing(n, *counts) for n in range(9)), target=DOLLAR_A_THOUSAND)
    outcome = await rig.run()
    assert (outcome.status, len(server.requests)) == ("stopped", 3)
    assert "(estimated, as the server did not report all usage), and its" in outcome.reason
    sent = sum(len(json.dumps(each.body)) for each in server.requests) / 4
    assert outcome.usage.input == pytest.approx(sent, rel=0.2)
    (receipt,) = rig.receipts
    assert receipt["costEstimated"]
    assert receipt["costUsd"] == pytest.approx(outcome.usage.cost_usd)
    assert (await rig.run(resume=rig.ledger.parent.name)).status == "stopped"
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("reply", "cost", "estimated"),
    [
        (stream(delta(content=WORDS), usage(100, 10)), 0.01, False),
        (stream(delta(content=WORDS), usage(100, 0)), 1, True),
        (stream(delta(content="1234567890" * 100)), 1, True),
        (stream(delta(reasoning_content=WORDS), delta(content="Fine")), 1.001, True),
        (stream(delta(content=WORDS), usage(0, 0, cost=0.25)), 0.25, False),
    ],
)
async def test_only_what_is_missing_is_estimated(rig, reply, cost, estimated):
    rig.serve(reply, target=OUTPUT_ONLY)
    used = (await rig.run()).usage
    assert (used.cost_usd, used.estimated) == (pytest.approx(cost), estimated)


@pytest.mark.parametrize("piece", [delta(content=WORDS * 3), call_delta("ls", WORDS * 3, index=0)])
async def test_cut_streams_are_paid_for_and_not_retried_past_the_ceiling(rig, piece):
    server = rig.serve(*[Response([piece, None])] * 4, target=OUTPUT_ONLY)
    outcome = await rig.run()
    assert (outcome.status, len(server.requests)) == ("stopped", 2)
    assert "$6.00 (estimated" in outcome.reason
    (receipt,) = rig.receipts
    assert (receipt["requests"], receipt["costUsd"], receipt["costEstimated"]) == (2, 6, True)


async def test_a_refusal_costs_nothing(rig):
    rig.serve(refuses(503, "busy"), says("Ok."), target=OUTPUT_ONLY)
    outcome = await rig.run()
    assert (outcome.requests, outcome.usage.cost_usd, outcome.usage.estimated) == (1, 0.01, False)


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
async def test_a_cancelled_reply_is_paid_for_once(rig, field):
    rig.serve(stream(delta(**{field: WORDS}), 999), target=OUTPUT_ONLY)
    arriving = events.TextDelta | events.ThinkingDelta
    async with rig.open() as session:
        session.subscribe(lambda e: isinstance(e, arriving) and session.send(Cancel()))
        outcome = await session.run("Go.")
    assert (outcome.status, outcome.usage.cost_usd) == ("cancelled", 1)
    (receipt,) = rig.receipts
    assert (receipt["requests"], receipt["costUsd"], receipt["costEstimated"]) == (1, 1, True)


async def test_the_other_wires_estimate_what_they_lack(rig):
    ending = [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]
    unmeasured = responses_server.responds(responses_server.message(WORDS), usage=None)
    servers = {
        "anthropic": anthropic_server.AnthropicServer(anthropic_server.reply(WORDS, then=ending)),
        "openai": responses_server.ResponsesServer(unmeasured),
    }
    rig.servers += servers.values()
    for runtime, server in servers.items():
        target = {"id": "lab", "runtime": runtime, "url": server.url, "defaultModel": "m"}
        rig.configure(targets=[target | OUTPUT_ONLY])
        used = (await rig.run()).usage
        assert (used.cost_usd, used.estimated) == (pytest.approx(1), True)


@pytest.mark.parametrize("summary", ["content", "reasoning_content"], ids=["used", "empty"])
async def test_a_summary_is_paid_for_whether_or_not_it_is_used(rig, monkeypatch, summary):
    rig.put({f"f{n}": f"{n} {WORDS}\n" * 3 for n in range(6)})
    reads = [calls("read", path=f"f{n}") for n in range(6)]
    target = OUTPUT_ONLY | {"capabilities": {"contextWindow": 65_536}}
    script = *reads, says("Ok."), stream(delta(**{summary: WORDS * 5}))
    server = rig.serve(*script, target=target)
    await rig.run()
    monkeypatch.setenv("QUIRE_FORCE_COMPACT", "1")
    outcome = await rig.run(resume=True)
    assert (outcome.status, len(server.requests)) == ("stopped", 8)
    assert "$5.07 (estimated" in outcome.reason
    assert (rig.receipts[-1]["costUsd"], rig.receipts[-1]["costEstimated"]) == (5, True)


@pytest.mark.system
async def test_a_worker_stops_at_its_share_on_an_estimate(rig):
    main = [calls("dispatch", task="ONE", max_cost_usd=0.5)]
    script = {"": [listing(n) for n in range(9)]}
    server = serve_dispatcher(rig, main, script, target=DOLLAR_A_THOUSAND)
    async with rig.open() as session:
        await session.run("Go.")
        assert session.services.journal.spent.estimated
    assert [end["code"] for end in settlements(rig)] == ["budget_exhausted"]
    assert len(asked_by_workers(server)) == 1
    assert worker_receipts(rig)[0]["costEstimated"]


async def test_a_model_without_prices_gets_no_estimate(rig):
    rig.serve(stream(delta(content=WORDS)))
    used = (await rig.run()).usage
    assert (used.output, used.cost_usd, used.estimated) == (0, None, False)


@pytest.mark.system
def test_every_report_of_a_cost_says_that_it_is_an_estimate(rig):
    rig.serve(stream(delta(content=WORDS)), target=OUTPUT_ONLY)
    ending = json_lines(rig.quire("run", "--json", "Go.").stdout)[-1]
    assert ending["usage"].items() >= {"costUsd": 1, "estimated": True, "measured": False}.items()
    for command in ("usage report", "receipt list", f"receipt show {ending['runId']}"):
        assert "$1.00 (estimated)" in rig.quire(*command.split()).stdout
    facts = json_lines(rig.quire("usage", "report", "--json").stdout)
    assert [each["estimatedCalls"] for each in facts if each.get("estimated")] == [1, 1]
