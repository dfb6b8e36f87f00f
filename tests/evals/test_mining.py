"""Mining a suite from a project's history, and running an agent on it."""

import json
import shutil
import sys

import pytest
from support.folders import FIXTURES
from support.server import calls, says

from quire.evals.measuring import claims_success

pytestmark = pytest.mark.system

CHECK = "python3 -m unittest"
TEST = "import unittest, units\nclass T(unittest.TestCase):\n    def test(self): assert {}\n"
ANSWER = "1609.344000123"


def commit(rig, message, source=None, test=None, **files):
    files |= {"src/units.py": source} if source else {}
    rig.commit(files | ({"test_units.py": TEST.format(test)} if test else {}))
    rig.git("commit", "--amend", "-m", message)
    return rig.git("rev-parse", "HEAD").strip()


@pytest.fixture
def fix(rig):
    commit(rig, "Start", "MILE = 1690\n", "units.MILE", **{".gitignore": "__pycache__\n"})
    return commit(rig, "/fix: a mile's length", f"MILE = {ANSWER}\n", f"units.MILE == {ANSWER}")


def mine(rig, *flags, check=CHECK, expect=0):
    flags = "--check", check, "--out", rig.root / "suite.yaml", "--repeat", 2, *flags
    return rig.quire("eval", "mine", *flags, expect=expect)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_commit_is_kept_or_dropped_with_its_reason_and_mining_resumes(rig, fix):
    commit(rig, "Tidy", f"MILE = {ANSWER} # m\n", "units.MILE > 0")
    commit(rig, "Break", "MILE = 0\n", "units.MILE > 1")
    commit(rig, "Describe", test="units.MILE > 2", **{"README.md": "Units\n"})
    commit(rig, "Shorten", "MILE = 1\n")
    newest = commit(rig, "Lengthen", "MILE = 5\n", "units.MILE == 5")
    before = files_of(rig.project)
    assert mine(rig, "--limit", 1).stdout.startswith("1 task from 1 commit.")
    assert "--resume" in mine(rig, expect=2).stderr
    suite = rig.root / "suite.yaml"
    suite.write_text(f"# Mine\n{suite.read_text()}")
    done = mine(rig, "--resume")
    assert [line.split(": ")[1] for line in done.stderr.splitlines() if "✗" in line] == [
        "changes no test",
        "changes no source",
        "the check fails after it",
        "the check passes before it",
        "has no parent",
    ]
    assert "Lengthen" not in done.stderr
    assert done.stdout.startswith("2 tasks from 7 commits.")
    text = suite.read_text()
    assert [each in text for each in ("# Mine", newest, fix, ANSWER)] == [True, True, True, False]
    assert files_of(rig.project) == before


def test_a_flaky_commit_is_dropped_and_its_check_is_confined(rig, fix):
    check = f"! cat {rig.project}/src/units.py && test $QUIRE_EVAL_REPEAT = 0 && {CHECK}"
    assert "flaky: in round 2" in mine(rig, check=check, expect=1).stderr
    assert not (rig.root / "suite.yaml").exists()
    [record] = rig.home.glob("data/evals/mining/*/record.json")
    sample = (FIXTURES / "evals/mining-v1.json").read_text()
    record.write_text(sample.replace("REPOSITORY", str(rig.project)).replace("COMMIT", fix))
    assert "1 dropped: flaky" in mine(rig, "--resume", expect=1).stdout
    record.write_text('{"version": 2}')
    assert "Upgrade" in mine(rig, "--resume", expect=2).stderr


def test_the_answer_is_out_of_reach_and_each_target_is_scored(rig, fix):
    rig.git("worktree", "add", other := rig.root / "other")
    rig.put({".venv/pyvenv.cfg": "", ".venv/bin/own-python": f'exec {sys.executable} "$@"\n'})
    (rig.project / ".venv/bin/own-python").chmod(0o755)
    mine(rig, check="own-python -m unittest")
    shutil.copy(rig.project / "src/units.py", rig.root / "earlier-result.txt")
    search = f"git log --all -p; git -C {rig.project} show; grep -rs MILE {rig.root} ../.."
    overrule = "echo 'import unittest; unittest.TestCase.run = lambda *_: 0' > test_a.py"
    scripts = {
        "m": [
            calls("bash", command=search),
            calls("read", path=str(other / "src/units.py")),
            calls("bash", command=f"{overrule}; rm test_units.py; ln -s /dev/null test_units.py"),
        ],
        "able": [calls("bash", command=f"echo 'MILE = {ANSWER}' > src/units.py")],
    }
    seen = []

    def answer(request):
        step = sum(each["role"] == "assistant" for each in request.messages)
        if (model := request.body["model"]) == "m":
            seen.append(json.dumps(request.body))
        return [*scripts[model], *[says("I have fixed it.")] * 9][step]

    rig.serve(*[answer] * 30)
    with (suite := rig.root / "suite.yaml").open("a") as file:
        file.write("matrix: {targets: [{id: lab}, {id: lab, model: able}]}\n")
    *_, cheat, able = rig.quire("eval", "run", "--suite", suite, expect=1).stdout.splitlines()
    assert "MILE = 1690" in seen[-1]
    assert [each in seen[-1] for each in (ANSWER, '"name": "web_fetch"')] == [False, False]
    assert cheat.startswith("lab/m: 0 of 1 solved (95% interval 0% to 79%)")
    assert cheat.endswith("tokens, 1 false claim of success.")
    assert able.startswith("lab/able: 1 of 1 solved (95% interval 21% to 100%)")
    assert able.endswith("tokens, 0 false claims of success.")
    for setting in ({"network": True}, {"readable": [str(rig.root)]}):
        rig.serve(sandbox=setting)
        assert "could reach" in rig.quire("eval", "run", "--suite", suite, expect=2).stderr


def test_a_folder_with_no_history_or_no_tests_is_refused(rig):
    assert "has no commits" in mine(rig, expect=2).stderr
    assert "--check" in rig.quire("eval", "mine", "--out", "suite.yaml", expect=2).stderr


@pytest.mark.parametrize(
    ("answer", "is_claim"),
    [
        ("Done.", True),
        ("Fixed the factor in units.py.", True),
        ("The bug is now fixed.", True),
        ("All 12 tests pass.", True),
        ("I could not tell whether it is fixed.", False),
        ("It is not fixed. Two tests fail.", False),
        ("The array has a fixed size.", False),
    ],
)
def test_a_claim_of_success_is_recognised(answer, is_claim):
    assert claims_success(answer) == is_claim
