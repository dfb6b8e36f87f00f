import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import answering, need

from quire import events
from quire.agent.shell_script import ShellReports, value_in, with_state
from quire.core.process import Launch, ShellUse
from quire.ledger.writer import Ledger
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system


def bash(command, **options):
    return call("bash", command=command, **options)


async def outputs(rig, *steps, **options):
    calls = (bash(step) if isinstance(step, str) else step for step in steps)
    return [ended.message.text for ended in await rig.play(*calls, **options)]


def notes(rig):
    said = (event.message for event in rig.seen(events.MessageAdded))
    return "\n".join(each.text for each in said if getattr(each, "origin", "") == "quire")


def stored(rig):
    return b"".join(path.read_bytes() for path in (rig.home / "state").rglob("*") if path.is_file())


def run_shell(command, state):
    """Run one shell with no sandbox, and return how it ended and its last report."""
    launch = Launch(("bash", "-c", command), Path(), shell=ShellUse(keeps_changes=True))
    launch = with_state(launch, state)
    ended = subprocess.run(launch.argv, input=launch.stdin, capture_output=True, check=False)
    reports = ShellReports()
    reports(ended.stdout)
    both = reports.start_and_end()
    return ended, both and both[1]


@pytest.mark.parametrize("backend", ["bubblewrap", "landlock", "off"])
async def test_what_a_command_defines_lasts_and_survives_a_resume(rig, backend):
    rig.configure(sandbox={"backend": backend})
    os.environ.update(INHERITED="1")
    define = """export A='two\nlines'; b=größe; c=(1 '2 3'); declare -A d=([k]=v); unset INHERITED
        readonly e=1; f() { echo "f $1"; }; export -f f; alias g='echo g'; set -eu; cd /"""
    show = """printenv A; echo $b ${c[1]} ${d[k]} ${INHERITED-gone}; printenv b; e=2; bash -c 'f x'
        g; echo $PWD"""
    expected = f"two\nlines\ngröße 2 3 v gone\nf x\ng\n{rig.project}"
    assert (await outputs(rig, define, show))[1] == expected
    assert await outputs(rig, show, resume=rig.ledger.parent.name) == [expected]


async def test_only_changes_are_recorded(rig):
    await outputs(rig, "echo $RANDOM; cd /; [[ a =~ a ]]", "A=1", "A=1; true", "unset A")
    changes = [entry["changes"] for entry in rig.entries("shell")]
    assert changes == [{"variable A": {"text": 'declare -- A="1"'}}, {"variable A": None}]


async def test_an_oversized_variable_is_dropped_and_a_long_one_is_a_blob(rig):
    define = "huge=$(seq 2000000); long=$(seq 2000); z=1"
    assert (await outputs(rig, define, "echo ${#huge} ${#long} $z"))[1] == "0 8892 1"
    assert set(rig.entries("shell")[0]["changes"]["variable long"]) == {"blob"}
    assert len(stored(rig)) < 500_000


