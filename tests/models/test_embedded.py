"""The real llama.cpp server, with the smallest real model."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import AsyncExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace
from support.folders import FIXTURES
from support.rig import PATIENCE, is_running, need, processes, wait_for
from support.server import calls
from support.weights import TINY, tiny_weights
from support.workers import serve_dispatcher, worker_processes

from quire import events
from quire.core.messages import UserMessage
from quire.core.model import Prompt, Request
from quire.dispatch.connect import connect
from quire.models.embedded.registry import Ready, ServeOptions, ServerRegistry, server_id
from quire.models.route import ModelChoice
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.workspace.processes import Processes

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not find_spec("xllamacpp"), reason="the `local` extra is not installed"),
    pytest.mark.xdist_group("embedded"),
]

HOLD = f"""
import asyncio, quire
async def main():
    async with quire.open_session(".", **{TINY}):
        print(flush=True)
        await asyncio.sleep(999)
asyncio.run(main())
"""


@pytest.fixture
async def weights(rig, request):
    return await tiny_weights(rig, request)


@pytest.fixture
def one_core():
    """Give the server one thread, since several spin in wait for each other on a busy machine."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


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


def servers(rig):
    """List this test's server processes, with any that are about to find that they lost."""
    ours = {"quire.models.embedded.serve", str(rig.home / "state/embedded-servers")}
    return [process for process in processes() if ours <= set(process.info["cmdline"])]


def entries(rig, role=""):
    return sorted(rig.home.glob(f"state/embedded-servers/*-{role}*@*"))


def only_server(rig):
    """Wait until there is just one server, and it is ready."""
    wait_for(lambda: any(entry.stat().st_size for entry in entries(rig, "server")))
    return wait_for(lambda: len(found := servers(rig)) == 1 and found[0])


def wait_until_gone(rig):
    wait_for(lambda: not servers(rig))
    assert entries(rig) == []


