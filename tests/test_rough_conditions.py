"""Awkward servers, shared machines and busy repositories, where no one feature's tests look."""

import json
import os
import re
import signal
import sqlite3
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
import trustme
from support import anthropic_server as claude
from support import mcp_lab
from support.hosts import Host, ollama
from support.rig import CAUTIOUS, answering, is_running, need, wait_for
from support.server import Response, calls, delta, refuses, says, stream, usage
from support.workers import asked_by_workers, serve_dispatcher

from quire import Cancel, events
from quire.models.http.exchange import api_root
from quire.models.http.general import create_httpx_client
from quire.models.servers import survey
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Target
from quire.testing import ScriptedModel, call, say

JSON = {"Content-Type": "application/json"}
NATIVE = {"runtime": "ollama-native", "capabilities": {"contextWindow": 100_000}}
REAL = 8_192


def sources(rig, number):
    rig.put({f"f{n}": f"line {n} of the solver\n" * 150 for n in range(number)})
    return [f"f{n}" for n in range(number)]


def tokens(request):
    return len(json.dumps([request.body["tools"], request.messages])) // 4


def native(text="", **arguments):
    """A whole reply in Ollama's own protocol. With arguments, it calls `read`."""
    made = [{"function": {"name": "read", "arguments": arguments}}] * bool(arguments)
    record = {"message": {"content": text, "tool_calls": made}, "done": True, "done_reason": "stop"}
    return Response([json.dumps(record) + "\n"], headers={"Content-Type": "application/x-ndjson"})


def plain_error(status, text):
    return Response([json.dumps({"error": text})], status, JSON)


def length_of(body):
    return len(str(body["messages"]))


def cap_of(body):
    return body["max_tokens"]


def python(rig, program):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=rig.project, text=True, timeout=120)


class TestChildren:
    @pytest.mark.system
    async def test_a_cancelled_command_may_tidy_up_and_a_deaf_one_is_killed(self, rig):
        deaf = "(trap '' TERM; echo begun; exec sleep 999) &"
        command = f"trap 'touch tidied; exit' TERM; {deaf} wait"
        async with rig.open(ScriptedModel(call("bash", command=command))) as session:
            session.subscribe(lambda e: isinstance(e, events.ToolOutput) and session.send(Cancel()))
            assert (await session.run("Go.")).status == "cancelled"
            assert not rig.sleepers()
        assert (rig.project / "tidied").exists()

    async def test_an_mcp_server_that_ignores_term_ends_with_the_session(self, rig):
        script = 'trap "" TERM; sleep 999 & echo $$ $! > pids; "$0" "$1"; wait'
        lab = {"command": "sh", "args": ["-c", script, sys.executable, mcp_lab.__file__]}
        rig.put({"../home/config/mcp.json": json.dumps({"mcpServers": {"lab": lab}})})
        assert await rig.use("mcp", name="lab/add", arguments={"a": 2, "b": 3}) == "sum 5"
        assert [is_running(pid) for pid in rig.text("pids").split()] == [False, False]

    @pytest.mark.system
    async def test_the_users_pager_and_editor_are_replaced(self, rig):
        os.environ.update(dict.fromkeys(("PAGER", "EDITOR", "VISUAL"), "sleep 999"))
        assert await rig.bash("echo $PAGER $EDITOR $VISUAL") == "cat false false"


FROM_OLLAMA = {
    "system_fingerprint": "fp_ollama",
    "choices": [{"message": {"content": "Read a part."}, "finish_reason": "stop"}],
}


