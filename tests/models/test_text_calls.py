import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import calls, delta, says, stream, usage
from support.text_calls import (
    ARGS,
    BITS,
    FORMS,
    HERMES,
    JSON,
    MARKED,
    QWEN,
    through,
)

from quire import events
from quire.core.messages import AssistantMessage, Text

QUOTATIONS = [
    f"Qwen writes `<tool_call>{JSON}</tool_call>` for that.",
    f"`{MARKED['qwen']}`",
    f"Here it is:\n\n```\n{HERMES}\n```\n",
    f"Here it is:\n\n~~~xml\n\n{HERMES}\n~~~\n",
    f"````\n```\n\n{HERMES}\n```\n````",
    f"> {MARKED['qwen']}",
    f"The log has:\n\n    {MARKED['mistral']}",
    f'It said "{MARKED["mistral"]}"',
    f"Never send {MARKED['qwen']}",
    f"It said: {MARKED['mistral']} and then stopped.",
    f"This is what a call looks like:\n{HERMES}",
    f"Let me show the syntax:\n{HERMES}",
    f"For example:\n\n{MARKED['qwen']}\n\n{HERMES}",
    f"```json\n{JSON}\n```\nThat is how a call is written.",
    f"Here is the call:\n```json\n{JSON}\n```",
    f"Let me show you the call:\n```json\n{JSON}\n```",
    f"I will not run this:\n{JSON}",
    f"```python\n{JSON}\n```",
    '{"name": "Ada", "born": 1815}',
    '{"name": "read", "description": "Read a file", "parameters": {"type": "object"}}',
    '```json\n{"name": "get_weather", "arguments": {}}\n```',
    "<tool_call> is the tag that Qwen uses.",
    "write(unit=6, fmt=10)",
    "a < b, x[0] and <tool",
]


def writes(text, finish="stop", field="content"):
    pieces = (delta(**{field: text[at : at + 3]}) for at in range(0, len(text), 3))
    return stream(*pieces, usage(100, 10), finish=finish)


def shown(rig):
    return "".join(each.text for each in rig.seen(events.TextDelta))


def made(rig):
    return [(each.call.name, each.call.arguments) for each in rig.seen(events.ToolStarted)]


READ = ("read", {"path": "a.txt", "limit": 1})


@pytest.mark.parametrize("form", FORMS)
async def test_a_call_written_as_text_runs_and_goes_back_as_a_real_call(rig, form):
    rig.put({"a.txt": "alpha\nbeta\n"})
    lead_in = "Let me read it:\n" * (form != "round")
    server = rig.serve(writes(lead_in + FORMS[form]), says("Done."))
    assert (await rig.run()).text == "Done."
    assert made(rig) == [READ]
    assert shown(rig) == f"{lead_in}Done."
    assert server.last.messages[-2]["content"] == lead_in.strip()
    assert len(server.last.messages[-2]["tool_calls"][0]["id"]) == 9
    assert "alpha" in server.last.results[0]


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"round"}))
def test_several_calls_are_all_read(form):
    reply, seen = through([f"{FORMS[form]}\n{FORMS[form]}"])
    assert [call.arguments for call in reply.calls] == [json.loads(ARGS)] * 2
    assert not seen.strip()


@pytest.mark.parametrize(
    "lead_in",
    [
        "It looks like the file has changed:\n",
        "Let me read an example first:\n",
        "I'll check `a.txt` ",
        "Checking.",
        "Let me run it to show the output:\n",
        'Let me compare with this:\n```json\n{"name": "solver", "version": 1}\n```\n',
        "> The plan\n\n",
    ],
)
def test_a_marked_call_runs_after_ordinary_prose(lead_in):
    reply, seen = through(list(lead_in + HERMES))
    assert (seen.strip(), len(reply.calls)) == (lead_in.strip(), 1)


