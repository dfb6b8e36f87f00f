import os
import re
import signal
import subprocess
import sys
import sysconfig
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.programs import need_namespaces
from support.rig import need, wait_for
from support.server import calls, says

from quire.agent.truncation import truncate_result
from quire.core.tool import ToolResult
from quire.testing import call
from quire.tools.ls import ls
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import user_environment

# A plain child, one that ignores TERM, one in another group, one there with no environment,
# and a daemon.
FAMILY = f"""
sleep 999 &
(trap '' TERM; exec sleep 999) &
set -m; sleep 999 & set +m
set -m; env -i sleep 999 & set +m
{sys.executable} -c "import subprocess as s; s.Popen(['sleep', '999'], start_new_session=True)"
"""


@pytest.fixture(params=["bubblewrap", "off"])
def sandbox(request):
    if request.param == "bubblewrap":
        need("bwrap")
    return {"backend": request.param}


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("echo a; echo b >&2; echo c", "a\nb\nc"),
        ("echo no; exit 3", "no\n[exit 3]"),
        ("true", "(no output)"),
        ("printf '\\033[31mred\\033[0m \\265'", "red \ufffd"),
        ("cat; read line; echo $?", "1"),
        ("echo $AI_AGENT $GIT_TERMINAL_PROMPT $GIT_PAGER $GIT_OPTIONAL_LOCKS", "quire 0 cat 0"),
    ],
)
async def test_output_and_status(rig, command, told):
    assert await rig.use("bash", command=command) == told


@pytest.mark.system
async def test_a_crash_names_its_signal(rig):
    assert "killed by signal 11" in await rig.use("bash", command="kill -SEGV $$")


@pytest.mark.parametrize("command", ["a\0b", "echo " + "x" * 3_000_000], ids=["nul", "huge"])
async def test_a_command_that_the_system_cannot_take(rig, command):
    assert "Put it in a script" in await rig.use("bash", command=command)


@pytest.mark.system
async def test_each_call_starts_in_the_folder_asked_for(rig):
    (rig.project / "sub").mkdir()
    ended = await rig.play(
        call("bash", command="pwd; cd /", cwd="sub"),
        call("bash", command="echo $PWD"),
    )
    assert [e.message.text for e in ended] == [f"{rig.project}/sub", str(rig.project)]


@pytest.mark.system
def test_a_command_has_no_terminal_even_when_quire_has_one(rig):
    server = rig.serve(
        calls("bash", command="test -t 0 || echo no-input; : </dev/tty"), says("Ok.")
    )
    rig.at_terminal("run", "--autonomy", "full-auto", "Go.")
    assert re.match(r"no-input\n.*/dev/tty", server.last.results[0])


@pytest.mark.system
async def test_git_does_not_wait_for_an_editor(rig):
    rig.git("init")
    told = await rig.use(
        "bash", command="git -c user.name=T -c user.email=t@t commit --allow-empty"
    )
    assert "supply the message" in told


@pytest.mark.system
async def test_a_background_child_neither_holds_the_call_nor_dies_of_writing(rig):
    child = "(until [ -e go ]; do sleep 0.02; done; seq 100000; touch wrote) & echo started"
    check = "touch go; until [ -e wrote ]; do sleep 0.02; done; echo alive"
    ended = await rig.play(
        call("bash", command=child), call("bash", command=check, timeout_ms=9999)
    )
    assert [e.message.text for e in ended] == ["started", "alive"]


@pytest.mark.system
async def test_a_timeout_sends_term_then_kill_to_all_that_the_command_started(rig, sandbox):
    rig.configure(sandbox=sandbox)
    command = f"trap 'echo tidied; exit' TERM; echo begun{FAMILY}wait"
    survivors = []

    def look(_):
        survivors.extend(rig.sleepers())
        return call("ls")

    ended = await rig.play(call("bash", command=command, timeout_ms=2500), look)
    assert re.match(r"begun\n(.*\n)*tidied\n\[stopped after 2.5 s", ended[0].message.text)
    assert survivors == []


@pytest.mark.system
async def test_no_child_outlives_the_session(rig, sandbox):
    rig.configure(sandbox=sandbox)
    await rig.play(
        call("bash", command=FAMILY),
        lambda _: wait_for(lambda: len(rig.sleepers()) == 5) and call("ls"),
    )
    assert not rig.sleepers()


REUSING_A_NUMBER = """
import asyncio, pathlib, subprocess
from quire.core.process import Launch
from quire.workspace.processes import Processes

async def main():
    processes, said = Processes(here := pathlib.Path.cwd()), bytearray()
    await processes.run(Launch(["sh", "-c", "echo $$"], here), said.extend)
    pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text(str(int(said) - 1))
    other = subprocess.Popen(["sleep", "999"], start_new_session=True)
    await processes.aclose()
    print(other.pid - int(said), other.poll())

asyncio.run(main())
"""


