"""OpenAI's Responses protocol, through whole sessions against a strict scripted server."""

import os
import ssl

import pytest
import trustme
from support.responses_server import (
    ResponsesServer,
    event,
    fails,
    function,
    message,
    reasoning,
    responds,
)
from support.rig import PNG
from support.routes import opened
from support.server import Response, call_delta, delta, refuses, says, stream

from quire import UsageError, events
from quire.context.units import without_thinking
from quire.core.messages import Text, Usage, UserMessage
from quire.core.model import ModelInfo, Prompt, Request
from quire.models.route import Route
from quire.models.runtimes import RUNTIMES

OK = responds(message("Ok."))
WRITE = function("write", path="f", content="x")


def serve(rig, *script, target=None, retry=None, others=(), **model):
    server = ResponsesServer(*script, **model)
    rig.servers.append(server)
    cloud = {"id": "cloud", "runtime": "openai", "url": server.url, "defaultModel": "gpt-max"}
    rig.configure(
        targets=[cloud | (target or {}), *others],
        orchestrator={"target": "cloud"},
        retry={"baseDelayMs": 1} | (retry or {}),
    )
    return server


def kinds(request):
    return [item.get("type") or item["role"] for item in request.body["input"]]


async def test_reasoning_is_shown_and_goes_back_intact_even_after_a_resume(rig):
    rig.put({"a": "AAA"})
    thought, said = reasoning("First.", "Second."), message("Reading.", phase="commentary")
    server = serve(rig, responds(thought, said, function("read", path="a")), OK, OK)
    assert (await rig.run(thinking="high")).text == "Ok."
    await rig.run(thinking="high", resume=True)
    _, second, third = (request.body for request in server.requests)
    assert "".join(d.text for d in rig.seen(events.ThinkingDelta)) == "First.\n\nSecond."
    assert (server.last.path, server.refused) == ("/v1/responses", [])
    assert second["reasoning"] == {"effort": "high", "summary": "auto"}
    assert second["input"][1:3] == [
        thought,
        {"role": "assistant", "content": "Reading.", "phase": "commentary"},
    ]
    assert second["input"][-1]["output"] == "AAA"
    assert third["input"][:5] == second["input"]
    assert len({request.body["prompt_cache_key"] for request in server.requests}) == 1


async def test_folded_steps_take_their_reasoning_with_them(rig):
    def turn(name):
        for n in range(8):
            write = function("write", path=f"{name}{n}", content="word " * 1_200)
            yield responds(reasoning("Next."), write)
        yield responds(message("Ok."))

    server = serve(rig, *turn("a"), *turn("b"), target={"capabilities": {"contextWindow": 12_000}})
    await rig.run(thinking="high")
    assert (await rig.run(thinking="high", resume=True)).text == "Ok."
    assert not server.refused
    assert "Timeline of old steps" in str(server.last.body["input"][1])
    assert (
        0 < kinds(server.last).count("reasoning") <= kinds(server.last).count("function_call") < 9
    )


async def test_evicted_reasoning_is_left_out(rig):
    server = serve(rig, responds(reasoning("Hm."), message("So.")), OK)
    route = Route(ModelInfo("cloud", "gpt", 9000, 900), RUNTIMES["openai"], server.url)
    asked, prompt = UserMessage((Text("Go."),)), Prompt("Be brief.", ())
    async with opened(route) as model:
        reply = await model.reply(Request(prompt, [asked], 1, rig.root), rig.events.append)
        history = [asked, without_thinking(reply), asked]
        await model.reply(Request(prompt, history, 1, rig.root), rig.events.append)
    assert (kinds(server.last), server.refused) == (["user", "assistant", "user"], [])


async def test_reasoning_sealed_for_another_key_is_dropped_and_new_reasoning_is_not(rig):
    fresh = reasoning("New.")
    script = responds(reasoning("Old."), message("One.")), responds(fresh, function("ls")), OK
    server = serve(rig, *script)
    async with rig.open(thinking="low") as session:
        await session.run("One.")
        server.sealed.clear()
        assert (await session.run("Two.")).text == "Ok."
    assert [i for i in server.last.body["input"] if "summary" in i] == [fresh]
    assert len(server.refused) == 1


