"""The OpenAI-compatible wire, against the ways in which real servers bend it."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import PNG
from support.server import Response, call_delta, calls, delta, refuses, says, stream, usage

from quire import events
from quire.core.messages import Usage
from quire.models.chat.reply import ThinkTagSplitter

A, B = '{"path": "a"}', '{"path": "b"}'
TWO_READS = {
    "no index": [
        *(call_delta("read", A[:5], id="x"), call_delta(None, A[5:])),
        *(call_delta("read", B[:5], id="y"), call_delta(None, B[5:])),
    ],
    "every index 0": [
        *(call_delta("read", "", id="x", index=0), call_delta(None, A, index=0)),
        *(call_delta("read", "", id="y", index=0), call_delta(None, B, index=0)),
    ],
    "interleaved": [
        *(call_delta("read", A[:5], id="x", index=0), call_delta("read", B[:5], id="y", index=1)),
        *(call_delta(None, A[5:], index=0), call_delta(None, B[5:], index=1)),
    ],
    "id and name repeated": [
        *(call_delta("read", A[:5], id="x", index=0), call_delta("read", A[5:], id="x", index=0)),
        call_delta("read", B, id="y", index=1),
    ],
    "no id or index": [call_delta("read", A), call_delta("read", B)],
    "no id, name first": [
        call_delta("read"),
        call_delta(None, A),
        call_delta("read"),
        call_delta(None, B),
    ],
    "one id for both": [
        call_delta("read", A, id="x", index=0),
        call_delta("read", B, id="x", index=1),
    ],
    "objects": [
        call_delta("read", {"path": "a"}, id="x"),
        call_delta("read", {"path": "b"}, id="y"),
    ],
    "encoded twice": [call_delta("read", json.dumps(A), id="x"), call_delta("read", B, id="y")],
}


@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
@pytest.mark.parametrize("form", TWO_READS)
async def test_calls_are_assembled_run_and_sent_back_as_text(rig, form, finish):
    rig.put({"a": "AAA", "b": "BBB"})
    server = rig.serve(stream(*TWO_READS[form], finish=finish), says("Ok."))
    assert (await rig.run()).text == "Ok."
    sent = server.last.messages[2]["tool_calls"]
    assert [c["function"]["arguments"] for c in sent] == ['{"path":"a"}', '{"path":"b"}']
    assert server.last.results == ["AAA", "BBB"]


async def test_a_made_up_id_is_nine_letters_or_digits(rig):
    server = rig.serve(stream(call_delta("ls", "")), says("Ok."))
    await rig.run()
    assert re.fullmatch("[a-zA-Z0-9]{9}", server.last.messages[2]["tool_calls"][0]["id"])


async def test_arguments_are_converted_by_the_schema(rig):
    change = {"oldText": 1, "newText": "2"}
    rig.serve(
        calls("write", path="c.json", content={"n": 1}),
        calls("edit", path="c.json", edits=json.dumps([change])),
        calls("edit", path="c.json", edits={"oldText": "n", "newText": "m"}),
        calls("read", path="c.json", offset="2", limit=1.0, tail=None),
        says("Ok."),
    )
    await rig.run()
    assert json.loads(rig.text("c.json")) == {"m": 2}
    assert rig.seen(events.ToolEnded)[-1].message.text.startswith('  "m": 2\n')


WHOLE = call_delta("write", '{"path": "one", "content": "x"}', id="x", index=0)
HALF = call_delta("write", '{"path": "two", "content": "HALF', id="y", index=1)


@pytest.mark.parametrize(
    "reply",
    [
        stream(WHOLE, HALF, finish="length"),
        stream(WHOLE, HALF, finish="tool_calls"),
        stream(WHOLE, finish="length"),
        stream(call_delta("write", "[" * 100_000, id="x")),
        refuses(500, "Failed to parse tool call arguments as JSON: missing closing quote"),
        Response([WHOLE, {"error": "error parsing tool call: unexpected end of JSON input"}]),
    ],
)
async def test_a_cut_off_reply_runs_nothing_and_is_not_replayed(rig, reply):
    server = rig.serve(reply, says("Ok."))
    assert (await rig.run()).text == "Ok."
    assert not list(rig.project.iterdir())
    assert "HALF" not in json.dumps(server.last.body)
    assert "in several pieces" in server.last.messages[-1]["content"]


async def test_an_answer_that_was_cut_off_is_continued(rig):
    rig.serve(stream(delta(content="One, "), finish="length"), says("two."))
    assert (await rig.run()).text == "One, two."


async def test_replies_that_stay_unusable_stop_the_turn(rig):
    rig.serve(stream(), stream(HALF), stream(delta(reasoning="hm"), finish="length"), says("No."))
    outcome = await rig.run()
    assert (outcome.status, outcome.requests) == ("stopped", 3)


async def test_comments_and_empty_events_are_passed_over_and_usage_is_kept(rig):
    counts = usage(100, 7, prompt_tokens_details={"cached_tokens": 60})
    parts = [
        ": ping\n\n",
        "data:\n\n",
        {"choices": []},
        {"choices": None},
        delta(content="a\u2028b"),
    ]
    pricing = {"input": 10, "output": 100, "cacheRead": 1}
    server = rig.serve(Response([*parts, delta("stop"), counts]), target={"pricing": pricing})
    outcome = await rig.run()
    assert (outcome.text, outcome.usage) == ("a\u2028b", Usage(40, 7, 60, cost_usd=0.00116))
    assert server.last.body["stream_options"] == {"include_usage": True}


async def test_a_server_that_does_not_stream(rig):
    body = json.dumps({"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]})
    rig.serve(Response([body], headers={"Content-Type": "application/json"}))
    assert (await rig.run()).text == "Whole."


@pytest.mark.parametrize(
    "broken",
    [
        Response([WHOLE]),
        Response([WHOLE, "data: [DONE]\n\n"]),
        Response([WHOLE, None]),
        Response([WHOLE, 'data: {"choices": [{"del\n\n']),
        stream(WHOLE, {"error": {"message": "out of memory"}}),
        stream(WHOLE, 'event: error\ndata: {"message": "crashed"}\n\n'),
        stream(WHOLE, finish="error"),
        Response(['{"error": "busy"}'], headers={"Content-Type": "application/json"}),
    ],
)
async def test_a_broken_stream_is_never_a_success(rig, broken):
    server = rig.serve(*[broken] * 5)
    assert (await rig.run()).status == "failed"
    assert len(server.requests) == 4
    assert not list(rig.project.iterdir())


async def test_text_from_a_failed_attempt_is_retracted(rig):
    rig.serve(Response([delta(content="Wro")]), says("Right."))
    assert (await rig.run()).text == "Right."
    assert rig.seen(events.TextDelta | events.Retracted) == [
        *(events.TextDelta("Wro"), events.Retracted(), events.TextDelta("Right."))
    ]


@pytest.mark.parametrize(
    "parts",
    [
        [delta(reasoning_content="Hm."), delta(content="Yes.")],
        [delta(reasoning="Hm."), delta(content="Yes.")],
        [delta(content=piece) for piece in ("<thi", "nk>Hm.</t", "hink>\n", "\nYes.")],
        [delta(content=piece) for piece in ("Hm", ".</think", ">\n\nYes.")],
    ],
)
async def test_reasoning_is_kept_apart_from_the_answer(rig, parts):
    rig.serve(stream(*parts))
    assert (await rig.run()).text == "Yes."
    assert "".join(event.text for event in rig.seen(events.ThinkingDelta)) == "Hm."


@given(
    st.sampled_from(
        [
            ("<think>a < b</think>\n\nc </think>", "a < b", "c </think>"),
            (" <think>unfinished</th", "unfinished</th", ""),
            ("so\n</think>\nanswer", "so\n", "answer"),
            ("Strip `</think>` first.", "", "Strip `</think>` first."),
            ("Use <think>x</think> tags.", "", "Use <think>x</think> tags."),
            ("All before </think> goes.", "", "All before </think> goes."),
            ("<table><th", "", "<table><th"),
        ]
    ),
    st.sets(st.integers(1, 35)),
)
def test_think_tags_are_found_wherever_the_chunks_divide(case, cuts):
    content, thinking, answer = case
    shown = []
    tags = ThinkTagSplitter(lambda d: shown.clear() if d == events.Retracted() else shown.append(d))
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        tags.feed(content[start:end])
    tags.finish()
    assert (tags.thinking, tags.answer) == (thinking, answer)
    assert "".join(d.text for d in shown if isinstance(d, events.TextDelta)) == answer


SIGNATURE = {"google": {"thought_signature": "c2ln"}}
DETAIL = {"type": "reasoning.text", "index": 0}


@pytest.mark.parametrize(
    ("thought", "replayed"),
    [
        ([delta(reasoning_content="Hm.")], {"reasoning_content": "Hm."}),
        ([delta(reasoning="Hm.")], {"reasoning": "Hm."}),
        ([delta(content="<think>Hm.</think>")], {}),
        (
            [
                delta(reasoning="H", reasoning_details=[DETAIL | {"text": "H"}]),
                delta(
                    reasoning="m.", reasoning_details=[DETAIL | {"text": "m.", "signature": "s"}]
                ),
            ],
            {"reasoning_details": [DETAIL | {"text": "Hm.", "signature": "s"}]},
        ),
    ],
)
async def test_reasoning_and_signatures_go_back_only_to_their_model(rig, thought, replayed):
    signed = call_delta("ls", "{}", id="x", extra_content=SIGNATURE)
    server = rig.serve(stream(*thought, signed), says("1"), says("2"), says("3"))
    await rig.run()
    await rig.run(resume=True)
    await rig.run("another-model", resume=True)
    live, resumed, foreign = (request.messages[2] for request in server.requests[1:])
    call = {"id": "x", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    plain = {"role": "assistant", "content": "", "tool_calls": [call]}
    assert (
        live == resumed == plain | replayed | {"tool_calls": [call | {"extra_content": SIGNATURE}]}
    )
    assert foreign == plain


async def test_neighbouring_user_turns_become_one(rig):
    server = rig.serve(refuses(400, "no"), says("Ok."))
    await rig.run(text="First.")
    await rig.run(text="Second.", resume=True)
    assert server.last.messages[1:] == [{"role": "user", "content": "First.\n\nSecond."}]


async def test_lone_surrogates_are_cleaned_and_split_pairs_are_joined(rig):
    halves = [delta(content="\ud83d"), delta(content="\ude00 \ud83d")]
    server = rig.serve(
        stream(*halves, call_delta("ls", '{"path": "\\udead"}', id="x")), says("Ok.")
    )
    assert (await rig.run(text="Task \udcff")).status == "completed"
    _, user, assistant, _ = server.last.messages
    assert (user["content"], assistant["content"]) == ("Task \ufffd", "😀 \ufffd")
    assert "😀 \ufffd" in rig.ledger.read_text()


async def test_an_image_follows_its_result_and_is_left_out_for_a_blind_model(rig):
    rig.put({"p.png": PNG})
    server = rig.serve(
        calls("read", path="p.png"), says("Ok."), target={"capabilities": {"vision": True}}
    )
    await rig.run()
    assert server.last.messages[-1]["content"][1]["image_url"]["url"].startswith(
        "data:image/png;base64,iVBOR"
    )
    blind = rig.serve(says("Ok."))
    await rig.run(resume=True)
    assert "base64" not in json.dumps(blind.last.body)


async def test_a_result_with_an_image_can_be_followed_by_the_user(rig):
    rig.put({"p.png": PNG})
    script = [calls("read", path="p.png"), refuses(401, "no"), says("Ok.")]
    rig.serve(*script, target={"capabilities": {"vision": True}})
    await rig.run()
    assert (await rig.run(resume=True)).text == "Ok."


async def test_the_output_cap_is_fitted_to_the_window(rig):
    counted = stream(call_delta("ls", "{}", id="x"), usage(4_000, 5))
    server = rig.serve(counted, says("Ok."), target={"capabilities": {"contextWindow": 32_000}})
    await rig.run()
    assert 28_000 < server.requests[0].body["max_tokens"] < 31_000
    assert 26_000 < server.requests[1].body["max_tokens"] < 26_400


async def test_a_model_without_tool_calls_is_constrained_to_their_schema(rig):
    write = '{"thought": "It is new.", "tool": "write", "arguments": {"path": "a", "content": "x"}}'
    script = [says(write[:40]), says(write), says('{"answer": "Made it."}')]
    server = rig.serve(*script, target={"capabilities": {"tools": False}})
    assert (await rig.run()).text == "Made it."
    assert rig.text("a") == "x"
    forms = server.last.body["response_format"]["json_schema"]["schema"]["anyOf"]
    assert forms[2]["properties"]["arguments"]["required"] == ["path", "content"]
    assert "tools" not in server.last.body
    assert [m["content"] for m in server.last.messages[2:]] == [
        write,
        "Result of write:\nCreated a (1 line).",
    ]
    assert rig.seen(events.TextDelta) == list(map(events.TextDelta, ["It is new.", "Made it."]))


@pytest.mark.parametrize("afterwards", [None, 30], ids=["dropped", "held open"])
async def test_what_happens_after_a_finished_reply_does_not_matter(rig, afterwards):
    parts = [{"type": "text", "text": "Ok."}]
    rig.serve(Response([*stream(delta(content=parts)).parts, afterwards]))
    assert ((await rig.run()).text, rig.notices) == ("Ok.", "")


async def test_the_words_before_a_cut_off_call_are_not_part_of_the_answer(rig):
    rig.serve(stream(delta(content="Writing."), HALF, finish="length"), says("I cannot."))
    assert (await rig.run()).text == "I cannot."
