"""Damaged input for each parser that Quire wrote. It gives a result or a `QuireError`.

A case is a function of its seed. `QUIRE_TEST_FUZZ_ROUNDS` sets how many are tried.
"""

import json
import os
import random
from contextlib import asynccontextmanager, closing, suppress

import pytest
from support.agent_logs import LOGS
from support.folders import FIXTURES
from support.routes import opened
from support.server import call_delta, delta, usage
from support.text_calls import BITS, FORMS, through

from quire.admin.imports import import_session
from quire.agent.journal import Journal
from quire.core.errors import QuireError
from quire.core.messages import Text, UserMessage
from quire.core.model import ModelInfo, Prompt, Request
from quire.core.records import to_json
from quire.core.version import VERSION
from quire.core.work import Attestation
from quire.dispatch import protocol
from quire.dispatch.board import FindingPost
from quire.dispatch.connection import WorkerConnection
from quire.evals.replay.simulation import replay
from quire.ledger.entries import MessageEntry, Unrecognised
from quire.ledger.logs import read_log
from quire.ledger.overview import build_overview
from quire.ledger.reader import LedgerReader, parse_entry
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger
from quire.models.http.direct import DirectClient
from quire.models.http.exchange import HttpResponse
from quire.models.route import Route
from quire.models.runtimes import RUNTIMES
from quire.reports.export import render_session
from quire.settings.paths import Paths
from quire.settings.schema import Pricing, SandboxSettings, Settings
from quire.tools.read import read

ROUNDS = int(os.environ.get("QUIRE_TEST_FUZZ_ROUNDS", "100"))
LEDGER = (FIXTURES / "ledger-v1.jsonl").read_bytes()
RECORDS = [json.loads(line) for line in LEDGER.splitlines()]

HUGE = "9" * 400
JUNK = [
    *("null", "true", "0", "-1", "1.5", '""', '"x"', '"7"', "[]", "[1]", "[null]", "[[]]", "{}"),
    *("[{}]", '{"type": "text"}', '[{"type": "text", "text": 1}]', '"\\ud800"', '"a\\u0000b"'),
    *("NaN", "-Infinity", "1e308", "1e999", '"nan"', str(2**64), HUGE, "9" * 5_000),
    *("[" * depth + "]" * depth for depth in (300, 900, 10_000)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (300, 900)),
]
HOLE = "@hole@"


def holed(value):
    """Yield a copy for each position in a JSON value, with a hole there."""
    yield HOLE
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            for inner in holed(value[key]):
                copy = value.copy()
                copy[key] = inner
                yield copy


def filled(record, junk):
    return json.dumps(record).replace(f'"{HOLE}"', junk).encode()


def damaged(records, dice):
    """Return lines of JSON, with one or two faults among them."""
    lines = [json.dumps(record).encode() for record in records]
    for at in dice.choices(range(len(lines)), k=dice.randint(1, 2)):
        line = lines[at]
        cut = dice.randint(0, len(line))
        match dice.randrange(12):
            case 0:
                lines[at] = line[:cut]
            case 1:
                lines[at] = line[:cut] + dice.choice([b"\0", b"\xff", b"\n", b"\r"]) + line[cut:]
            case 2:
                lines[at] = dice.choice(lines)
            case _:
                lines[at] = filled(dice.choice(list(holed(records[at]))), dice.choice(JUNK))
    return lines


def pieces_of(whole, dice):
    cuts = sorted(dice.choices(range(len(whole) + 1), k=dice.randrange(8)))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]


def seeds():
    for seed in range(ROUNDS):
        print("seed", seed)
        yield random.Random(seed)


def assert_storable(message):
    assert not isinstance(parse_entry(to_json(MessageEntry(message, id="a"))), Unrecognised)


def block(index, start, change):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield {"type": "content_block_delta", "index": index, "delta": change}