class TestServers:
    async def test_a_call_that_ollama_cannot_parse_is_asked_for_in_pieces(self, rig):
        said = """error parsing tool call: raw='{"content":"HALF', err=unexpected end of JSON"""
        server = rig.serve(plain_error(500, said), native("Ok."), target=NATIVE)
        assert (await rig.run()).text == "Ok."
        assert "in several pieces" in server.last.messages[-1]["content"]
        assert "HALF" not in json.dumps(server.last.body)

    async def test_only_a_long_and_settable_wait_limits_a_prefill(self, rig):
        assert Retry().first_token_ms >= 30 * 60_000
        for address in ("127.0.0.1", "model.invalid"):  # neither is contacted
            async with create_httpx_client(api_root(address, "lab")) as client:
                assert client.timeout.read is None

    @pytest.mark.system
    def test_a_company_certificate_is_trusted_through_the_systems_store(self, rig):
        need("bwrap")
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        authority.cert_pem.write_to_path(rig.root / "ca.pem")
        for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"):
            os.environ.pop(name, None)
        if not (store := ssl.get_default_verify_paths().cafile):
            pytest.skip("the system has no bundle of certificates")
        rig.serve(says("Ok."), tls=tls)
        assert "SSL_CERT_FILE" in rig.quire("run", "Go.", expect=1).stderr
        view = ["--dev-bind", "/", "/", "--ro-bind", rig.root / "ca.pem", os.path.realpath(store)]
        assert rig.quire("run", "Go.", launcher=["bwrap", *view]).stdout == "Ok.\n"

    @pytest.mark.parametrize(("trained", "used"), [(65_536, 32_768), (4_096, 4_096)])
    async def test_ollamas_own_small_window_is_replaced_or_warned_of(self, rig, trained, used):
        loaded = {"GET /api/ps": {"models": [{"name": "a", "context_length": 4_096}]}}
        asked = []
        record = {"message": {"content": "Ok."}, "done": True}
        chat = {"POST /api/chat": lambda body: asked.append(body) or record}
        host = Host(rig, ollama([], trained) | loaded | chat)
        await survey(Target("lab", "ollama-native", host.address), Paths.from_environment(), None)
        rig.serve(target={"runtime": "ollama-native", "url": host.address, "defaultModel": "a"})
        assert (await rig.run()).text == "Ok."
        assert asked[0]["options"]["num_ctx"] == used
        assert ("a window of only 4,096 tokens" in rig.notices) == (used == 4_096)

    async def test_ollama_as_openai_compat_is_asked_again_in_its_own_protocol(self, rig):
        cut, asked = [], []
        record = {"message": {"content": "Read it all."}, "done": True}
        chats = {
            "POST /v1/chat/completions": lambda body: cut.append(body) or FROM_OLLAMA,
            "POST /api/chat": lambda body: asked.append(body) or record,
        }
        host = Host(rig, ollama([]) | chats)
        rig.serve(target={"url": f"{host.address}/v1", "defaultModel": "a"})
        assert [(await rig.run()).text for _ in range(2)] == ["Read it all."] * 2
        assert [(b["options"]["num_ctx"], b["truncate"]) for b in asked] == [(32_768, False)] * 2
        assert len(cut) == rig.notices.count("`lab` is Ollama") == 1

    async def test_a_proxy_that_hides_ollamas_own_api_is_used_with_a_warning(self, rig):
        host = Host(rig, {"POST /v1/chat/completions": FROM_OLLAMA})
        rig.serve(target={"url": host.address})
        assert (await rig.run()).text == "Read a part."
        assert "is a proxy for Ollama" in rig.notices


