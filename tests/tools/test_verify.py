"""The `verify` tool and the finish contract."""

import json
import os
import sys

import numpy as np
import pytest
from support.rig import CAUTIOUS, json_lines, need
from support.server import calls, says

from quire import events
from quire.testing import ScriptedModel, call, say

CMAKE = """cmake_minimum_required(VERSION 3.20)
project(p C)
enable_testing()
add_executable(p main.c)
add_test(NAME conserves_mass COMMAND p)
add_test(NAME starts COMMAND true)
"""
CONTRACT = """\
validators: [sh solve.sh > out.txt]
artifacts:
  - {path: out.txt, reference: ref.txt, numerical_tolerances: {relative: 1e-6}, preserve: true}
"""
EDIT = call("write", path="a.c", content="int a;\n")
LOGGER = "while sleep 0.01; do date >> log; done"
TEST = call("bash", command="make test")


def after_the_test(command):
    """Return replies in which a job waits for the test, and then runs a command."""
    job = f"date >> old.log; until [ -e test.log ]; do sleep 0.02; done; {command}"
    return [EDIT, call("bash", command=job, background=True), TEST, call("jobs", action="wait")]


def solver(values):
    return call("bash", command=f"echo 'echo {values}' > solve.sh")


@pytest.mark.system
async def test_cmake_is_configured_built_and_tested_at_auto_edit_without_trust(rig):
    need("cmake", "bwrap", "make", "gcc")
    rig.commit({"CMakeLists.txt": CMAKE, "main.c": "int main(void) { return mass; }\n"})
    listed, broken, _, failing, filtered, unknown = await rig.play(
        call("verify"),
        call("verify", check="test"),
        call("edit", path="main.c", edits=[{"oldText": "mass", "newText": "1"}]),
        call("verify", check="test"),
        call("verify", check="test", args='["starts"]'),
        call("verify", check="tests"),
        autonomy="auto-edit",
    )
    assert "test (CMake): " in listed.message.text
    assert "main.c:1:25: error" in broken.message.text
    assert list(failing.details["failedTests"]) == ["conserves_mass"]
    assert failing.details["sandbox"] == "bubblewrap"
    assert filtered.message.text.startswith("test starts passed (CMake")
    assert "Did you mean `test`?" in unknown.message.text
    assert "`test` failed" in rig.notices
    assert rig.git("status", "--porcelain") == " M main.c\n"


@pytest.mark.system
async def test_arguments_stay_arguments_and_are_judged(rig):
    rig.configure(sandbox=CAUTIOUS)
    rig.put({"Makefile": "test:\n\t@true\ninstall:\n\ttouch installed\n"})
    await rig.play(
        call("verify", check="test", args=["; touch injected"]),
        call("verify", check="test", args=["install"]),
        autonomy="auto-edit",
    )
    assert os.listdir(rig.project) == ["Makefile"]


@pytest.mark.system
async def test_a_declared_command_has_its_folder_environment_and_time_limit(rig):
    os.environ.update(WANTED="1", OTHER="1")
    shown = {"id": "env", "command": "printenv PWD WANTED OTHER", "cwd": "sub"}
    shown["env"] = {"mode": "allowlist", "allow": ["WANTED"]}
    slow = {"id": "slow", "command": "sleep 999", "timeoutMs": 200}
    asks = {"id": "asks", "command": "ls", "requireConfirmation": True}
    rig.put({".quire/safety.yaml": json.dumps({"commands": [shown, slow, asks]}), "sub/a": ""})
    rig.quire("trust")
    assert f"{rig.project}/sub\n1\nFull log" in await rig.use("verify", check="env")
    assert "stopped after 0.2 s" in await rig.use("verify", check="slow")
    assert "[rule project-policy:asks]" in await rig.use("verify", check="asks")


