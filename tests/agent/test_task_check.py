"""The check that Quire runs by itself, its verdict, and how it leads a small model."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import need
from support.server import calls, says

from quire import events
from quire.project.fault_locations import is_test_file
from quire.project.heuristics import has_pass_claim
from quire.project.named_check import NamedCheck, find_named_check
from quire.project.prose import is_prose
from quire.testing import ScriptedModel, call, say
from quire.workspace.code_blocks import apply_block, find_rewrites

MAKEFILE = """\
all:
\ttouch built
test:
\t@echo ran >> ../runs; grep -q 2 x.c || { echo X_IS_NOT_TWO; exit 1; }
deploy:
\ttouch deployed
"""
MUST_PASS = "Make x 2. `make test` must pass."
SMALL = {"capabilities": {"small": True, "tools": False}}


def sets(old, new):
    return call("edit", path="x.c", edits=[{"oldText": str(old), "newText": str(new)}])


@pytest.fixture
def project(rig):
    need("make")
    rig.commit({"Makefile": MAKEFILE, "x.c": "int x = 1;\n", "README.md": "# X\n"})
    return rig


def warnings(rig):
    return "\n".join(each.text for each in rig.seen(events.Notice) if each.level == "warning")


def runs(rig):
    log = rig.root / "runs"
    return log.read_text().count("ran") if log.exists() else 0


@pytest.mark.parametrize(
    ("task", "command", "must_pass"),
    [
        ("Fix it. `make test` must pass. Do not change the tests.", "make test", True),
        ("Mend it so that `cc t.c && ./a.out` passes.", "cc t.c && ./a.out", True),
        ("Get `python3 test_x.py` to pass", "python3 test_x.py", True),
        ("Make `CC=gcc make bench` pass", "CC=gcc make bench", True),
        ("It has to pass `sh check.sh`.", "sh check.sh", True),
        ("`make check` should still succeed.", "make check", True),
        ("Fix x.\r\n\r\n- make test must pass\r\n", "make test", True),
        ("`make test` fails. Fix it.", "make test", True),
        ("Rename it, and check with `sh test.sh`.", "sh test.sh", False),
        ("Rename it. Then run `make test`.", "make test", False),
        ("Can you make `make test` pass?", "make test", True),
        ("I ran `make test` and it fails. Fix it.", "make test", True),
        ("Mend it so that python3 test_a.py passes.", "python3 test_a.py", True),
        ("`make` must succeed.", "make", True),
        ("This must pass:\n```sh\nmake test\n```", "make test", True),
        ("`make test` must pass. Do not skip the failing test.", "make test", True),
        ("`make test` must pass. Do not run the integration tests.", "make test", True),
        ("`make clean && make test` must pass.", "make clean && make test", True),
        ("Fix it without changing the tests so `make test` passes.", "make test", True),
        ("Then run make check-format.", "make check-format", False),
        ("`make test` must pass. Do not edit anything.", "make test", False),
        ("Then run make test V=1", None, False),
        ("Why does test_poisson fail? Fix it.", None, True),
        ("Could you fix the failing test?", None, True),
        ("Fix the failing test.", None, True),
        ("Update the script that we use to run `sh check.sh`.", None, False),
        ("Fix the bug, then run `git checkout main`.", None, False),
        ("Then run `python3 train.py --checkpoint out`.", None, False),
        ("Write down that `make bench` must pass before a release.", None, False),
        ("`make deploy` must pass.", None, False),
        ("`make bench` should pass PREFIX to the sub-make.", None, False),
        ("Tell me what to change so that `make test` passes.", None, False),
        ("Add a failing test for the bug, and fix the typo.", None, False),
        ("It does not run on the GPU. Fix it.", None, False),
        ("The tests must pass.", None, True),
        ("`test_poisson` must pass.", None, True),
        ("Rename `solve` so that it passes `n` on.", None, False),
        ("Why does `make test` fail?", None, False),
        ("What must I do so that `make test` passes?", None, False),
        ("Mend the Makefile so that `make install` works.", None, False),
        ("Then run `make deploy`.", None, False),
        ("Change it, and I will run `make test` later.", None, False),
        ("`make test` need not pass yet.", None, False),
        ("Write a test that fails: `make test` must not pass.", None, False),
        ("Explain this log:\n```\n`make nuke` must pass\n```", None, False),
    ],
)
def test_the_check_that_a_task_names(rig, task, command, must_pass):
    need("make", "gcc")
    assert find_named_check(task, rig.project) == NamedCheck(command, must_pass)


@pytest.mark.parametrize(
    "task",
    [
        *("Do not run `make test`.", "Fix it without running the tests.", "Skip the tests."),
        *("The tests take an hour, so don't run them.", "Do not run anything", "No tests please"),
        *("Don't test it, I will", "Tests must not be run on the login node."),
        "`make test` must pass, but do not run `make test` yourself.",
    ],
)
def test_a_task_can_forbid_the_check(rig, task):
    assert find_named_check(task, rig.project) == NamedCheck(forbidden=True)


@pytest.mark.parametrize(
    ("answer", "claims"),
    [
        ("I ran the tests, and they pass.", True),
        ("Fixed. All 12 tests are now passing!", True),
        ("`make test` passes.", True),
        ("It passes all the tests, but lint fails.", True),
        ("Result: 4 passed.", True),
        ("All 12 tests passed, 0 failed.", True),
        ("The failing test now passes without errors.", True),
        ("`python3 test_mean.py` now passes.", True),
        ("I added a test that passes None to the parser.", False),
        ("Run make test to confirm that the tests pass.", False),
        ("The tests do not pass yet.", False),
        ("The tests should pass now, though I have not run them.", False),
        ("3 passed, 1 failed.", False),
        ("It now passes the pointer by value.", False),
    ],
)
def test_what_counts_as_a_claim(answer, claims):
    assert has_pass_claim(answer) == claims


def test_what_counts_as_prose():
    prose = ["README", "docs/a/guide.txt", "NOTES.txt", "paper/main.tex", "a/B.MD"]
    code = ["CMakeLists.txt", "docs/requirements.txt", "input.txt", "readme.py"]
    assert list(filter(is_prose, prose + code)) == prose


@pytest.mark.system
@pytest.mark.parametrize("task", [MUST_PASS, "Make x 2."])
async def test_a_failure_after_an_unchecked_change_goes_back_to_the_model(project, task):
    model = ScriptedModel(sets(1, 3), say("The tests pass."), sets(3, 2), say("Now they pass."))
    outcome = await project.run(model, task, autonomy="auto-edit")
    assert "X_IS_NOT_TWO" in model.requests[2].messages[-1].text
    assert (outcome.text, outcome.verification) == ("Now they pass.", "validation_evidence")
    assert (runs(project), warnings(project), project.notices.count("Running")) == (2, "", 2)
    assert not (project.project / "built").exists()


@pytest.mark.system
@pytest.mark.parametrize("own", [call("bash", command="make test"), call("verify", check="test")])
@pytest.mark.parametrize("task", [MUST_PASS, "Make x 2."])
async def test_a_model_that_checks_its_work_pays_nothing(project, task, own):
    outcome = await project.run(ScriptedModel(sets(1, 2), own, say("The tests pass.")), task)
    assert (outcome.requests, runs(project), project.notices) == (3, 1, "")


@pytest.mark.system
async def test_a_named_check_runs_although_another_test_has_passed(project):
    project.put({"other/Makefile": "test:\n\ttrue\n"})
    model = ScriptedModel(sets(1, 3), call("bash", command="make -C other test"), *[say("Ok.")] * 2)
    await project.run(model, "Make x 2. Then run `make test`.")
    assert "X_IS_NOT_TWO" in model.requests[3].messages[-1].text


@pytest.mark.system
async def test_a_failure_that_the_model_owns_up_to_goes_back_once(project):
    model = ScriptedModel(sets(1, 3), say("Done."), say("It failed before, too."))
    outcome = await project.run(model, "Make x 3.")
    assert (outcome.text, runs(project)) == ("It failed before, too.", 1)
    assert warnings(project) == "Not verified: 1 file changed (x.c), and `test` failed."


@pytest.mark.system
async def test_a_fix_in_prose_is_sent_back_three_times_and_then_a_call_is_required(project):
    server = project.serve(*[says("Change it to 2:\n```c\nint x = 2;\n```")] * 4)
    outcome = await project.run(text=MUST_PASS)
    choices = [request.body.get("tool_choice") for request in server.requests]
    assert choices == [None, None, "required", "required"]
    assert (outcome.status, runs(project)) == ("completed", 1)
    assert warnings(project) == "Not verified: `make test` failed."


@pytest.mark.parametrize(
    ("task", "change", "options"),
    [
        (
            "Retitle it.",
            call("edit", path="README.md", edits=[{"oldText": "X", "newText": "Y"}]),
            {},
        ),
        ("Make x 3. Do not run the tests.", sets(1, 3), {}),
        ("Why does `make test` fail?", call("ls"), {}),
        (MUST_PASS, call("ls"), {"autonomy": "read-only"}),
        (MUST_PASS, call("ls"), {"autonomy": "suggest", "attended": True}),
        ("Make x 3. `sh -c 'make test'` must pass. ", call("ls"), {"autonomy": "suggest"}),
    ],
)
async def test_when_no_check_is_run(project, task, change, options):
    outcome = await project.run(ScriptedModel(change, say("Done.")), task, **options)
    assert (outcome.requests, runs(project)) == (2, 0)
    assert ("Not verified" in project.notices) == ("x.c" in outcome.changed)
    assert not project.seen(events.ApprovalRequested)


async def test_a_project_without_a_test_has_no_other_target_made(rig):
    need("make")
    rig.put({"Makefile": "all:\n\ttouch built\n", "x.c": "1"})
    assert (await rig.run(ScriptedModel(sets(1, 2), say("Done.")))).changed == ("x.c",)


@pytest.mark.system
def test_a_named_command_verifies_the_turn_but_is_no_known_test_runner(project):
    edit = calls("edit", path="x.c", edits=[{"oldText": "1", "newText": "2"}])
    project.serve(edit, says("Done."))
    done = project.quire("run", "--json", "Make x 2. `grep -q 2 x.c` must pass.")
    assert json.loads(done.stdout.splitlines()[-1])["verification"] == "validation_evidence"
    project.quire("commit", "-am", "Change")
    assert "Tested-by" not in project.git("log", "-1")


@pytest.mark.system
def test_a_false_claim_is_followed_by_the_verdict(project):
    edit = calls("edit", path="x.c", edits=[{"oldText": "1", "newText": "3"}])
    project.serve(edit, *[says("All tests pass.")] * 2)
    screen = project.at_terminal("run", "Make x 2.")
    answer, _, verdict = screen.rpartition("All tests pass.")
    assert answer
    assert "The answer says that a check passes, but `test` failed." in verdict


@pytest.mark.system
async def test_a_small_model_is_shown_the_failure_and_its_code_is_applied(project):
    project.put({"test_x.c": "int wanted = 2;\n"})
    server = project.serve(
        says("The test is wrong:\n```c\nint wanted = 1;\n```"),
        says("It is 1.\n```c\nint x = 3;\n```"),
        says("It is 3.\n```c\nint x = 2;\n```"),
        target=SMALL,
    )
    outcome = await project.run(text=MUST_PASS)
    first = server.requests[0].messages[-1]["content"]
    assert all(words in first for words in ("int wanted = 2;", "X_IS_NOT_TWO", "int x = 1;"))
    assert ["response_format" in r.body for r in server.requests] == [False] * 3
    assert (outcome.text[:8], outcome.changed) == ("It is 3.", ("x.c",))
    assert (project.text("x.c"), outcome.verification) == ("int x = 2;\n", "validation_evidence")


@pytest.mark.system
async def test_a_small_model_is_not_led_for_ever_and_its_guesses_are_taken_back(project):
    server = project.serve(
        *(says(f"```\nint x = {n % 7 + 3};\n```") for n in range(20)), target=SMALL
    )
    assert (await project.run(text=MUST_PASS)).status == "completed"
    assert (len(server.requests), project.text("x.c")) == (6 + 4, "int x = 1;\n")


@pytest.mark.system
async def test_a_small_model_that_only_describes_the_fix_is_asked_for_the_code(project):
    server = project.serve(says("It should be 2."), says("```\nint x = 2;\n```"), target=SMALL)
    assert (await project.run(text=MUST_PASS)).verification == "validation_evidence"
    assert "no code block" in server.last.messages[-1]["content"]


@pytest.mark.system
async def test_a_file_that_the_task_says_to_leave_alone_is_not_rewritten(project):
    project.put({"y.c": "double wanted = 2.5;\n"})
    project.serve(
        says("```\ndouble wanted = 1.5;\n```"), says("```\nint x = 2;\n```"), target=SMALL
    )
    assert (await project.run(text=f"{MUST_PASS} Do not touch y.c.")).changed == ("x.c",)


@pytest.mark.system
async def test_of_a_large_file_a_small_model_gets_the_function_that_the_test_uses(rig):
    source = "".join(f"def step_{n}(x):\n    return x + {n}\n\n\n" for n in range(400))
    rig.put(
        {"heat.py": source, "test_a.py": "from heat import step_200\nassert step_200(1) == 2\n"}
    )
    server = rig.serve(says("```\ndef step_200(x):\n    return x + 1\n```"), target=SMALL)
    await rig.run(text="`python3 test_a.py` must pass.")
    assert "step_100" not in server.requests[0].messages[-1]["content"]
    assert rig.text("heat.py") == source.replace("x + 200", "x + 1")


def test_what_counts_as_a_test_file():
    tests = ["conftest.py", "check.py", "runtests.py", "testmean.c", "MeanTest.java", "a.spec.js"]
    others = ["checkpoint.f90", "latest.py", "src/spectrum.c"]
    assert list(filter(is_test_file, tests + others)) == tests


@pytest.mark.system
async def test_in_a_large_project_a_small_model_gets_the_files_that_the_failure_names(rig):
    rig.put({f"other{n}.py": "UNRELATED = 1\n" for n in range(9)})
    rig.put({"pkg/heat.py": "STEP = 1\n", ".env": "HIDDEN_VALUE=1\n"})
    rig.put({"test_a.py": "from pkg.heat import STEP\nassert STEP == 2\n"})
    server = rig.serve(says("```\nSTEP = 22 // 11\n```"), target=SMALL)
    outcome = await rig.run(text="Look at .env too. `python3 test_a.py` must pass.")
    first = server.requests[0].messages[-1]["content"]
    assert ("STEP = 1" in first, "UNRELATED" in first, "HIDDEN_VALUE" in first) == (
        True,
        False,
        False,
    )
    assert outcome.verification == "validation_evidence"


@pytest.mark.parametrize(("parameters", "small"), [(3_075_098_624, True), (30_000_000_000, False)])
async def test_a_model_is_small_if_its_server_says_so(rig, parameters, small):
    server = rig.serve(target={"runtime": "llamacpp", "defaultModel": None})
    server.pages["/v1/models"] = {"data": [{"id": "m", "meta": {"n_params": parameters}}]}
    async with rig.open() as session:
        assert session.model.small == small


SOURCE = """\
import math


