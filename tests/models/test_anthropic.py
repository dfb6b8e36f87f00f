"""The Messages wire, through whole sessions against a strict server."""

import base64
import json
import os
import ssl
import sys

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from support import server as chat
from support.anthropic_server import (
    BOUND,
    BUDGETED,
    EITHER,
    THOUGHTS,
    AnthropicServer,
    blocks_of,
    error,
    header,
    redacted,
    refuses,
    reply,
    thought,
    use,
)
from support.rig import PNG

from quire import UsageError, events
from quire.core.model import ModelInfo
from quire.models.anthropic.reply import MessagesEvent, MessagesPart, MessagesReplyBuilder
from quire.models.route import Route
from quire.models.runtimes import RUNTIMES

KEY = "sk-made-up-for-a-test"
WRITE = use("write", path="made.txt", content="x")


def serve(rig, *script, model=EITHER, level="off", target=None, others=(), tls=None, **settings):
    server = AnthropicServer(*script, tls=tls)
    rig.servers.append(server)
    claude = {"id": "claude", "runtime": "anthropic", "url": server.url, "defaultModel": model}
    claude |= {"capabilities": {"contextWindow": 200_000, "vision": True}} | (target or {})
    claude["url"] = claude["url"] and claude["url"].format(server.port)
    role = {"target": "claude", "thinkingLevel": level}
    usual = {"targets": [claude, *others], "orchestrator": role, "retry": {"baseDelayMs": 1}}
    rig.configure(**usual | settings)
    return server


def other_provider(rig, *script):
    rig.servers.append(server := chat.Server(*script))
    return server, {"id": "lab", "runtime": "openai-compat", "url": server.url, "defaultModel": "m"}


def reads(rig, count, *before):
    """Script a read of each of several large files, led by whatever `before` makes."""
    rig.put({f"f{n}.txt": f"file {n} has this line\n" * 350 for n in range(count)})
    return [reply(*(b() for b in before), use("read", path=f"f{n}.txt")) for n in range(count)]


async def test_a_tool_loop_streams_runs_and_is_priced_with_its_cache(rig):
    prices = {"input": 3, "output": 15, "cacheRead": 0.3, "cacheWrite": 3.75}
    server = serve(rig, reply("Writing.", WRITE), reply("Done."), target={"pricing": prices})
    outcome = await rig.run()
    first, second = (request.usage for request in server.requests)
    read = first["cache_creation_input_tokens"]
    written = read + second["cache_creation_input_tokens"]
    usage = outcome.usage
    assert (outcome.text, rig.text("made.txt")) == ("Done.", "x")
    assert "".join(delta.text for delta in rig.seen(events.TextDelta)) == "Writing.Done."
    assert (usage.input, usage.output, usage.cache_read, usage.cache_write) == (
        6,
        20,
        read,
        written,
    )
    assert usage.cost_usd == pytest.approx((6 * 3 + 20 * 15 + read * 0.3 + written * 3.75) / 1e6)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("127.0.0.1:{}", "/v1/messages"),
        ("http://localhost:{}/v1/", "/v1/messages"),
        ("http://127.0.0.1:{}/v1/messages", "/v1/messages"),
        ("http://127.0.0.1:{}/anthropic", "/anthropic/v1/messages"),
    ],
)
async def test_a_url_is_completed(rig, url, path):
    server = serve(rig, reply("Ok."), target={"url": url})
    assert (await rig.run()).text == "Ok."
    assert server.last.path == path


@pytest.mark.parametrize(
    ("runtime", "key", "sent"),
    [
        ("anthropic-compat", None, (None, None)),
        ("anthropic-compat", KEY, (KEY, f"Bearer {KEY}")),
        ("anthropic", KEY, (KEY, None)),
    ],
)
async def test_only_the_targets_own_key_headers_and_url_count(rig, runtime, key, sent):
    elsewhere, _ = other_provider(rig)
    os.environ |= {
        "ANTHROPIC_API_KEY": "stray-key",
        "ANTHROPIC_AUTH_TOKEN": "stray-token",
        "ANTHROPIC_PROFILE": "stray",
        "ANTHROPIC_BASE_URL": elsewhere.url,
        "ANTHROPIC_CUSTOM_HEADERS": "X-Gate: stray\nx-api-key: stray\nX-Lab: stray",
    }
    target = {"runtime": runtime, "auth": {"headers": {"x-lab": "ours"}}}
    server = serve(rig, reply("Ok."), target=target)
    assert (await rig.run(api_key=key)).text == "Ok."
    assert (header(server.last, "x-api-key"), header(server.last, "authorization")) == sent
    assert header(server.last, "x-lab") == "ours"
    assert "stray" not in str(server.last.headers)