@contextmanager
def other_session(rig):
    """Keep a session open in another process, which prints a line once it is."""
    command = [sys.executable, "-c", HOLD]
    with subprocess.Popen(command, cwd=rig.project, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def answers(rig, **options):
    """Tell whether the model, opened anew, writes something."""
    async with opened(rig, **options) as model:
        return await speaks(model)


def opened(rig, **options):
    choice, paths = ModelChoice(**TINY | options), Paths.from_environment()
    settings = load_configuration(paths, rig.project).settings
    return connect(settings, choice, paths, Processes(rig.project), rig.events.append)


async def speaks(model, on_delta=lambda _: None, tokens=2):
    request = Request(Prompt("", ()), [UserMessage("Count to 1000.")], tokens, Path())
    return (await model.reply(request, on_delta)).usage.output > 0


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
        server = only_server(rig)
        ((host, port),) = listening(server)
        body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            urllib.request.urlopen(f"http://{host}:{port}/v1/chat/completions", body)
        refusal.value.close()
        assert (host, session.model.window) == ("127.0.0.1", 1024)
    wait_until_gone(rig)


@pytest.mark.usefixtures("one_core")
async def test_sessions_share_a_server_until_the_last_is_killed(rig, weights):
    with other_session(rig) as first, other_session(rig) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        server = only_server(rig)
        starter, other = (first, second) if server.ppid() == first.pid else (second, first)
        starter.kill()
        wait_for(lambda: len(entries(rig, "user")) == 1)
        assert await answers(rig, model=str(weights), window=8192, kv_cache="f16")
        assert servers(rig) == [server]
        other.kill()
    wait_until_gone(rig)


@pytest.mark.usefixtures("one_core")
async def test_a_server_outlives_the_worker_that_started_it(rig, weights):
    task = {"agent": "scout", "task": "Count to 1000.", "detach": True} | TINY
    serve_dispatcher(rig, [calls("dispatch", **task)])
    async with AsyncExitStack() as stack:
        async with rig.open() as session:
            await session.run("Go.")
            server = await asyncio.to_thread(only_server, rig)
            assert server.parent() in worker_processes(rig)
            model = await stack.enter_async_context(opened(rig))
        assert worker_processes(rig) == []
        assert await speaks(model)
        assert servers(rig) == [server]
    wait_until_gone(rig)


@pytest.mark.usefixtures("one_core")
async def test_a_crashed_server_is_replaced_once_for_all_its_users(rig, weights):
    rig.configure(retry={"enabled": False})
    async with opened(rig) as one, opened(rig) as other:
        crashed = only_server(rig)
        crashed.kill()
        wait_for(lambda: not is_running(crashed.pid))
        assert await asyncio.gather(speaks(one), speaks(other)) == [True, True]
        assert only_server(rig) != crashed
        assert len(entries(rig, "server")) == 1
        assert rig.notices.count("was started again") == 2


@pytest.mark.usefixtures("one_core")
async def test_a_reply_is_asked_for_again_if_the_server_crashes_in_it(rig, weights):
    rig.configure(retry={"maxRetries": 1})
    async with opened(rig, sampling={"temperature": 0}) as model:
        doomed = [only_server(rig)]
        assert await speaks(model, lambda _: doomed and doomed.pop().kill(), tokens=8)
        assert await speaks(model)  # the reply may have been whole before the signal came
        assert rig.notices.count("was started again") == 1


async def test_commands_and_other_users_cannot_read_the_key(rig, weights):
    async with opened(rig):
        server = only_server(rig)
        (entry,) = entries(rig, "server")
        key = json.loads(entry.read_text())["key"]
        assert [each.stat().st_mode & 0o777 for each in (entry, entry.parent)] == [0o600, 0o700]
        assert key not in str((server.cmdline(), server.environ()))
        script = f"wc -c < '{entry}' || echo closed"
        rig.put({"peek.sh": script})
        assert "closed" in await rig.bash("sh peek.sh")


def test_only_what_one_server_can_serve_has_one_id(rig, monkeypatch):
    rig.put({"m.gguf": b"GGUF"})
    options = ServeOptions(str(rig.project / "m.gguf"), 1024, "f16")
    ids = [server_id(options)]
    os.environ["TERM"] = "dumb"
    assert server_id(options) == ids[0]
    ids += [server_id(replace(options, window=2048)), server_id(replace(options, kv_cache="q8_0"))]
    for name in ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES"):
        os.environ[name] = "1"
        ids.append(server_id(options))
    rig.put({"m.gguf": b"GGUF again"})
    ids.append(server_id(options))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="another"))
    ids.append(server_id(options))
    assert len(set(ids)) == 7


@pytest.mark.usefixtures("one_core")
async def test_the_entries_of_another_host_are_neither_used_nor_deleted(rig, weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: SimpleNamespace(nodename="another"))
        there = server_id(ServeOptions(str(weights.resolve()), 8192, "f16"))
        registry = ServerRegistry(rig.home / "state/embedded-servers", there)
        registry.join()
        assert registry.claim()
        registry.publish(Ready("nowhere", "key", 8192, 1, has_gpu=False))
    theirs = entries(rig)
    assert await answers(rig)
    wait_for(lambda: not servers(rig))
    assert entries(rig) == theirs


def test_when_the_hub_refuses_the_default_the_fallback_is_tried(rig, refusing_hub):
    told = rig.quire("run", "--target", "embedded", "Go.", expect=1).stderr
    assert "refused unsloth/Qwen3.5-4B-GGUF (HTTP 403). Using smollm3-3b" in told
    assert "Cannot download HuggingFaceTB/SmolLM3-3B" in told
    assert "--model PATH.gguf" in told


def test_a_damaged_model_file_is_reported(rig):
    rig.put({"m.gguf": b"GGUF" + bytes(100)})
    told = rig.quire("run", "--target", "embedded", "--model", "m.gguf", "Go.", expect=1).stderr
    assert "The embedded model did not start" in told
    wait_until_gone(rig)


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
