"""`Tested-by`: the whole suite, built from this tree, passed, and nothing has failed since."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.rig import need
from support.server import calls, says

from quire.testing import call

pytestmark = pytest.mark.system

PYTHON = {
    ".gitignore": "__pycache__\n.pytest_cache\n*.log\n",
    "m.py": "X = 1\n",
    "conftest.py": "",
    "tests/test_a.py": "import m\ndef test_x(): assert m.X == 0\n",
    "tests/test_b.py": "def test_y(): pass\n",
}
MAIN = '#include "m.h"\nint main(void) { return X; }\n'
CMAKE = {
    ".gitignore": "build/\n",
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nenable_testing()\n"
    "add_executable(demo main.c)\nadd_custom_target(idle)\nadd_test(NAME t COMMAND demo)\n",
    "main.c": MAIN,
    "m.h": "#define X 0\n",
}
WHOLE = {"name": "whole", "configurePreset": "build"}
PRESETS = {
    "version": 3,
    "configurePresets": [
        {"name": "base", "hidden": True, "binaryDir": "${sourceDir}/${presetName}"},
        {"name": "build", "inherits": "base"},
    ],
    "buildPresets": [WHOLE, {"name": "idle", "inherits": "whole", "targets": "idle"}],
    "testPresets": [
        WHOLE,
        {"name": "some", "hidden": True, "filter": {"include": {"name": "t"}}},
        {"name": "heir", "inherits": ["whole", "some"]},
        {"name": "fast", "inherits": "whole", "environment": {"GTEST_FILTER": "Fast*"}},
    ],
}
MAKE = {
    ".gitignore": "demo\n",
    "Makefile": "demo: main.c\n\tcc main.c -o demo\ntest:\n\t./demo $(CASES)\n",
    "main.c": MAIN,
    "m.h": "#define X 0\n",
}
MEND = "echo 'X = 0' > m.py"
TOUCH = "echo '/* more */' >> main.c"


@pytest.fixture
def repo(rig, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    # Python would reuse the bytecode of a file that is rewritten within a second, at the same size.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    rig.configure(autoCheck=False)
    return rig


async def play(rig, *steps):
    made = (call("bash", command=step) if isinstance(step, str) else step for step in steps)
    return [ended.message.text for ended in await rig.play(*made)]


def shortfall(rig):
    """Commit, and return why there is no `Tested-by`, or None if there is."""
    report = rig.quire("commit", "-am", "Change").stdout
    reason = report.partition("No Tested-by: ")[2].partition("\n")[0] or None
    assert (reason is None) == ("Tested-by" in rig.git("log", "-1", "--format=%B"))
    return reason


def check_reason(rig, expected):
    reason = shortfall(rig)
    assert (reason is None) if expected is None else (expected in (reason or "")), reason


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (["pytest -q", MEND, "pytest -q 2>&1 | tail -1"], None),
        ([MEND, "timeout 60 python -m pytest -xq tests > a.log 2>&1; head -1 a.log"], None),
        ([MEND, "cd tests && PYTHONPATH=.. pytest test_a.py test_b.py | head -c 1"], None),
        ([f"sleep 0.1; {MEND} && bash -c 'time pytest -q | cat'"], None),
        ([MEND, "timeout -k 5 60 bash -c 'pytest -q | tail -1'"], None),
        ([MEND, f"PATH={Path(sys.executable).parent} pytest -q"], None),
        ([MEND, "pytest -q", "pytest -k nothing; pytest --no-such-option; pytest gone.py"], None),
        (["echo 'X = 2' > m.py", "pytest -q | tail -1 || true"], "`pytest -q` failed"),
        (["echo 'X = 2' > m.py", "pytest", "pytest tests/test_b.py"], "`pytest` failed"),
        ([MEND, "pytest tests/test_b.py"], "it left out tests/test_a.py"),
        ([MEND, 'K=x; pytest -k "test_$K"'], "it was given `-k test_x`"),
        ([MEND, "export PYTEST_ADDOPTS='-k x'", "pytest"], "PYTEST_ADDOPTS may have narrowed"),
        ([MEND, "export PYTEST_ADDOPTS=--lf", call("verify", check="test")], "PYTEST_ADDOPTS"),
        ([MEND, "pytest --collect-only"], "no check has run"),
        ([MEND, "python -m unittest"], "no check has run"),
        ([MEND, "pytest", "pytest --no-such-option"], None),
        ([MEND, "pytest; echo 'X = 3' > m.py"], "no check has run"),
        (
            [
                MEND,
                "git commit -qam good",
                "echo 'X = 3' > m.py",
                "git stash; pytest; git stash pop",
            ],
            "git had put",
        ),
        (
            ["echo 'X = 3' > m.py", f"cp m.py a.log; {MEND}; pytest; cp a.log m.py"],
            "went on to change",
        ),
        (
            [
                MEND,
                "pytest() { :; }; rm tests/test_b.py; echo 'X=5' > m.py; sleep 0.1; pytest",
            ],
            "failed",
        ),
    ],
    ids=range(20),
)
async def test_only_a_whole_run_of_pytest_on_the_tree_counts(repo, steps, reason):
    repo.commit(PYTHON)
    await play(repo, *steps)
    check_reason(repo, reason)


@pytest.mark.parametrize(
    ("command", "file", "function"),
    [
        ("pytest", "tests/test_b.py", "test_y"),
        ("pytest -qq | tail -1", "tests/test_b.py", "test_y"),
        ("pytest", "conftest.py", "pytest_sessionstart"),
    ],
)
async def test_a_run_that_exits_early_with_0_is_not_the_whole_suite(repo, command, file, function):
    repo.commit(PYTHON | {file: f"import pytest\ndef {function}(): pytest.exit('enough', 0)\n"})
    await play(repo, MEND, command)
    check_reason(repo, "is not the whole suite, as it stopped before its last test")


async def test_a_comparison_is_not_a_test(repo):
    repo.commit(PYTHON)
    await play(
        repo,
        "echo 'X =  1' > m.py",
        call("verify", check="compare", args=["--budget", "0", "cat", "m.py"]),
    )
    check_reason(repo, "only a comparison ran on this tree, and not the project's tests")


async def test_another_folders_tests_count_for_nothing(repo):
    repo.commit(PYTHON)
    (other := repo.root / "other").mkdir()
    (other / "test_other.py").write_text("def test_other(): pass\n")
    _, given, moved = await play(repo, MEND, f"pytest -q {other}", f"cd {other}; pytest -q")
    assert "does not count as a check, as it ran outside the project" in given
    assert "does not count as a check" in moved
    assert repo.receipts[-1]["verification"] == "unvalidated_mutation"
    check_reason(repo, "does not count, as it ran outside the project")


async def test_tests_that_import_an_older_copy_count_for_nothing(repo):
    test = "import pkg\ndef test_x(): assert pkg.X == 0\n"
    repo.commit(
        {".gitignore": "__pycache__\n", "src/pkg/__init__.py": "X = 0\n", "tests/test_x.py": test}
    )
    copy = f"cp -r src {repo.root}/site; export PYTHONPATH={repo.root}/site"
    await play(repo, copy, "echo 'X = 1' > src/pkg/__init__.py", "pytest")
    check_reason(repo, "it imported pkg from another copy")


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (["echo broken >> main.c", "ctest --test-dir build"], "no whole build came before it"),
        (["cmake --build build", TOUCH, "make -C build test"], "main.c has changed since"),
        ([TOUCH, "cmake --build build -t idle; cd build; ctest"], "no whole build"),
        (["echo broken >> main.c", "make -C build | tail -1; ctest --test-dir build"], "failed"),
        ([TOUCH, "cd build && make -j 2 | tail -1 && ctest -j2 --output-on-failure | tail"], None),
        ([TOUCH, "cmake --build build", "echo hello > README.md", "ctest --test-dir build"], None),
        ([TOUCH, call("verify", check="test")], None),
        ([TOUCH, call("verify", check="test", args=["t"])], "it was given `-R t`"),
        ([TOUCH, "cmake --build build --target all && ctest --test-dir build"], None),
        ([TOUCH, "cd build; cmake --build . --target=all && ctest"], None),
        ([TOUCH, "cmake --build --preset whole && ctest --preset whole"], None),
        ([TOUCH, "cmake --build --preset idle && ctest --preset whole"], "no whole build"),
        ([TOUCH, "cmake --build build && ctest --preset=heir"], "given `--preset heir`"),
        ([TOUCH, "cmake --build build && ctest --preset fast"], "GTEST_FILTER may have"),
    ],
    ids=range(14),
)
async def test_ctest_counts_only_after_a_whole_build(repo, steps, reason):
    need("cmake")
    repo.commit(CMAKE | {"CMakePresets.json": json.dumps(PRESETS)})
    subprocess.run(
        "cmake -B build && cmake --build build", shell=True, cwd=repo.project, check=True
    )
    await play(repo, *steps)
    check_reason(repo, reason)


async def test_the_receipt_does_not_pass_stale_tests_after_a_failed_build(repo):
    need("cmake")
    repo.commit(CMAKE)
    built = "cmake -B build && cmake --build build"
    await play(repo, built, "echo broken >> main.c", "cmake --build build; ctest --test-dir build")
    shown = repo.quire("receipt", "show", repo.receipts[-1]["runId"]).stdout
    (line,) = (each for each in shown.splitlines() if ": ctest" in each)
    assert "not counted (exit 0): ctest" in line
    assert "as no whole build came before it, or the build failed" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (["echo broken >> main.c", "make test"], "main.c is newer than what was built"),
        (["echo broken >> m.h", "make && make test"], "m.h is newer than what was built"),
        ([TOUCH, "make && make test"], None),
        ([TOUCH, "make", "make test CASES=one"], "CASES may have narrowed it"),
        ([TOUCH, "make; export CASES=one", "make test"], "CASES may have narrowed it"),
        ([TOUCH, "make; export UNRELATED=1 HDF5=/opt/hdf5", "make test"], None),
        ([TOUCH, "make", "make -i test"], "it was given `-i`"),
    ],
    ids=range(7),
)
async def test_a_makefile_that_does_not_rebuild_is_noticed(repo, steps, reason):
    need("make")
    repo.commit(MAKE)
    subprocess.run(["make"], cwd=repo.project, check=True)
    await play(repo, *steps)
    check_reason(repo, reason)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [("-pytest -q", "`make test` failed"), ("pytest -q -k nothing || true", "no check has run")],
)
async def test_a_tally_outweighs_the_status_of_a_script_around_it(repo, recipe, reason):
    repo.commit(PYTHON | {"Makefile": f"test:\n\t{recipe}\n"})
    await play(repo, "echo 'X = 2' > m.py", "make test")
    check_reason(repo, reason)


@pytest.mark.parametrize(
    ("recipe", "steps", "reason"),
    [
        ("pytest tests/test_b.py", [MEND], "its recipe may run only some"),
        ("$(PYTHON) -m pytest -m 'not slow'", [MEND], "its recipe may run only some"),
        ("pytest tests/test_b.py", ["echo 'X = 2' > m.py", "pytest"], "`pytest` failed"),
        ("pytest tests/test_a.py\n\tpytest -q tests/test_b.py", [MEND], None),
        ("pytest -o addopts= tests $(ARGS)", [MEND], None),
        ("pytest -o addopts= --rootdir . tests", [MEND], None),
    ],
    ids=range(6),
)
async def test_a_makefile_runs_as_much_of_pytest_as_its_recipe_selects(repo, recipe, steps, reason):
    repo.commit(PYTHON | {"Makefile": f"PYTHON = python\ntest:\n\t{recipe}\n"})
    await play(repo, *steps, "make test")
    check_reason(repo, reason)


@pytest.mark.parametrize(
    ("variables", "recipe", "is_whole"),
    [
        ("T ?= tests/test_b.py", "pytest $(T)", False),
        ("T ?= tests\nRUN := python -m pytest -q", "@$(RUN) ${T}", True),
        ("ifndef ALL\nT = -k y\nelse\nT =\nendif", "pytest $(T)", False),
        ("T = $(shell echo tests/test_b.py)", "pytest $(T)", False),
        ("-include local.mk", "pytest $(T)", False),
        ("export PYTEST_ADDOPTS = -k y", "pytest", False),
        ("", "PYTEST_ADDOPTS='-k y' pytest", False),
        ("", "for t in tests/test_b.py; do pytest $$t; done", False),
        ("", "cd tests && PYTHONPATH=.. pytest test_b.py", False),
        ("", "pytest -qk test_y", False),
        ("", "pytest tests/*b*", False),
        ("", "pytest tests/test_*.py -p no:doctest", True),
        ("", "pytest --rootdir . tests/test_b.py", False),
        ("", "export PYTEST_ADDOPTS='-k test_y'; pytest", False),
        ("", "PYTEST_ADDOPTS='-k test_y' timeout 600 pytest", False),
        ("", "echo tests/test_b.py | xargs pytest", False),
        ("", "if [ -e absent ]; then pytest; fi", False),
        ("", "pytest tests/test_a.py\nifdef ALL\n\tpytest tests/test_b.py\nendif", False),
        (".ONESHELL:", "export PYTEST_ADDOPTS='-k test_y'\n\tpytest", False),
    ],
    ids=range(19),
)
async def test_a_makefiles_variables_cannot_hide_a_selection(repo, variables, recipe, is_whole):
    repo.commit(PYTHON | {"Makefile": f"{variables}\ntest:\n\t{recipe}\n"})
    await play(repo, MEND, "make test")
    assert (shortfall(repo) is None) == is_whole
    assert [each["passed"] for each in repo.entries("check")] == [True]


@pytest.mark.parametrize(
    ("recipe", "command"),
    [
        ("pytest $(FLAGS)", "make test FLAGS='-k test_y'"),
        ("pytest $(T)", "export T=$PWD/tests/test_b.py; make test"),
        ("sh -c 'exit 0' $(TESTFLAGS); pytest", "make test TESTFLAGS=quick"),
    ],
    ids=range(3),
)
async def test_a_variable_that_make_is_given_cannot_hide_a_selection(repo, recipe, command):
    repo.commit(PYTHON | {"Makefile": f"FLAGS = -q\ntest:\n\t{recipe}\n"})
    await play(repo, MEND, command)
    check_reason(repo, "is not the whole suite")


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("cd $(B) && ctest -j $(shell nproc)", None),
        ("$(MAKE) -C $(B) test", None),
        ("$(MAKE) -C $(B) test ARGS=-Rt", "may run only some of the CMake tests"),
        ("ctest --test-dir $(B) -R t", "may run only some of the CMake tests"),
        ("$(B)/demo", "the project's suite is CMake"),
    ],
    ids=range(5),
)
async def test_a_makefile_runs_as_much_of_ctest_as_its_recipe_selects(repo, recipe, reason):
    need("cmake")
    build = "cmake -B $(B) && cmake --build $(B)"
    repo.commit(CMAKE | {"Makefile": f"B = build\ntest:\n\t{build}\n\t{recipe}\n"})
    await play(repo, TOUCH, "make test")
    check_reason(repo, reason)


@pytest.mark.parametrize(
    ("command", "step", "reason"),
    [
        ("sh run.sh", "sh run.sh | tail -1", None),
        ("sh run.sh", call("verify", check="test"), None),
        ("sh run.sh", "sh run.sh quick", "it was given `quick`"),
        ("sh run.sh", "pytest", "the project's suite is test"),
        ("sh run.sh && pytest", "sh run.sh && pytest", None),
        ("pytest -k x", "pytest -q -k x", None),
        ("pytest tests", "pytest -q", None),
    ],
    ids=range(7),
)
async def test_a_declared_test_is_the_suite(repo, command, step, reason):
    rules = {"commands": [{"id": "test", "command": command, "shellOperators": "allow"}]}
    repo.commit(PYTHON | {"run.sh": "grep -q 0 m.py\n", ".quire/safety.yaml": json.dumps(rules)})
    repo.quire("trust")
    await play(repo, MEND, step)
    check_reason(repo, reason)


async def test_each_of_a_projects_suites_must_pass(repo):
    repo.commit(PYTHON | {"Makefile": "test:\n\tgrep -q 0 m.py\n"})
    await play(repo, MEND, "pytest")
    check_reason(repo, "the project's tests include Make")
    repo.git("reset", "--soft", "HEAD~")
    await play(repo, "make test")
    check_reason(repo, None)


async def test_a_job_is_watched_through_its_pipe(repo):
    repo.commit(PYTHON)
    job = call("bash", command="pytest -q | tail -1", background=True)
    await play(repo, MEND, job, call("jobs", action="wait", id="j1"))
    check_reason(repo, None)


async def test_watching_leaves_a_commands_streams_and_status_as_they_were(repo):
    repo.commit({"Makefile": "test:\n\t@echo out; echo err >&2; (sleep 999 &); exit 3\n"})
    line = "make -s test 2>/dev/null >a.log; echo $?; cat a.log"
    (result,) = await play(repo, line)
    assert result == "2\nout\n[`make -s test` failed: exit 2]"
    (check,) = repo.receipts[-1]["checks"]
    assert (check["passed"], check["exitCode"], check["facts"]["kind"]) == (False, 2, "test")
    assert "err" in check["facts"]["error"]


async def test_a_command_in_the_background_is_left_as_it_is(repo):
    repo.commit({"Makefile": "all:\n\t@echo $$PPID\n"})
    (result,) = await play(repo, "make & wait; echo $!")
    makes_own, shells = result.split()
    assert makes_own == shells


async def test_a_function_that_the_line_defines_for_a_build_is_called(repo):
    lines = "make() { echo mine; }; make", "function ninja { echo mine; }; ninja"
    assert await play(repo, *lines) == ["mine", "mine"]


async def test_errors_are_those_of_the_command_itself(repo):
    repo.commit({"test_a.py": "import os\nos.kill(os.getpid(), 9)\n", "old/pytest": "#!/gone\n"})
    lines = "gone/pytest", "old/pytest", "chmod +x old/pytest; old/pytest", "pytest -q"
    missing, forbidden, broken, killed = await play(repo, *lines)
    assert missing.endswith("gone/pytest: No such file or directory\n[exit 127]")
    assert forbidden.endswith("old/pytest: Permission denied\n[exit 126]")
    assert broken.startswith("bash: ")
    assert killed.endswith("[exit 137, killed by signal 9: Killed]")
    assert "bash" not in killed


async def test_a_narrow_pass_does_not_verify_a_turn_that_broke_the_suite(repo):
    repo.commit(PYTHON)
    new_test = "echo 'def test_z(): pass' > tests/test_c.py"
    await play(repo, "echo 'X = 2' > m.py", "pytest", new_test, "pytest tests/test_c.py")
    assert repo.receipts[-1]["verification"] == "unvalidated_mutation"
    assert "`pytest` failed and has not passed since" in repo.notices


async def test_a_claim_about_all_the_tests_is_corrected(repo):
    repo.commit(PYTHON)
    repo.serve(calls("bash", command=f"{MEND}; pytest tests/test_a.py"), says("All tests pass."))
    told = repo.quire("run", "Mend it.").stderr
    assert "speaks of all the tests, but `pytest tests/test_a.py` is not the whole suite" in told


async def test_changed_tests_and_tolerances_are_named(repo):
    contract = {"artifacts": [{"path": "out.csv", "reference": "good.csv"}]}
    repo.configure(autoCheck=False, rigor="normal")
    repo.commit(
        PYTHON
        | {"validation.yaml": json.dumps(contract), "good.csv": "1\n", "check.py": "RTOL = 1e-9\n"}
        | {"Makefile": "CC = cc\ntest:\n\tpytest\n", "sub/Makefile": "CC = cc\ntest:\n\ttrue\n"}
    )
    edits = "sed -i s/1e-9/1e-2/ check.py; sed -i 's/\tpytest/\ttrue/' Makefile; rm tests/test_a.py"
    await play(repo, MEND, edits, "sed -i s/cc/gcc/ sub/Makefile")
    expected = ["Makefile", "check.py", "tests/test_a.py"]
    assert repo.receipts[-1]["tree"]["changedTests"] == expected
    repo.put({"good.csv": "2\n"})
    report = repo.quire("commit", "-am", "Loosen").stdout
    assert "changes tests or tolerances: Makefile, check.py, good.csv" in report
    assert "tests/test_a.py" in repo.quire("receipt", "show", "--commit", "HEAD").stdout