async def test_a_session_moves_between_providers_and_models(rig):
    foreign = call_delta("ls", "{}", id="x" * 200, extra_content={"google": {}})
    lab = rig.serve(stream(delta(reasoning_content="Hm."), foreign), says("One."), says("Four."))
    other = {"id": "lab", "runtime": "openai-compat", "url": lab.url, "defaultModel": "gpt-max"}
    cloud = serve(rig, responds(reasoning("Mine."), function("ls")), OK, OK, others=[other])
    changes = [{"target": "lab"}, {"target": "cloud"}, {"model": "o9"}, {"target": "lab"}]
    async with rig.open(thinking="low") as session:
        for change in changes:
            await session.configure({f"orchestrator.{k}": v for k, v in change.items()})
            assert (await session.run("Go on.")).status == "completed"
    assert [kinds(request).count("reasoning") for request in cloud.requests] == [0, 1, 0]
    assert not cloud.refused
    assert "Hm." not in str(cloud.last.body["input"])
    assert "Mine." not in str(lab.last.messages)


@pytest.mark.parametrize(
    ("level", "model", "sent"),
    [
        ("off", {}, {"effort": "none"}),
        ("off", {"efforts": ("minimal", "high")}, {"effort": "minimal", "summary": "auto"}),
        ("minimal", {}, {"effort": "low", "summary": "auto"}),
        ("max", {}, {"effort": "high", "summary": "auto"}),
        ("high", {"verified": False}, {"effort": "high"}),
        ("high", {"efforts": ()}, None),
        ("off", {"efforts": ()}, None),
    ],
)
async def test_the_nearest_effort_is_found_once(rig, level, model, sent):
    server = serve(rig, responds(function("ls")), OK, **model)
    assert (await rig.run(thinking=level)).text == "Ok."
    assert server.last.body.get("reasoning") == sent
    assert all(kinds(request) == ["user"] for request in server.refused)


@pytest.mark.parametrize(("level", "kept"), [("off", {"temperature", "top_p"}), ("high", set())])
async def test_sampling_flags_never_fail_a_request(rig, level, kept):
    sampling = {"temperature": 0.2, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repeat_penalty": 1.1}
    server = serve(rig, OK)
    assert (await rig.run(thinking=level, sampling=sampling)).text == "Ok."
    assert server.last.body.keys() & sampling.keys() == kept


async def test_an_image_travels_in_its_result(rig):
    rig.put({"p.png": PNG})
    script = responds(function("read", path="p.png")), OK
    server = serve(rig, *script, target={"capabilities": {"vision": True}})
    await rig.run()
    _, image = server.last.body["input"][-1]["output"]
    assert image["image_url"].startswith("data:image/png;base64,iVBOR")


async def test_usage_is_divided_and_priced(rig):
    counts = {
        "input_tokens": 5000,
        "output_tokens": 100,
        "input_tokens_details": {"cached_tokens": 3000, "cache_write_tokens": 1000},
        "output_tokens_details": {"reasoning_tokens": 60},
    }
    pricing = {"input": 2, "output": 10, "cacheRead": 1, "cacheWrite": 4}
    serve(rig, responds(message("Ok."), usage=counts), target={"pricing": pricing})
    assert (await rig.run()).usage == Usage(1000, 100, 3000, 1000, 60, 0.01)


@pytest.mark.parametrize(
    "reply",
    [
        responds(reasoning("Hm."), WRITE, cut="max_output_tokens"),
        responds(reasoning("Hm."), cut="max_output_tokens"),
        responds(reasoning("Hm."), WRITE, function("write", '{"path": "g", "con')),
        responds(WRITE | {"status": "incomplete"}),
        Response(responds(WRITE).parts[:-1]),
        Response([*responds(WRITE).parts[:-1], None]),
        Response([*responds(WRITE).parts[:-1], "data: {broken\n\n"]),
        Response([*responds(WRITE).parts[:-1], *fails("server_error", "Sorry").parts]),
        Response([*responds(WRITE).parts[:-1], {"type": "error", "message": "Sorry"}]),
        Response([*responds(WRITE).parts[:-1], {"error": {"message": "Sorry"}}]),
    ],
)
async def test_no_call_runs_from_an_unfinished_reply_and_the_turn_goes_on(rig, reply):
    server = serve(rig, reply, OK)
    assert (await rig.run()).text.endswith("Ok.")
    assert not (rig.project / "f").exists()
    assert (set(kinds(server.last)), server.refused) == ({"user"}, [])


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (refuses(401, "Incorrect API key: made-up-key-123"), "[hidden]. `quire auth status"),
        (refuses(404, "No such model"), "the model `gpt-max`"),
        (refuses(429, "No credit", code="insufficient_quota"), "quota is spent"),
        (fails("insufficient_quota", "No credit"), "quota is spent"),
        (fails("invalid_prompt", "Flagged"), "Flagged"),
        (responds(cut="content_filter"), "content filter"),
        (Response(["<html>"], headers={"Content-Type": "text/html"}), "Check its url"),
    ],
)
async def test_what_waiting_cannot_mend_is_not_retried(rig, reply, told):
    os.environ["CLOUD_KEY"] = "made-up-key-123"
    server = serve(rig, reply, OK, target={"auth": {"apiKeyEnvVar": "CLOUD_KEY"}})
    assert told in (await rig.run()).reason
    assert len(server.requests) == 1
    assert "made-up-key" not in rig.ledger.read_text()