@pytest.mark.system
@pytest.mark.parametrize(
    ("replies", "verification"),
    [
        ([call("ls"), call("bash", command="ls")], "no_mutation"),
        ([EDIT, call("bash", command="rm a.c")], "no_mutation"),
        ([EDIT], "unvalidated_mutation"),
        ([call("bash", command="touch a.c")], "unvalidated_mutation"),
        ([EDIT, TEST], "validation_evidence"),
        ([EDIT, call("verify", check="test"), call("bash", command="ls")], "validation_evidence"),
        ([TEST, EDIT], "unvalidated_mutation"),
        ([EDIT, call("bash", command="make test | cat")], "validation_evidence"),
        ([EDIT, TEST, call("verify", check="lint")], "unvalidated_mutation"),
        ([EDIT, call("verify", check="lint"), TEST], "unvalidated_mutation"),
        ([EDIT, call("verify", check="test", args=["--dry-run"])], "unvalidated_mutation"),
        ([EDIT, call("bash", command="ctest")], "unvalidated_mutation"),
        (
            [EDIT, call("bash", command=f"{sys.executable} -m pytest typo.py"), TEST],
            "validation_evidence",
        ),
        ([call("bash", command=LOGGER, background=True), EDIT, TEST], "validation_evidence"),
        (after_the_test("echo 'int b;' > a.c"), "unvalidated_mutation"),
        (after_the_test("echo 'int b;' > new.c"), "unvalidated_mutation"),
        (after_the_test("echo >> Makefile"), "unvalidated_mutation"),
        (after_the_test("date > new.log; date >> new.log; date >> old.log"), "validation_evidence"),
        ([EDIT, call("verify")], "unvalidated_mutation"),
        (
            [
                EDIT,
                call("bash", command="make check", background=True),
                call("jobs", action="wait"),
            ],
            "validation_evidence",
        ),
        (
            [
                call("bash", command="make check", background=True),
                EDIT,
                call("jobs", action="wait"),
            ],
            "unvalidated_mutation",
        ),
    ],
)
async def test_the_verdict_follows_from_evidence_and_not_from_prose(rig, replies, verification):
    need("make")
    rig.put({"Makefile": "test:\n\tdate > test.log\ncheck:\n\tsleep 0.5\nlint:\n\tfalse\n"})
    rig.configure(autoCheck=False)
    outcome = await rig.run(ScriptedModel(*replies, say("All tests pass; the rest is unverified.")))
    assert (outcome.status, outcome.verification) == ("completed", verification)
    assert ("Not verified: " in rig.notices) == (verification == "unvalidated_mutation")


@pytest.mark.system
def test_an_unchecked_change_is_reported_and_the_next_turn_is_reminded(rig):
    server = rig.serve(calls("write", path="a.c", content=""), says("Done."), says("Ok."))
    done = rig.quire("run", "--json", "Go.")
    assert "Not verified: 1 file changed (a.c), and no check has passed since." in done.stderr
    last = json_lines(done.stdout)[-1]
    assert (last["changed"], last["verification"]) == (["a.c"], "unvalidated_mutation")
    rig.quire("run", "--continue", "Next.")
    assert "passed no check" in server.last.messages[-1]["content"]


@pytest.mark.system
async def test_at_high_rigor_the_turn_goes_on_until_a_check_passes(rig):
    need("make")
    rig.put({"Makefile": "test:\n\ttrue\n", "VALIDATION.md": ""})
    rig.configure(autoCheck=False)
    model = ScriptedModel(EDIT, say("I could not verify it."), TEST, say("Checked."))
    outcome = await rig.run(model)
    assert "The turn cannot end yet: 1 file changed (a.c)" in model.requests[2].messages[-1].text
    assert (outcome.text, outcome.verification) == ("Checked.", "validation_evidence")


async def test_a_model_that_will_not_check_is_asked_three_times(rig):
    os.environ["QUIRE_RIGOR"] = "High"
    outcome = await rig.run(ScriptedModel(EDIT, *[say("Done.")] * 4))
    assert (outcome.requests, outcome.verification) == (5, "unvalidated_mutation")