class Ball:
    def area(self):
        return 4 * math.pi * self.r

    def volume(self):
        return self.area() * self.r / 3


def unit():
    return Ball()
"""
MENDED = SOURCE.replace("pi * self.r", "pi * self.r**2")


@pytest.mark.parametrize(
    "block",
    [
        MENDED,
        "def area(self):\n    return 4 * math.pi * self.r**2\n",
        "return 4 * math.pi * self.r**2\n",
        MENDED.partition("\n    def volume")[0],
        MENDED.replace("    def volume(self):\n        return self.area() * self.r / 3\n", ""),
        MENDED.replace("def volume(self):\n        return self.area() * self.r / 3", "# ..."),
    ],
    ids=["whole", "dedented", "one line", "the start", "one skipped", "one elided"],
)
def test_a_block_replaces_only_what_it_stands_for(block):
    assert find_rewrites(f"The bug:\n```python\n{block}```\n", {"a.py": SOURCE}) == {"a.py": MENDED}


@pytest.mark.parametrize("reply", ["```sh\nmake test\n```", f"```\n{SOURCE}```", "```\nimport ma"])
def test_a_block_that_is_foreign_unchanged_or_cut_off_changes_nothing(reply):
    assert find_rewrites(reply, {"a.py": SOURCE}) == {}


TWO = "import math\n\ndef a(x):\n    return x + 1\n\ndef b(x):\n    y = x\n    return y - 1\n"


@pytest.mark.parametrize("start", ["", "import math\n\n"])
def test_a_function_that_is_shortened_to_look_like_another_replaces_only_itself(start):
    block = f"{start}def b(x):\n    return x + 1\n"
    assert apply_block(block, TWO) == TWO.replace("y = x\n    return y - 1", "return x + 1")


def test_lines_round_a_function_are_neither_lost_nor_doubled():
    main = "\nif __name__ == '__main__':\n    main()\n"
    text = f"TOL = 1e-3\ndef a(x):\n    return x - 1\n\ndef main():\n    pass\n{main}"
    block = f"import math\ndef a(x):\n    return x + 1\n{main}"
    assert apply_block(block, text) == text.replace("def a", "import math\ndef a").replace(
        "- 1", "+ 1"
    )


@given(st.integers(0, 11), st.integers(1, 4), st.integers(1, 4))
def test_any_part_of_a_file_with_one_line_changed_gives_that_file(at, before, after):
    lines = [f"value_{n} = f({n})\n" for n in range(12)]
    changed = [*lines[:at], f"value_{at} = f(-{at})\n", *lines[at + 1 :]]
    block = "".join(changed[max(0, at - before) : at + after + 1])
    assert apply_block(block, "".join(lines)) == "".join(changed)