class TestOverflows:
    def serve(self, rig, refusal, read, answer, target):
        """Ask for reads and then answer, refusing every request that is over the real window."""
        names, refused = iter(sources(rig, 14)), []

        def step(request):
            if tokens(request) > REAL:
                refused.append(json.dumps(request.body))
                return refusal
            return read(name) if (name := next(names, None)) else answer

        rig.serve(*[step] * 100, target=target)
        return refused

    @pytest.mark.parametrize(
        "refusal",
        [
            plain_error(400, "the input length exceeds the context length"),
            plain_error(400, json.dumps({"error": {"type": "exceed_context_size_error"}})),
            plain_error(500, "no user query found in messages"),
        ],
        ids=["own words", "quoting", "500"],
    )
    async def test_on_ollamas_own_route(self, rig, refusal):
        refused = self.serve(rig, refusal, lambda f: native(path=f), native("Read all."), NATIVE)
        assert (await rig.run()).text == "Read all."
        assert 1 <= len(refused) == len(set(refused)) <= 3

    @pytest.mark.parametrize(
        "refusal",
        [
            refuses(400, "The prompt does not fit in context length."),
            Response(
                ['event: error\ndata: {"error": "It is greater than the context length"}\n\n']
            ),
        ],
        ids=["an object", "text in an event"],
    )
    async def test_in_lm_studios_other_shapes(self, rig, refusal):
        target = {"capabilities": {"contextWindow": 100_000}}

        def read(name):
            return stream(calls("read", path=name).parts[0])

        refused = self.serve(rig, refusal, read, stream(delta(content="Read all.")), target)
        assert (await rig.run()).text == "Read all."
        assert 1 <= len(refused) == len(set(refused)) <= 3

    @pytest.mark.parametrize(
        ("status", "said", "size"),
        [
            (413, "Request exceeds the maximum size", length_of),
            (400, "input and max_tokens exceed context limit: 9000 + 32000 > 30000", cap_of),
        ],
        ids=["413", "with the cap"],
    )
    async def test_on_the_messages_wire(self, rig, status, said, size):
        reads = [claude.reply(claude.use("read", path=name)) for name in sources(rig, 10)]
        script = *reads, claude.refuses(status, said), *[claude.reply("Done.")] * 2
        rig.servers.append(server := claude.AnthropicServer(*script))
        can = {"contextWindow": 100_000}
        rig.serve(target={"runtime": "anthropic-compat", "url": server.url, "capabilities": can})
        assert (await rig.run()).text == "Done."
        assert size(server.last.body) < size(server.requests[10].body)

    async def test_a_server_that_refuses_every_size_is_given_up_on(self, rig):
        reads = [calls("read", path=name) for name in sources(rig, 10)]
        refusal = refuses(400, "Too long.", code="context_length_exceeded")
        server = rig.serve(*reads, *[refusal] * 100)
        outcome = await rig.run()
        assert outcome.status == "failed"
        assert "Nothing more can be removed: the system text and tools take" in outcome.reason
        assert len(server.requests) - len(reads) < 20

    @pytest.mark.parametrize("counts", [[], [usage(0, 0)]], ids=["absent", "zero"])
    async def test_without_a_count_the_estimate_keeps_to_the_window(self, rig, counts):
        reads = [stream(calls("read", path=name).parts[0], *counts) for name in sources(rig, 40)]
        window = {"capabilities": {"contextWindow": 20_000}}
        server = rig.serve(*reads, stream(delta(content="Ok."), *counts), target=window)
        assert (await rig.run()).text == "Ok."
        assert rig.entries("contextEviction")
        assert max(map(tokens, server.requests)) < 20_000

    async def test_a_large_result_since_the_last_count_comes_off_the_output_cap(self, rig):
        rig.put({"big": "a line of the solver\n" * 800})

        def counted(request):
            return stream(calls("read", path="big").parts[0], usage(tokens(request), 10))

        server = rig.serve(counted, says("Ok."), target={"capabilities": {"contextWindow": 32_000}})
        await rig.run()
        assert tokens(server.last) > tokens(server.requests[0]) + 4_000
        assert tokens(server.last) + server.last.body["max_tokens"] <= 32_000

    async def test_an_eviction_puts_no_marker_in_the_arguments_of_a_call(self, rig):
        content = "x = 1.0e-3\n" * 300
        reads = [call("read", path=name) for name in sources(rig, 24)]
        model = ScriptedModel(
            call("write", path="new", content=content), *reads, say("Ok."), window=20_000
        )
        await rig.run(model)
        assert any(m.text.startswith("[evicted ref=") for m in model.requests[-1].messages)
        sent = [c for r in model.requests for m in r.messages for c in getattr(m, "calls", ())]
        assert {each.arguments["content"] for each in sent if each.name == "write"} == {content}
        assert "[evicted" not in str(sent)