@pytest.mark.parametrize(
    ("model", "level", "cap", "kind", "depth"),
    [
        (BUDGETED, "off", 32_000, None, None),
        (BUDGETED, "medium", 32_000, "enabled", 8_192),
        (BUDGETED, "max", 8_192, "enabled", 4_096),
        (BUDGETED, "high", 1_024, None, None),
        ("claude-sonnet-4-20250514", "low", 32_000, "enabled", 2_048),
        ("claude-3-5-haiku-20241022", "high", 8_192, None, None),
        (EITHER, "off", 32_000, None, None),
        (EITHER, "minimal", 32_000, "adaptive", "low"),
        (EITHER, "xhigh", 32_000, "adaptive", "high"),
        (BOUND, "xhigh", 32_000, "adaptive", "xhigh"),
        (BOUND, "off", 32_000, "adaptive", "low"),
        ("qwen3", "low", 32_000, "enabled", 2_048),
        ("qwen3", "off", 32_000, "disabled", None),
    ],
)
async def test_a_level_is_put_in_the_models_own_terms(rig, model, level, cap, kind, depth):
    can = {"contextWindow": 200_000, "maxTokens": cap}
    target = {"runtime": "anthropic-compat", "capabilities": can}
    server = serve(rig, reply("Ok."), model=model, level=level, target=target)
    assert (await rig.run(sampling={"temperature": 0.2})).text == "Ok."
    body = server.last.body
    thinking, effort = body.get("thinking", {}), body.get("output_config", {}).get("effort")
    assert (thinking.get("type"), thinking.get("budget_tokens", effort)) == (kind, depth)


@pytest.mark.parametrize(
    ("model", "sent"),
    [(EITHER, {"temperature": 1, "top_k": 40}), (BOUND, {}), ("qwen3", None)],
)
async def test_sampling_is_sent_as_far_as_the_model_takes_it(rig, model, sent):
    asked = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "min_p": 0.1}
    server = serve(rig, reply("Ok."), model=model, target={"runtime": "anthropic-compat"})
    assert (await rig.run(sampling=asked)).text == "Ok."
    assert {k: v for k, v in server.last.body.items() if k in asked} == (
        asked if sent is None else sent
    )


@pytest.mark.parametrize("model", [BUDGETED, BOUND])
async def test_signed_thinking_goes_back_whole_and_in_order_after_a_restart(rig, model):
    blocks = [thought("Hm, é.\n"), redacted(), {"type": "text", "text": "So."}, thought(""), WRITE]
    server = serve(rig, reply(*blocks), reply("Done."), reply("Yes."), model=model, level="high")
    await rig.run()
    assert (await rig.run(resume=rig.ledger.parent.name)).text == "Yes."
    assert server.last.messages[1]["content"] == blocks
    assert server.last.usage["cache_creation_input_tokens"] < 50
    assert not server.refused


async def test_unsigned_thinking_is_shown_but_not_sent_back(rig):
    script = reply(thought("Hm.", signed=False), WRITE), reply("Done.")
    server = serve(rig, *script, model="qwen3", level="low", target={"runtime": "anthropic-compat"})
    assert (await rig.run()).text == "Done."
    assert "".join(delta.text for delta in rig.seen(events.ThinkingDelta)) == "Hm."
    assert not blocks_of(server.last, *THOUGHTS)
    assert server.last.body["thinking"]["type"] == "enabled"


async def test_thinking_goes_to_no_other_model(rig):
    server = serve(rig, reply(thought("Hm."), "One."), reply("Two."), level="low")
    async with rig.open() as session:
        await session.run("First.")
        await session.configure({"orchestrator.model": BOUND})
        assert (await session.run("Second.")).text == "Two."
    assert server.last.body["model"] == BOUND
    assert not server.refused


async def test_a_loop_that_began_without_thinking_ends_without_it(rig):
    server = serve(rig, reply(WRITE), reply("Done."), reply("Yes."), model=BUDGETED, level="low")
    async with rig.open() as session:
        await session.run("First.")
        await session.run("Second.")
    assert ["thinking" in request.body for request in server.requests] == [True, False, True]


