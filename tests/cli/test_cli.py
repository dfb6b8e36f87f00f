"""`quire run` and `quire session`, from the command line."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.rig import PNG, json_lines, wait_for
from support.server import Response, calls, delta, refuses, says, stream

pytestmark = pytest.mark.system


def test_standard_output_holds_only_the_answer(rig):
    server = rig.serve(calls("ls"), says("Done."))
    done = rig.quire("run", "List", "the", "files.")
    assert (done.stdout, done.stderr) == (
        "Done.\n",
        f"quire run: session {rig.ledger.parent.name}\n",
    )
    assert server.last.messages[1]["content"].endswith("List the files.")


def test_flags_reach_the_request(rig):
    server = rig.serve(says("Ok."), target={"runtime": "llamacpp"})
    flags = "--model big --thinking HIGH --temperature 0 --top-k 5 --min-p 0.1"
    flags += " --max-context-tokens 4000"
    rig.quire("--api-key", "made-up", "-nc", "run", *flags.split(), "--no-skills", "Go.")
    sent = {"model": "big", "reasoning_effort": "high", "temperature": 0, "top_k": 5, "min_p": 0.1}
    assert server.last.body.items() >= sent.items()
    assert server.last.body["chat_template_kwargs"] == {"enable_thinking": True}
    assert server.last.body["max_tokens"] < 4000
    assert server.last.headers["Authorization"] == "Bearer made-up"


def test_the_task_can_be_piped_and_files_attached(rig):
    rig.put({"my notes.txt": b"\xef\xbb\xbfa\r\nb\r\n", "p.png": PNG})
    server = rig.serve(says("Ok."), target={"capabilities": {"vision": True}})
    rig.quire(
        "run", "--autonomy", "full-auto", "@my notes.txt", "@p.png", piped="\ufeffExplain.\r\n"
    )
    words, picture = server.last.messages[1]["content"]
    assert words["text"] == '<file path="my notes.txt">\na\nb\n</file>\n\nExplain.'
    assert picture["type"] == "image_url"


def test_an_idle_standard_input_is_not_waited_for(rig):
    rig.serve(says("Ok."))
    with rig.start("run", "@dataclass is slow here; why?", stdin=subprocess.PIPE) as process:
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["run"], "The task is empty"),
        (["run", "--bogus", "x"], "No such option"),
        (["--api-key", "k", "doctor"], "--api-key has no effect before `doctor`"),
        (["--api-key", "k", "eval", "run"], "no effect before `eval run`"),
        (["--api-key", "k", "targets", "use", "lab"], "no effect before `targets use`"),
        (["-nc", "fleet", "run", "job"], "--no-context-files has no effect"),
        (["run", "--agent", "coder", "--no-skills", "x"], "--no-skills does not go with --agent"),
        (["--skill", "a", "run", "--agent", "coder", "x"], "--skill does not go with --agent"),
        (["run", "--autonomy", "yolo", "x"], "full-auto"),
        (["run", "--temperature", "nan", "x"], "finite"),
        (["run", "@gone", "x"], "no such file"),
        (["run", "@data", "x"], "binary data"),
        (["run", "@big", "x"], "Name it in the task"),
        (["run", "@p.png", "x"], "capabilities.vision"),
        (["run", "--json", "@.", "x"], "Only regular files"),
        (["run", "--target", "lap", "x"], "Did you mean `lab`?"),
        (["run", "--continue", "x"], "no session in"),
        (["run", "--session", "../..", "x"], "There is no session"),
        (["run", "--session", "a", "--continue", "x"], "not both"),
        (["run", "--skill", "a", "x"], "has no SKILL.md"),
        (["run", "--target", "embedded", "--model", "gone.gguf", "x"], "neither a GGUF file"),
        (["run", "--target", "embedded", "--model", "data", "x"], "not a GGUF file"),
        (["rn"], "No such command"),
    ],
)
def test_a_mistake_exits_2_before_any_request(rig, args, told):
    rig.put({"data": b"\0", "big": "x" * 100_000, "p.png": PNG})
    server = rig.serve()
    done = rig.quire(*args, expect=2)
    assert told in done.stderr
    assert (done.stdout, server.requests) == ("", [])


def test_with_no_target_the_message_says_what_to_run(rig):
    assert "`quire configure` sets one up" in rig.quire("run", "Go.", expect=2).stderr


def test_a_home_that_cannot_be_written_is_explained(rig):
    rig.serve()
    (rig.home / "state").touch()
    assert "quire paths" in rig.quire("run", "Go.", expect=1).stderr


@pytest.mark.parametrize("command", ["", "run", "skills install", "import clio", "context replay"])
def test_help_has_an_example_and_no_side_effects(rig, command):
    assert "Example" in rig.quire(*command.split(), "--help").stdout
    assert not (rig.home / "state").exists()


def test_the_json_stream(rig):
    thought = stream(delta(reasoning="Hm."), delta(content="Do"), delta(content="ne."))
    rig.serve(calls("ls"), thought, autonomy="full-auto")
    rig.put({".quire/settings.yaml": "bad: 1"})
    lines = json_lines(rig.quire("run", "--json", "Go.").stdout)
    assert [line["type"] for line in lines] == [
        *("session", "notice", "agent_start", "turn_start", "message_start", "message_end"),
        *("message_start", "message_end", "tool_execution_start", "tool_execution_end"),
        *("message_start", "message_end", "turn_end", "turn_start", "message_start"),
        *("thinking_delta", "text_delta", "text_delta", "message_end", "turn_end", "agent_end"),
    ]
    assert lines[0]["id"] == rig.ledger.parent.name
    assert lines[9]["result"]["content"] == [{"type": "text", "text": ".quire/"}]
    assert lines[16] == {"type": "text_delta", "contentIndex": 1, "delta": "Do"}
    assert lines[18]["message"]["content"][1] == {"type": "text", "streamed": True, "textLength": 5}
    assert lines[-1]["messageCount"] == 4
    assert (
        lines[-1]["usage"].items() >= {"totalTokens": 110, "apiCalls": 2, "costUsd": None}.items()
    )


def test_terminal_events_of_a_failed_run(rig):
    rig.serve(Response([delta(content="Par")]), refuses(400, "Bad template"))
    done = rig.quire("run", "--json-events", "terminal", "Go.", expect=1)
    lines = json_lines(done.stdout)
    assert [line["type"] for line in lines] == [
        "session",
        "turn_start",
        "notice",
        "agent_end",
        "turn_end",
    ]
    assert lines[-1]["exitCode"] == 1
    assert "Bad template" in lines[-1]["error"]
    assert "Bad template" in done.stderr


def test_a_denial_is_reported_on_standard_error_and_in_the_stream(rig):
    rig.serve(calls("bash", command="touch f", unsandboxed=True), says("All done."))
    done = rig.quire("run", "--json", "Go.")
    by_type = {line["type"]: line for line in json_lines(done.stdout)}
    assert by_type["tool_execution_end"]["outcome"] == "blocked"
    assert by_type["notice"]["text"].startswith("Denied bash touch f")
    assert "Denied bash touch f" in done.stderr


def test_a_run_that_a_guard_stops_exits_1_with_the_reason(rig):
    rig.serve(*(calls("ls") for _ in range(4)), says("Stuck."))
    done = rig.quire("run", "Go.", expect=1)
    assert (done.stdout, "kept repeating" in done.stderr) == ("Stuck.\n", True)


def test_a_reader_that_goes_away_ends_the_run_quietly(rig):
    rig.serve(stream(*[delta(content="x"), 0.01] * 3000))
    with rig.start("run", "--json", "Go.") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(20) == 141
        assert "Traceback" not in process.stderr.read()
    assert rig.entries("turnEnd")[0]["status"] == "cancelled"


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.write_text("Old line.\n")])
def test_a_steer_channel(rig, make):
    make(channel := rig.root / "steer")

    def steer(_):
        with channel.open("a") as file:
            file.write("Use SI.\r\n\n")
        return stream(0.5, delta(content="Finished."))

    server = rig.serve(steer, says("In SI."))
    assert rig.quire("run", "--steer-channel", channel, "Go.").stdout == "In SI.\n"
    assert server.last.messages[-1]["content"] == "Use SI."
    assert "Old line" not in json.dumps(server.last.body)


def test_a_terminal_gets_progress_and_no_escape_sequence_from_the_model(rig):
    title = "\x1b]0;owned\x07"
    rig.serve(calls("bash", command=f"echo '{title}'"), says(f"Done{title}"))
    screen = rig.at_terminal("run", "--autonomy", "full-auto", title)
    assert "✓ bash echo" in screen
    assert "2 requests, 200 tokens in" in screen
    assert "Done\\x1b]0;owned\\x07" in screen
    screen += rig.at_terminal("session", "show", "--full") + rig.at_terminal("session", "list")
    assert "\x1b]" not in screen


def test_sessions_are_listed_shown_branched_and_forked(rig):
    server = rig.serve(*map(says, ["Alpha.", "Beta.", "Gamma.", "Delta."]), autonomy="full-auto")
    rig.quire("run", "First task.")
    session = rig.ledger.parent.name
    rig.quire("run", "--session", session[:4].upper(), "Second task.")
    assert re.search(
        rf"{session} .* 2 +completed +First task\.", rig.quire("session", "list").stdout
    )
    entry = re.search(r"(\w+) +assistant +Alpha", rig.quire("session", "show").stdout)[1]
    fork = rig.quire("session", "fork", session).stdout.strip()
    rig.quire("session", "branch", session, entry)
    assert "Beta" not in rig.quire("session", "show", session).stdout
    assert "Beta" in rig.quire("session", "show", session, "--all").stdout
    rig.quire("run", "--continue", "Third.")
    rig.quire("run", "--session", fork, "Fourth.")
    assert [len(request.messages) for request in server.requests] == [2, 4, 4, 6]
    shown = json.loads(rig.quire("session", "show", fork, "--json").stdout)
    assert shown["session"]["parentSession"] == session
    listed = json.loads(rig.quire("session", "list", "--json").stdout)["sessions"]
    assert shown["session"] in listed
    assert shown["session"]["usage"].items() >= {"cacheRead": 0, "costUsd": None}.items()
    assert "belongs to" in rig.quire("run", "--session", fork, "Go.", cwd=rig.root, expect=2).stderr


def test_one_unreadable_session_hides_no_other(rig):
    rig.serve(says("Ok."))
    rig.quire("run", "Go.")
    broken = rig.ledger.parent.with_name("broken")
    broken.mkdir()
    (broken / "current.jsonl").write_bytes(b"\xff\n")
    done = rig.quire("session", "list", "--all", "--json")
    assert len(json.loads(done.stdout)["sessions"]) == 1
    assert str(broken) in done.stderr


def test_a_run_contacts_only_its_target_and_loads_nothing_heavy_first(rig):
    server = rig.serve(stream(999))
    watched = (
        "import sys; from quire.__main__ import main\n"
        "def watch(event, args):\n"
        "    if event == 'socket.connect': print(args[1], *sys.modules, flush=True)\n"
        "sys.addaudithook(watch); main()"
    )
    command = [sys.executable, "-c", watched, "run", "Go."]
    with subprocess.Popen(command, cwd=rig.project, stdout=subprocess.PIPE, text=True) as process:
        wait_for(lambda: server.requests)
        process.kill()
        (connection,) = process.stdout.read().splitlines()
    assert connection.startswith(f"('127.0.0.1', {server.port})")
    heavy = {
        "anyio",
        "httpx2",
        "quire.cli.json_events",
        "quire.models.refusal_patterns",
        "nacl",
        "h11",
        "pypdf",
        "pyflakes",
        "h5py",
        "tempfile",
        "sqlite3",
        "quire.receipts.receipt",
        "quire.workspace.secrets",
        "numpy",
        "prompt_toolkit",
        "psutil",
        "wcmatch",
        "huggingface_hub",
        "xllamacpp",
        "rich",
        "tree_sitter",
        "quire.context.policies",
        "quire.project.named_check",
        "quire.models.adapt.remedies",
        "mcp",
        "acp",
        "pydantic",
    }
    assert all(find_spec(name) for name in heavy if name.startswith("quire."))
    assert heavy.isdisjoint(connection.split())


def test_a_later_start_loads_neither_the_yaml_parser_nor_the_price_list(rig):
    script = (
        "import sys; from pathlib import Path; from quire.settings.paths import Paths\n"
        "from quire.settings.layers import load_configuration as load\n"
        "from quire.models.catalog import look_up_model\n"
        "paths = Paths.from_environment()\n"
        "print(load(paths, Path()).settings, look_up_model(paths, 'openai', 'gpt-4o'))\n"
        "slow = {'ruamel.yaml', 'pydantic', 'quire.models.published_prices'}\n"
        "print(sorted(slow & set(sys.modules)))"
    )
    rig.configure(autonomy="suggest")
    argv = [sys.executable, "-c", script]
    first, later = (subprocess.check_output(argv, cwd=rig.project).splitlines() for _ in range(2))
    assert first[0] == later[0]
    assert (first[1], later[1]) == (b"['quire.models.published_prices', 'ruamel.yaml']", b"[]")


def test_shared_flags_can_follow_run(rig):
    rig.put({"AGENTS.md": "Indent with tabs."})
    server = rig.serve(says("Ok."))
    rig.quire("--api-key", "first", "run", "--api-key", "second", "--no-context-files", "Go.")
    assert server.last.headers["Authorization"] == "Bearer second"
    assert "Indent with tabs" not in json.dumps(server.last.body)


def test_a_dry_run_of_the_context_commands_changes_nothing(rig):
    rig.put({"a.py": "", ".quire/handoffs/h.md": ""})
    rig.quire("context", "init", "--heuristic", "--dry-run")
    assert not (rig.project / "AGENTS.md").exists()
    assert "Would remove" in rig.quire("context", "reset", "--dry-run", "-y").stdout
    assert (rig.project / ".quire/handoffs").exists()
    rig.quire("context", "reset", "-y")
    assert not (rig.project / ".quire/handoffs").exists()
