"""`quire compare` and the check of that name, on real repositories and in the real sandbox."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.rig import need, processes, wait_for

from quire.core.records import new_id
from quire.project.compare.layout import MAX_COPIED_FILE
from quire.project.compare.old_outputs import MAX_TRIALS
from quire.testing import call

pytestmark = pytest.mark.system

PROGRAM = '#include <stdio.h>\nint main(void) {{ printf("%s {}\\n", __FILE__); }}\n'


@pytest.fixture(autouse=True)
def copies(rig):
    """The folder for the copies, which every comparison must leave empty."""
    need("bwrap")
    folder = rig.project.parent / "tmp"
    folder.mkdir()
    os.environ["TMPDIR"] = str(folder)
    yield folder
    assert not list(folder.glob("quire-compare-*"))


def state(folder):
    return {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


def compare(rig, *args, expect=0, budget=0, **options):
    before = state(rig.project)
    done = rig.quire("compare", "--json", "--budget", budget, *args, expect=expect, **options)
    assert state(rig.project) == before
    report = json.loads(done.stdout)
    assert report["outputsMatch"] is (expect == 0)
    return report


def detail(report):
    return report["error"] or " ".join(each["detail"] for each in report["outputs"])


def test_a_printed_answer_is_compared_without_its_timing(rig):
    program = "import time\nb = b'x' * {}\nprint('E =', 1.5)\nprint('time', time.perf_counter())\n"
    rig.commit({"sim.py": program.format(10**8)})
    rig.put({"sim.py": program.format(1)})
    report = compare(rig, "--", sys.executable, "-S", "sim.py")
    assert report["outputs"][0]["notCompared"] == ["time"]
    assert report["base"]["peakMemoryBytes"] > 10**8 > report["workingTree"]["peakMemoryBytes"]


def test_runs_go_on_until_there_is_an_interval_and_each_starts_afresh(rig):
    rig.commit({"sim.sh": "mkdir out && echo 1 >> out/u && echo 2 >> log; pwd\n", "log": "0\n"})
    rig.put({"sim.sh": "mkdir out && echo 1 >> out/u && echo 3 >> log; pwd\n"})
    report = compare(rig, "sh", "sim.sh", budget=999, expect=1)
    assert report["pairs"] == 4
    assert report["speedup"]["low"] < report["speedup"]["estimate"] < report["speedup"]["high"]
    matches = {each["path"]: each["matches"] for each in report["outputs"]}
    assert matches == {"standard output": True, "log": False, "out/u": True}
    assert not report["base"]["differsFromItself"]


@pytest.mark.parametrize(
    ("old", "new", "options", "said"),
    [
        ("echo 1 > u", ":", ("--output", "u"), "the working tree did not write u"),
        ("echo 1 > u", ":", (), "It is missing"),
        ("echo 1", "echo 1; exit 3", (), "The run of the working tree failed"),
        ("echo 1", "echo 1", ("--build", "false"), "The build of the base failed"),
        ("echo 1", "echo 1", ("--build", "false | tail"), "The build of the base failed"),
        ("echo 1", "./sim", ("--build", "mkdir b; cp /bin/sh b/sim"), "programs: b/sim."),
        (":", "true", (), "Nothing was compared"),
        (": > u", "true > u", ("--output", "u"), "Nothing was compared"),
    ],
)
def test_what_is_missing_or_fails_is_no_match(rig, old, new, options, said):
    rig.commit({"sim.sh": old, ".gitignore": "u\n"})
    rig.put({"sim.sh": new, "u": "1\n"})
    assert said in detail(compare(rig, *options, "sh", "sim.sh", expect=1))


def test_a_run_that_fails_before_a_pipe_is_no_match(rig):
    rig.commit({"sim.sh": "echo 1"})
    rig.put({"sim.sh": "echo 1; exit 3"})
    assert "exit 3" in detail(compare(rig, "sh sim.sh | tail", expect=1))


def test_a_result_kept_outside_the_copy_reaches_no_other_run(rig, copies):
    places = f"$TMPDIR /tmp /var/tmp /dev/shm $XDG_CACHE_HOME ~/.cache {copies}"
    Path.home().mkdir(exist_ok=True)
    name = new_id(12)
    keep = f"for p in {places}; do test -e $p/{name} && exit 3; done; "
    keep += f"for p in {places}; do echo 1 > $p/{name} || exit; done; "
    rig.commit({"sim.sh": keep + "echo 1"})
    rig.put({"sim.sh": keep + "echo 2"})
    report = compare(rig, "sh", "sim.sh", expect=1)
    assert "2 where the base has 1" in detail(report)
    assert not report["caveats"]
    assert not Path("/tmp", name).exists()


def test_a_result_that_was_cached_before_the_comparison_is_not_used(rig, copies):
    script = f"test -e {copies}/u || echo {{}} > {copies}/u; cat {copies}/u"
    rig.commit({"sim.sh": script.format(1)})
    rig.put({"sim.sh": script.format(2), copies / "u": "1\n"})
    assert "2 where the base has 1" in detail(compare(rig, "sh", "sim.sh", expect=1))


@pytest.mark.parametrize("is_named", [True, False])
def test_an_input_in_a_temporary_folder_is_read_and_not_written(rig, copies, is_named):
    script = f"cat {copies}/input && ! (echo 9 > {copies}/input)"
    rig.commit({"sim.sh": script})
    rig.put({"sim.sh": f"{script} # the same", copies / "input": "1 2\n"})
    report = compare(rig, "sh", "sim.sh", *[copies / "input"] * is_named)
    assert "2 numbers, all equal" in detail(report)
    assert ("empty temporary folders" in str(report["caveats"])) is not is_named


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_that_git_is_told_to_overlook_is_compared(rig, flag):
    rig.commit({"sim.sh": "echo 1"})
    rig.git("update-index", flag, "sim.sh")
    rig.put({"sim.sh": "echo 2"})
    assert "2 where the base has 1" in detail(compare(rig, "sh", "sim.sh", expect=1))


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("[ -e u.txt ] || echo $(($(cat in.txt) + {})) > u.txt; cat u.txt", ()),
        ("[ -e u.txt ] || echo $(($(cat in.txt) + {})) > u.txt; echo done", ()),
        ("n=$(cat in.txt); [ -e u.txt ] || echo $((n + {})) > u.txt; cat u.txt", ("--output", "-")),
    ],
)
def test_an_old_output_in_the_tree_is_not_reused(rig, program, options):
    program = f"set -e; [ -e u.txt ] || test -e in.txt; {program}"
    rig.commit({"sim.sh": program.format(1), ".gitignore": "*.txt\n"})
    rig.put({"sim.sh": program.format(2), "in.txt": "40\n", "u.txt": "41\n", "other.txt": ""})
    report = compare(rig, *options, "sh", "sim.sh", expect=1)
    assert "42" in detail(report)
    assert report["caveats"][-1].endswith("the command makes itself: u.txt.")
    rig.put({"sim.sh": program.format("2 - 1")})
    compare(rig, *options, "sh", "sim.sh")
    rig.put({"sim.sh": program.format("1 / 0")})
    assert "working tree failed" in detail(compare(rig, *options, "sh", "sim.sh", expect=1))


@pytest.mark.parametrize("absent", [": > in.txt", "echo 0 > in.txt"])
def test_an_input_that_a_run_makes_when_it_is_absent_is_compared_too(rig, absent):
    program = f"[ -e in.txt ] || {absent}; read n < in.txt; echo $((n * {{}}))"
    rig.commit({"sim.sh": program.format(2), ".gitignore": "*.txt\n"})
    rig.put({"sim.sh": program.format(3), "in.txt": "7\n"})
    assert "21 where the base has 14" in detail(compare(rig, "sh", "sim.sh", expect=1))
    rig.put({"sim.sh": program.format("1 * 2")})
    caveats = "".join(compare(rig, "sh", "sim.sh")["caveats"])
    assert ("ran without" in caveats) is absent.startswith("echo")


def test_a_large_folder_of_old_outputs_is_not_reused(rig):
    program = "[ -d cache ] || (mkdir cache; echo {} > cache/0); cat cache/0"
    rig.commit({"sim.sh": program.format(1), ".gitignore": "cache/\n"})
    rig.put({"sim.sh": program.format(2)} | {f"cache/{n}": "1\n" for n in range(2_100)})
    assert "2 where the base has 1" in detail(compare(rig, "sh", "sim.sh", expect=1))


def test_nothing_stale_matches_where_reads_leave_no_access_times(rig, copies):
    need("unshare", "mount", "make", "gcc")
    mount = f'mount -t tmpfs -o noatime none "{copies}" && exec "$@"'
    rig.launcher = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-")
    cached = "[ -e u.txt ] || ./sim > u.txt; cat u.txt"
    rig.commit({"Makefile": "sim: sim.o\n", "sim.c": PROGRAM.format(1), "sim.sh": cached})
    rig.put({"sim.c": PROGRAM.format(2), "u.txt": "1\n"})
    assert "2 where" in detail(compare(rig, "--output", "-", "sh", "sim.sh", expect=1))
    rig.put({"sim.c": PROGRAM.format(1) + "\n"})
    compare(rig, "./sim")
    assert "Both sides ran the same code" in detail(compare(rig, "echo", "1", expect=1))


@pytest.mark.parametrize(("first", "last", "reused"), [(1, 299, 300), (2, 9, 1)])
def test_a_series_of_inputs_is_told_from_an_old_output_among_them(rig, first, last, reused):
    program = f"""set -e; for n in $(seq {first} {last}); do read x < s$n.dat; done
        [ -e s{reused}.dat ] || echo {{}} > s{reused}.dat; cat s{reused}.dat"""
    rig.commit({"sim.sh": program.format(1), ".gitignore": "*.dat\n"})
    rig.put({f"s{n}.dat": "1\n" for n in (*range(first, last + 1), reused)})
    rig.put({"sim.sh": program.format(2)})
    report = compare(rig, "sh", "sim.sh", expect=1)
    assert "2 where the base has 1" in detail(report)
    assert ("cannot be told" in "".join(report["caveats"])) is (last > 100)


def test_too_many_inputs_to_try_are_no_match_until_the_output_is_named(rig):
    names = [f"{'a' * length}.dat" for length in range(1, MAX_TRIALS // 2 + 3)]
    rig.commit({"sim.sh": f"cat {' '.join(names)}"})
    rig.put(dict.fromkeys(names, "1\n"))
    assert "cannot be told whether" in detail(compare(rig, "sh", "sim.sh", expect=1))
    compare(rig, "--output", "-", "sh", "sim.sh")


def test_the_base_can_be_an_earlier_commit(rig):
    rig.commit({"sim.sh": "echo 1.5"})
    rig.commit({"sim.sh": "echo 2.5"})
    assert "2.5 where the base has 1.5" in detail(
        compare(rig, "--base", "HEAD~", "sh", "sim.sh", expect=1)
    )


def test_a_base_that_differs_from_itself_is_named(rig):
    rig.commit({"sim.sh": "od -An -N8 -tu8 /dev/urandom"})
    assert "The base differs from itself" in rig.quire(
        "compare", "--budget", 0, "sh", "sim.sh", expect=1
    ).stdout  # fmt: skip


def test_the_contract_gives_the_command_the_outputs_and_the_tolerances(rig):
    artifact = {"path": "u.csv", "numerical_tolerances": {"relative": 1e-3}}
    contract = {"validators": ["sh sim.sh"], "artifacts": [artifact]}
    rig.commit({"validation.yaml": json.dumps(contract), "sim.sh": "echo 1,2.0 > u.csv"})
    rig.put({"sim.sh": "echo 1,2.001 > u.csv; echo chatter"})
    assert "2.001 where the base has 2.0" in detail(compare(rig))
    rig.put({"sim.sh": "echo 1,2.1 > u.csv"})
    assert "2.1 where the base has 2.0" in detail(compare(rig, expect=1))


def test_both_sides_get_the_inputs_from_a_subfolder(rig, tmp_path):
    reads = "cat ../ignored/a untracked ../inside ../outside ../../beside; test -L ../ignored/big"
    script = f"{reads} && test ! -e old.out && ls ../*.c > new.out"
    rig.commit({"case/sim.sh": script, ".gitignore": "ignored\n*.out\n", "a.c": ""})
    big = bytes(MAX_COPIED_FILE + 1)
    rig.put({"ignored/a": "1\n", "ignored/big": big, "case/untracked": "2\n", "case/old.out": "0"})
    rig.put({"../beside": "3\n"})
    (rig.project / "inside").symlink_to(rig.project / "ignored/a")
    (rig.project / "outside").symlink_to("../beside")
    arguments = "--output", "*.out", "--output", "-", "sh", "sim.sh"
    assert "5 numbers" in detail(compare(rig, *arguments, cwd=rig.project / "case"))
    rig.put({"b.c": ""})  # a new source is the working tree's alone
    assert "b.c" in detail(compare(rig, *arguments, cwd=rig.project / "case", expect=1))


@pytest.mark.parametrize("backend", ["bubblewrap", "off"])
def test_a_run_does_not_write_through_to_a_large_file(rig, backend):
    rig.configure(sandbox={"backend": backend})
    rig.commit({"sim.sh": "echo 1 >> big", ".gitignore": "big\n"})
    rig.put({"big": bytes(MAX_COPIED_FILE + 1)})
    assert "all bytes equal" in detail(compare(rig, "sh", "sim.sh"))


def test_a_run_writes_neither_in_the_tree_nor_through_a_link_out_of_it(rig):
    rig.commit({"sim.sh": f"echo 1 > {rig.project}/u; echo 2 > results/u"})
    rig.put({"../scratch/u": "old"})
    (rig.project / "results").symlink_to("../scratch")
    assert "name that with --output" in detail(compare(rig, "sh", "sim.sh", expect=1))
    compare(rig, "--output", "results/u", "sh", "sim.sh")
    assert rig.text("../scratch/u") == "old"


def test_each_side_has_its_own_submodule(rig):
    rig.commit({"sim.sh": "sh lib/f.sh"})
    rig.put({"lib/f.sh": "echo 1"})
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Add")):
        rig.git("-C", "lib", *arguments)
    rig.git("submodule", "add", "./lib", "lib")
    rig.git("commit", "-m", "Add lib")
    rig.put({"lib/f.sh": "echo 2"})
    rig.git("-C", "lib", "commit", "-am", "Change")
    assert "2 where the base has 1" in detail(compare(rig, "sh", "sim.sh", expect=1))


def test_stale_objects_and_binaries_are_built_again(rig):
    need("make", "gcc")
    rig.commit({"Makefile": "sim: sim.o\nrun: sim\n\t./sim\n", "sim.c": PROGRAM.format(1)})
    subprocess.run(["make"], cwd=rig.project, check=True, capture_output=True)
    rig.put({"sim.c": PROGRAM.format(2)})
    os.utime(rig.project / "sim.c", (0, 0))
    assert "2 where the base has 1" in detail(compare(rig, rig.project / "sim", expect=1))
    assert "2 where" in detail(compare(rig, "--build", "", "make", "run", expect=1))
    rig.put({"sim.sh": f"{rig.project}/sim"})
    assert "Both sides ran the same code" in detail(compare(rig, "sh", "sim.sh", expect=1))


def test_a_cmake_project_is_configured_afresh_as_the_user_had_it(rig):
    need("cmake", "make", "gcc")
    script = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nadd_executable(sim sim.c)\n"
    rig.commit({"CMakeLists.txt": script, "sim.c": PROGRAM.format(1)})
    configure = ["cmake", "-B", "build", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(configure, cwd=rig.project, check=True, capture_output=True)
    rig.put({"sim.c": PROGRAM.format(1) + "// the same\n"})
    report = compare(rig, "./sim", cwd=rig.project / "build")
    assert "-DCMAKE_BUILD_TYPE=Release" in report["build"][0]


@pytest.mark.parametrize("hook", [False, True], ids=["path", "finder"])
def test_an_editable_install_leads_into_each_copy(rig, hook):
    rig.commit({"src/pkg/__init__.py": "X = 1\n", ".gitignore": ".venv\n"})
    venv = [sys.executable, "-m", "venv", "--without-pip", ".venv"]
    subprocess.run(venv, cwd=rig.project, check=True)
    (site,) = rig.project.glob(".venv/lib/*/site-packages")
    (site / "finder.py").write_text(
        "from importlib.util import spec_from_file_location as spec\n"
        "def find_spec(name, *_):\n"
        f"    return spec(name, '{rig.project}/src/pkg/__init__.py') if name == 'pkg' else None\n"
    )
    line = "import sys, finder; sys.meta_path.append(finder)" if hook else rig.project / "src"
    (site / "pkg.pth").write_text(f"{line}\n")
    rig.put({"src/pkg/__init__.py": "X = 2\n"})
    report = compare(rig, ".venv/bin/python", "-c", "import pkg; print(pkg.X)", expect=1)
    assert "2 where the base has 1" in detail(report)
    rig.put({"run.sh": ".venv/bin/python -u -I -c 'import pkg; print(pkg.X)'\n"})
    report = compare(rig, "sh", "run.sh", expect=1)
    assert "`python -u -I` imports an editable install" in detail(report)
    assert "src/pkg/__init__.py" in detail(report)


@pytest.mark.parametrize(
    "flags",
    [
        "-I/usr/include/python3.11 -I src",
        "-lpython3 -I src",
        "-I /opt/python -Isrc",
        "-DNO_PYTHON -E",
        "swig -python -I../src",
        "swig -python -I src",
        "-I /opt/python -I src",
    ],
)
def test_a_compilers_flags_are_not_taken_for_isolated_python(rig, flags):
    rig.commit({"run.sh": f"FLAGS='{flags}'; echo 1\n", "plot.py": "X = 1\n"})
    rig.put({"run.sh": f"FLAGS='{flags}'; echo 1  # the same\n", "plot.py": "X = 2\n"})
    compare(rig, "sh", "run.sh", expect=0)


@pytest.mark.parametrize(
    "words",
    [
        "${P:-python3} -I",
        '"$PYTHON" -I',
        "python3 -IW error",
        "python3 -R -IR",
        "python3 -Icpass",
        "python3 -X dev -Es",
        "'python3' \\\n\t-I",
    ],
)
def test_isolated_python_is_known_however_it_is_written(rig, words):
    script = f"PYTHON=python3; {words} -c 'print(1)'"
    rig.commit({"run.sh": f"{script}\n", "plot.py": "X = 1\n"})
    rig.put({"run.sh": f"{script}  # the same\n", "plot.py": "X = 2\n"})
    assert "without -I and -E" in rig.quire("compare", "sh", "run.sh", expect=1).stdout


def test_bad_input_says_what_to_do(rig):
    def refusal(*args):
        return rig.quire("compare", *args, expect=2).stderr

    assert "git init" in refusal("true")
    rig.git("init")
    assert "no commits yet" in refusal("true")
    rig.commit({"a": ""})
    assert "`--nope` is not a commit" in refusal("--base=--nope", "true")
    assert "no command" in refusal()
    assert "names nothing in the project" in refusal("--output", "../u", "true")
    assert "finite number" in refusal("--budget", "nan", "true")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_stops_the_run_and_removes_the_copies(rig, copies, number):
    def sleepers():
        inside = (each for each in processes() if each.info["cwd"].startswith(str(copies)))
        return [each for each in inside if each.info["name"] == "sleep"]

    rig.commit({"a": ""})
    with rig.start("compare", "sleep", "999") as process:
        wait_for(sleepers)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not sleepers()


async def test_the_model_compares_with_its_shell_and_the_receipt_has_the_result(rig):
    secret = "sk-ant-api03-Zk3jQ9xV7mB2nL8pR4tY6wA1cD5eF0gH"
    rig.commit({"bin/sim": "#!/bin/sh\ncat .env; echo $N 1.5\n", ".gitignore": ".env\n"})
    rig.put({".env": f"KEY={secret}\n"})
    arguments = ["--budget", "0", "--", "sim"]
    _, same, _, changed, failed = await rig.play(
        call("bash", command="chmod +x bin/sim; git commit -qam x; export N=7 PATH=$PWD/bin:$PATH"),
        call("verify", check="compare", args=arguments),
        call("bash", command="sed -i s/1.5/1.6/ bin/sim"),
        call("verify", check="compare", args=arguments),
        call("verify", check="compare", args=["cat .env; echo 1 > $QUIRE_COMPARE_ROOT/u"]),
    )
    assert "2 numbers, all equal" in same.message.text
    assert "1.6 where the base has 1.5" in changed.message.text
    assert "Read-only file system" in failed.message.text
    assert secret not in failed.message.text
    facts = [each["facts"] for each in rig.entries("check")]
    assert {each["kind"] for each in facts} == {"comparison"}
    assert facts[0]["summary"].startswith("outputs match (standard output); ")
    assert "peak memory" in facts[0]["summary"]
    assert "Both sides have the same files" in facts[0]["summary"]
    assert "1.6 where the base has 1.5" in json.dumps(rig.receipts)


async def test_the_gate_judges_the_commands_of_a_comparison(rig):
    rig.commit({"a": ""})
    (ended,) = await rig.play(
        call("verify", check="compare", args=["echo 1"]), autonomy="read-only"
    )
    assert ended.outcome == "blocked"
