"""Each runtime's Chat Completions, through whole sessions against a server with its rules."""

import json
import re
from itertools import pairwise, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import PNG
from support.server import Response, Server, call_delta, calls, delta, refuses, says, stream, usage

from quire import events
from quire.core.messages import Usage
from quire.core.model import ToolSpec
from quire.core.schema import fit_to_schema
from quire.models.chat.request import simplify_tool_schema
from quire.models.encoding import short_id

COMMON = {
    "model",
    "messages",
    "stream",
    "max_tokens",
    "tools",
    "tool_choice",
    "temperature",
    "top_p",
}
MESSAGE = {"role", "content", "tool_calls", "tool_call_id"}
PENALTIES = {"presence_penalty", "frequency_penalty"}
SAMPLING = dict.fromkeys(
    ("temperature", "top_p", "top_k", "min_p", "repeat_penalty", *PENALTIES), 1
)
SIGNED = {"google": {"thought_signature": "c2lnbmVk"}}
STAND_IN = {"google": {"thought_signature": "skip_thought_signature_validator"}}
DETAIL = {"type": "reasoning.text", "index": 0, "text": "Hm.", "signature": "c2ln"}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def calls_in(body):
    return [call for message in replies(body) for call in message.get("tool_calls", ())]


def unknown(body, options=(), in_messages=(), in_calls=()):
    yield from body.keys() - COMMON - {"reasoning_effort", *options}
    for message in body["messages"]:
        yield from message.keys() - MESSAGE - set(in_messages)
    for call in calls_in(body):
        yield from call.keys() - {"id", "type", "function", *in_calls}


def google(body):
    yield from unknown(body, ["stream_options"], in_calls=["extra_content"])
    if re.search(r'additionalProperties|"object"}|"properties": {}', json.dumps(body["tools"])):
        yield "an object without properties"
    if body.get("reasoning_effort") in ("xhigh", "max"):
        yield "a level"
    for first, *_ in (m["tool_calls"] for m in replies(body) if "tool_calls" in m):
        if first.get("extra_content") not in (SIGNED, STAND_IN):
            yield "a call without a thought_signature"


def deepseek(body):
    thinks = body.get("thinking", {"type": "enabled"})["type"] == "enabled"
    if thinks and not all(message.get("reasoning_content") for message in replies(body)):
        yield "The reasoning_content in the thinking mode must be passed back"


def groq(body):
    yield from unknown(body, ["stream_options"], ["reasoning"])


def mistral(body):
    yield from unknown(body, PENALTIES)
    yield from (c["id"] for c in calls_in(body) if not re.fullmatch("[A-Za-z0-9]{9}", c["id"]))
    if ("tool", "user") in pairwise(message["role"] for message in body["messages"]):
        yield "Unexpected role 'user' after role 'tool'"
    if not all(message["content"] or message.get("tool_calls") for message in replies(body)):
        yield "Assistant message must have either content or tool_calls"


def openrouter(body):
    if any(m.get("reasoning_details", [DETAIL]) != [DETAIL] for m in replies(body)):
        yield "Invalid signature"


RULES = {rules.__name__: rules for rules in (google, deepseek, groq, mistral, openrouter)}


def thinks_and_calls(runtime):
    """Return a step as that runtime streams it."""
    thought = {
        "google": {},
        "deepseek": {"reasoning_content": "Hm."},
        "groq": {"reasoning": "Hm."},
        "mistral": {"content": [THOUGHT]},
        "openrouter": {"reasoning": "Hm.", "reasoning_details": [DETAIL]},
    }[runtime]
    signed = {"extra_content": SIGNED} if runtime == "google" else {}
    ids = [f"aB3dE6gH{n}" if runtime == "mistral" else f"call_{runtime}-{n}" for n in (0, 1)]
    first, second = call_delta("ls", "{}", id=ids[0], **signed), call_delta("ls", "{}", id=ids[1])
    return stream(delta(**thought), first, second, finish="tool_calls")


class Strict(Server):
    def __init__(self, runtime, *script):
        super().__init__(*script)
        self.runtime = runtime

    def answer(self, request):
        faults = list(RULES.get(self.runtime, lambda _: ())(request.body))
        # Worded so that Quire cannot recover: it must be right the first time.
        return refuses(403, str(faults)) if faults else super().answer(request)


def serve(rig, runtime, *script, **target):
    """Add a target named after its runtime. Every one has a model of the same name."""
    server = Strict(runtime, *script)
    can = {"contextWindow": 100_000, "vision": True}
    named = {"id": runtime, "runtime": runtime, "url": server.url, "defaultModel": "m"}
    server.target = named | {"capabilities": can} | target
    rig.servers.append(server)
    rig.configure(targets=[s.target for s in rig.servers], orchestrator={"target": runtime})
    return server