@pytest.mark.parametrize(
    "text",
    [
        "Here is an example of a tool call.\n{}",
        "This is what a Hermes call looks like.\n{}",
        "Don't ever send this:\n{}",
        "The README contains this line:\n{}",
        "{}\nThat is what a call looks like. I have not run it.",
        "Checking the syntax:\n{}",
        "Next step: build the example\n{}",
        "Now creating the file like this:\n{}",
    ],
)
async def test_a_call_of_unclear_purpose_runs_only_when_sent_again(rig, text):
    server = rig.serve(writes(text.format(HERMES)), writes(HERMES), says("Done."))
    await rig.run()
    assert "read like an example" in server.requests[1].messages[-1]["content"]
    assert made(rig) == [READ]


@pytest.mark.parametrize("text", QUOTATIONS)
async def test_a_quoted_call_is_only_an_answer(rig, text):
    rig.serve(writes(text))
    assert (await rig.run()).text == text == shown(rig)
    assert not made(rig)


@pytest.mark.parametrize("form", ["hermes", "qwen", "fenced", "deepseek"])
async def test_an_echo_of_a_file_or_of_the_user_is_not_run(rig, form):
    rig.put({"log.txt": f"before\n{FORMS[form]}\nafter\n"})
    rig.serve(calls("read", path="log.txt"), writes(FORMS[form]), writes(FORMS[form]))
    assert (await rig.run()).text == FORMS[form]
    assert (await rig.run(text=f"Repeat this: {FORMS[form]}")).text == FORMS[form]
    assert made(rig) == [("read", {"path": "log.txt"})]


@pytest.mark.parametrize(
    "content",
    [
        "  indented\n\n\ttabbed  \n\n",
        '{"a":1}',
        "007",
        "<function>f</function>\n<parameter>p</parameter> and <tool_call>\n",
        f"```\n{MARKED['qwen']}\n```\n",
    ],
)
async def test_file_content_between_tags_is_kept_exactly(rig, content):
    qwen = f"<function=write><parameter=path>q</parameter><parameter=content>\n{content}\n"
    glm = "<tool_call>Write<arg_key>file_path</arg_key><arg_value>g</arg_value><arg_key>content"
    glm += f"</arg_key><arg_value>{content}</arg_value></tool_call>"
    rig.serve(writes(f"{qwen}</parameter></function>"), writes(glm), says("Done."))
    await rig.run()
    assert rig.text("q") == rig.text("g") == content
    assert len(made(rig)) == 2


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (
            HERMES.replace('",', '"', 1),
            "not valid JSON (Expecting ',' delimiter) at `\"arguments\"",
        ),
        (JSON[:-1], "not valid JSON"),
        (JSON + "}", "more of it follows"),
        (HERMES + HERMES.replace("read", "reed"), "There is no tool `reed`. Did you mean `read`?"),
        ('<tool_call>{"name": "read", "path": "a"}</tool_call>', 'an object of "arguments"'),
        ('<|tool_call>call:read{path:<|"|>a.txt}<tool_call|>', 'the closing <|"|> is missing'),
        (QWEN.replace("limit", "path"), "`path` is given twice"),
        ("[TOOL_CALLS]" + "[" * 200_000, "nested too deeply"),
    ],
    ids=range(8),
)
async def test_a_broken_call_runs_nothing_and_is_explained(rig, text, told):
    server = rig.serve(says(text), says("Done."))
    assert (await rig.run()).text == "Done." == shown(rig)
    assert told in server.last.messages[-1]["content"]
    assert not made(rig)


@pytest.mark.parametrize("text", [HERMES + HERMES[:30], MARKED["qwen-unclosed"], JSON[:-5]])
async def test_a_reply_that_was_cut_off_runs_nothing(rig, text):
    server = rig.serve(writes(text, "length"), says("Done."))
    assert (await rig.run()).text == "Done."
    assert "Send less at a time" in server.last.messages[-1]["content"]
    assert not made(rig)


