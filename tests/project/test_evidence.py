"""Reading runners' arguments and tallies, and the rule that folds checks into a verdict."""

import random
import shlex
import subprocess

import pytest

from quire.core.checks import BUILD, CheckFacts, standing_results, untested_reason
from quire.ledger.entries import Checked
from quire.project.evidence.runners import find_runner
from quire.project.evidence.tallies import has_failures, has_passes, ran_nothing
from quire.project.evidence.watching import WatchedLine


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv run pytest -q --tb short -n4 -p no:cacheprovider", ("pytest", "test", ".", "")),
        ("conda run -n lab python3.11 -W error -m pytest -k a", ("pytest", "test", ".", "-k a")),
        ("coverage run -m pytest --cov pkg -p other", ("pytest", "test", ".", "-p other")),
        ("python -m unittest discover -s tests -v", ("unittest", "test", "./tests", "")),
        ("mpirun -n 2 ctest -j --test-dir=b -L fast", ("CMake", "test", "./b", "-L fast")),
        ("cmake --build b -j 4 --target test", ("CMake", "test", "./b", "")),
        ("make -C src -j4 clean all", ("Make", "build", "./src", "")),
        ("make -k -j check", ("Make", "test", ".", "")),
        ("meson test -C b --no-rebuild", ("Meson", "test", "./b", "--no-rebuild")),
        ("cargo test --release -- --nocapture", ("Cargo", "test", ".", "")),
        ("go test -count=1 -run X ./...", ("Go", "test", ".", "-run X ./...")),
        ("julia --project -e 'using Pkg; Pkg.test()'", ("Julia", "test", ".", "")),
        ("npm run lint:css", ("npm", "lint", ".", "")),
        *((each, None) for each in ("echo pytest", "make clean", "make install", "make -sn test")),
        *((each, None) for each in ("ctest -N", "pytest --co", "env -C / pytest", "cmake -B b")),
    ],
)
def test_a_runner_is_read_from_its_words(command, expected):
    call = find_runner(shlex.split(command))
    assert (call and (call.system, call.kind, call.folder, " ".join(call.rest))) == expected


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("=== 2 passed, 1 skipped in 0.10s ===", "passes"),
        ("1 failed, 2 passed in 0.10s", "passes failures"),
        ("3 skipped in 0.01s", "nothing"),
        ("sss    [100%]", "nothing"),
        ("Ran 2 tests in 0.0s\n\nOK (skipped=2)", "nothing"),
        ("Ran 12 tests in 0.0s\n\nOK (skipped=2)", "passes"),
        ("1/1 Test #1: t ....***Skipped 0.00 sec\n100% tests passed, 0 tests failed", "nothing"),
        ("# PASS:  3\n# FAIL:  1", "passes failures"),
        ("make: 'test' is up to date.", "nothing"),
        ("make: *** No rule to make target 'a.h', needed by 'a.o'.  Stop.", ""),
        ("running 0 tests\ntest result: ok. 0 passed;\ntest result: ok. 2 passed;", "passes"),
        ("/usr/bin/python3: No module named pytest", "nothing"),
        ("all is well", ""),
    ],
)
def test_a_tally_is_read(log, expected):
    found = {"passes": has_passes(log), "failures": has_failures(log), "nothing": ran_nothing(log)}
    assert " ".join(name for name, holds in found.items() if holds) == expected


def random_check(chance):
    kind = chance.choice(["test", "test", "test", "build", "lint"])
    suites = {"test": (chance.choice("AB"),), "build": (BUILD,), "lint": ()}[kind]
    scope = chance.choice(["whole", "whole", "part", "none"]) if suites else "part"
    facts = CheckFacts(kind, "", "", suites, scope, "", ("A", "B") * (kind == "test"))
    return Checked(f"{kind} {suites} {scope}", chance.random() < 0.75, facts=facts)


def test_a_tree_is_tested_only_if_each_suite_passed_after_all_its_failures():
    chance = random.Random(0)
    verdicts = set()
    for _ in range(3_000):
        results = [random_check(chance) for _ in range(chance.randrange(8))]
        verdicts.add(is_tested := untested_reason(results) is None)
        counted = [each for each in results if each.facts.scope != "none"]
        assert is_tested == (untested_reason(counted) is None)
        for suite in "AB" if is_tested else "":
            others = ({"A", "B"} - {suite}).pop()
            bearing = [each for each in counted if each.facts.suites != (others,)]
            last = max(
                at
                for at, each in enumerate(bearing)
                if each.facts.suites == (suite,) and each.facts.scope == "whole"
            )
            assert all(each.passed for each in bearing[last:])
        if is_tested:
            failed = [each for each in standing_results(results) if not each.passed]
            assert {each.facts.kind for each in failed} <= {"lint"}
    assert verdicts == {True, False}


def test_watching_changes_nothing_that_a_line_prints(tmp_path):
    chance = random.Random(0)
    checks = [
        "printf 'é %s\\n' 'a b'",
        'X=1 printf "$HOME"',
        "bash -c 'printf \"in\" | cat'",
        "time printf t",
    ]
    others = ["false", 'echo "$(printf sub)"', "cat <<E\nprintf no\nE\n:", "(printf a 2>&1)"]
    for _ in range(15):
        parts = chance.choices(checks + others, k=3)
        line = (
            "".join(part + chance.choice(["; ", " && ", " || ", "\n"]) for part in parts)
            + "echo $?"
        )
        watched = WatchedLine(line, [["printf"]])
        plain, wrapped = (
            subprocess.run(["bash", "-c", each], cwd=tmp_path, capture_output=True, check=False)
            for each in (line, watched.command)
        )
        assert plain.stdout == wrapped.stdout, line
        assert all(run.status == 0 for _, run in watched.ended_commands(str, was_stopped=False))