async def test_a_signature_that_the_server_disowns_is_withdrawn_once(rig):
    script = reply(thought("Old."), "One."), reply(new := thought("New."), WRITE), reply("Two.")
    server = serve(rig, *script, model=BOUND, level="low")
    async with rig.open() as session:
        await session.run("First.")
        server.signed.clear()
        assert (await session.run("Second.")).text == "Two."
    assert len(server.refused) == 1
    assert blocks_of(server.last, *THOUGHTS) == [new]


@pytest.mark.parametrize("model", [BUDGETED, BOUND])
async def test_evictions_inside_a_loop_provoke_no_refusal_and_keep_the_settled_cache(rig, model):
    script = reads(rig, 30, lambda: thought("Next."))
    target = {"capabilities": {"contextWindow": 30_000}}
    server = serve(rig, *script, reply("Done."), model=model, level="minimal", target=target)
    assert (await rig.run()).text == "Done."
    assert not server.refused
    assert all("thinking" in request.body for request in server.requests)
    markers = [json.dumps(request.messages).count("[evicted ref=") for request in server.requests]
    evictions = [at for at in range(1, len(markers)) if markers[at] > markers[at - 1]]
    after = evictions[0] + 1
    assert blocks_of(server.requests[after], *THOUGHTS)[-1] == script[after - 1].blocks[0]
    first, second = (server.requests[at].usage["cache_read_input_tokens"] for at in evictions[:2])
    assert second > first + 200


@pytest.mark.parametrize("model", [BUDGETED, EITHER, BOUND])
@pytest.mark.parametrize("thinks_every", [1, 8])
async def test_folded_steps_provoke_no_refusal(rig, model, thinks_every):
    def turn(name):
        for n in range(8):
            write = use("write", path=f"{name}{n}", content="word " * 1_200)
            yield reply(*[thought("Next.")] * (n % thinks_every == 0), write)
        yield reply("Done.")

    target = {"capabilities": {"contextWindow": 12_000}}
    server = serve(rig, *turn("a"), *turn("b"), model=model, level="minimal", target=target)
    assert (await rig.run()).text == (await rig.run(resume=True)).text == "Done."
    assert not server.refused
    assert "Timeline of old steps" in json.dumps(server.last.messages[0])
    assert not rig.entries("compactionSummary")


async def test_the_cache_is_found_behind_more_blocks_than_the_server_looks_back(rig):
    many = [step.blocks[0] for step in reads(rig, 14)]
    server = serve(rig, reply(WRITE), reply(many.pop()), reply(*many), reply("Done."))
    assert (await rig.run()).text == "Done."
    before, after = (request.usage for request in server.requests[-2:])
    held = before["cache_read_input_tokens"] + before["cache_creation_input_tokens"]
    assert after["cache_read_input_tokens"] == held


@pytest.mark.parametrize("model", [BUDGETED, BOUND])
async def test_a_summary_forbids_calls_and_the_session_goes_on(rig, model):
    script = [*reads(rig, 8, lambda: thought("Next.")), reply(thought("End."), "Read.")]
    target = {"capabilities": {"contextWindow": 40_000}}
    after = reply("All eight were read."), reply("Yes.")
    server = serve(rig, *script, *after, model=model, level="low", target=target)
    async with rig.open() as session:
        await session.run("Read them.")
        await session.compact()
        assert server.last.body["tool_choice"] == {"type": "none"}
        assert server.last.body["tools"] == server.requests[0].body["tools"]
        assert (await session.run("Sure?")).text == "Yes."
    assert "All eight were read." in str(server.last.messages[0])
    assert not server.refused


@pytest.mark.parametrize("vision", [True, False])
async def test_images_travel_in_user_turns_and_results(rig, vision):
    rig.put({"plot.png": PNG})
    script = reply(use("read", path="plot.png")), reply("Seen."), reply("Yes.")
    blind = {"id": "blind", "runtime": "anthropic", "defaultModel": EITHER}
    blind["capabilities"] = {"vision": False}
    server = serve(rig, *script)
    settings = json.loads(rig.settings_file.read_text())
    rig.configure(**settings | {"targets": [*settings["targets"], blind | {"url": server.url}]})
    async with rig.open() as session:
        await session.run("Look.", [rig.project / "plot.png"])
        await session.configure({"orchestrator.target": "claude" if vision else "blind"})
        assert (await session.run("Sure?")).text == "Yes."
    (result,) = blocks_of(server.last, "tool_result")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    for content in (server.last.messages[0]["content"], result["content"]):
        assert [b["source"] for b in content if b["type"] == "image"] == [source] * vision
        assert ("An image is left out" in str(content)) != vision


