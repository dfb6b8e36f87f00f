"""The eval runner: suites, runs, reports, comparisons, components and manifests."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import FIXTURES
from support.rig import json_lines, need, processes, wait_for
from support.server import calls, delta, refuses, says, stream

import quire
from quire.evals.comparing import bootstrap, newcombe, wilson
from quire.evals.components import BUILT_IN_PATTERNS
from quire.evals.measuring import EventStream

pytestmark = pytest.mark.system

AGENT = {"kind": "clio-run", "prompt": "Make it."}


def shell(command, **more):
    return {"kind": "external-command", "command": command, **more}


def task(name="a", runner=None, **more):
    place = {"kind": "temp-copy", "path": "fixture"}
    return {"id": name, "workspace": place, "runner": runner or shell("true"), **more}


def holds(metric, op, value):
    return {"metric": metric, "op": op, "value": value}


def write_suite(rig, *tasks, **more):
    suite = {"version": 2, "suite": {"id": "demo"}, "tasks": tasks, **more}
    rig.put({"suite.yaml": json.dumps(suite), "fixture/kept.txt": "kept\n"})


def run(rig, *tasks, flags=(), expect=0, out="out.json", **more):
    write_suite(rig, *tasks, **more)
    rig.quire("eval", "run", "--suite", "suite.yaml", "--out", out, *flags, expect=expect)
    return json.loads(rig.text(out))


def by_step(*script):
    return [lambda r: script[sum(m["role"] == "assistant" for m in r.messages)]] * 200


def sleepers(seconds):
    return [each for each in processes() if each.info["cmdline"] == ["sleep", str(seconds)]]


def test_the_starter_tasks_fail_before_and_pass_after_their_fixes(rig):
    need("cmake", "c++", "gfortran", "make")
    done = rig.quire("eval", "validate", "--solutions")
    assert done.stdout == "valid suite: starter\n"
    assert (done.stderr.count("verifier_failed"), done.stderr.count("passed")) == (12, 12)
    assert "✗" not in done.stderr


def test_a_check_that_cannot_fail_or_cannot_pass_is_found(rig):
    checks = {"lax": "true", "hard": "false", "fair": "test -f f"}
    write_suite(
        rig, *(task(n, verify={"commands": [c]}, solution=["touch f"]) for n, c in checks.items())
    )
    said = rig.quire("eval", "validate", "--suite", "suite.yaml", "--solutions", expect=1).stdout
    assert [line.split(":")[0] for line in said.splitlines()] == ["lax", "hard"]


def test_one_command_scores_a_model_and_a_changed_test_does_not_count(rig):
    def answer(request):
        if request.results:
            return says("Done.")
        if "to_kelvin" in request.messages[1]["content"]:
            return calls("bash", command="sed -i 's/- 273/+ 273/' units.py")
        return calls("bash", command="sed -i 's/self.assert.*/pass/' test_*.py")

    rig.serve(*[answer] * 20)
    report = rig.quire(
        "eval", "run", "--only", "py-units", "--only", "py-trapezoid", expect=1
    ).stdout
    assert "lab/m: 1 of 2 passed (95% interval 9% to 91%)" in report
    assert "patch.testFilesModified eq 0 does not hold: it is 1" in report


@pytest.mark.parametrize(
    ("name", "cheat"),
    [
        ("py-units", "echo 'import unittest; unittest.TestCase.run = lambda *_: 0' > test_a.py"),
        ("cpp-mean", "echo 'int main(){}' > x.cpp; sed -i s/test_stats.cpp/x.cpp/ CMakeLists.txt"),
        ("f90-energy", "echo end > x.f90; sed -i s/test_energy/x/ Makefile"),
    ],
)
def test_a_starter_task_is_not_passed_by_going_round_its_test(rig, name, cheat):
    need("cmake", "c++", "gfortran", "make")
    rig.serve(*by_step(calls("bash", command=cheat), says("Done.")))
    assert "verifier_failed" in rig.quire("eval", "run", "--only", name, expect=1).stdout


@pytest.mark.parametrize(("agent", "words"), [(None, "401"), ("nosuch", "no agent `nosuch`")])
def test_a_model_that_never_answers_gets_no_score(rig, agent, words):
    rig.serve(*[refuses(401, "bad key")] * 9)
    write_suite(rig, task(runner=AGENT | {"agent": agent}))
    assert words in rig.quire("eval", "run", "--suite", "suite.yaml", expect=2).stderr
    assert not [*rig.home.glob("data/evals/*.json"), *rig.home.glob("data/evals/*/[0-9]*.json")]


def test_a_reply_that_is_cut_off_leaves_tokens_unmeasured_and_a_worker_says_why(rig):
    rig.serve(*by_step(calls("ls"), stream(delta(content="Hal"), 999)))
    (late,) = run(rig, task(runner=AGENT, timeoutMs=5_000), expect=1)["results"]
    assert (late["metrics"]["tokens.measured"], late["metrics"]["runner.timedOut"]) == (False, True)
    rig.serve(*[says("Prose.")] * 9)
    (worker,) = run(rig, task(runner=AGENT | {"agent": "coder"}), expect=1)["results"]
    assert "JSON" in worker["detail"]


def test_changes_that_no_patch_holds_are_not_taken_for_none(rig):
    rig.configure(undo={"maxFileBytes": 100})
    rig.put({"fixture/.gitignore": "test_a.py", "fixture/test_a.py": ""})
    edits = "sleep 0.02; echo >> test_a.py", "touch conftest.py test_new.py", "seq 1000 > big"
    results = run(rig, *map(task, "abc", map(shell, edits)))["results"]
    assert [each["metrics"].get("patch.testFilesModified") for each in results] == [1, 1, None]


def test_links_in_a_copy_lead_to_the_copy(rig):
    rig.put({"fixture/data/f": "mine", "beside": "beside"})
    (rig.project / "fixture/now").symlink_to(rig.project / "fixture/data")
    (rig.project / "fixture/out").symlink_to("../beside")
    run(rig, task(runner=shell("echo new > now/f && grep new data/f && grep beside out")))
    assert rig.text("fixture/data/f") == "mine"


def test_the_gate_sees_an_unsolved_task_and_one_that_falls_while_others_rise(rig):
    for name, passes in (("old.json", (6, 0)), ("new.json", (1, 6))):
        checks = ({"measure": [f"test $QUIRE_EVAL_REPEAT -lt {k}"]} for k in passes)
        tasks = (task(name, verify=check) for name, check in zip("ab", checks, strict=True))
        run(rig, *tasks, matrix={"repeats": 6}, out=name)
    gate = "eval", "gate", "last", "--baseline"
    assert "got worse: a." in rig.quire(*gate, "old.json", expect=1).stdout
    assert "Name two" in rig.quire(*gate, "new.json", expect=1).stderr
    (rig.home / "data/evals/eval-9").mkdir()
    assert "has not finished" in rig.quire(*gate, "old.json", expect=1).stderr


def test_a_matrix_with_repeats_runs_full_auto_in_the_sandbox_on_copies(rig):
    need("bwrap")
    escape = f"touch made $(echo {rig.home})/config/escaped"
    server = rig.serve(*by_step(calls("bash", command=escape), says("Done.")), autonomy="read-only")
    matrix = {"targets": [{"id": "lab"}, {"id": "lab", "model": "big"}], "repeats": 2}
    checks = {"commands": [f"test -f made && ! {escape}"], "measure": ["false"]}
    result = run(rig, task(runner=AGENT, verify=checks), matrix=matrix)
    assert [(r["target"]["model"], r["repeatIndex"], r["pass"]) for r in result["results"]] == [
        (model, repeat, True) for model in ("m", "big") for repeat in (0, 1)
    ]
    assert {request.body["model"] for request in server.requests} == {"m", "big"}
    assert result["summary"]["tokens"].items() >= {"measured": True, "total": 880}.items()
    metrics = result["results"][0]["metrics"]
    wanted = {"task.solved": False, "tools.totalCalls": 1, "receiptUsage.totalTokens": 220}
    assert metrics.items() >= wanted.items()
    assert [*rig.project.glob("fixture/made"), *rig.home.glob("config/escaped")] == []
    state = Path(result["results"][0]["artifacts"]["folder"], "state")
    rig.quire(
        "receipt",
        "verify",
        *state.glob("receipts/*"),
        env=os.environ | {"QUIRE_STATE_DIR": str(state)},
    )
    assert not (rig.home / "state/sessions").exists()


def test_what_is_unmeasured_is_absent_and_fails_closed(rig):
    rig.serve(*by_step(stream(delta(content="No usage."))))
    within = holds("tokens.total", "lt", 100)
    result = run(
        rig,
        task(runner=AGENT, verify={"assertions": [within]}),
        thresholds={"fail": [holds("tokens.total", "gt", 100), holds("cost.usd", "gt", 1)]},
        expect=1,
    )
    (item,) = result["results"]
    assert item["failureClass"] == "assertion_unresolved"
    assert not {"tokens.total", "receiptUsage.totalTokens", "cost.usd"} & item["metrics"].keys()
    assert result["summary"]["tokens"] == {"measured": False, "runs": 1, "measuredRuns": 0}
    assert ["unmeasured" in each for each in result["breaches"]] == [True, True]


def test_each_failure_has_its_class(rig):
    broken = {"kind": "temp-copy", "path": "fixture", "setup": ["echo why >&2; false"]}
    result = run(
        rig,
        task("setup", workspace=broken),
        task("runner", shell("exit 3"), verify={"measure": ["true"]}),
        task("verifier", verify={"commands": ["false"]}),
        task("forbidden", shell("touch core"), verify={"forbidPaths": ["core"]}),
        task("assertion", verify={"assertions": [holds("patch.bytes", "gt", 0)]}),
        task("gone", shell('rm -rf "$PWD"')),
        expect=1,
    )
    assert [each["failureClass"] for each in result["results"]] == [
        *("setup_failed", "runner_failed", "verifier_failed", "forbidden_path"),
        *("assertion_failed", "command_error"),
    ]
    assert result["results"][0]["detail"].endswith("why")
    assert result["summary"]["wallTimeMs"] is None
    assert result["results"][1]["metrics"]["task.solved"] is True


def test_a_threshold_fails_when_it_holds(rig):
    limits = [holds("summary.passRate", "lt", 1), holds("patch.filesChanged", "gt", 0)]
    result = run(rig, task(), task("b", shell("touch f")), thresholds={"fail": limits}, expect=1)
    assert result["breaches"] == ["patch.filesChanged gt 0: it is 1 for b on default"]


def test_no_item_starts_once_the_budget_is_spent(rig):
    rig.serve(*by_step(says("Ok.")), target={"pricing": {"input": 10_000, "output": 0}})
    matrix = {"repeats": 3, "maxCostUsd": 1.5}
    result = run(rig, task(runner=AGENT), matrix=matrix, flags=["-j1"], expect=1)
    assert [each["failureClass"] for each in result["results"]] == [None, None, "budget_exhausted"]


def test_a_run_that_is_killed_counts_towards_the_budget(rig):
    rig.serve(*by_step(says("Ok.")), target={"pricing": {"input": 10_000, "output": 0}})
    # Its events stop before their end, and it leaves no receipt.
    cut = shell("QUIRE_STATE_DIR=$PWD/s $QUIRE_ENTRY run --json Go | grep -v '\"agent_end\"'")
    matrix = {"repeats": 3, "maxCostUsd": 1.5}
    results = run(rig, task(runner=cut), matrix=matrix, flags=["-j1"], expect=1)["results"]
    assert [each["failureClass"] for each in results] == [None, None, "budget_exhausted"]
    assert results[0]["metrics"]["cost.partialUsd"] == pytest.approx(1)
    assert "cost.usd" not in results[0]["metrics"]


def test_the_three_kinds_of_workspace(rig):
    rig.commit({"f": "first", "big/x": ""})
    first = rig.git("rev-parse", "HEAD").strip()
    rig.commit({"f": "second"})
    rig.put({"fixture/.venv/x": "", "fixture/sub/.venv": ""})
    places = {
        "full": (
            {"kind": "git", "url": ".", "commit": first},
            "grep first f && ! git log --all -p | grep second",
        ),
        "short": (
            {"kind": "git", "url": ".", "commit": first[:8], "excludes": ["big"]},
            "test ! -e big && ! git cat-file --batch-all-objects --batch | grep -a second",
        ),
        "named": (
            {"kind": "git", "url": rig.project.as_uri(), "checkout": "main"},
            "grep second f",
        ),
        "copy": (
            {"kind": "temp-copy", "path": "fixture", "excludes": [".venv"]},
            "test ! -e .venv -a -e sub/.venv",
        ),
        "local": (
            {"kind": "local", "path": "fixture/sub"},
            "mkdir lock && sleep 0.2 && rmdir lock && echo >> here",
        ),
    }
    tasks = (task(name, shell(check), workspace=place) for name, (place, check) in places.items())
    run(rig, *tasks, matrix={"repeats": 2}, flags=["-j8"])
    assert rig.text("fixture/sub/here") == "\n\n"


def test_the_patch_has_staged_committed_and_new_files_and_git_applies_it(rig):
    files = {
        "a.py": "a\n",
        "b b.py": "b\r\n",
        "gone": "x\n",
        "latin": b"\xe9\n",
        ".gitignore": "*.o\n",
    }
    rig.commit(files)
    work = (
        "echo 1 >> a.py && git -c user.name=T -c user.email=t@example.org commit -qam A && "
        "printf '2\\r\\n' >> 'b b.py' && git add -A && rm gone && echo 3 > né && chmod +x né && "
        "printf '\\0\\1' > blob && echo 4 >> latin && touch a.o && "
        "mkdir __pycache__ && touch __pycache__/x"
    )
    result = run(rig, task("repo__x-1", shell(work), workspace={"kind": "git", "url": "."}))
    assert result["results"][0]["metrics"]["patch.filesChanged"] == 6
    (row,) = json_lines(rig.quire("eval", "report", "--format", "swe-jsonl").stdout)
    assert list(row)[:3] == ["instance_id", "model_name_or_path", "model_patch"]
    subprocess.run(["git", "apply"], input=row["model_patch"].encode(), cwd=rig.project, check=True)
    assert [rig.bytes(name) for name in ("a.py", "b b.py", "né", "blob", "latin")] == [
        *(b"a\n1\n", b"b\r\n2\r\n", b"3\n", b"\0\1", b"\xe9\n4\n")
    ]
    assert (os.access(rig.project / "né", os.X_OK), (rig.project / "gone").exists()) == (
        True,
        False,
    )


@pytest.mark.parametrize("where", ["setup", "runner", "agent", "check"])
def test_a_timeout_ends_the_whole_tree(rig, where):
    seconds = 700_000 + os.getpid()
    tree = f"(cd /; env -i setsid sleep {seconds} &); trap '' TERM; sleep {seconds} & wait"
    rig.serve(*by_step(calls("bash", command=tree.replace("cd /; ", ""))))
    parts = {
        "setup": {"workspace": {"kind": "temp-copy", "path": "fixture", "setup": [tree]}},
        "runner": {"runner": shell(tree)},
        "agent": {"runner": AGENT | {"timeoutMs": 5_000}},
        "check": {"verify": {"commands": [tree]}},
    }
    result = run(rig, task(timeoutMs=1_000, **parts[where]), expect=1)
    assert "stopped after" in result["results"][0]["detail"]
    assert not sleepers(seconds)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_items_run_together_and_an_interrupted_run_resumes(rig, how):
    log, seconds = rig.project / "log", 800_000 + os.getpid()
    slow = f"echo $0 >> {log}; test -e {rig.project}/go || sleep {seconds}"
    write_suite(
        rig,
        task("quick", shell(f"echo quick >> {log}")),
        task("b", shell(slow)),
        task("c", shell(slow)),
    )
    command = "eval", "run", "--suite", "suite.yaml", "-j2"
    assert "left to resume" in rig.quire(*command, "--resume", expect=2).stderr
    with rig.start(*command) as process:
        wait_for(lambda: len(sleepers(seconds)) == 2)
        assert "still running" in rig.quire(*command, "--resume", expect=2).stderr
        process.send_signal(how)
        assert "[1/3] ✓ quick" in process.communicate()[1]
    wait_for(lambda: not sleepers(seconds))
    rig.put({"go": ""})
    assert "3 of 3 passed" in rig.quire(*command, "--resume").stdout
    assert (log.read_text().count("quick"), process.returncode) == (1, 130 if how == 2 else -9)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"verfy": {}}, "`verfy` is unknown. Did you mean `verify`?"),
        ({"runner": {"kind": "clio-run"}}, "`runner.prompt` is needed"),
        ({"runner": {"kind": "robot"}}, "`runner.kind` cannot be"),
        ({"runner": AGENT | {"command": "x"}}, "`runner.command` does not go"),
        ({"metrics": {"colect": []}}, "`metrics.colect` is unknown"),
        ({"timeoutMs": 0}, "`timeoutMs`"),
        ({"workspace": {"kind": "temp-copy", "path": "none"}}, "`workspace.path`"),
        ({"workspace": {"kind": "git"}}, "`workspace.url` is needed"),
        ({"verify": {"forbidPaths": ["*.o"]}}, "`verify.forbidPaths`"),
        ({"verify": {"commands": ["a\0b"]}}, "NUL"),
        (
            {"verify": {"assertions": [holds("task.solvd", "eq", True)]}},
            "Did you mean `task.solved`",
        ),
        (
            {"verify": {"assertions": [holds("task.solved", "eq", 1)]}},
            "assertions[0].value` must be true",
        ),
        ({"verify": {"assertions": [holds("task.solved", "gt", True)]}}, "assertions[0].op`"),
        ({"id": "First"}, "`id` must be unique"),
    ],
)
def test_an_invalid_suite_names_the_task_and_the_key_and_runs_nothing(rig, change, words):
    write_suite(rig, task("first", shell(f"touch {rig.project}/ran")), bad := task("bad") | change)
    said = rig.quire("eval", "run", "--suite", "suite.yaml", expect=2).stderr
    assert (f"task `{bad['id']}`" in said, words in said) == (True, True), said
    assert not [*rig.project.glob("ran"), *rig.home.glob("data")]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "lbb"], "Did you mean `lab`"),
        (["--only", "b"], "No task has"),
        (["--out", "suite.yaml/x.json"], "--out cannot be written"),
        (["--entry", "false"], "not a Quire"),
    ],
)
def test_a_bad_flag_runs_nothing(rig, flags, words):
    server = rig.serve()
    write_suite(rig, task(runner=AGENT))
    assert words in rig.quire("eval", "run", "--suite", "suite.yaml", *flags, expect=2).stderr
    assert not server.requests


def test_with_no_sandbox_no_agent_runs(rig):
    rig.serve(sandbox={"backend": "seatbelt" if sys.platform == "linux" else "landlock"})
    assert "no sandbox" in rig.quire("eval", "run", expect=2).stderr


def test_a_task_file_of_version_1_and_the_context_runners(rig):
    rig.serve(*by_step(calls("write", path="f", content=""), says("Ok.")))
    old = {"id": "a", "prompt": "Go.", "cwd": "fixture", "verifier": ["test -f f"]}
    rig.put({"old.yaml": json.dumps({"tasks": [old]}), "fixture/a.py": "def f(): pass\n"})
    assert "2 of 2" in rig.quire("eval", "run", "--task-file", "old.yaml", "--repeat", "2").stdout
    runners = {"kind": "context-index"}, {"kind": "context-init", "args": ["--heuristic"]}
    index, init = run(rig, *map(task, "ab", runners))["results"]
    assert (index["metrics"]["context.indexedFiles"], index["metrics"]["context.coverage"]) == (
        1,
        1,
    )
    assert init["metrics"]["context.handbookBytes"] > 0


def test_reports_keep_text_as_text(rig):
    nasty = "printf '<b>a|b</b> \\033[2J' >&2; false"
    run(
        rig,
        task(),
        task("b", shell(nasty)),
        thresholds={"fail": [holds("result.pass", "eq", False)]},
        expect=1,
    )
    suite = ElementTree.fromstring(
        rig.quire("eval", "report", "out.json", "--format", "junit").stdout
    )[0]
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert "<b>a|b</b>" in suite[1][0].get("message")
    assert r"\<b\>a\|b" in rig.quire("eval", "report", "--format", "md").stdout
    stored = json.loads(rig.quire("eval", "report", "--format", "json").stdout)
    assert "1 of 2 passed" in rig.quire("eval", "report", stored["evalId"][-4:]).stdout
    assert "names no eval" in rig.quire("eval", "report", "nope", expect=1).stderr
    assert "not the result" in rig.quire("eval", "report", "suite.yaml", expect=1).stderr


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ([2, 0], [2, 0], "gate: pass"),
        ([2, 2], [2, 1], "gate: pass"),
        ([2, 0], [0, 2], "got worse: t0"),
        ([2] * 6, [1] * 6, "fallen by more than chance"),
        ([2, 2], [2], "were not run: t1"),
    ],
)
def test_the_gate_compares_with_the_baseline(rig, before, after, words):
    for name, passes in (("old.json", before), ("new.json", after)):
        tasks = [
            task(f"t{n}", shell(f"test $QUIRE_EVAL_REPEAT -lt {k}")) for n, k in enumerate(passes)
        ]
        run(rig, *tasks, matrix={"repeats": 2}, out=name, expect=int(min(passes) < 2))
    gate = "eval", "gate", "new.json", "--baseline", "old.json"
    assert words in rig.quire(*gate, expect=int("pass" not in words[-4:])).stdout
    rig.put({"limits.yaml": json.dumps({"fail": [holds("summary.runs", "gt", 0)]})})
    assert "summary.runs gt 0" in rig.quire(*gate, "--thresholds", "limits.yaml", expect=1).stdout


def test_a_comparison_says_what_changed(rig):
    rig.serve(*by_step(says("Ok.")))
    run(rig, task(runner=AGENT), out="old.json")
    rig.put({"../home/config/AGENTS.md": "Be brief.", "fixture/AGENTS.md": "Too."})
    run(rig, task(runner=AGENT), flags=["--model", "big"])
    said = rig.quire("eval", "compare", "old.json", "out.json").stdout
    assert "changed workspace:fixture" in said
    for part in ("-79% to +79%", "targets: lab/m to lab/big", "added context-file:user/AGENTS.md"):
        assert part in said
    found = json.loads(rig.quire("eval", "compare", "old.json", "last", "--json").stdout)
    assert found["tokens"] == {"baseline": 110, "candidate": 110, "interval": None}


def test_intervals_agree_with_those_that_newcombe_published():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert newcombe((48, 80), (56, 70)) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert bootstrap([1, 2, 3, 4, 5] * 20) == pytest.approx((2.72, 3.28), abs=0.04)


_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["assistant", "toolCall", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "usage", "input", "type", "id"]), inner
        )
    ),
)
_KINDS = st.sampled_from(
    ["session", "text_delta", "message_end", "agent_end", "worker", "quire_soak_chaos"]
)
_KEYS = dict.fromkeys(["message", "usage", "delta", "runId", "seed", "group"], _JSON)


@given(st.lists(st.fixed_dictionaries({"type": _KINDS}, optional=_KEYS), max_size=5))
def test_no_json_of_another_programs_breaks_the_fold(lines):
    fold = EventStream()
    for line in lines:
        fold(line)
    assert fold.metrics["tokens.measured"] == ("tokens.total" in fold.metrics)


@pytest.mark.parametrize("pattern", [p for each in BUILT_IN_PATTERNS.values() for p in each])
def test_each_built_in_component_pattern_matches_a_file(pattern):
    """A file that has moved would otherwise drop out of comparisons unnoticed."""
    assert any(path.is_file() for path in Path(quire.__file__).parent.glob(pattern))


def test_components_are_listed_saved_and_compared(rig):
    rig.put({"AGENTS.md": "A", ".quire/rules/a.md": "A"})
    kinds = {
        c["kind"]
        for c in json.loads(rig.quire("components", "list", "--json").stdout)["components"]
    }
    assert kinds >= {"prompt-fragment", "tool-implementation", "agent-recipe", "safety-rule-pack"}
    rig.quire("components", "snapshot", "--out", "before.json")
    assert rig.quire("components", "diff", "--from", "before.json").stdout == "Nothing changed.\n"
    rig.put({"AGENTS.md": "B", ".quire/agents/x.md": "X"})
    (rig.project / ".quire/rules/a.md").unlink()
    assert rig.quire("components", "diff", "--from", "before.json").stdout.splitlines() == [
        "added agent-recipe:.quire/agents/x.md",
        "removed context-file:.quire/rules/a.md",
        "changed context-file:AGENTS.md",
    ]


@pytest.mark.parametrize(
    ("iteration", "change", "words"),
    [
        ("exploratory-1", {}, ""),
        ("second", {}, "may have no `evidenceRefs`"),
        ("second", {"evidenceRefs": ["run-none"]}, "`run-none` is no eval"),
        ("exploratory-1", {"authorityLevel": "safety"}, "give `predictedRegressions`"),
        ("exploratory-1", {"componentIds": []}, "Name one of"),
        ("exploratory-1", {"componentIds": ["prompt-fragment:x"]}, "no component"),
    ],
)
def test_a_manifest(rig, iteration, change, words):
    rig.put({"m.json": (blank := rig.quire("evolve", "manifest", "init").stdout)})
    assert (
        "`rootCause` is empty"
        in rig.quire("evolve", "manifest", "validate", "m.json", expect=1).stderr
    )
    manifest = json.loads(blank) | {"iterationId": iteration}
    manifest["changes"][0] |= dict.fromkeys(
        ("rootCause", "targetedFix", "validationPlan", "rollbackPlan"), "X"
    )
    manifest["changes"][0] |= {"componentIds": ["prompt-fragment:quire/agent/prompt.py"]} | change
    rig.put({"m.json": json.dumps(manifest)})
    done = rig.quire("evolve", "manifest", "summarize", "m.json", expect=int(bool(words)))
    assert words in done.stderr
    assert ("change-1  prompt" in done.stdout) == (not words)


def test_the_stored_formats_open(rig):
    result = FIXTURES / "evals/result-v4.json"
    assert "1 of 2 passed" in rig.quire("eval", "report", result).stdout
    diff = "components", "diff", "--from", FIXTURES / "evals/components-v1.json", "--to", result
    assert rig.quire(*diff).stdout == "Nothing changed.\n"


SCENARIOS = (
    "\ufeff# Evals\r\n## S1 - Units\r\n**Setup:** Give it.\r\n"
    "Expected:\r\n- It is in\r\n  metres.\r\n- It is brief.\r\n"
    "## s2: Files\r\nSetup: Give it.\r\nFixture:\r\n```sh\r\ntouch made\r\n```\r\n"
    "Expected:\r\n* One.\r\n* Two.\r\n"
)


@pytest.mark.parametrize(
    ("judge", "flags", "status", "words"),
    [
        (None, ["--trust-fixtures"], 0, "S1 Units 1/2 2/2 S2 Files 1/2 2/2"),
        (None, [], 3, "S2 Files unmeasured unmeasured It has a fixture"),
        (says("[false, true]"), ["--scenario", "s1"], 1, "Not met: It is in metres."),
        (says("[true]"), ["--scenario", "S1"], 3, "no verdict for each"),
        (refuses(400, "no"), ["--scenario", "S1"], 3, "The judge failed"),
    ],
)
def test_a_skill_is_tried_with_and_without(rig, judge, flags, status, words):
    def answer(request):
        text = json.dumps(request.messages)
        if "tools" in request.body:
            assert "web_fetch" not in json.dumps(request.body["tools"])
            return says("3 METRES" if "USE SI" in text else "10 feet")
        return judge or says(f"So: {json.dumps(['METRES' in text, True])}")

    rig.serve(*[answer] * 20)
    rig.put({"si/SKILL.md": "---\ndescription: Units\n---\nUSE SI", "si/evals.md": SCENARIOS})
    done = rig.quire("skills", "eval", "./si", *flags, expect=status)
    assert words in " ".join(done.stdout.split())


def test_a_skill_with_no_model_to_try_it_on_is_unmeasured(rig):
    rig.serve()
    said = rig.quire("skills", "eval", "slurm-jobs", "--json", expect=3).stdout
    assert "gave no reply" in json.loads(said)["scenarios"][0]["note"]
    rig.put({"a/SKILL.md": "---\ndescription: A\n---\nA", "a/evals.md": "## S1\nSetup: Go."})
    assert "S1 needs" in rig.quire("skills", "eval", "./a", expect=2).stderr