@pytest.mark.system
def test_a_program_that_gets_the_number_of_an_ended_command_is_left_alone(rig):
    need_namespaces(*(apart := ["unshare", "-rpf", "--mount-proc"]), "true")
    argv = [*apart, sys.executable, "-c", REUSING_A_NUMBER]
    assert subprocess.check_output(argv, cwd=rig.project, text=True) == "0 None\n"


@pytest.mark.system
async def test_in_the_sandbox_not_even_a_daemon_without_an_environment_escapes(rig):
    need("bwrap")
    await rig.play(
        call("bash", command="env -i setsid sleep 999 &"),
        lambda _: wait_for(rig.sleepers) and call("ls"),
    )
    wait_for(lambda: not rig.sleepers())


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_no_child_outlives_quire(rig, number):
    rig.serve(calls("bash", command=f"{FAMILY}\nwait"))
    with rig.start("run", "--autonomy", "full-auto", "Go.") as process:
        wait_for(lambda: len(rig.sleepers()) == 5)
        process.send_signal(number)
        _, err = process.communicate()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in err
    wait_for(lambda: not rig.sleepers())


@pytest.mark.system
async def test_huge_output_keeps_both_ends_and_offloads_more(rig):
    (ended,) = await rig.play(call("bash", command="seq 5000000; exit 2"))
    text, saved = ended.message.text, Path(ended.details["observation"]["offloadPath"])
    assert text.startswith("1\n2\n")
    assert re.search(
        r"\n5000000\n\[exit 2\]\n\[bash: \d+/5000001 lines shown \(\S+ of 37.1MB\)", text
    )
    assert text.endswith(f" | full: {saved}]")
    assert len(text) < 17 * 1024
    assert "\n300000\n" in saved.read_text()
    assert saved.stat().st_size <= 10 * 2**20


@pytest.mark.system
async def test_one_very_long_line_keeps_both_ends(rig):
    text = await rig.use("bash", command="printf 'START%0100000dEND' 0")
    assert re.fullmatch(r"START0+\[… \d+ characters cut …\]0+END\n\[bash: .*full: .*\]", text)
    assert len(text) < 2300


def test_a_capture_does_not_hold_all_that_it_is_given():
    capture = OutputCapture()
    tracemalloc.start()
    for _ in range(3000):
        capture(os.urandom(16) * 4096)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < capture.size / 10


@given(
    st.lists(st.tuples(st.sampled_from("aé😀"), st.integers(0, 3000)), min_size=1, max_size=12),
    st.integers(256, 4000),
    st.sampled_from([replace(ls, keep="ends"), ls]),
)
def test_the_envelope_never_passes_its_limit_and_loses_nothing(
    tmp_path_factory, lines, limit, tool
):
    text = "\n".join(letter * length for letter, length in lines)
    result = truncate_result(ToolResult(text), tool, limit, tmp_path_factory.getbasetemp())
    observation = result.details["observation"]
    assert observation["shownBytes"] <= limit
    if observation["truncated"]:
        assert observation["shownBytes"] > 0
        assert Path(observation["offloadPath"]).read_text() == text
    else:
        assert result.text == text


@pytest.mark.parametrize(
    ("folder", "packages", "kept"),
    [
        ("tool", ["quire", "pip"], False),
        ("tool", ["quire", "scipy"], True),
        ("project/v", ["quire"], True),
    ],
)
def test_commands_do_not_get_a_virtualenv_that_is_only_quires(
    rig, monkeypatch, folder, packages, kept
):
    prefix = rig.root / folder
    for name in packages:
        (prefix / f"lib/{name}-1.dist-info").mkdir(parents=True)
        (prefix / f"lib/{name}-1.dist-info/REQUESTED").touch()
    monkeypatch.setattr(sys, "prefix", str(prefix))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(prefix / "lib"))
    os.environ.update(VIRTUAL_ENV=str(prefix), PATH=f"{prefix}/bin:/usr/bin")
    environment = user_environment(rig.project)
    assert environment["PATH"] == (f"{prefix}/bin:/usr/bin" if kept else "/usr/bin")
    assert ("VIRTUAL_ENV" in environment) == kept


def test_a_fork_of_the_host_program_delays_no_clean_up(rig):
    program = """
import os, sys, quire
from quire.testing import *
model = ScriptedModel(call("bash", command="sleep 999 & echo started > mark"), say("Ok."))
with quire.open_blocking_session(model=model, autonomy="full-auto") as session:
    session.run("Go.")
    if os.fork() == 0:
        os._exit(len(sys.stdin.read()))
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), 9)
"""
    for ending in ("closed", "killed"):
        command = [sys.executable, "-Wignore", "-c", program, ending]
        with subprocess.Popen(command, cwd=rig.project, stdin=subprocess.PIPE) as host:
            host.wait(60)
            assert rig.text("mark")
            wait_for(lambda: not rig.sleepers())