class TestSharedMachines:
    async def test_nuls_within_a_ledger_are_reported_and_what_follows_is_kept(self, rig):
        model = ScriptedModel(say("One."), say("Two."), say("Three."))
        await rig.run(model, "First.")
        await rig.run(model, "Second.", resume=True)
        lines = rig.ledger.read_bytes().split(b"\n")
        at = next(n for n, line in enumerate(lines) if b'"One."' in line)
        lines[at] = bytes(len(lines[at]))
        rig.ledger.write_bytes(b"\n".join(lines))
        await rig.run(model, "Third.", resume=True)
        assert "Skipped 1 damaged line" in rig.notices
        sent = [message.text for message in model.requests[-1].messages]
        assert sent == ["First.", "Second.", "Two.", "Third."]

    def test_settings_saved_by_several_processes_are_all_kept_and_never_seen_in_part(self, rig):
        program = """
import sys
from quire.settings.editing import edit_settings
from quire.settings.paths import Paths
print(flush=True)
sys.stdin.read()
for _ in range(10):
    with edit_settings(Paths.from_environment().settings) as draft:
        draft.set("retry.baseDelayMs", draft.get("retry.baseDelayMs") + 1)
"""
        rig.settings_file.write_text("retry:\n  baseDelayMs: 1\n")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with ExitStack() as stack:
            earlier = stack.enter_context(rig.settings_file.open())
            writers = [
                stack.enter_context(subprocess.Popen([sys.executable, "-c", program], **pipes))
                for _ in range(4)
            ]
            for writer in writers:
                writer.stdout.readline()
            for writer in writers:
                writer.stdin.close()
            assert [writer.wait(120) for writer in writers] == [0] * 4
            assert earlier.read() == "retry:\n  baseDelayMs: 1\n"
        assert rig.settings_file.read_text() == "retry:\n  baseDelayMs: 41\n"
        assert os.listdir(rig.settings_file.parent) == ["settings.yaml"]

    @pytest.mark.system
    def test_no_database_has_a_write_ahead_log(self, rig):
        rig.put({"a.py": "def solve(): ...\n"})
        rig.serve(calls("code_nav", mode="outline", query="a.py"), says("Ok."))
        rig.quire("run", "Go.")
        found = list(rig.home.rglob("*.sqlite"))
        assert {path.parent.name for path in found} >= {"index", "state"}
        for path in found:
            with closing(sqlite3.connect(path)) as database:
                assert database.execute("PRAGMA journal_mode").fetchone() != ("wal",)

    @pytest.mark.parametrize("script", ["CMakeLists.txt", "meson.build"])
    def test_a_build_takes_few_of_many_cores(self, rig, script):
        rig.put({script: ""})
        program = """
import os, pathlib
os.cpu_count = lambda: 256
from quire.project.checks import discover_checks
print(*discover_checks(pathlib.Path.cwd())[0].commands[-1])
"""
        assert re.search(r"(--parallel|-j) 4$", python(rig, program))

    async def test_the_index_takes_few_of_many_cores(self, rig, monkeypatch):
        def look(_):
            found = psutil.Process().children()
            with suppress(psutil.Error):
                scanners.update(p.pid for p in found if "scanning" in " ".join(p.cmdline()))

        scanners = set()
        monkeypatch.setattr(os, "cpu_count", lambda: 256)
        rig.put({f"m{n}.py": f"def f{n}(): ...\n" for n in range(1_200)})
        await rig.play(call("code_nav", mode="outline", query="m1.py"), on_event=look)
        assert 1 <= len(scanners) <= 4

    def test_a_step_of_many_reads_takes_few_threads(self, rig):
        sources(rig, 40)
        program = """
import os, psutil, quire
from quire.testing import *
os.cpu_count = lambda: 256
step = sum((call("read", path=f"f{n}") for n in range(40)), say(""))
with quire.open_blocking_session(model=ScriptedModel(step, say("Ok."))) as session:
    assert session.run("Go.").text == "Ok."
    print(psutil.Process().num_threads())
"""
        assert int(python(rig, program)) <= 8