ARGUMENTS = {"path": "é.txt", "limit": 1}
COUNTS = {"input_tokens": 9, "output_tokens": 2}
ERROR = {"error": {"message": "Try again in 1s.", "code": 429}}
CALL = {"type": "function_call", "call_id": "a", "name": "read", "arguments": json.dumps(ARGUMENTS)}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"text": "Hm"}], "encrypted_content": "x"},
    {"type": "message", "phase": "commentary", "content": [{"text": "é"}]},
    CALL,
]
STREAMS = {
    "openai-compat": [
        delta(reasoning="Hm", reasoning_details=[{"type": "t", "index": 0, "text": "Hm"}]),
        delta(content=[{"text": "é", "thinking": [{"text": "Hm"}]}]),
        call_delta("read", json.dumps(ARGUMENTS), id="a", index=0, extra_content={"k": "v"}),
        call_delta("read", ARGUMENTS, id="b", index=1),
        delta("tool_calls"),
        usage(9, 2, total_tokens=12, cost=0.1, prompt_tokens_details={"cached_tokens": 1}),
    ],
    "ollama-native": [
        {"message": {"content": "é", "thinking": "Hm"}, "done": False},
        {
            "message": {"tool_calls": [{"function": {"name": "read", "arguments": ARGUMENTS}}]},
            "done": False,
        },
        {"message": {}, "done": True, "done_reason": "stop", "prompt_eval_count": 9},
    ],
    "anthropic-compat": [
        {"type": "message_start", "message": {"usage": COUNTS}},
        *block(0, {"type": "thinking"}, {"thinking": "Hm", "signature": "x"}),
        *block(1, {"type": "text", "text": ""}, {"text": "é"}),
        *block(2, {"type": "tool_use", "id": "a", "name": "read", "input": ARGUMENTS}, {}),
        *block(3, {"type": "tool_use", "id": "b", "name": "read"}, {"partial_json": "{}"}),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": COUNTS},
    ],
    "openai": [
        {"type": "response.reasoning_text.delta", "delta": "Hm"},
        {"type": "response.output_text.delta", "delta": "é"},
        {"type": "response.output_item.added", "item": CALL},
        *({"type": "response.output_item.done", "item": item} for item in ITEMS),
        {"type": "response.completed", "response": {"output": ITEMS, "usage": COUNTS}},
    ],
}


def framed(runtime, records, lines):
    if runtime == "ollama-native":
        return b"\n".join(lines)
    names = (f"event: {r['type']}\n".encode() if "type" in r else b"" for r in records)
    return b"".join(b"%bdata: %b\n\n" % pair for pair in zip(names, lines, strict=True))


@pytest.fixture
def ask(rig, monkeypatch):
    """Have a wire read some pieces as a reply, and then write that reply into a request."""
    url = rig.serve().url

    async def ask(runtime, pieces, status=200):
        async def body():
            for piece in pieces:
                yield piece

        @asynccontextmanager
        async def answer(*_):
            kind = "application/x-ndjson" if runtime == "ollama-native" else "text/event-stream"
            yield HttpResponse(status, {"content-type": kind}, body())

        monkeypatch.setattr(DirectClient, "request", answer)
        info = ModelInfo("lab", "m", 32_000, 1_000)
        route = Route(info, RUNTIMES[runtime], url, pricing=Pricing(input=1.0, output=2.0))
        said = [UserMessage((Text("Go."),))]
        async with opened(route) as model:
            for _ in range(2):
                request = Request(Prompt("s", (read.spec,)), tuple(said), 100, rig.root)
                said.append(await model.reply(request, to_json))
                assert_storable(said[-1])
        return said[-1]

    return ask


async def try_stream(ask, runtime, dice):
    records, status = STREAMS[runtime], 200
    if dice.randrange(8) == 0:
        records, status = [{"type": "error", **ERROR}], dice.choice([200, 400, 429, 500])
    lines = damaged(records, dice)
    whole = framed(runtime, records, lines) if status == 200 else lines[0]
    with suppress(QuireError):
        await ask(runtime, pieces_of(whole, dice), status)


@pytest.mark.parametrize("runtime", STREAMS)
async def test_a_stream_may_be_divided_at_every_byte(ask, runtime):
    records = STREAMS[runtime]
    lines = [json.dumps(record, ensure_ascii=False).encode() for record in records]
    reply = await ask(runtime, [bytes([byte]) for byte in framed(runtime, records, lines)])
    assert (reply.text, reply.calls[0].arguments) == ("é", ARGUMENTS)


@pytest.mark.parametrize("runtime", STREAMS)
async def test_a_damaged_stream(ask, runtime):
    for dice in seeds():
        await try_stream(ask, runtime, dice)


def try_text(dice):
    text = dice.choice(list(FORMS.values()))
    for _ in range(dice.randint(1, 3)):
        junk = dice.choice(dice.choice([JUNK, [*BITS, "\0", "\ud800", "\\"]]))
        cut = dice.randint(0, len(text))
        word = dice.choice(["1", '"a.txt"', "a.txt", '"read"', '"path"', text[cut : cut + 3]])
        text = text.replace(word, junk, 1) if dice.randrange(6) else text[:cut]
    reply, _ = through(pieces_of(text, dice))
    assert_storable(reply)