async def test_a_call_in_the_reasoning_counts_only_at_its_end_and_with_no_answer(rig):
    draft = HERMES.replace("a.txt", "draft.txt")
    server = rig.serve(
        writes(f"{draft}\nNo, the other.\n{HERMES}", field="reasoning_content"),
        writes(f"{HERMES}\nNo need.", field="reasoning_content"),
        stream(delta(reasoning_content=HERMES), delta(content="Done.")),
    )
    assert (await rig.run()).text == "Done."
    assert made(rig) == [READ]
    assert server.last.messages[2]["reasoning_content"] == f"{draft}\nNo, the other."


async def test_text_that_proves_to_be_reasoning_is_not_run(rig):
    rig.serve(writes(f"{HERMES}\nNo.</think>Done."))
    assert (await rig.run()).text == "Done."
    assert not made(rig)


async def test_text_beside_a_native_call_is_not_run(rig):
    native = calls("ls")
    native.parts.insert(0, delta(content=HERMES))
    rig.serve(native, says("Done."))
    await rig.run()
    assert made(rig) == [("ls", {})]


async def test_a_text_call_needs_the_usual_approval(rig):
    call = {"name": "write", "arguments": {"path": "new.txt", "content": "x"}}
    server = rig.serve(writes(json.dumps(call)), says("Done."))
    await rig.run(autonomy="read-only")
    assert "Denied" in server.last.results[0]
    assert not (rig.project / "new.txt").exists()


@pytest.mark.parametrize(("runtime", "expected"), [("groq", [READ]), ("deepseek", [])])
async def test_of_the_clouds_only_those_of_open_models_are_read(
    rig, monkeypatch, runtime, expected
):
    monkeypatch.setenv("LAB_KEY", "made-up-key")
    target = {"runtime": runtime, "auth": {"apiKeyEnvVar": "LAB_KEY"}}
    rig.serve(writes(HERMES), says("Done."), target=target)
    assert (await rig.run()).status == "completed"
    assert made(rig) == expected


def test_nothing_is_a_call_when_tools_are_locked():
    assert through([HERMES], may_call=False) == (AssistantMessage((Text(HERMES),)), HERMES)


@pytest.mark.parametrize("text", [*QUOTATIONS[:9], "if a < b: x = {1: [2]}"])
def test_prose_is_shown_as_it_comes(text):
    text += "\n\nAnd so on."
    assert through(list(text), early=True)[1] == text


def test_a_long_reply_is_read_in_one_pass():
    prose = "a < b `c` [d] {e}\n" * 3_000 + "`" * 5_000
    assert through([prose[at : at + 4] for at in range(0, len(prose), 4)])[1] == prose
    assert len(through([f"{MARKED['qwen']}\n" * 3_000])[0].calls) == 3_000


MARKUP = st.sampled_from([*FORMS.values(), *QUOTATIONS])
CUT = st.builds(lambda text, end: text[:end], MARKUP, st.integers(0, 120))


def chunked(text, sizes):
    pieces = []
    while text:
        size = sizes[len(pieces) % len(sizes)]
        pieces, text = [*pieces, text[:size]], text[size:]
    return pieces


SIZES = st.lists(st.integers(1, 20), min_size=1)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(BITS) | MARKUP | CUT, max_size=8).map("".join), SIZES)
def test_any_chunking_gives_the_same_result(text, sizes):
    def result(pieces):
        reply, seen = through(pieces)
        assert seen.strip() == reply.text.strip()
        return seen, reply.stop, reply.fault, [(c.name, c.arguments) for c in reply.calls]

    assert result(chunked(text, sizes)) == result([text]) == result(list(text))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(BITS) | st.text(max_size=5)).map("".join), SIZES)
def test_text_without_calls_comes_through_unchanged(text, sizes):
    assert through(chunked(text, sizes)) == (AssistantMessage((Text(text),)), text)
