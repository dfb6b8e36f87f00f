"""Reaching a server: addresses, keys, proxies, certificates, patience and retries."""

import json
import os
import shutil
import ssl
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from support.server import Response, delta, refuses, says, stream

from quire import UsageError
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall, ToolMessage, UserMessage
from quire.core.model import ModelInfo, Prompt, Request
from quire.models import failures
from quire.models.chat.request import ChatRequestWriter
from quire.models.route import Route
from quire.models.runtimes import RUNTIMES
from quire.models.tuning import Tuning


@pytest.mark.parametrize(
    ("form", "path"),
    [
        ("127.0.0.1:{}", "/v1/chat/completions"),
        ("http://localhost:{}/v1/", "/v1/chat/completions"),
        ("http://127.0.0.1:{}/v1/chat/completions", "/v1/chat/completions"),
        ("http://127.0.0.1:{}/v1beta/openai?v=2", "/v1beta/openai/chat/completions?v=2"),
    ],
)
async def test_forms_of_url(rig, form, path):
    server = rig.serve(says("Ok."))
    rig.serve(target={"url": form.format(server.port)})
    await rig.run()
    assert server.last.path == path


@pytest.mark.parametrize(
    ("target", "told"),
    [
        ({"url": "ftp://127.0.0.1"}, "url of target `lab` cannot be used"),
        ({"url": "127.0.0.1:eighty"}, "url of target `lab` cannot be used"),
        ({"url": None}, "has no url"),
        ({"defaultModel": None}, "names no model"),
        ({"runtime": "lamacpp"}, "Did you mean `llamacpp`"),
        ({"auth": {"apiKeyEnvVar": "LAB_KEY"}}, "takes its key from LAB_KEY"),
        ({"auth": {"headers": {"X": "a\r\nb: c"}}}, "line break"),
    ],
)
async def test_a_target_that_cannot_work_leaves_no_session(rig, target, told):
    rig.serve(target=target)
    with pytest.raises(UsageError, match=told):
        await rig.run()
    assert not (rig.home / "state").exists()


async def test_a_key_is_sent_and_never_recorded(rig):
    os.environ["LAB_KEY"] = "made-up-key-123\n"
    auth = {"apiKeyEnvVar": "LAB_KEY", "headers": {"X-Team": "hpc"}}
    server = rig.serve(refuses(401, "Bad key made-up-key-123"), target={"auth": auth})
    assert "quire auth login" in (await rig.run()).reason
    assert server.last.headers["Authorization"] == "Bearer made-up-key-123"
    assert server.last.headers["X-Team"] == "hpc"
    assert "made-up-key" not in rig.ledger.read_text()


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_obeyed(rig, as_date):
    def busy(_):
        wait = formatdate(time.time() + 2, usegmt=True) if as_date else "1"
        return refuses(429, "Too many tokens per minute", {"Retry-After": wait})

    server = rig.serve(busy, says("Ok."))
    assert (await rig.run()).text == "Ok."
    assert server.requests[1].at - server.requests[0].at >= 1


def gemini_limit(period, words="", delay=None):
    details = [{"violations": [{"quotaId": f"GenerateRequests{period}PerProjectPerModel"}]}]
    if delay:
        details.append({"retryDelay": delay})
    said = f"You exceeded your current quota, please check your plan.\n{words}"
    return json.dumps([{"error": {"code": 429, "message": said, "details": details}}])


@pytest.mark.parametrize(
    ("said", "headers", "wait"),
    [
        (gemini_limit("PerMinute", "limit: 10", "26s"), {}, 26),
        (gemini_limit("PerMinute", "Please retry in 55.5s.", "55s"), {}, 55.5),
        (gemini_limit("PerMinute", "Please retry in 250ms.", "0s"), {}, 0.25),
        (gemini_limit("PerMinute", delay="26s"), {"retry-after": "3"}, 3),
        (gemini_limit("PerMinute"), {}, None),
        ("You exceeded your current quota. Please retry in 55.5s.", {}, 55.5),
        ("Rate limit reached. Please try again in 1h2m3.5s.", {}, 3723.5),
    ],
)
def test_a_passing_limit_gives_its_wait(said, headers, wait):
    route = Route(ModelInfo("lab", "m", 9000, 900), RUNTIMES["google"], "")
    error = failures.parse_refusal(route, 429, said, headers)
    assert (error.transient, error.retry_after) == (True, wait)


