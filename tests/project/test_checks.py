"""Discovery, and the real tools on tiny projects: discover, run, diagnose."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.rig import need

from quire.project.checks import discover_checks
from quire.project.diagnosis import diagnose

# The rig replaces HOME, under which rustup would look for its toolchains.
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))

CMAKE = "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nenable_testing()\n"
MAIN = '#include <stdio.h>\nint main(void) { puts("energy drifted"); return 0; }\n'
GO_TEST = 'package p\nimport "testing"\nfunc TestDrift(t *testing.T) { t.Log("drifted") }\n'


def run(rig, name, *args):
    """Run the only check of that name, and return whether it passed and its diagnosis."""
    (check,) = (check for check in discover_checks(rig.project) if check.name == name)
    environment = os.environ | {"RUSTUP_HOME": RUSTUP_HOME, "npm_config_update_notifier": "false"}
    log = ""
    for command in check.with_arguments(args).commands:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=rig.project, env=environment, **pipes)
        log += done.stdout
        if done.returncode:
            break
    return done.returncode == 0, diagnose(log)


def passes(rig, name, *args):
    passed, found = run(rig, name, *args)
    assert (passed, found.errors, found.failed_tests) == (True, (), ()), found.text
    return found


def fails(rig, name, *words, tests=()):
    """Expect exactly one error, which holds all the words."""
    passed, found = run(rig, name)
    assert (passed, len(found.errors), found.failed_tests) == (False, 1, tests), found.text
    assert all(word in found.errors[0] for word in words), found.text
    return found


def change(rig, name, old, new):
    rig.put({name: rig.text(name).replace(old, new)})


def listed(rig):
    return [f"{check.name} {check.system}" for check in discover_checks(rig.project)]


@pytest.mark.system
def test_cmake(rig):
    need("cmake", "make", "gcc")
    lists = "enable_language(C)\nadd_executable(a a.c)\nadd_test(drift a)\nadd_test(calm true)\n"
    rig.put({"CMakeLists.txt": CMAKE + lists, "a.c": MAIN})
    rig.git("init")
    rig.git("add", ".")
    assert passes(rig, "test").tally.startswith("100% tests passed")
    untracked = ["git", "ls-files", "--others", "--exclude-standard"]
    assert subprocess.check_output(untracked, cwd=rig.project) == b""
    change(rig, "a.c", "return 0", "return 1")
    fails(rig, "test", "drift", "energy drifted", tests=("drift",))
    assert passes(rig, "test", "calm").tally.endswith("out of 1")
    change(rig, "a.c", "return 1", "int f(void); return f() + f()")
    fails(rig, "build", "a.c", "undefined reference to `f'")
    change(rig, "a.c", "f() + f()", "nope")
    fails(rig, "build", "a.c:2:", "nope", "^")


@pytest.mark.system
@pytest.mark.parametrize("mistake", ["nope()", "nope(", "add_custom_target(t COMMAND $<NOPE:1>)"])
def test_cmake_recovers_from_a_failed_configure_and_fails_without_tests(rig, mistake):
    need("cmake", "make")
    for _ in ("in a new folder", "in a configured one"):
        rig.put({"CMakeLists.txt": CMAKE + mistake + "\n"})
        for _ in range(2):
            passed, found = run(rig, "build")
            assert not passed
            assert "CMakeLists.txt:" in found.errors[0]
        rig.put({"CMakeLists.txt": CMAKE})
        fails(rig, "test", "No tests were found")
    assert [path.name for path in rig.project.glob("build*")] == ["build"]


@pytest.mark.system
@pytest.mark.parametrize("generator", ["Ninja", "Ninja Multi-Config"])
def test_cmake_reuses_the_folder_that_was_configured_for_this_source(rig, generator):
    need("cmake", "ninja")
    rig.put({"CMakeLists.txt": CMAKE + "add_test(NAME calm COMMAND true)\n"})
    rig.put({"build/CMakeCache.txt": "CMAKE_HOME_DIRECTORY:INTERNAL=/elsewhere\n"})
    assert ("cmake", "-S", ".", "-B", "build-2") in discover_checks(rig.project)[0].commands
    configure = ["cmake", "-G", generator, "-B", "out/build/debug"]
    subprocess.run(configure, cwd=rig.project, check=True, capture_output=True)
    (command,) = discover_checks(rig.project)[0].commands
    assert command[:3] == ("cmake", "--build", "out/build/debug")
    passes(rig, "test")


@pytest.mark.system
def test_meson(rig):
    need("meson", "ninja")
    rig.put({"meson.build": "project('p')\nnope()\n", "t.sh": "echo drifted; exit 0\n"})
    fails(rig, "build", "meson.build:2:", "nope")
    change(rig, "meson.build", "nope()", "test('drift', find_program('sh'), args: files('t.sh'))")
    passes(rig, "test")
    change(rig, "t.sh", "exit 0", "exit 1")
    assert "Fail: 1" in fails(rig, "test", "drifted", tests=("drift",)).tally
    assert [path.name for path in rig.project.glob("build*")] == ["build"]


@pytest.mark.system
def test_make(rig):
    need("make", "gfortran")
    rules = "a: a.f90\n\tgfortran -Wall -fcheck=all a.f90 -o a\ncheck: a\n\t./a\n"
    rig.put({"Makefile": rules, "a.f90": "integer :: v(2), i, idle\ni = 2\nv(i) = 1\nend\n"})
    passes(rig, "test")
    change(rig, "a.f90", "i = 2", "i = 3")
    fails(rig, "test", "At line 3 of file a.f90", "above upper bound")
    (rig.project / "a.f90").unlink()
    fails(rig, "build", "No rule to make target 'a.f90'")
    change(rig, "Makefile", "\t", "  ")
    fails(rig, "build", "Makefile:2:", "missing separator")


@pytest.mark.system
def test_fpm(rig):
    need("fpm", "gfortran")
    rig.put({"fpm.toml": 'name = "p"\n', "test/t.f90": "program t\nimplicit none\nstop\nend\n"})
    rig.put({"src/p.f90": "module p\nend\n"})
    passes(rig, "test")
    change(rig, "test/t.f90", "stop", "error stop 'drifted'")
    fails(rig, "test", "ERROR STOP drifted", tests=("t",))
    change(rig, "test/t.f90", "error stop", "x =")
    fails(rig, "test", "test/t.f90:3:", "no IMPLICIT type")


@pytest.mark.system
def test_pytest_and_ruff_from_the_projects_virtualenv(rig):
    (rig.project / ".venv").symlink_to(sys.prefix)
    rig.put({"pyproject.toml": '[tool.ruff.lint]\nselect = ["F"]\n'})
    rig.put({"pytest.ini": "[pytest]\naddopts = -p no:hypothesispytest -p no:asyncio\n"})
    rig.put({"tests/test_a.py": "def test_drift():\n    assert 1 == 1\n"})
    assert passes(rig, "test").tally.startswith("1 passed")
    passes(rig, "lint")
    change(rig, "tests/test_a.py", "== 1", "== 200")
    fails(rig, "test", "test_a.py:2", "assert 1 == 200", tests=("tests/test_a.py::test_drift",))
    rig.put({"tests/test_a.py": "import nope\n"})
    fails(rig, "test", "test_a.py:1", "No module named 'nope'", tests=("tests/test_a.py",))
    fails(rig, "lint", "test_a.py:1:8", "unused")


CASE = "import unittest, a\nclass T(unittest.TestCase):\n    def test_{}(self): assert a.x == 1\n"


@pytest.mark.system
@pytest.mark.parametrize(
    "names",
    [
        "test_a.py test_b.py",
        "tests/test_a.py tests/test_b.py",
        "tests/test_a.py test_b.py tests/__init__.py",
        "tests/test_a.py b_test.py",
        "tests.py testmore.py",
        "testing/test_a.py tests.py",
    ],
)
async def test_unittest_runs_the_whole_suite_where_pytest_is_not_installed(rig, names):
    first, second, *packages = names.split()
    files = {first: CASE.format("one"), second: CASE.format("two"), "a.py": "x = 1\n"}
    rig.commit(files | dict.fromkeys(packages, "") | {".gitignore": ".venv\n__pycache__\n"})
    venv.create(rig.project / ".venv", symlinks=True)
    assert "Ran 2 tests" in await rig.use("verify", check="test")
    assert rig.entries("check")[-1]["facts"]["scope"] == "whole"
    assert "Ran 1 test" in passes(rig, "test", first).tally
    rig.put({"a.py": "x = 200\n"})
    assert len(run(rig, "test")[1].failed_tests) == 2


def test_pytest_stays_where_it_is_installed_or_needed(rig):
    rig.put({"testing.py": "import unittest\nclass Base(unittest.TestCase): pass\n"})
    assert listed(rig) == []
    rig.put({"test_a.py": CASE.format("one"), ".venv/bin/python3": ""})
    assert listed(rig) == ["test unittest"]
    rig.put({"test_b.py": "def test_two(): pass\n"})
    assert listed(rig) == ["test pytest"]
    rig.put({"test_b.py": "", ".venv/lib/python3.11/site-packages/pytest/__init__.py": ""})
    assert listed(rig) == ["test pytest"]


@pytest.mark.system
def test_cargo(rig):
    need("cargo", "gcc")
    rig.put({"Cargo.toml": '[package]\nname = "p"\nversion = "0.1.0"\n[lib]\ndoctest = false\n'})
    rig.put({"src/lib.rs": "fn idle() {}\n#[test]\nfn drift() { assert_eq!(1, 1); }\n"})
    assert "1 passed" in passes(rig, "test").tally
    change(rig, "src/lib.rs", "1, 1", "1, 2")
    fails(rig, "test", "src/lib.rs:3", "right", tests=("drift",))
    change(rig, "src/lib.rs", "{}", "{ nope() }")
    fails(rig, "build", "src/lib.rs:1", "cannot find function")


@pytest.mark.system
def test_go(rig):
    need("go")
    rig.put({"go.mod": "module p\ngo 1.19\n", "a.go": "package p\n", "a_test.go": GO_TEST})
    passes(rig, "build")
    change(rig, "a_test.go", "Log", "Error")
    fails(rig, "test", "a_test.go:3: drifted", tests=("TestDrift",))
    passes(rig, "test", "TestOther")
    rig.put({"a.go": "package p\nvar x = nope\n"})
    fails(rig, "build", "a.go:2:9", "nope")
    fails(rig, "lint", "a.go:2:9", "nope")


@pytest.mark.system
@pytest.mark.parametrize("reporter", ["tap", "spec"])
def test_npm(rig, reporter):
    need("npm", "node")
    script = f"node --test --test-reporter={reporter}"
    rig.put({"package.json": f'\ufeff{{"scripts": {{"test": "{script}"}}}}\r\n'})
    rig.put({"a.test.js": 'require("node:test")("drift", () => require("assert").equal(1, 2))'})
    assert "fail 1" in fails(rig, "test", "a.test.js:1", "1 == 2", tests=("drift",)).tally
    passes(rig, "test", "--test-name-pattern=other")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"package.json": "{", "CMakePresets.json": "{", "pyproject.toml": b"\xff["}, []),
        ({"package.json": '{"scripts": {"test": "jest",}}'}, ["test npm"]),
        ({"pyproject.toml": "[project]\r[tool.ruff]\r"}, ["lint ruff"]),
        ({"package.json": '{"scripts": ["test"]}', "Makefile/x": ""}, []),
        ({"package.json": '{"scripts": {"test": "echo Error: no test specified"}}'}, []),
        ({"Makefile": "# CMAKE generated file: DO NOT EDIT!\nall:\ntest:\n"}, []),
        ({"Makefile": ".PHONY: go test\ntest := 1\nlint: X = 1\ngo:\n\techo check:\n"}, []),
        (
            {"GNUmakefile": "\ufefflint check: a\r\n", "Makefile": "all:"},
            ["test Make", "lint Make"],
        ),
        ({"setup.cfg": "[flake8]\n[tool:pytest]\n"}, ["test pytest", "lint flake8"]),
        ({"CMakeLists.txt": "", "meson.build": "", "fpm.toml": ""}, ["build CMake"]),
        ({"CMakeLists.txt": CMAKE, "test_a.py": ""}, ["build CMake", "test CMake", "test pytest"]),
        (
            {
                "CMakeLists.txt": CMAKE,
                "Makefile": "all:\n\t@mkdir -p build\n\t$(CMAKE) -B build\n\t$(MAKE) -C build\n"
                "test: all\n\tcd build && ctest\n",
            },
            ["build CMake", "test CMake"],
        ),
        (
            {"CMakeLists.txt": CMAKE, "Makefile": "all:\n\tcc a.c\ntest:\n\t./a\nlint:\n\t./l\n"},
            ["build CMake", "test CMake", "lint Make"],
        ),
        ({"test_a.py": "", "Makefile": "test:\n\tpython -m pytest\n"}, ["test pytest"]),
        ({"mesh/tests/test_a.py": ""}, ["test pytest"]),
        (
            {"test_a.py": "", "Makefile": "test: unit\n\tpytest\nunit:\n\t./unit\n"},
            ["test Make", "test pytest"],
        ),
    ],
)
def test_what_is_discovered(rig, files, expected):
    rig.put(files)
    assert listed(rig) == expected


def test_a_pipe_in_place_of_a_file_is_not_waited_for(rig):
    os.mkfifo(rig.project / "Makefile")
    assert listed(rig) == []


@pytest.mark.parametrize(
    ("file", "args", "ending"),
    [
        ("CMakeLists.txt", ["solver"], ("--target", "solver")),
        ("Makefile", ["solver"], ("make", "solver")),
        ("Makefile", ["FC=ifx"], ("make", "all", "FC=ifx")),
        ("go.mod", ["-race"], ("-race", "./...")),
        ("go.mod", ["./mesh"], ("/dev/null", "./mesh")),
    ],
)
def test_arguments_reach_a_build(rig, file, args, ending):
    rig.put({file: "all:\n"})
    assert (
        discover_checks(rig.project)[0].with_arguments(args).commands[-1][-len(ending) :] == ending
    )