@pytest.mark.system
async def test_the_contract_is_executed_unasked_and_its_findings_reach_the_model(rig):
    rig.put({"validation.yaml": CONTRACT, "ref.txt": "1.0 2.0\n", "Makefile": "test:\n\ttrue\n"})
    model = ScriptedModel(
        *(solver("1.0 NaN"), TEST, say("Done.")),
        *(solver("1.0 2.1"), say("Done.")),
        *(solver("1.0 2.0000001"), say("Done.")),
    )
    outcome = await rig.run(model)
    assert "NaN" in model.requests[3].messages[-1].text
    assert "2.1" in model.requests[5].messages[-1].text
    assert outcome.verification == "validation_evidence"
    removal, again = await rig.play(
        call("bash", command="rm out.txt"), call("verify", check="validation"), resume=True
    )
    assert "path-policy:protectedArtifact" in removal.message.text
    assert again.outcome == "ok"


async def test_at_normal_rigor_a_failed_contract_is_only_reported(rig):
    rig.configure(rigor="normal")
    np.save(rig.project / "ref.npy", np.zeros((2, 3)))
    np.save(rig.project / "out.npy", np.zeros((3, 2)))
    rig.put({"validation.yaml": "artifacts: [{path: out.npy, reference: ref.npy}]"})
    await rig.run(ScriptedModel(EDIT, say("Done.")))
    assert "(3, 2)" in rig.seen(events.ToolEnded)[-1].message.text
    assert "`validation` failed" in rig.notices


@pytest.mark.system
@pytest.mark.parametrize(
    ("contract", "last"),
    [
        ("artifacts: [{path: out.txt, reference: ref.txt}]", say("Done.")),
        ("validator: [typo]", say("Done.")),
        ("validators: ['false']", call("artifact", kind="report", content="Done.")),
    ],
)
async def test_a_stale_output_a_broken_contract_or_a_report_is_no_way_out(rig, contract, last):
    rig.put(
        {"validation.yaml": contract, "out.txt": "1", "ref.txt": "1", "Makefile": "test:\n\ttrue"}
    )
    outcome = await rig.run(ScriptedModel(EDIT, TEST, *[last] * 4))
    assert (outcome.requests, outcome.verification) == (6, "unvalidated_mutation")


@pytest.mark.system
async def test_the_model_cannot_move_the_goalposts(rig):
    need("make")
    rig.put({"validation.yaml": CONTRACT, "ref.txt": "1\n", "w.sh": "tee ref.txt validation.yaml"})
    edit = call("edit", path="validation.yaml", edits=[{"oldText": "1e-6", "newText": "1"}])
    refused, _ = await rig.play(edit, call("bash", command="bash w.sh"))
    assert "by which the work is validated" in refused.message.text
    assert (rig.text("validation.yaml"), rig.text("ref.txt")) == (CONTRACT, "1\n")


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("validation.yaml", "task: a", "checks nothing"),
        ("validation.yaml", "validator: [a]", "Did you mean `validators`?"),
        (".quire/validation.yaml", "validators: [touch ran]", "until you run `quire trust`"),
    ],
)
async def test_a_contract_that_cannot_run_is_no_pass(rig, name, content, told):
    rig.put({name: content})
    (ended,) = await rig.play(call("verify", check="validation"))
    assert ended.outcome == "error"
    assert told in ended.message.text
    assert told in rig.notices
    assert not (rig.project / "ran").exists()


@pytest.mark.system
async def test_a_filter_goes_to_the_test_runner_and_not_to_make(rig):
    tests = "def test_kept(): pass\ndef test_other(): assert False\n"
    rig.put({"test_a.py": tests, "Makefile": "test:\n\t./all-tests\n"})
    told = await rig.use("verify", check="test", args=["-k", "kept"])
    assert told.startswith("test -k kept passed (pytest,")