async def test_only_the_loop_retries(rig):
    server = serve(rig, refuses(503, "Busy"), OK, retry={"enabled": False})
    assert "Busy" in (await rig.run()).reason
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        fails("context_length_exceeded", "Long"),
        refuses(400, "Long", code="context_length_exceeded"),
    ],
)
async def test_an_overflow_is_answered_with_a_summary_that_may_not_call(rig, reply):
    long = responds(message("so " * 3000), usage=None)
    server = serve(rig, long, long, reply, *[responds(message("Ok."), usage=None)] * 3)
    async with rig.open() as session:
        for text in ("One.", "Two.", "Three."):
            assert (await session.run(text)).status == "completed"
    first, _, refused, *later = (request.body for request in server.requests)
    assert len(str(later[-1]["input"])) < len(str(refused["input"]))
    assert (later[0]["tool_choice"], later[0]["tools"]) == ("none", first["tools"])


@pytest.mark.parametrize(
    ("key", "first"),
    [
        ("firstTokenMs", event("output_item.added", item={"type": "reasoning"})),
        ("streamStallMs", event("output_text.delta", delta="a")),
    ],
)
async def test_silence_names_the_setting_to_raise(rig, key, first):
    serve(rig, Response([first, 30]), retry={key: 100, "enabled": False})
    assert f"raise retry.{key}" in (await rig.run()).reason


async def test_a_finished_reply_outlasts_its_connection(rig):
    serve(rig, Response([*OK.parts, None]))
    assert (await rig.run()).text == "Ok."
    assert "Retry" not in rig.notices


async def test_an_unreachable_server_fails_without_retries(rig):
    serve(rig).close()
    assert "Start the server" in (await rig.run()).reason
    assert "Retry" not in rig.notices
    assert "is unknown, so the ceiling may not hold" in rig.notices


async def test_a_company_certificate_is_trusted_through_ssl_cert_file(rig):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    serve(rig, OK, tls=tls)
    assert "Set SSL_CERT_FILE" in (await rig.run()).reason
    os.environ["SSL_CERT_FILE"] = str(rig.root / "ca.pem")
    authority.cert_pem.write_to_path(rig.root / "ca.pem")
    assert (await rig.run()).text == "Ok."


async def test_another_host_is_reached_through_the_proxy_with_its_query(rig):
    proxy = serve(rig, OK, target={"url": "http://model.invalid/openai/v1/responses?v=2"})
    os.environ["HTTP_PROXY"] = proxy.url
    await rig.run()
    assert proxy.last.path == "http://model.invalid/openai/v1/responses?v=2"


@pytest.mark.parametrize(
    ("auth", "sent"),
    [
        ({}, None),
        ({"apiKeyEnvVar": "CLOUD_KEY"}, "Bearer chosen"),
        ({"headers": {"authorization": "Basic mine"}}, "Basic mine"),
    ],
)
async def test_nothing_is_taken_from_the_environment(rig, auth, sent):
    decoy, server = rig.serve(), serve(rig, OK, target={"auth": auth})
    names = ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID")
    os.environ |= {f"OPENAI_{name}": "ambient" for name in names} | {
        "OPENAI_BASE_URL": decoy.url,
        "OPENAI_CUSTOM_HEADERS": "X-Team: ambient\nAuthorization: Bearer ambient",
        "CLOUD_KEY": "chosen",
    }
    assert (await rig.run()).text == "Ok."
    headers = {name.lower(): value for name, value in server.last.headers.items()}
    assert headers.get("authorization") == sent
    assert "ambient" not in str(headers)


async def test_a_target_without_tool_calls_is_refused_before_any_request(rig):
    server = serve(rig, OK, target={"capabilities": {"tools": False}})
    with pytest.raises(UsageError, match="works only with tool calls"):
        await rig.run()
    assert not server.requests


async def test_a_model_without_tools_is_not_told_to_turn_them_off(rig):
    serve(rig, refuses(400, "gpt-max does not support tools"))
    assert (await rig.run()).reason.endswith("Choose a model that can call tools.")