def test_a_damaged_call_in_text():
    for dice in seeds():
        try_text(dice)


def use_ledger(path):
    with closing(Ledger(path)) as ledger:
        Journal(ledger, to_json).close_interrupted_calls()
    reader = LedgerReader(path)
    to_json(build_overview(reader))
    paths = Paths(*(path.parent / name for name in Paths.__struct_fields__))
    for form in ("md", "html"):
        render_session(reader, paths, form)


def try_ledger(folder, dice):
    (path := folder / "current.jsonl").write_bytes(b"\n".join(damaged(RECORDS, dice)))
    with suppress(QuireError):
        use_ledger(path)


def test_a_damaged_ledger(tmp_path):
    for dice in seeds():
        try_ledger(tmp_path, dice)


def try_worker(dice):
    opening = protocol.Probe(protocol.VERSION, "/p", SandboxSettings(), ("a",), {"lab": "u"})
    digest = protocol.digest_of(protocol.encode_frame(opening))
    frames = [
        protocol.Announce(Attestation(1, 2, 2, "host", digest, quire_version=VERSION), 1.0),
        *(protocol.Heartbeat(2.0), protocol.Post(FindingPost("x")), protocol.CannotStart("No.")),
        *(protocol.ReplyDelta("é"), protocol.Printed(b"x"), protocol.Exited(0), opening),
        *(protocol.Renew(3.0), protocol.Decision("a", allow=True)),
    ]
    records = [json.loads(protocol.encode_frame(frame)) for frame in frames]
    records += ({"type": "Recorded", "entry": entry} for entry in dice.sample(RECORDS[1:], 4))
    whole = b"\n".join(damaged(records, dice)) + b"\n"
    link = WorkerConnection(opening, to_json, None)
    lanes = [
        protocol.FrameReader(protocol.Control, link._on_control, link.stderr),
        protocol.FrameReader(protocol.Output, link._on_output),
        protocol.FrameReader(protocol.Opening | protocol.Order, to_json),
    ]
    for piece in pieces_of(whole, dice):
        for lane in lanes:
            lane(piece)
    assert len(link.stderr_tail) < 500


def test_damaged_frames_of_a_worker():
    for dice in seeds():
        try_worker(dice)


def use_log(folder, lines):
    """What can be read at all can be replayed, and becomes a session that opens whole."""
    (path := folder / "log").write_bytes(b"\n".join(lines))
    trace = read_log(path)
    replay([trace], [2_000], ["adaptive-v1"], Settings(), 0)
    name = import_session(SessionStore(folder / "sessions"), trace, folder)
    (made,) = folder.glob(f"sessions/*/{name}/current.jsonl")
    assert not any(isinstance(entry, Unrecognised) for entry in LedgerReader(made).branch())
    use_ledger(made)


def try_log(folder, dice):
    with suppress(QuireError):
        use_log(folder, damaged(dice.choice([*LOGS.values(), RECORDS]), dice))


def test_a_damaged_log_of_any_agent(tmp_path):
    for dice in seeds():
        try_log(tmp_path, dice)


@pytest.mark.parametrize(
    ("runtime", "record", "junk"),
    [
        ("openai-compat", delta(content=[{"thinking": HOLE}]), "[" * 700 + "]" * 700),
        ("openai-compat", usage(9, 2, cost=HOLE), HUGE),
        ("openai-compat", usage(HOLE, 2), HUGE),
        ("ollama-native", {"message": {}, "done": True, "eval_count": HOLE}, HUGE),
        (
            "anthropic-compat",
            {"type": "message_delta", "delta": {}, "usage": {"input_tokens": HOLE}},
            HUGE,
        ),
        (
            "openai",
            {"type": "response.completed", "response": {"usage": {"input_tokens": HOLE}}},
            HUGE,
        ),
    ],
    ids=["nested thinking", "cost", "chat", "ollama", "anthropic", "responses"],
)
async def test_an_absurd_last_piece_of_a_stream(ask, runtime, record, junk):
    records = [*STREAMS[runtime], record]
    with suppress(QuireError):
        await ask(runtime, [framed(runtime, records, [filled(each, junk) for each in records])])


@pytest.mark.parametrize("key", ["durationMs", "window", "input"])
def test_an_absurd_number_in_a_ledger(tmp_path, key):
    start = f'"{key}":'.encode()
    (path := tmp_path / "current.jsonl").write_bytes(LEDGER.replace(start, start + HUGE.encode()))
    use_ledger(path)