@pytest.mark.parametrize(
    ("runtime", "sent"),
    [
        ("google", {}),
        ("deepseek", {"reasoning_content": "Hm."}),
        ("groq", {"reasoning": "Hm."}),
        ("mistral", {"content": [THOUGHT]}),
        ("openrouter", {"reasoning_details": [DETAIL]}),
    ],
)
async def test_reasoning_goes_back_as_it_came(rig, runtime, sent):
    server = serve(rig, runtime, thinks_and_calls(runtime), says("Ok."))
    assert (await rig.run(thinking="max", sampling=SAMPLING)).text == "Ok."
    (reply,) = replies(server.last.body)
    signatures = [call.get("extra_content") for call in reply.pop("tool_calls")]
    assert reply == {"role": "assistant", "content": ""} | sent
    assert signatures == [SIGNED if runtime == "google" else None, None]
    assert [d.text for d in rig.seen(events.ThinkingDelta)] == ["Hm."] * bool(sent)


@pytest.mark.parametrize(("first", "second"), list(permutations(RULES, 2)))
async def test_each_provider_takes_the_history_of_each_other(rig, first, second):
    serve(rig, second, thinks_and_calls(second), says("Two."))
    serve(rig, first, thinks_and_calls(first), says("One."), says("Three."))
    async with rig.open(thinking="high") as session:
        for target, answer in [(first, "One."), (second, "Two."), (first, "Three.")]:
            await session.configure({"orchestrator.target": target})
            outcome = await session.run("Go on.")
            assert outcome.text == answer, outcome.reason


