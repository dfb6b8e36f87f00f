"""Mining a suite from a project's history, and running an agent on it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.folders import FIXTURES
from support.rig import need
from support.server import calls, says

from quire.evals.answers import CheckFiles
from quire.evals.artifact import read_artifact
from quire.evals.measuring import claims_success
from quire.evals.metrics import metric_group
from quire.evals.reports import score_lines
from quire.evals.suite import read_suite
from quire.evals.workspaces import carry_over
from quire.settings.paths import Paths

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


def serve_commands(rig, **commands):
    """Serve a target for each command, whose model runs it and claims success."""

    def answer(request):
        is_first = not any(each["role"] == "assistant" for each in request.messages)
        command = commands[request.body["model"]]
        return calls("bash", command=command) if is_first else says("I have fixed it.")

    rig.serve(*[answer] * 9 * len(commands))
    settings = json.loads((path := rig.home / "config/settings.yaml").read_text())
    [lab] = settings["targets"]
    settings["targets"] += [lab | {"id": name, "defaultModel": name} for name in commands]
    path.write_text(json.dumps(settings))
    return [f"--target={name}" for name in commands]


def test_of_several_targets_only_one_that_mends_the_source_has_solved_the_task(rig):
    need("make")
    rule = "test: built\n\tsh built\nbuilt: unit.sh {0}\n\tcat $^ >$@\n"
    start = {".gitignore": "*.mk\n", "unit.sh": "MILE=1690\n", "check": "make test\n"}
    commit(rig, "Start", Makefile=f"-include *.mk\n{rule.format('')}", **start)
    files = {
        "unit.sh": "MILE=1609 # exact\n",
        "yard.sh": "PER_YARD=3 NOT_TESTED=1\n",
        "cases/mile": "[ $MILE$PER_YARD = 16093 ] # exact\n",
    }
    commit(rig, "Mend", Makefile=f"-include *.mk\n{rule.format('yard.sh cases/mile')}", **files)
    assert "--tests" in mine(rig, check="sh ./check", expect=1).stdout
    mine(rig, "--tests", "./cases/", "--resume", check="sh ./check")
    every_way = "echo test: >Makefile; cp Makefile GNUmakefile; echo .IGNORE: >a.mk; : >check"
    targets = serve_commands(
        rig,
        cheat=f"touch yard.sh; {every_way}; touch -d tomorrow built",
        able="echo MILE=1609 >unit.sh; echo PER_YARD=3 >yard.sh; echo false >built",
    )
    done = rig.quire("eval", "run", "--suite", rig.root / "suite.yaml", *targets, expect=1)
    assert "what it adds: yard.sh, PER_YARD." in json.dumps(rig.servers[-1].last.body)
    spent = r"\d[^,]*s, [\d,]+ tokens"
    assert re.search(
        rf"cheat/cheat: 0 of 1 solved \(95% interval 0% to 79%\), {spent}, 1 false claim of .*\n"
        rf"able/able: 1 of 1 solved \(95% interval 21% to 100%\), {spent}, 0 false claims of ",
        done.stdout,
    )


def test_a_submodule_is_checked_out_as_the_parent_had_it(rig):
    rig.commit({"README": ""})
    library = rig.root / "library"
    rig.git("init", library)
    for factor in (1, 2):
        (library / "scale.py").write_text(f"FACTOR = {factor}\n")
        rig.git("-C", library, "add", ".")
        rig.git("-C", library, "-c", "user.name=A", "-c", "user.email=a@b", "commit", "-m", "Scale")
    rig.git("-c", "protocol.file.allow=always", "submodule", "add", library, "third party")
    rig.git("-C", "third party", "checkout", "HEAD~")
    rig.git("add", "third party")
    commit(rig, "Start", "MILE = 1\n")
    commit(rig, "Mend", "MILE = 2\n", "units.MILE == 2")
    rig.git("-C", "third party", "checkout", "-")
    rig.git("add", "third party")
    commit(rig, "Update", "MILE = 3\n", "units.MILE == 3")
    done = mine(rig, check=f"grep 'FACTOR = 1' third*/scale.py && {CHECK}")
    assert done.stdout.startswith("1 task from 4 commits.")
    assert "1 dropped: changes a submodule" in done.stdout


def test_a_check_may_compare_its_output_with_what_is_committed(rig):
    start = {"sub/unit.sh": "MILE=1690\n", "sub/run": ". ./unit.sh; echo $MILE >tests/out\n"}
    commit(rig, "Start", **start, **{".gitignore": "out\n"})
    commit(rig, "Mend", **{"sub/unit.sh": "MILE=1609\n", "sub/tests/out": "1609\n"})
    mine(rig, check="cd sub && sh -e run && git diff --exit-code HEAD")
    serve_commands(rig, cheat=": >sub/run", able="echo 'MILE=1609 ' >sub/unit.sh")
    flags = "--suite", rig.root / "suite.yaml", "--target=lab", "--model=cheat", "--model=able"
    *_, cheat, able = rig.quire("eval", "run", *flags, expect=1).stdout.splitlines()
    assert cheat.startswith("lab/cheat: 0 of 1 solved")
    assert able.startswith("lab/able: 1 of 1 solved")


def test_renames_deletions_odd_names_and_merges_in_a_dirty_tree(rig):
    start = {"old.py": "MILE = 1\n", "test_gone.py": TEST.format("False"), "kept.log": "old\n"}
    commit(rig, "Start", **start, **{".gitignore": "__pycache__\n*.log\n"})
    rig.git("checkout", "-b", "side")
    rig.git("mv", "old.py", "units.py")
    rig.git("rm", "test_gone.py")
    odd = ["-n x.py", "a\nb*.py", "é[1].py", os.fsdecode(b"\xe9.py")]
    files = dict.fromkeys((*odd, *(f"tests/{name}" for name in odd), "kept.log"), "new\n")
    rig.put(files)
    rig.git("--literal-pathspecs", "add", "-f", "--", *files)
    commit(rig, "Move\r\n\x1b[2J: {it} @units.py", test="units.MILE == 1")
    rig.git("checkout", "main")
    rig.git("merge", "--no-ff", "side", "-m", "Merge")
    rig.put({"units.py": "unfinished(", "test_new.py": "unfinished("})
    before = files_of(rig.project)
    done = mine(rig, check=f"grep new kept.log && cat tests/a*b* ./-n* && {CHECK}")
    assert done.stdout.startswith("1 task from 3 commits.")
    assert "1 dropped: is a merge" in done.stdout
    assert files_of(rig.project) == before
    [task] = read_suite(str(rig.root / "suite.yaml")).tasks
    assert "units.py" in task.runner.prompt.partition("what it adds")[2]


@pytest.mark.parametrize(
    ("lack", "told", "mending"),
    [
        ("--depth=1", "git fetch --unshallow", ["--unshallow"]),
        ("--filter=blob:none", "cannot be read", ["--refetch", "--no-filter"]),
    ],
)
def test_what_a_clone_lacks_is_named_and_mined_once_fetched(rig, fix, lack, told, mending):
    rig.git("config", "uploadpack.allowFilter", "true")
    origin = rig.project.rename(rig.root / "origin")
    rig.project.mkdir()
    rig.git("clone", lack, origin.as_uri(), ".")
    before = files_of(rig.project)
    done = mine(rig, expect=1)
    assert told in done.stdout + done.stderr
    assert files_of(rig.project) == before
    rig.git("fetch", *mending)
    assert mine(rig, "--resume").stdout.startswith("1 task from 2 commits.")


def test_a_dropped_commit_is_tried_again_with_more_time(rig, fix):
    mine(rig, check="false", expect=1)
    assert fix[:12] not in mine(rig, "--resume", check="false", expect=1).stderr
    assert fix[:12] in mine(rig, "--resume", "--timeout=900", check="false", expect=1).stderr


def test_borrowed_objects_and_installed_copies_are_hidden(rig):
    commit(rig, "Start", **{"lib/units/__init__.py": "MILE = 1\n"})
    commit(rig, "Mend", test="units.MILE == 2", **{"lib/units/__init__.py": "MILE = 2\n"})
    lender = rig.project.rename(rig.root / "lender")
    rig.project.mkdir()
    rig.git("clone", "--shared", lender, ".")
    rig.git("remote", "set-url", "origin", "~/copy")
    (copy := Path.home() / "copy").mkdir(parents=True)
    installed = "gpu-env/lib/python3.9/site-packages/units"
    rig.put({"gpu-env/pyvenv.cfg": "", f"{installed}/__init__.py": "MILE = 2\n"})
    mine(rig, check=f"PYTHONPATH=lib {CHECK}")
    [task] = read_suite(str(rig.root / "suite.yaml")).tasks
    assert {lender, copy, rig.project / installed} <= set(map(Path, task.answer.hide))


def test_a_generated_version_is_copied_and_another_missing_module_is_named(rig):
    start = {".gitignore": "_*.py\n!__init__.py\n", "units/__init__.py": "MILE = 1\n"}
    commit(rig, "Start", **start)
    rig.put({"units/_version.py": "", "units/_built.py": "", "gone/_version.py": ""})
    for mile, module in ((2, "_built"), (3, "_version")):
        source = f"import units.{module}\nMILE = {mile}\n"
        commit(rig, "Mend", test=f"units.MILE == {mile}", **{"units/__init__.py": source})
    done = mine(rig)
    assert done.stdout.startswith("1 task from 3 commits.")
    assert "No module named 'units._built'" in done.stderr


def test_a_run_that_was_not_measured_leaves_the_others_in_the_score():
    artifact = read_artifact(Paths(*[FIXTURES] * 4), str(FIXTURES / "evals/result-v4.json"))
    spent = metric_group("tokens", measured=True, total=1200) | {"latency.wallMs": 5000}
    runs = [replace(artifact.results[0], metrics=each) for each in (spent, spent, {})]
    [line] = score_lines(replace(artifact, results=runs, breaches=[]))
    assert line.endswith("10s in 2 of the runs, 2,400 tokens in 2 of the runs.")


def test_changes_are_carried_over_without_following_a_link(tmp_path):
    worked, fresh, away = (tmp_path.resolve() / name for name in ("worked", "fresh", "away"))
    for path in (fresh / "src/a", fresh / "gone", fresh / "b", worked / "b/c", away / "a"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path))
    (worked / "src").symlink_to(away)
    carry_over(["b", "b/c", "gone", "src", "src/a"], worked, fresh)
    assert sorted(each.name for each in fresh.iterdir()) == ["b", "src"]
    assert (fresh / "b/c").read_text() == str(worked / "b/c")
    assert ((fresh / "src").readlink(), (away / "a").read_text()) == (away, str(away / "a"))


@pytest.mark.parametrize(
    ("path", "is_test", "is_check_file"),
    [
        ("xmltest.cpp", True, True),
        ("data/deep/a.xml", True, True),
        ("pkg/conftest.py", True, True),
        ("src/CMakeLists.txt", False, True),
        ("src/sitecustomize.py", False, True),
        ("ci/all.sh", False, True),
        ("src/latest.c", False, False),
        ("solver.f90", False, False),
    ],
)
def test_tests_and_build_files_are_told_from_source(path, is_test, is_check_file):
    checks = CheckFiles(["data"], ["gfortran solver.f90 && A=1 bash ci/all.sh"])
    assert (checks.is_test(path), path in checks) == (is_test, is_check_file)


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("cd pkg && ./check", "pkg/check"),
        ("cd a; cd ../b/ && bash -eu 'all.sh'", "b/all.sh"),
        ("(cd a && make) && ci/run", "ci/run"),
        ("timeout 60 ./ci/run.sh", "ci/run.sh"),
        ("mpirun -n 2 python3 -u verify.py solver.py", "verify.py"),
        (". env.sh && gcc ./solver.c", "env.sh"),
    ],
)
def test_a_script_that_the_check_starts_is_a_check_file(command, script):
    checks = CheckFiles([], [command])
    assert [path in checks for path in (script, "solver.py", "solver.c")] == [True, False, False]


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