async def test_a_session_moves_between_providers(rig):
    def odd_call():
        made = chat.call_delta("ls", "{}", index=0, id="functions.ls:0")
        return chat.stream(chat.delta(reasoning_content="Foreign."), made, finish="tool_calls")

    lab, target = other_provider(
        rig, odd_call(), odd_call(), chat.says("One."), chat.says("Three.")
    )
    script = reply(thought("Private."), WRITE), reply("Two.")
    server = serve(rig, *script, model=BUDGETED, level="low", others=[target])
    async with rig.open() as session:
        for name, answer in [("lab", "One."), ("claude", "Two."), ("lab", "Three.")]:
            await session.configure({"orchestrator.target": name})
            assert (await session.run("Go.")).text == answer
    ids = [block["id"] for block in blocks_of(server.last, "tool_use")]
    assert ids == ["functions_ls_0", "functions_ls_0_1", WRITE["id"]]
    assert "Foreign." not in str(server.last.body)
    assert "Private." not in str(lab.last.body)


@pytest.mark.parametrize(
    ("first", "stop"),
    [
        (reply(WRITE, use("write", '{"path": "b'), stop="max_tokens"), "callCut"),
        (reply(thought("Hm."), " ", WRITE, stop="model_context_window_exceeded"), "callCut"),
        (reply(WRITE, use("write", '{"path": }')), "malformed"),
        (reply("Here.", WRITE, use("write", "[1]")), "malformed"),
        (reply(thought("On and on"), stop="max_tokens"), "length"),
    ],
)
async def test_no_call_runs_from_a_reply_that_is_cut_off_or_malformed(rig, first, stop):
    server = serve(rig, first, reply("Ok."), level="low")
    assert (await rig.run()).text == "Ok."
    assert not (rig.project / "made.txt").exists()
    assert f'"stop":"{stop}"' in rig.ledger.read_text()
    assert not server.refused


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (reply(WRITE, then=[]), "broke off"),
        (reply(WRITE, then=[None]), "broke"),
        (reply(WRITE, then=[30]), "streamStallMs"),
        (reply(WRITE, then=[error("overloaded_error", "Overloaded")]), "Overloaded"),
        (reply(WRITE, then=["event: message_delta\ndata: {\n\n"]), "something other"),
        (refuses(529, "Overloaded"), "529"),
        (refuses(429, "Slow down", {"Retry-After": "0"}), "in 0 s"),
    ],
)
async def test_a_passing_fault_is_retried_by_quire_alone(rig, fault, told):
    server = serve(rig, fault, reply("Ok."), retry={"baseDelayMs": 1, "streamStallMs": 1_000})
    assert (await rig.run()).text == "Ok."
    assert told in rig.notices
    assert len(server.requests) == 2
    assert not (rig.project / "made.txt").exists()


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (refuses(401, f"invalid x-api-key {KEY}"), "[hidden]. `quire auth status"),
        (refuses(404, "model: no such"), f"the model `{EITHER}`"),
        (reply(WRITE, stop="refusal"), "declined"),
        (chat.Response(["<html>"], headers={"Content-Type": "text/html"}), "Check its url"),
        (chat.Response([30]), "firstTokenMs"),
    ],
)
async def test_a_lasting_fault_ends_the_turn_with_advice(rig, fault, told):
    server = serve(rig, fault, retry={"firstTokenMs": 2_000})
    assert told in (await rig.run(api_key=KEY)).reason
    assert len(server.requests) == 1
    assert KEY not in rig.ledger.read_text()


async def test_an_overflow_teaches_the_real_window(rig):
    too_long = refuses(400, "prompt is too long: 25000 tokens > 24000 maximum")
    serve(rig, *reads(rig, 10), too_long, reply("Done."), reply("Done."))
    assert (await rig.run()).text == "Done."
    assert "24,000" in rig.notices


async def test_a_server_that_is_down_fails_at_once(rig):
    serve(rig).close()
    assert "Cannot reach `claude` at 127.0.0.1" in (await rig.run()).reason
    assert "Retry" not in rig.notices


async def test_a_company_certificate_is_trusted_through_ssl_cert_file(rig):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    serve(rig, reply("Ok."), tls=tls)
    assert "Set SSL_CERT_FILE" in (await rig.run()).reason
    authority.cert_pem.write_to_path(rig.root / "ca.pem")
    os.environ["SSL_CERT_FILE"] = str(rig.root / "ca.pem")
    assert (await rig.run()).text == "Ok."