@pytest.mark.parametrize(
    ("refusal", "told"),
    [
        (Response([gemini_limit("PerDay", delay="1s")], 429, {}), "quota is spent"),
        (Response([gemini_limit("PerMinute", "limit: 0, model: m", "1s")], 429, {}), "is spent"),
        (refuses(429, "Slow down", {"Retry-After": "7200"}), "a wait of 120 minutes"),
        (refuses(429, "No credit", code="insufficient_quota"), "quota is spent"),
        (refuses(400, "Bad request"), "answered 400: Bad request."),
        (refuses(404, "No such model"), "url and the model `m`"),
        (stream(finish="content_filter"), "content filter"),
        (Response(["<html>"], headers={"Content-Type": "text/html"}), "Check its url"),
    ],
)
async def test_what_waiting_cannot_mend_is_not_retried(rig, refusal, told):
    server = rig.serve(refusal, says("Ok."))
    assert told in (await rig.run()).reason
    assert len(server.requests) == 1


async def test_the_wait_doubles_up_to_its_ceiling(rig):
    rig.serve(*[refuses(502, "Down")] * 3, says("Ok."), retry={"baseDelayMs": 10, "maxDelayMs": 30})
    assert (await rig.run()).text == "Ok."
    assert [line.rpartition(" in ")[2] for line in rig.notices.split("\n")] == [
        "0.01 s.",
        "0.02 s.",
        "0.03 s.",
    ]


async def test_an_unreachable_server_fails_without_retries(rig):
    rig.serve().close()
    assert "Start the server" in (await rig.run()).reason
    assert not rig.notices


async def test_a_slow_first_token_is_not_a_stall(rig):
    rig.serve(
        stream(delta(role="assistant"), 1.2, delta(content="Ok.")), retry={"streamStallMs": 1000}
    )
    assert (await rig.run()).text == "Ok."
    assert not rig.notices


@pytest.mark.parametrize(
    ("key", "parts"), [("firstTokenMs", [30]), ("streamStallMs", [delta(content="a"), 30])]
)
async def test_silence_names_the_setting_to_raise(rig, key, parts):
    rig.serve(stream(*parts), retry={key: 100, "enabled": False})
    assert f"raise retry.{key}" in (await rig.run()).reason


async def test_loopback_goes_direct_and_other_hosts_use_the_proxy(rig):
    proxy = rig.serve(says("Proxied."))
    os.environ["HTTP_PROXY"] = proxy.url
    rig.serve(says("Direct."))
    assert (await rig.run()).text == "Direct."
    rig.serve(target={"url": "http://model.invalid"})
    assert (await rig.run()).text == "Proxied."
    assert proxy.last.path == "http://model.invalid/v1/chat/completions"


async def test_no_proxy_is_honoured(rig):
    proxy, server = rig.serve(says("Proxied."), says("Proxied.")), rig.serve(says("Direct."))
    os.environ["HTTP_PROXY"] = proxy.url
    # The resolver reads this as 127.0.0.1, but to Quire it is a host name.
    rig.serve(target={"url": f"http://0x7f000001:{server.port}"})
    assert (await rig.run()).text == "Proxied."
    os.environ["NO_PROXY"] = "0x7f000001"
    assert (await rig.run()).text == "Direct."


async def test_a_company_certificate_is_trusted_through_ssl_cert_file(rig):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    rig.serve(says("Ok."), tls=tls)
    assert "Set SSL_CERT_FILE" in (await rig.run()).reason
    os.environ["SSL_CERT_FILE"] = str(rig.root / "ca.pem")
    with pytest.raises(UsageError, match="Check SSL_CERT_FILE"):
        await rig.run()
    authority.cert_pem.write_to_path(rig.root / "ca.pem")
    assert (await rig.run()).text == "Ok."