ENDINGS = [
    "exit 3",
    "false",
    "set -e; false; echo no",
    "set -u; echo $nothing",
    "\nno-such-program; echo $0 $# $LINENO",
    "echo 1\nif then",
    "cat <<END\nunfinished",
    "kill -TERM $$; sleep 999",
    "set -x; echo traced",
    "trap 'echo bye $?' EXIT; exit 4",
    "set -e; trap 'echo bye $?; exit 5' 0; false",
    "trap 'echo no' EXIT; trap - EXIT",
    "(trap 'echo inner' EXIT); trap 'echo error' ERR; false; trap - ERR; false",
    "f() { trap 'echo returned' RETURN; echo in; }; f",
    "exec >/dev/null 2>&1 3>&1 9>&1; echo hidden",
    "builtin() { echo mine; }; cat; ls /proc/self/fd",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_shell_ends_as_a_plain_one_does_and_reports(rig, ending):
    command = f"A=1; {ending}"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    plain = subprocess.run(["bash", "-c", command], check=False, **pipes)
    ended, state = run_shell(command, {})
    assert (ended.returncode, ended.stderr) == (plain.returncode, plain.stdout)
    assert state["variable A"] == 'declare -- A="1"'


def test_a_lone_program_takes_the_place_of_its_shell(rig):
    rig.put({"crash": "kill -SEGV $$"})
    ended, _ = run_shell(f"sh {rig.project}/crash", {})
    assert (ended.returncode, ended.stderr) == (-11, b"")


PIECES = [*"\n\"'\\$`}é\x1b ", "declare -x B", "\udcff", "f () \n{ \n", "alias a="]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_value_comes_back_as_it_was(value):
    escaped = "".join(f"\\x{byte:02x}" for byte in os.fsencode(value))
    _, state = run_shell(f'A=$\'{escaped}\'; Z=("$A" 2); alias z="$A"', {})
    assert value_in(state["variable A"]) == value
    kept = {key: state[key] for key in ("variable A", "variable Z", "alias z")}
    ended, _ = run_shell('printf %s "$A" "$Z" "${BASH_ALIASES[z]}"', kept)
    assert ended.stderr == 3 * os.fsencode(value)


async def test_a_timeout_an_exec_and_a_job_leave_the_state_as_it_was(rig):
    *_, job, last = await outputs(
        rig,
        "A=kept; sleep 999 &",
        bash("A=timeout; sleep 999; true", timeout_ms=200),
        "A=exec; exec true",
        bash("echo job has $A; A=job", background=True),
        call("jobs", action="wait", id="j1"),
        "echo $A",
    )
    assert "job has kept" in job + notes(rig)
    assert last == "kept"


async def test_secrets_last_in_memory_only(rig):
    rig.put({"env.sh": 'export DB_PASSWORD=$(echo 9f2k-retnuh | rev); copy="-p$DB_PASSWORD"; A=1'})
    count = "echo ${#DB_PASSWORD} ${#copy} $A"
    told = await outputs(rig, ". env.sh; echo $DB_PASSWORD", count)
    assert told == ["[key hidden]", "11 13 1"]
    assert b"hunter-k2f9" not in stored(rig)
    assert await outputs(rig, count, resume=rig.ledger.parent.name) == ["0 0 1"]
    assert "lost variable DB_PASSWORD, variable copy, since secrets are not stored" in notes(rig)


async def test_nothing_outside_the_sandbox_gets_the_state(rig, outside):
    need("bwrap")
    rig.put({"hook.sh": f"touch {outside}/escaped 2>/dev/null"})
    define = f"export A=1 BASH_ENV=$PWD/hook.sh LD_DEBUG=files LD_DEBUG_OUTPUT={outside}/ld"
    script = bash(define), bash("true"), bash("echo [$A]", unsandboxed=True), say("Done.")
    async with rig.open(ScriptedModel(*script), attended=True) as session:
        answering(session, allow=True)
        await session.run("Go.")
    assert rig.seen(events.ToolEnded)[-1].message.text == "[]"
    rig.configure(sandbox={"backend": "off"})
    assert await outputs(rig, "echo [$A]", resume=rig.ledger.parent.name) == ["[]"]
    assert "the sandbox has changed" in notes(rig)
    assert not list(outside.iterdir())


async def test_the_users_own_bash_env_is_still_read(rig):
    rig.put({"site.sh": "site() { echo from site; }"})
    os.environ.update(BASH_ENV=f"{rig.project}/site.sh", SSH_CLIENT="a 1 2", SHLVL="0")
    assert await outputs(rig, "site; bash -c site") == ["from site\nfrom site"]
    assert not rig.entries("shell")


async def test_a_broken_state_can_be_left(rig):
    breaking = "PATH=; cd() { exit 9; }; unset() { :; }; declare() { :; }"
    _, broken, mended = await outputs(rig, breaking, "ls", bash("cd / && ls -d /", reset=True))
    assert broken.endswith("[exit 127]")
    assert '"reset":true' in notes(rig)
    assert mended == "/"


async def test_a_function_cannot_pass_for_a_check(rig):
    need("make")
    rig.put({"Makefile": 'test:\n\t@test "$$MESH" = fine\n'})
    verify = call("verify", check="test")
    fake = "make() { echo fake; }; export -f make; alias cd='exit 0;'; pytest() { :; }"
    told = await outputs(rig, fake, verify, "cd . && make test", "make", "export MESH=fine", verify)
    assert told[3] == "fake"
    assert [entry["passed"] for entry in rig.entries("check")] == [False, False, True]


async def test_a_fork_has_the_state_of_its_entry_and_an_export_has_none(rig):
    rig.put({"env.sh": "A=early_value_of_a"})
    await outputs(rig, ". env.sh")
    name, entry = rig.ledger.parent.name, rig.entries("turnEnd")[0]["id"]
    await outputs(rig, "A=late", resume=name)
    assert "early_value_of_a" not in rig.quire("session", "export", name, "--out", "-").stdout
    rig.quire("session", "fork", name, "--at", entry)
    (fork,) = {path.name for path in rig.home.glob("state/sessions/*/*")} - {name}
    assert await outputs(rig, "echo $A", resume=fork) == ["early_value_of_a"]


async def test_a_branch_has_its_own_state_and_pruning_keeps_its_blob(rig):
    await outputs(rig, "A=$(seq 2000)")
    name, entry = rig.ledger.parent.name, rig.entries("turnEnd")[0]["id"]
    await outputs(rig, "A=late", resume=name)
    with closing(Ledger(rig.ledger)) as ledger:
        ledger.branch_from(entry)
    (unused := rig.home / "state/blobs/0123456789abcdef.sh").touch()
    for blob in rig.home.glob("state/blobs/*"):
        os.utime(blob, (0, 0))
    rig.quire("prune", "--sessions", "--older-than", "7d", "--yes")
    assert not unused.exists()
    assert await outputs(rig, "echo ${#A}", resume=name) == ["8892"]


async def test_a_virtualenv_is_activated_and_left(rig):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", rig.project / "v"], check=True)
    which = "command -v python3"
    before, _, inside, _, after = await outputs(
        rig, which, "source v/bin/activate", which, "deactivate", which
    )
    assert (inside, after) == (f"{rig.project}/v/bin/python3", before)


async def test_conda_activates_with_no_function_inherited(rig):
    need("conda")
    rig.put({"lab/conda-meta/history": "", "lab/etc/conda/activate.d/a.sh": "export SOLVER=on"})
    os.environ.update(CONDA_EXE=os.path.realpath(shutil.which("conda")))
    show = "echo [$SOLVER] ${PATH%%:*}"
    told = await outputs(rig, "conda activate ./lab", show, "conda deactivate", show)
    assert told[1] == f"[on] {rig.project}/lab/bin"
    assert f"{rig.project}/lab" not in told[3]


async def test_modules_load_with_no_function_inherited(rig):
    need("modulecmd")
    rig.put({"modules/solver": "#%Module\nsetenv SOLVER loaded\nset-alias solve {echo solved}\n"})
    os.environ.update(MODULESHOME="/usr/share/modules", MODULEPATH=f"{rig.project}/modules")
    told = await outputs(rig, "module load solver", "solve $SOLVER", "ml -solver", "echo [$SOLVER]")
    assert told[1::2] == ["solved loaded", "[]"]


SPACK_SETUP = """\
echo sourced >> "$SPACK_ROOT/log"
spack() { _spack_wrapper "$@"; }
_spack_wrapper() { eval "$(sh "$SPACK_ROOT/bin/spack" "$@")"; }
"""
SPACK = 'case $1 in load) echo "export LOADED=$2";; unload) echo unset LOADED;; esac'


async def test_spack_loads_with_no_function_inherited(rig):
    """As in Spack, the set-up defines a function that evaluates what the program prints."""
    rig.put({"spack/share/spack/setup-env.sh": SPACK_SETUP, "spack/bin/spack": SPACK})
    os.environ.update(SPACK_ROOT=f"{rig.project}/spack")
    show = "echo [$(printenv LOADED)]"
    told = await outputs(rig, "spack load hdf5", show, "spack unload hdf5", show)
    assert told[1::2] == ["[hdf5]", "[]"]
    assert rig.text("spack/log") == "sourced\n"
