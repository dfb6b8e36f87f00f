"""What Quire learns from a server's refusals and from its template, and what it remembers."""

import json
import os
import time
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import PNG, assert_paired
from support.server import call_delta, calls, delta, refuses, says, stream

from quire import events
from quire.core.messages import (
    AssistantMessage,
    Image,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from quire.core.model import Prompt, Request
from quire.models.adapt.history import rewrite_request
from quire.models.adaptations import Adaptation

SEES = {"capabilities": {"vision": True}}
LOADING = refuses(503, "Loading model")


def serve(rig, rule, *script, status=400, **options):
    """Start a server that refuses each request for which `rule` gives words."""
    server = rig.serve(*script, **options)
    usual, server.refused = server.answer, []

    def answer(request):
        if words := rule(request):
            server.refused.append(request)
            return refuses(status, words)
        return usual(request)

    server.answer = answer
    return server


def two_calls():
    made = (call_delta("ls", "{}", index=n, id=f"call_{n}" + "x" * 40) for n in range(2))
    return stream(
        delta(reasoning_content="Hm."), delta(content="Both."), *made, finish="tool_calls"
    )


def calls_in(request):
    return [message.get("tool_calls", ()) for message in request.messages]


def images_in(request):
    return json.dumps(request.body).count('"image_url":')


@pytest.mark.parametrize(
    ("runtime", "field", "words"),
    [
        ("vllm", "chat_template_kwargs", "chat_template is not supported for Mistral tokenizers."),
        ("vllm", "stream_options", "Extra inputs are not permitted: body.stream_options"),
        ("lemonade", "enable_thinking", "Unrecognized request argument supplied: enable_thinking"),
        ("deepseek", "thinking", "unknown field `thinking`"),
        ("openai-compat", "max_tokens", "'max_tokens' is not supported with this model."),
    ],
)
async def test_a_refused_field_is_left_out_in_this_session_and_the_next(rig, runtime, field, words):
    os.environ["LAB_KEY"] = "k"
    target = {"runtime": runtime, "auth": {"apiKeyEnvVar": "LAB_KEY"}}
    script = calls("ls"), says("One."), says("Two.")
    server = serve(rig, lambda r: field in r.body and words, *script, target=target)
    texts = [(await rig.run(thinking="off")).text for _ in range(2)]
    assert (texts, len(server.refused)) == (["One.", "Two."], 1)
    assert rig.notices.count(f"`{field}`") == 1
    assert ("max_completion_tokens" in server.last.body) == (field == "max_tokens")


async def test_an_output_cap_that_is_too_high_is_lowered(rig):
    words = "Invalid max_tokens value, the valid range is [1, 8192]"
    server = serve(rig, lambda r: r.body["max_tokens"] > 8_192 and words, says("Ok."))
    assert ((await rig.run()).text, server.last.body["max_tokens"]) == ("Ok.", 8_192)


async def test_a_server_that_recovers_during_the_search_teaches_nothing(rig):
    rig.put({"a.txt": "HARMLESS_WORDS\n"})
    outage = [refuses(500, "CUDA error")] * 10
    server = rig.serve(calls("read", path="a.txt"), *outage, calls("ls"), says("Ok."))
    assert [(await rig.run(resume=again)).text for again in (False, True)] == ["", "Ok."]
    assert server.last.results[0] == "HARMLESS_WORDS\n"
    assert not list(rig.home.glob("cache/adapted/*/*.json"))


async def test_a_prompt_that_another_server_took_does_not_end_the_session(rig):
    rig.serve(says("First."))
    await rig.run(text="FORBIDDEN_WORDS")
    serve(rig, lambda r: "FORBIDDEN_WORDS" in str(r.body) and "No.", says("Ok."))
    assert [(await rig.run(resume=True)).text for _ in range(2)] == ["", "Ok."]


async def test_what_was_learned_is_for_one_model_and_for_a_week(rig):
    server = serve(
        rig, lambda r: "stream_options" in r.body and "stream_options?", *[says("Ok.")] * 4
    )
    await rig.run()
    await rig.run("other")
    assert len(server.refused) == 2
    first, second = rig.home.glob("cache/adapted/*/*.json")
    first.write_text("{")
    os.utime(second, (time.time() - 8 * 24 * 3600,) * 2)
    assert [(await rig.run(name)).text for name in ("m", "other")] == ["Ok."] * 2
    assert len(server.refused) == 4


RULES = {
    "Tool call id was call_0 but must be a-z, A-Z, 0-9, with a length of 9.": lambda r: any(
        len(call["id"]) != 9 for made in calls_in(r) for call in made
    ),
    "Unexpected role 'user' after role 'tool'": lambda r: (
        ("tool", "user") in pairwise(message["role"] for message in r.messages)
    ),
    "Multiple tool calls must be sent separately": lambda r: max(map(len, calls_in(r))) > 1,
    "property 'reasoning_content' is unsupported": lambda r: any(
        "reasoning_content" in message for message in r.messages
    ),
    "Assistant message must have either content or tool_calls, but not both.": lambda r: any(
        message.get("tool_calls") and message["content"] for message in r.messages
    ),
}


@pytest.mark.parametrize("words", RULES)
@pytest.mark.parametrize("is_explained", [True, False])
async def test_a_refused_history_gets_the_one_change_that_it_needs(rig, words, is_explained):
    said = words if is_explained else "Jinja Exception: no"
    script = two_calls(), calls("artifact", kind="plan", content="# P\n"), says("Ok.")
    serve(rig, lambda r: RULES[words](r) and said, *script, status=400 if is_explained else 500)
    assert (await rig.run()).status == "completed"
    assert (await rig.run(resume=True)).text == "Ok."
    (notice,) = rig.seen(events.Notice)
    assert notice.text.count(",") == 1


async def test_several_faults_of_one_request_are_mended_together(rig):
    def rule(request):
        return next((words for words, holds in RULES.items() if holds(request)), None)

    script = two_calls(), calls("artifact", kind="plan", content="# P\n"), says("Ok.")
    server = serve(rig, rule, *script)
    await rig.run()
    assert (await rig.run(resume=True)).text == "Ok."
    assert (len(server.refused), len(server.last.results)) == (len(RULES), 3)


async def test_a_refused_system_role_becomes_part_of_the_first_turn(rig):
    server = rig.serve()
    server.answer = lambda r: (
        refuses(400, "System role not supported")
        if r.messages[0]["role"] == "system"
        else says(r.messages[0]["content"])
    )
    text = (await rig.run(text="The task.")).text
    assert text.startswith("You are Quire")
    assert text.endswith("The task.")


@pytest.mark.parametrize(
    "words",
    [
        '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
        "tools param requires --jinja flag",
        "library/gemma does not support tools",
    ],
)
async def test_a_server_without_tools_gets_them_as_text_for_one_session(rig, words):
    write = says('{"tool": "write", "arguments": {"path": "a", "content": "x"}}')
    server = serve(rig, lambda r: "tools" in r.body and words, write, says("Made."), says("Ok."))
    assert ((await rig.run()).text, rig.text("a"), len(server.refused)) == ("Made.", "x", 1)
    await rig.run()
    assert len(server.refused) == 2


@pytest.mark.parametrize(
    ("status", "words"),
    [(400, "Bad request"), (413, "Too large"), (422, "cannot identify file"), (500, "Oops")],
)
async def test_only_the_image_that_is_refused_gives_way_to_a_note(rig, status, words):
    rig.put({"bad.png": PNG + b"\xff" * 30, "good.png": PNG})
    script = calls("read", path="bad.png"), calls("read", path="good.png"), *[says("Ok.")] * 2

    def rule(request):
        return "/" * 30 in json.dumps(request.body) and words

    server = serve(rig, rule, *script, status=status, target=SEES)
    assert [(await rig.run(resume=again)).text for again in (False, True)] == ["Ok."] * 2
    assert images_in(server.last) == 1
    assert "The server refused an image here" in server.last.results[0]


async def test_the_newest_image_stays_when_a_server_takes_only_one(rig):
    rig.put({"a.png": PNG, "b.png": PNG + b"b"})
    script = calls("read", path="a.png"), calls("read", path="b.png"), says("Ok.")
    words = "At most 1 image(s) may be provided in one prompt."
    server = serve(rig, lambda r: images_in(r) > 1 and words, *script, target=SEES)
    assert (await rig.run()).text == "Ok."
    assert ["refused" in result for result in server.last.results] == [True, False]


async def test_a_passing_fault_costs_no_image(rig):
    rig.put({"a.png": PNG})
    server = rig.serve(
        calls("read", path="a.png"), *[refuses(500, "Oops")] * 2, says("Ok."), target=SEES
    )
    assert ((await rig.run()).text, images_in(server.last)) == ("Ok.", 1)


@pytest.mark.parametrize(("words", "turns"), [("Stopped by the content filter", 1), ("No.", 2)])
async def test_text_that_is_refused_does_not_end_the_session(rig, words, turns):
    rig.put({"bad.txt": "FORBIDDEN_WORDS\n", "good.txt": "HARMLESS_WORDS\n"})
    reads = calls("read", path="good.txt"), calls("read", path="bad.txt")
    server = serve(
        rig, lambda r: "FORBIDDEN_WORDS" in str(r.body) and words, *reads, *[says("Ok.")] * 2
    )
    texts = [(await rig.run(resume=bool(turn))).text for turn in range(turns + 1)]
    assert texts == [""] * (turns - 1) + ["Ok."] * 2
    assert server.last.results == [
        "HARMLESS_WORDS\n",
        "[The server refused the text of this message, so it is left out.]",
    ]


@pytest.mark.parametrize("prompt", ["FORBIDDEN_WORDS", "FORBIDDEN_WORDS " * 20_000])
async def test_a_prompt_that_cannot_be_sent_fails_only_its_own_turn(rig, prompt):
    def rule(request):
        words = "context_length_exceeded" if len(prompt) > 99 else "Stopped by the content filter"
        return "FORBIDDEN_WORDS" in str(request.body) and words

    server = serve(rig, rule, says("First."), says("Ok."))
    await rig.run(text="EARLIER_TASK")
    assert (await rig.run(text=prompt, resume=True)).status == "failed"
    assert (await rig.run(text="Never mind.", resume=True)).text == "Ok."
    assert "EARLIER_TASK" in str(server.last.body)


async def test_a_refusal_that_nothing_mends_is_reported_and_teaches_nothing(rig):
    serve(rig, lambda r: len(r.messages) > 2 and "Jinja Exception: never", two_calls())
    assert "Jinja Exception: never" in (await rig.run()).reason
    assert not list(rig.home.glob("cache/adapted/*/*.json"))


@pytest.mark.parametrize("refusal", [LOADING, refuses(503, "Service Unavailable")])
async def test_a_local_server_that_is_loading_is_waited_for(rig, refusal):
    rig.serve(refusal, refusal, says("Ok."), retry={"maxRetries": 0})
    assert (await rig.run()).text == "Ok."
    assert [p.label for p in rig.seen(events.Progress)] == [
        "Waiting for `lab` to load its model"
    ] * 2


async def test_the_wait_for_a_model_ends_and_names_the_setting(rig):
    server = rig.serve(retry={"firstTokenMs": 1_500})
    server.answer = lambda _: LOADING
    assert "raise retry.firstTokenMs" in (await rig.run()).reason


async def test_a_server_that_must_name_its_model_is_waited_for(rig):
    server = rig.serve(says("Ok."), target={"runtime": "llamacpp", "defaultModel": None})
    answers = [(503, {"error": {"message": "Loading model"}})] * 2
    listing = 200, {"data": [{"id": "loaded", "meta": {"n_ctx": 9_000}}]}
    server.elsewhere = lambda *_: answers.pop() if answers else listing
    async with rig.open() as session:
        assert (session.model.name, session.model.window) == ("loaded", 9_000)


@pytest.mark.parametrize(("runtime", "key"), [("vllm", "prompt"), ("sglang", "text")])
async def test_a_template_that_hides_calls_is_found_through_the_tokenizer(rig, runtime, key):
    def elsewhere(path, body):
        if path == "/tokenize":
            shown = [body.get("tools"), *(message["content"] for message in body["messages"])]
            return 200, {"tokens": list(json.dumps(shown).encode())}
        if path == "/detokenize":
            return 200, {key: bytes(body["tokens"]).decode()}
        return 200, {"data": [{"id": "m", "owned_by": runtime}]}

    script = calls("write", path="a", content="OWN_WORDS"), says("Ok.")
    server = rig.serve(*script, target={"runtime": runtime})
    server.elsewhere = elsewhere
    await rig.run()
    assert "OWN_WORDS" in server.last.messages[2]["content"]


@pytest.mark.parametrize("runtime", ["llamacpp", "vllm", "lmstudio", "lemonade", "openai-compat"])
async def test_thinking_is_left_to_the_model_by_default(rig, runtime):
    server = rig.serve(says("Ok."), target={"runtime": runtime})
    await rig.run()
    assert set(server.last.body) == {
        *("model", "stream", "tools", "messages", "max_tokens", "stream_options")
    }


async def test_sglang_keeps_the_tools_in_a_summary_request_unless_the_model_calls_one(rig):
    rig.put({"a.txt": "A line of text.\n" * 900})
    script = *[calls("read", path="a.txt", offset=n) for n in (1, 2)], says("Read.")
    target = {"runtime": "sglang", "capabilities": {"contextWindow": 20_000}}
    server = rig.serve(*script, calls("ls"), says("The summary."), target=target)
    async with rig.open() as session:
        await session.run("Read it.")
        await session.compact()
    assert [request.body.get("tool_choice") for request in server.requests[3:]] == [None, "none"]
    assert "summarised" in rig.notices


def step(number, count, has_image):
    made = [ToolCall(f"call_{number}_{n}", "read", {}) for n in range(count)]
    content = (Text("Result."), *[Image("image/png", "blob")] * has_image)
    results = [ToolMessage(content, call.id, call.name) for call in made]
    return [AssistantMessage((Thinking("Hm."), Text("So."), *made)), *results]


SHAPES = ["short_ids", "reply_after_results", "one_call", "calls_without_text", "no_reasoning"]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=6),
    st.sets(st.sampled_from(SHAPES)),
)
def test_a_rewritten_history_keeps_its_pairs_and_only_grows(steps, kinds):
    messages, before = [UserMessage((Text("Go."),))], []
    for number, (count, has_image, user_follows) in enumerate(steps):
        messages += step(number, count, has_image)
        messages += [UserMessage((Text("More."),))] * (user_follows or not count)
        request = Request(Prompt("S", ()), messages, 1, Path())
        after = list(rewrite_request(request, frozenset(map(Adaptation, kinds))).messages)
        assert_paired(after)
        assert after[: len(before)] == before
        before = after
    assert sum(isinstance(m, ToolMessage) for m in before) == sum(count for count, *_ in steps)