async def test_a_rate_limit_that_mentions_billing_is_retried(rig):
    rig.serve(refuses(429, "Rate limit reached. Raise it under /account/billing"), says("Ok."))
    assert (await rig.run()).text == "Ok."


def llamacpp(window):
    props = {"default_generation_settings": {"n_ctx": window}}
    return {"/v1/models": {"data": [{"id": "any.gguf"}]}, "/props": props}


def listed(key):
    return {
        "data": [{"id": "other", key: 99}, {"id": "m", key: 65_536, "max_context_length": 10**6}]
    }


@pytest.mark.parametrize(
    ("configured", "used"), [(None, 65_536), (200_000, 65_536), (20_000, 20_000)]
)
@pytest.mark.parametrize(
    ("runtime", "pages"),
    [
        ("llamacpp", llamacpp(65_536)),
        ("lmstudio", {"/api/v0/models": listed("loaded_context_length")}),
        ("vllm", {"/v1/models": listed("max_model_len")}),
    ],
)
async def test_the_loaded_window_is_used(rig, runtime, pages, configured, used):
    server = rig.serve(target={"runtime": runtime, "capabilities": {"contextWindow": configured}})
    server.pages = pages
    async with rig.open() as session:
        assert (session.model.window, rig.notices) == (used, "")


@pytest.mark.parametrize(
    "page", [None, [], {"data": [1]}, {"default_generation_settings": {"n_ctx": 0}}]
)
async def test_a_server_that_does_not_give_its_window_is_still_used(rig, page):
    rig.serve(target={"runtime": "llamacpp"}).pages = llamacpp(0) | {"/props": page}
    async with rig.open() as session:
        assert session.model.window == 32_768


async def test_a_small_window_draws_a_warning(rig):
    server = rig.serve(says("Ok."), target={"runtime": "llamacpp"})
    server.pages = llamacpp(4096)
    await rig.run()
    assert "a window of only 4,096 tokens" in rig.notices


async def test_a_resumed_session_keeps_its_window_when_the_server_is_slow_to_say(rig):
    server = rig.serve(says("Ok."), target={"runtime": "llamacpp"})
    server.pages = llamacpp(131_072)
    await rig.run()
    shutil.rmtree(rig.home / "cache/servers")
    server.pages = {"/v1/models": lambda: time.sleep(30)}
    async with rig.open(resume=True) as session:
        assert session.model.window == 131_072


MESSAGES = [
    UserMessage((Text("Go."),)),
    AssistantMessage((Text("So."),)),
    AssistantMessage((Thinking("Hm."),), "length"),
    AssistantMessage((ToolCall("a", "ls", {}),), "toolUse"),
    ToolMessage((Text("one"),), "a", "ls"),
    ToolMessage((Text("two"), Text("parts")), "a", "ls"),
]


@given(st.lists(st.lists(st.sampled_from(MESSAGES), max_size=4), max_size=6), st.integers(0, 6))
def test_a_request_is_the_same_whatever_was_sent_before_it(additions, cut_at):
    route = Route(ModelInfo("lab", "m", 9_999, 99), RUNTIMES["mistral"], "http://127.0.0.1:1")
    writer = ChatRequestWriter(route)
    tuning = Tuning((), {}, frozenset())
    messages = []
    for step, added in enumerate(additions):
        messages = (messages[1:] if step == cut_at else messages) + added
        request = Request(Prompt("S" * (step // 2), ()), messages, 99, Path())
        whole = ChatRequestWriter(route)._encode_steps(messages, Path())
        system = [{"role": "system", "content": request.prompt.system}] if step > 1 else []
        sent = json.loads(b"".join(writer.body(request, tuning)))["messages"]
        assert sent == system + json.loads(b"[%s]" % whole[1:])
