"""The real llama.cpp server, with the smallest real model."""

import json
import os
import socket
import subprocess
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from threading import Thread

import psutil
import pytest
from support.folders import FIXTURES
from support.rig import PATIENCE, is_running, need, processes, wait_for
from support.weights import TINY, tiny_weights

from quire import events

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("xllamacpp"), reason="the `local` extra is not installed"),
    pytest.mark.xdist_group("embedded"),
]


@pytest.fixture
async def weights(rig, request):
    return await tiny_weights(rig, request)


@pytest.fixture
def refusing_hub(weights):
    asked = []

    class Refuse(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(403)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuse) as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        yield asked
        hub.shutdown()


def server_name(parent):
    servers = (p for p in processes() if "quire.models.embedded.serve" in p.info["cmdline"])
    return next((server for server in servers if server in psutil.Process(parent).children()), None)


def listening(process):
    return [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]


async def test_the_second_request_reuses_the_prefix_cache(rig, weights, refusing_hub):
    rig.configure(defaults={"maxTokens": 80}, guardrails={"turnToolCallBudget": 1})
    async with rig.open(**TINY, autonomy="read-only", sampling={"temperature": 0}) as session:
        await session.run("Say hello.")
        await session.run("Say goodbye.")
    replies = [e.message for e in rig.seen(events.MessageAdded) if hasattr(e.message, "usage")]
    first, second = (reply.usage for reply in replies[:2])
    assert first.cache_read == 0
    assert 200 < first.prompt <= 700
    assert second.cache_read >= first.prompt - 5  # all but the opening of the reply
    assert "malformed" not in {reply.stop for reply in replies}
    assert refusing_hub == []


async def test_the_server_is_on_loopback_needs_its_key_and_stops(rig, weights):
    async with rig.open(str(weights), target="embedded", window=1024, kv_cache="q8_0") as session:
        server = server_name(os.getpid())
        ((host, port),) = listening(server)
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            urllib.request.urlopen(f"http://{host}:{port}/v1/chat/completions", body)
        refusal.value.close()
        assert (host, session.model.window) == ("127.0.0.1", 1024)
    assert not is_running(server.pid)


def test_the_server_does_not_outlive_a_killed_quire(rig, weights):
    with rig.start("run", "--target", "embedded", "--model", weights, "Count to 1000.") as process:
        server = wait_for(lambda: server_name(process.pid))
        wait_for(lambda: listening(server))
        process.kill()
    wait_for(lambda: not is_running(server.pid))


def test_when_the_hub_refuses_the_default_the_fallback_is_tried(rig, refusing_hub):
    told = rig.quire("run", "--target", "embedded", "Go.", expect=1).stderr
    assert "refused unsloth/Qwen3.5-4B-GGUF (HTTP 403). Using smollm3-3b" in told
    assert "Cannot download HuggingFaceTB/SmolLM3-3B" in told
    assert "--model PATH.gguf" in told


def test_a_damaged_model_file_is_reported(rig):
    rig.put({"m.gguf": b"GGUF" + bytes(100)})
    told = rig.quire("run", "--target", "embedded", "--model", "m.gguf", "Go.", expect=1).stderr
    assert "The embedded model did not start" in told


async def test_the_real_servers_overflow_is_understood(rig, weights):
    outcome = await rig.run(str(weights), "0.123456789 " * 120, target="embedded", window=1024)
    assert "exceeds the available context size" in outcome.reason
    assert "Nothing more can be removed" in outcome.reason


@pytest.mark.parametrize("runtime", ["llamacpp", "anthropic-compat"])
def test_a_real_llama_server_is_configured_probed_and_calls_a_tool(rig, weights, runtime):
    """The model's own chat template has no tools, so the server is given one that has."""
    need("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    template = FIXTURES / "tools.jinja"
    command = ["llama-server", "--port", port, "--jinja", "--chat-template-file", template]
    command += ["-m", weights, "-c", "8192", "-np", "1", "-t", "1"]
    log = rig.root / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_for(lambda: is_healthy(port))
            flags = ["--runtime", runtime, "--url", f"127.0.0.1:{port}", "--max-tokens", "80"]
            assert not rig.quire("configure", "--id", "real", *flags).stderr
            (probed,) = json.loads(rig.quire("targets", "--probe", "--json").stdout)["targets"]
            assert [(m["window"], m["windowOrigin"]) for m in probed["models"]] == [
                (8192, "discovered")
            ]
            task = "Use the write tool to create hello.txt with the content hi."
            with rig.start("run", "--autonomy", "full-auto", "--temperature", "0", task) as run:
                made = rig.project / "hello.txt"
                wait_for(lambda: made.exists() or run.poll() is not None, 5 * PATIENCE)
                run.terminate()  # so small a model may go on without end
                assert "Traceback" not in run.communicate()[1]
        finally:
            server.kill()
    assert "toolUse" in [entry["message"].get("stop") for entry in rig.entries("message")]
    assert made.exists()


def is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return False