async def test_a_model_without_tools_is_given_a_schema(rig):
    forms = {"tool": "write", "arguments": WRITE["input"]}, {"answer": "Done."}
    target = {"runtime": "anthropic-compat", "capabilities": {"tools": False}}
    server = serve(rig, *(reply(json.dumps(form)) for form in forms), model="small", target=target)
    assert ((await rig.run()).text, rig.text("made.txt")) == ("Done.", "x")
    assert "anyOf" in server.last.body["output_config"]["format"]["schema"]
    assert "tools" not in server.last.body


@given(st.dictionaries(st.text(), st.text() | st.integers(-9, 9), min_size=1), st.data())
def test_arguments_survive_any_division_and_no_part_of_them_is_a_call(arguments, data):
    text = json.dumps(arguments)
    cut = data.draw(st.integers(1, len(text) - 1))

    def calls_from(*pieces):
        route = Route(ModelInfo("claude", EITHER, 1, 1), RUNTIMES["anthropic"], "")
        builder = MessagesReplyBuilder(route, b"", print)
        builder.add(
            MessagesEvent("content_block_start", content_block=MessagesPart("tool_use", name="ls"))
        )
        for piece in pieces:
            builder.add(
                MessagesEvent("content_block_delta", delta=MessagesPart(partial_json=piece))
            )
        builder.add(MessagesEvent("message_delta", delta=MessagesPart(stop_reason="tool_use")))
        return [call.arguments for call in builder.message().calls]

    assert calls_from(text[:cut], text[cut:]) == [arguments]
    assert calls_from(text[:cut]) == []


@pytest.fixture
def bedrock(rig):
    """Start a server for a Bedrock target, with made-up credentials."""
    from anthropic._cloud_clients.aws import _auth

    _auth._get_session.cache_clear()  # the SDK keeps credentials for the life of the process
    os.environ |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "eu-west-1",
        "AWS_ACCESS_KEY_ID": "AKIAMADEUP",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_SESSION_TOKEN": "made-up-session-token",
    }
    model = f"eu.anthropic.{BUDGETED}-20251001-v1:0"
    target = {"runtime": "bedrock"}
    return lambda *script: serve(rig, *script, model=model, level="low", target=target)


@pytest.mark.parametrize("key", [None, KEY])
async def test_bedrock_is_reached_by_signature_or_by_key(rig, bedrock, key):
    os.environ["AWS_BEARER_TOKEN_BEDROCK"] = "stray"  # it is only for AWS's own address
    server = bedrock(reply(signed := thought("Hm."), WRITE), reply("Done."))
    assert ((await rig.run(api_key=key)).text, rig.text("made.txt")) == ("Done.", "x")
    assert blocks_of(server.last, *THOUGHTS) == [signed]
    authorization = header(server.last, "authorization")
    if key:
        assert authorization == f"Bearer {KEY}"
    else:
        assert authorization.startswith("AWS4-HMAC-SHA256 Credential=AKIAMADEUP/")
        assert "/eu-west-1/bedrock/" in authorization


async def test_bedrocks_session_token_is_struck_from_a_refusal(rig, bedrock):
    bedrock(refuses(403, "Bad signature for x-amz-security-token:made-up-session-token"))
    assert "x-amz-security-token:[hidden]" in (await rig.run()).reason


async def test_a_damaged_bedrock_stream_is_retried(rig, bedrock):
    bedrock(reply(WRITE, then=["x" * 40]), reply("Ok."))
    assert (await rig.run()).text == "Ok."
    assert not (rig.project / "made.txt").exists()


async def test_bedrock_says_what_it_lacks(rig, bedrock, monkeypatch):
    server = bedrock()
    del os.environ["AWS_ACCESS_KEY_ID"]
    assert "no usable AWS credentials" in (await rig.run()).reason
    del os.environ["AWS_REGION"]
    with pytest.raises(UsageError, match="Set AWS_REGION"):
        await rig.run()
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "quire.models.anthropic.bedrock")
    with pytest.raises(UsageError, match=r"\[bedrock\]"):
        await rig.run()
    assert not server.requests


async def test_arguments_that_were_encoded_twice_are_read(rig):
    twice = json.dumps(json.dumps({"path": "made.txt", "content": "x"}))
    serve(rig, reply(use("write", twice)), reply("Ok."))
    assert ((await rig.run()).text, rig.text("made.txt")) == ("Ok.", "x")