class TestRepositories:
    async def test_asking_for_the_status_does_not_rewrite_the_index(self, rig):
        rig.commit({"a": "1\n"})
        os.utime(rig.project / "a", (1, 1))  # git would like to note that it has not changed
        before = rig.bytes(".git/index")
        await rig.play(call("git", op="status"), call("context", scope="workspace"))
        assert rig.bytes(".git/index") == before

    @pytest.mark.system
    @pytest.mark.parametrize("by", ["the model", "quire commit"])
    def test_a_relative_hooks_path_is_that_of_the_linked_worktree(self, rig, by):
        hooks = ("pre-commit", "commit-msg", "post-commit")
        rig.commit({"a": "1\n"})
        rig.git("config", "core.hooksPath", ".husky/_")
        rig.git("worktree", "add", "-b", "work", rig.root / "linked")
        rig.project = rig.root / "linked"
        for name in hooks:
            rig.put({f".husky/_/{name}": f"#!/bin/sh\necho {name} >> ran\n"})
            (rig.project / ".husky/_" / name).chmod(0o755)
        rig.put({"a": "2\n"})
        if by == "the model":
            rig.serve(calls("bash", command="git commit -am Two"), says("Ok."))
            rig.quire("run", "--autonomy", "full-auto", "Go.")
        else:
            rig.quire("commit", "-am", "Two")
        assert rig.git("log", "-1", "--format=%s") == "Two\n"
        assert rig.text("ran").split() == list(hooks)

    async def apply_first_candidate(self, rig):
        assert len(rig.git("worktree", "list").splitlines()) == 1
        (batch,) = rig.home.glob("state/batches/*.json")
        serve_dispatcher(
            rig, [calls("dispatch", apply_winner={"batch": batch.stem, "candidate": 1})]
        )
        await rig.run()
        return rig.seen(events.ToolEnded)[-1].message.text

    @pytest.mark.system
    async def test_a_candidate_that_tries_to_commit_and_then_fails_loses_no_file(self, rig):
        need("bwrap")
        rig.commit({"a": "1\n"})
        work = "echo 2 > a; git commit -qam Two; echo new > loose"
        script = [calls("bash", command=work), refuses(400, "Bad template")]
        serve_dispatcher(rig, [calls("dispatch", task="MAKE", mode="compete")], {"MAKE": script})
        await rig.run()
        said = await self.apply_first_candidate(rig)
        assert rig.text("a") == "2\n", said
        assert rig.text("loose") == "new\n"

    @pytest.mark.system
    async def test_a_cancelled_contest_loses_no_file(self, rig):
        rig.commit({"a": "1\n"})
        script = [calls("write", path="loose", content="new\n"), stream(999)]
        main = [calls("dispatch", task="MAKE", mode="compete")]
        server = serve_dispatcher(rig, main, {"MAKE": script})
        with rig.start("run", "Go.") as process:
            wait_for(lambda: asked_by_workers(server)[3:])
            process.send_signal(signal.SIGINT)
            process.communicate()
        said = await self.apply_first_candidate(rig)
        assert (rig.project / "loose").exists(), said


@pytest.mark.system
async def test_approved_parts_may_be_piped_anew_but_carry_no_other_part(rig):
    rig.configure(sandbox=CAUTIOUS)
    lines = [
        "touch a | tee b",
        "tee c | touch d",
        "touch e | cp a f",
        "touch g | tee h && git reset --hard",
    ]
    model = ScriptedModel(*(call("bash", command=line) for line in lines), say("Ok."))
    async with rig.open(model, autonomy="auto-edit", attended=True) as session:
        answering(session, allow=True, scope="session")
        await session.run("Go.")
    asked = [each.call.arguments["command"] for each in rig.seen(events.ApprovalRequested)]
    assert asked == [lines[0], lines[2]]
    assert [each.outcome for each in rig.seen(events.ToolEnded)] == ["ok", "ok", "ok", "blocked"]
    assert not (rig.project / "g").exists()