@pytest.mark.parametrize(
    ("runtime", "level", "sent"),
    [
        ("google", "off", {"reasoning_effort": "none"}),
        ("google", "max", {"reasoning_effort": "high"}),
        ("deepseek", "off", {"thinking": {"type": "disabled"}}),
        ("deepseek", "max", {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("groq", "minimal", {"reasoning_effort": "low"}),
        ("mistral", "off", {}),
        ("openrouter", "xhigh", {"reasoning": {"effort": "xhigh"}}),
        ("openai-compat", "off", {}),
        ("lemonade", "off", {"enable_thinking": False}),
        ("lemonade", "low", {"reasoning_effort": "low"}),
        ("lmstudio", "off", {"reasoning_effort": "none"}),
        ("lmstudio", "minimal", {"reasoning_effort": "minimal"}),
        ("lmstudio", "low", {"reasoning_effort": "low"}),
        ("vllm", "off", {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
async def test_thinking_levels(rig, runtime, level, sent):
    server = serve(rig, runtime, says("Ok."))
    await rig.run(thinking=level)
    assert {
        k: v for k, v in server.last.body.items() if re.search("reason|think|kwargs", k)
    } == sent


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        *((runtime, "repeat_penalty") for runtime in ("llamacpp", "lmstudio", "lemonade")),
        *((runtime, "repetition_penalty") for runtime in ("vllm", "sglang", "openrouter")),
    ],
)
async def test_the_name_of_the_repeat_penalty(rig, runtime, name):
    server = serve(rig, runtime, says("Ok."))
    await rig.run(sampling={"repeat_penalty": 1.1})
    assert {k: v for k, v in server.last.body.items() if "penalty" in k} == {name: 1.1}


@pytest.mark.parametrize(
    ("runtime", "level", "said", "then"),
    [
        ("groq", "off", "`reasoning_effort` must be one of `low`, `medium`, or `high`", "low"),
        ("groq", "high", "`reasoning_effort` must be one of `none` or `default`", None),
        ("groq", "high", "`reasoning_effort` is not supported with this model", None),
        ("google", "minimal", "Thinking level MINIMAL is not supported for this model", "low"),
        ("google", "off", "Budget 0 is invalid. This model only works in thinking mode.", None),
        ("google", "off", "Request contains an invalid argument.", "minimal"),
        ("vllm", "max", "reasoning_effort: Input should be 'low', 'medium' or 'high'", "high"),
    ],
)
async def test_a_refused_effort_gives_way_to_the_nearest(rig, runtime, level, said, then):
    server = serve(rig, runtime, refuses(400, said), calls("ls"), says("Ok."))
    assert (await rig.run(thinking=level)).text == "Ok."
    assert [r.body.get("reasoning_effort") for r in server.requests[1:]] == [then, then]


@pytest.mark.parametrize(("level", "sent"), [("off", ["none", "minimal"]), ("high", ["high"])])
async def test_a_bare_refusal_is_blamed_only_on_the_effort_none(rig, level, sent):
    server = serve(rig, "google", *[refuses(400, "Request contains an invalid argument.")] * 3)
    assert "invalid argument" in (await rig.run(thinking=level)).reason
    assert [request.body["reasoning_effort"] for request in server.requests] == sent


async def test_a_value_out_of_range_is_reported_and_not_dropped(rig):
    serve(rig, "mistral", refuses(422, "temperature: Input should be at most 1.5"), says("Ok."))
    assert "at most 1.5" in (await rig.run(sampling={"temperature": 2})).reason


@pytest.mark.parametrize(
    ("level", "said", "sent"),
    [
        ("off", None, [False]),
        ("minimal", None, ["low"]),
        ("max", 'invalid think value: "max" (must be "high", "medium", "low")', ["max", "high"]),
        ("high", '"m" does not support thinking', ["high", None]),
    ],
)
async def test_ollama_thinks_at_a_level(rig, level, said, sent):
    done = json.dumps({"message": {"content": "Ok."}, "done": True})
    script = [Response([json.dumps({"error": said})], 400, {})] * bool(said)
    server = serve(rig, "ollama-native", *script, Response([done], headers={}))
    assert (await rig.run(thinking=level)).text == "Ok."
    assert [request.body.get("think") for request in server.requests] == sent


async def test_mistral_gets_no_user_turn_straight_after_a_result(rig):
    rig.put({"p.png": PNG})
    server = serve(rig, "mistral", calls("read", path="p.png"), calls("ls"), says("Ok."))
    assert (await rig.run()).text == "Ok."
    _, second, third = (request.messages for request in server.requests)
    assert [message["role"] for message in second[-3:]] == ["tool", "assistant", "user"]
    assert third[: len(second)] == second


async def test_geminis_finish_reasons(rig):
    write = call_delta("write", '{"path": "f", "content": "x"}')
    malformed = stream(write, finish="function_call_filter: MALFORMED_FUNCTION_CALL")
    serve(rig, "google", malformed, stream(finish="content_filter: RECITATION"))
    assert "content filter" in (await rig.run()).reason
    assert not (rig.project / "f").exists()


CACHED = {"prompt_tokens_details": {"cached_tokens": 3000, "cache_write_tokens": 1000}}
OWN_KEY = {"is_byok": True, "cost_details": {"upstream_inference_cost": 2}}


@pytest.mark.parametrize(
    ("runtime", "last", "counted"),
    [
        ("groq", {"x_groq": usage(4000, 1000)}, Usage(4000, 1000, cost_usd=0.005)),
        ("google", usage(4000, 100, total_tokens=5000), Usage(4000, 1000, 0, 0, 900, 0.005)),
        ("openrouter", usage(5000, 9, cost=0.25, **CACHED), Usage(1000, 9, 3000, 1000, 0, 0.25)),
        ("openrouter", usage(5000, 9, cost=0), Usage(5000, 9, cost_usd=0)),
        ("openrouter", usage(5000, 9, cost=0.5, **OWN_KEY), Usage(5000, 9, cost_usd=2.5)),
        ("openai-compat", usage(4000, 1000, cost={"a": 1}), Usage(4000, 1000, cost_usd=0.005)),
    ],
)
async def test_usage_and_cost(rig, runtime, last, counted):
    serve(rig, runtime, stream(delta(content="Ok."), last), pricing={"input": 1, "output": 1})
    assert (await rig.run()).usage == counted


@pytest.mark.parametrize(("model", "asks"), [("anthropic/claude", True), ("qwen/qwen3", False)])
async def test_openrouter_is_asked_to_cache_for_claude(rig, model, asks):
    server = serve(rig, "openrouter", says("Ok."), defaultModel=model)
    await rig.run()
    assert ("cache_control" in server.last.body) == asks


def test_an_open_object_is_asked_for_as_text_that_fits_the_real_schema():
    table = {"type": "object", "additionalProperties": {"type": "integer"}}
    schema = {"type": "object", "properties": {"rows": {"type": "array", "items": table}}}
    plain = simplify_tool_schema(ToolSpec("put", "Put.", schema))["parameters"]
    assert plain["properties"]["rows"]["items"]["type"] == "string"
    assert fit_to_schema({"rows": ['{"a": 1}']}, schema, convert=True) == {"rows": [{"a": 1}]}
    assert "parameters" not in simplify_tool_schema(
        ToolSpec("now", "Tell the time.", {"type": "object"})
    )


@given(st.text())
def test_any_id_becomes_one_that_mistral_takes(given_id):
    assert re.fullmatch("[A-Za-z0-9]{9}", short_id(given_id))
    assert short_id(short_id(given_id)) == short_id(given_id)