@pytest.mark.system
async def test_a_diff_names_what_changed_and_leaves_the_index_alone(rig):
    rig.commit({".env": "1\n", "src/deep/changed": "1\n"})
    rig.put({".env": "2\n", "src/deep/changed": "2\n"})
    deep = await rig.use("git", op="diff", name_only=True, path="src/deep/changed")
    assert deep == "src/deep/changed"
    rig.git("checkout", ".")
    rig.commit({"touched": "1\n", "src/changed": "1\n", "doc/a": "1\n", "a.pem": "A=1\n"})
    rig.put({"src/changed": "2\n", "show.sh": "cat a.pem"})
    for name in ("touched", "a.pem"):
        os.utime(rig.project / name, (1, 1))  # git would like to note that it is the same
    before = rig.bytes(".git/index")
    patch, stat, names, command = await rig.play(
        call("git", op="diff"),
        call("git", op="diff", stat=True),
        call("git", op="diff", name_only=True, cwd="doc"),
        call("bash", command="sh show.sh"),
    )
    assert "touched" not in patch.message.text + stat.message.text
    assert (names.message.text, command.message.text) == ("src/changed", "A=1")
    assert rig.bytes(".git/index") == before


def test_comparing_arrays_starts_no_thread_for_each_core():
    program = (
        "import os, psutil, quire.project.validation.contract as threads; threads.load_numpy();"
        "print(psutil.Process().num_threads(), 'OPENBLAS_NUM_THREADS' in os.environ)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"


@pytest.mark.system
async def test_commands_run_in_a_home_that_is_full_of_credentials(rig):
    home, names = Path.home(), (".npmrc", ".pypirc", ".netrc", ".ssh/id_rsa", ".aws/credentials")
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("made-up\n")
    rig.put({"show.sh": f"cd {home}; cat {' '.join(names)} 2>/dev/null; echo ran"})
    assert await rig.bash("sh show.sh") == "ran"


@pytest.mark.system
async def test_a_key_is_in_no_error_or_live_output_and_is_not_written_over(rig):
    key = "made-up-0123456789"
    rig.put({"conf.py": f'KEY = "{key}"\n'})
    missed = [{"oldText": 'KEY = "made-up-0123"', "newText": ""}]
    edit, _, _, _, command = await rig.play(
        call("edit", path="conf.py", edits=missed),
        call("bash", command="cat conf.py; sleep 0.5"),
        call("read", path="conf.py"),
        call("write", path="conf.py", content='KEY = "[key hidden]"\nTRIES = 2\n'),
        call("bash", command="echo 'KEY = [key hidden]' > conf.py"),
        api_key=key,
    )
    assert 'KEY = "[key hidden]"' in edit.message.text
    assert 'KEY = "[key hidden]"' in rig.seen(events.ToolOutput)[0].text
    assert key not in repr(rig.events) + rig.ledger.read_text()
    assert "stands for a key" in command.message.text
    assert rig.text("conf.py") == f'KEY = "{key}"\nTRIES = 2\n'


@pytest.mark.system
def test_bytecode_that_was_cut_short_is_not_taken_for_an_interrupt(rig, tmp_path):
    caching = {"PYTHONPYCACHEPREFIX": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    rig.quire("paths", env=os.environ | caching)
    (compiled,) = tmp_path.glob("cache/**/quire/cli/paths.*.pyc")
    os.truncate(compiled, 100)
    assert "Reinstall Quire" in rig.quire("paths", env=os.environ | caching, expect=1).stderr
