"""Running contracts, with real workers, commands and commits."""

import json
import os
import shutil
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support.fleets import agent, code, contract, declare, loop, run_fleet, steps_run
from support.folders import FIXTURES
from support.rig import CAUTIOUS, forge, json_lines, need, predicate_in, wait_for
from support.server import calls, says, stream
from support.tmux import Tmux
from support.workers import (
    CHECK,
    asked_by_workers,
    makes,
    report,
    serve_dispatcher,
    told,
    tools_of,
    verdict,
    waits_for,
)

from quire.core.messages import Usage
from quire.dispatch import nodes, slots
from quire.receipts.receipt import token_counts
from quire.settings.paths import Paths
from quire.settings.schema import Node

pytestmark = pytest.mark.system

REVIEW_PROMPT, REPAIR = "Review the project", "a check of it fails"
REVIEWER = {"agent": "verifier", "scope": "readonly"}
SOLVER = {"writes": ["solver/"]}


def commits(path, content="made\n", **said):
    answer = {"mutatedPaths": [path], "validations": [CHECK], **said}
    return [calls("bash", command=f"printf '{content}' > {path}"), says(json.dumps(answer))]


def roles(rig, revision="HEAD"):
    trailers = rig.git("log", "-1", "--format=%(trailers)", revision).splitlines()
    return {line.partition(":")[0] for line in trailers} & {"Tested-by", "Reviewed-by"}


def verdicts(rig):
    return sorted(rig.home.glob("state/write-boundaries/*/*.json"))


def test_sdlc_needs_no_commands_and_each_commit_claims_what_is_fresh(rig):
    def by_persona(request):
        persona = request.messages[0]["content"]
        if "You design changes" in persona:
            return [calls("artifact", kind="plan", content="Fix a.")]
        if "document" in persona.lower().split("you have")[0][-600:]:
            return [calls("write", path="NOTES", content="a is good"), report("NOTES")]
        return commits("a", "good", commitMessage="Make a good")

    scripts = {
        REVIEW_PROMPT: lambda r: [verdict("better" in told(r), "say more")],
        REPAIR: commits("a", "good, better", commitMessage="Make a better"),
        "FIX A": by_persona,
    }
    server = serve_dispatcher(rig, (), scripts)
    rig.commit({"Makefile": "test:\n\tgrep -q good a\n", "a": "bad"})
    summary = run_fleet(rig, "--var", "task=FIX A", name="sdlc")
    assert steps_run(summary) == [
        *("plan", "commit-plan", "build", "suite.check.1"),
        *("review.check.1", "review.repair.1", "review.check.2", "suite.check.1", "commit-code"),
        *("document", "suite.check.1", "commit-docs"),
    ]
    assert summary["revalidated"] == ["suite.check.1"]
    assert rig.git("log", "-3", "--format=%s").splitlines()[1:] == [
        "Make a good",
        f"quire({summary['rootId']}): sdlc commit-plan",
    ]
    assert [roles(rig, f"HEAD~{n}") for n in range(3)] == [
        {"Tested-by"},
        {"Tested-by", "Reviewed-by"},
        set(),
    ]
    assert "say more" in told(asked_by_workers(server, REPAIR)[0])
    assert "verify" in tools_of(asked_by_workers(server, REVIEW_PROMPT)[0])
    assert not rig.git("status", "--porcelain")
    rig.quire("receipt", "verify", "--commit", "HEAD~1")


def test_the_built_in_commit_leaves_the_users_work_and_so_claims_no_test(rig):
    serve_dispatcher(rig, (), {"DO IT": commits("a", summary="Made a")})
    save = code("commit", "g", commitFrom=["a"])
    declare(rig, contract(agent("a"), loop("g", "a"), save), test="true")
    rig.put({"mine": "unfinished", "staged": "too"})
    rig.git("add", "staged")
    summary = run_fleet(rig)
    assert rig.git("show", "--name-only", "--format=%s").split("\n\n") == [
        f"quire({summary['rootId']}): Made a",
        "a\n",
    ]
    assert not roles(rig)
    assert rig.git("status", "--porcelain") == "A  staged\n?? mine\n"
    assert "nothing to commit" in rig.quire("fleet", "run", "job", expect=1).stdout


def test_the_user_is_warned_of_their_uncommitted_work_only_if_the_run_commits(rig):
    serve_dispatcher(rig, (), {"DO IT": commits("a")})
    for steps, is_warned in (([], False), ([code("commit", "a", commitFrom=["a"])], True)):
        declare(rig, contract(agent("a"), *steps))
        rig.put({"mine": "unfinished"})
        (rig.project / "a").unlink(missing_ok=True)
        said = rig.quire("fleet", "run", "job").stderr
        assert ("uncommitted work in mine." in said) == is_warned


def edits(command):
    return [calls("bash", command=command), report()]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_commits_take_only_the_runs_lines_of_a_file_that_the_user_has_edited(rig, end):
    def lines(words):
        return "".join(word + end for word in words.split())

    first = edits("sed -i s/four/FOUR/ 'a b'; rm gone; echo new > new")
    serve_dispatcher(rig, (), {"The result of": edits("sed -i s/FOUR/4/ 'a b'"), "DO IT": first})
    again = code("again", "two", command="commit", commitFrom=["two"])
    save = code("commit", "one", commitFrom=["one"])
    declare(rig, contract(agent("one"), save, agent("two", "commit"), again))
    start = lines("one two three four five six seven")
    rig.commit({"a b": start, "gone": "old", ".gitattributes": "* text=auto\n"})
    rig.put({"a b": start.replace("one", "staged"), "other": "staged"})
    rig.git("add", "a b", "other")
    rig.put({"a b": lines("staged two three four five six unstaged")})
    before = rig.git("rev-parse", "HEAD"), rig.git("diff", "--cached"), rig.git("diff")
    run_fleet(rig)
    assert rig.git("show", "HEAD~1:a b") == "one\ntwo\nthree\nFOUR\nfive\nsix\nseven\n"
    assert rig.git("show", "HEAD:a b") == "one\ntwo\nthree\n4\nfive\nsix\nseven\n"
    assert rig.git("show", ":a b") == "staged\ntwo\nthree\n4\nfive\nsix\nseven\n"
    left = (rig.project / "a b").read_bytes().decode()
    assert left == lines("staged two three 4 five six unstaged")
    assert rig.git("show", "--name-status", "--format=", "HEAD~1") == "M\ta b\nD\tgone\nA\tnew\n"
    assert rig.git("status", "--porcelain") == 'MM "a b"\nA  other\n'
    rig.quire("receipt", "verify", "--commit", "HEAD")
    rig.quire("undo")
    assert (rig.git("rev-parse", "HEAD"), rig.git("diff", "--cached"), rig.git("diff")) == before


def test_a_change_to_the_users_own_lines_is_left_for_them_to_commit(rig):
    serve_dispatcher(rig, (), {"DO IT": edits("sed -i s/1/2/ a; echo new > b")})
    declare(rig, contract(agent("a"), code("commit", "a", commitFrom=["a"])))
    rig.commit({"a": "x = 1\n"})
    rig.put({"a": "x = 1  # private\n"})
    head = rig.git("rev-parse", "HEAD")
    assert "to a cannot be separated" in rig.quire("fleet", "run", "job", expect=1).stdout
    assert rig.git("rev-parse", "HEAD") == head
    rig.git("commit", "-m", "Mine", "a")
    run_fleet(rig, "--resume")
    assert rig.git("show", "--name-only", "--format=") == "b\n"


def test_an_edit_that_the_user_makes_after_the_step_is_not_committed(rig):
    serve_dispatcher(rig, (), {"DO IT": edits("sed -i s/one/1/ a")})
    steps = agent("a"), code("gate", "a"), code("commit", "gate", commitFrom=["a"])
    declare(rig, contract(*steps), gate="grep -q mine a")
    rig.commit({"a": "one\ntwo\n"})
    run_fleet(rig, expect=1)
    rig.put({"a": "1\ntwo\nmine\n"})
    run_fleet(rig, "--resume")
    assert (rig.git("show", "HEAD:a"), rig.text("a")) == ("1\ntwo\n", "1\ntwo\nmine\n")


def test_no_step_of_a_run_that_was_undone_has_a_part_in_a_commit(rig):
    serve_dispatcher(rig, (), {"The result of one": makes("b"), "DO IT": makes("a")})
    declare(rig, contract(agent("one"), agent("two", "one")))
    run_fleet(rig)
    rig.quire("undo")
    rig.put({"a": "made\n"})
    assert "Assisted-by" not in rig.quire("commit", "-am", "Mine").stdout


def test_a_run_says_what_was_refused_what_failed_and_how_to_go_on(rig):
    script = [calls("bash", command="sed -i 1d test_a.py"), report()]
    serve_dispatcher(rig, (), {"": script}, sandbox=CAUTIOUS)
    rig.put({"test_a.py": "def test_mesh():\n    assert False\n"})
    (rig.project / ".venv").symlink_to(sys.prefix)
    declare(rig, contract(loop("g")))
    done = rig.quire("fleet", "run", "job", "--autonomy", "auto-edit", expect=1)
    assert "g.check.1: test: .venv/bin/python3 -m pytest --tb=short\n" in done.stderr
    assert "exit 1: test_a.py::test_mesh failed" in done.stdout
    assert "refused `bash sed -i 1d test_a.py`; 0 files changed" in done.stderr
    assert "loop g: still failing after 2 checks" in done.stdout
    assert "No repairs are left" in done.stderr
    assert "quire fleet run job --autonomy auto-edit --resume" in done.stderr


def test_a_loop_that_never_passes_stops_the_run_and_resume_checks_again(rig):
    server = serve_dispatcher(rig, (), {"": [report()]})
    steps = loop("g", maxAttempts=3), code("after", "g")
    declare(rig, contract(*steps), test="echo no convergence; test -e ok", after="true")
    summary = run_fleet(rig, expect=1)
    ((end,), first) = summary["loops"], summary["lines"][1]
    assert (end["reason"], end["attempts"], end["repairs"]) == ("loop_bound_exhausted", 3, 2)
    assert (summary["needsDecision"], summary["skipped"]) == (["g"], ["after"])
    assert "> no convergence" in told(server.last)
    assert first["worker"]["commission"]["role"] == "recovery"
    assert list(first["worker"]["commission"]["subjects"]) == [rig.receipts[0]["runId"]]
    rig.put({"ok": ""})
    rig.project = rig.project.rename(rig.root / "moved")
    rig.quire("trust")
    assert steps_run(run_fleet(rig, "--resume")) == ["g.check.3", "after"]


def test_a_check_that_fails_when_it_is_run_again_blocks_the_commit(rig):
    serve_dispatcher(rig)
    steps = loop("g"), code("spoil", "g"), code("commit", "spoil", commitFrom=["g"])
    declare(rig, contract(*steps), test="test ! -e spoilt", spoil="touch spoilt")
    summary = run_fleet(rig, expect=1)
    assert (summary["failed"], summary["skipped"]) == (["g.check.1"], ["commit"])
    assert summary["loops"][0]["reason"] == "loop_step_failed"


@pytest.mark.parametrize("policy", ["stop", "continue"])
def test_on_failure(rig, policy):
    server = serve_dispatcher(rig, (), {"exitCode": [report()], "": [says("No JSON.")] * 3})
    steps = [code("bad"), agent("told", "bad"), agent("poor"), code("never", "poor"), code("slow")]
    slow = "sleep 300" if policy == "stop" else "true"
    text = contract(*steps, onFailure=policy, maxWorkers=3)
    declare(rig, text, bad="echo broke; exit 3", never="true", slow=slow)
    summary = run_fleet(rig, expect=1)
    if policy == "stop":
        assert summary["skipped"] == ["told", "never"]
        assert not rig.sleepers()
    else:
        assert (summary["failed"], summary["skipped"]) == (["bad", "poor"], ["never"])
        assert "> broke" in told(asked_by_workers(server, '"exitCode": 3')[0])


def test_a_command_is_sandboxed_bounded_signed_and_undone(rig, outside):
    need("bwrap")
    os.environ |= {"OMP_NUM_THREADS": "4", "UNLISTED": "1"}
    serve_dispatcher(rig)
    rig.put({"sub/keep": ""})
    look = {"argv": ["sh", "-c", f"env > env; touch {outside}/x; echo hi"], "cwd": "sub"}
    commands = {
        "look": look | {"env": ["OMP_NUM_THREADS"]},
        "slow": {"argv": ["sleep", 300], "timeoutMs": 1_000},
        "lost": {"argv": ["no-such-program"]},
    }
    declare(rig, contract(*map(code, commands), onFailure="continue"), **commands)
    records = [line["codeStep"] for line in run_fleet(rig, expect=1)["lines"]]
    assert [(r["exitCode"], r["timedOut"]) for r in records] == [(0, 0), (124, 1), (127, 0)]
    assert Path(records[0]["artifactPaths"][0]).read_text().endswith("hi\n")
    assert {"OMP_NUM_THREADS=4", "AI_AGENT=quire"} < set(rig.text("sub/env").splitlines())
    assert "UNLISTED" not in rig.text("sub/env")
    assert not list(outside.iterdir())
    assert not rig.sleepers()
    first = rig.receipts[0]
    assert (first["tree"]["changed"], first["sandbox"]["calls"]) == (["sub/env"], {"bubblewrap": 1})
    assert not first["checks"]
    rig.quire("receipt", "verify", records[0]["runId"])
    rig.quire("undo")
    assert not (rig.project / "sub/env").exists()


def test_the_budget_holds_over_steps_and_over_a_resume(rig):
    pricing = {"pricing": {"input": 1_000, "output": 0}}  # $0.10 a request
    server = serve_dispatcher(rig, (), {"": [calls("ls"), report()]}, target=pricing)
    declare(rig, contract(agent("a"), agent("b", "a"), agent("c", "b"), budgetUsd=0.25))
    summary = run_fleet(rig, expect=1)
    assert (summary["failed"], summary["skipped"]) == (["b"], ["c"])
    assert (len(server.requests), summary["costUsd"]) == (3, pytest.approx(0.3))
    assert "$0.25 is spent" in rig.quire("fleet", "run", "job", "--resume", expect=1).stdout
    assert len(server.requests) == 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_without_repeating_what_was_finished(rig, stop):
    server = serve_dispatcher(rig, (), {"DO one": makes("solver/made")})
    hang = "test -e ../go || { echo stray > stray; sleep 300; }"
    steps = agent("a", **SOLVER), code("count", "a", **SOLVER), code("hang", "count", **SOLVER)
    declare(rig, contract(*steps, version=4, body="DO {{x}}"), count="echo >> solver/n", hang=hang)
    with rig.start("fleet", "run", "job", "--var", "x=one") as process:
        wait_for(rig.sleepers)
        assert "still running" in rig.quire("fleet", "run", "job", "--resume", expect=2).stderr
        process.send_signal(stop)
        process.communicate()
    wait_for(lambda: not rig.sleepers())
    rig.quire("diff")
    rig.put({"../go": "", "mine": "written after the crash"})
    changed = rig.quire("fleet", "run", "job", "--resume", "--var", "x=two", expect=2)
    assert "have changed" in changed.stderr
    assert run_fleet(rig, "--resume", expect=1)["failed"] == ["hang"]
    assert steps_run(run_fleet(rig, "--resume")) == ["hang"]
    assert (len(server.requests), rig.text("solver/n")) == (2, "\n")
    assert (rig.project / "mine").exists()
    assert not (rig.project / "stray").exists()
    assert len(rig.receipts) == 4


def test_a_run_of_version_1_is_resumed(rig):
    serve_dispatcher(rig)
    steps = agent("one", **SOLVER), code("two", "one", scope="readonly")
    declare(rig, contract(*steps, version=4), two="true")
    shutil.copytree(FIXTURES / "fleet-v1", state := rig.home / "state")
    (state / "dispatch-admission.json").unlink()
    (journal,) = state.glob("fleet-runs/*/journal.jsonl")
    journal.write_text(journal.read_text().replace("/home/user/demo", str(rig.project)))
    assert steps_run(run_fleet(rig, "--resume")) == ["two"]
    shown = rig.quire("receipt", "show", verdicts(rig)[0], expect=1)
    assert "solver/made" in shown.stdout
    assert "is not trusted" in shown.stderr


def test_the_book_and_the_checks_of_version_1_are_read(rig, monkeypatch):
    shutil.copytree(FIXTURES / "fleet-v1", rig.home / "state")
    monkeypatch.setattr(slots, "utc_now", lambda: datetime(2026, 12, 26, 10, tzinfo=UTC))
    monkeypatch.setattr(nodes, "VERSION", "0.1.0")
    book = slots.read_slot_table(paths := Paths.from_environment())
    assert (book.load, book.draining.requested_by_pid) == ({"gpu": 1}, 4021)
    checked = nodes.last_preflight(paths, Path("/home/user/demo"), Node("gpu", "gpu"))
    assert (checked.passed, checked.unseen) == (True, ("laptop",))


def test_a_boundary_gives_back_uncommitted_work_under_a_signed_verdict(rig):
    stray = "echo x > dirty; rm gone; mkdir -p new/deep; touch new/deep/f solver/ok out.o"
    serve_dispatcher(rig, (), {"Change only solver/": [calls("bash", command=stray), report()]})
    rig.commit({"dirty": "old", "gone": "old", "solver/keep": "", ".gitignore": "*.o\n"})
    steps = agent("a", **SOLVER), code("after", "a", scope="readonly")
    declare(rig, contract(*steps, version=4, onFailure="continue"), after="true")
    rig.put({"dirty": "uncommitted"})
    summary = run_fleet(rig, expect=1)
    assert (summary["failed"], summary["skipped"]) == (["a"], ["after"])
    assert rig.git("status", "--porcelain", "--ignored") == " M dirty\n?? solver/ok\n!! out.o\n"
    assert (rig.text("dirty"), (rig.project / "new").exists()) == ("uncommitted", False)
    (file,) = verdicts(rig)
    found = predicate_in(file)
    assert (file.name, found["status"]) == ("wave-0.json", "rolled-back")
    assert {each["path"]: each["action"] for each in found["rolledBack"]} == {
        "dirty": "restored",
        "gone": "restored",
        "new/deep/f": "removed",
    }
    assert "restored  dirty" in rig.quire("receipt", "show", file).stdout
    forge(file, b"rolled-back", b"clean")
    rig.quire("receipt", "verify", file, expect=1)


@pytest.mark.parametrize("script", ["echo more >> big", "rm big", "cp big other"])
def test_a_large_file_outside_the_boundary_is_rolled_back(rig, script):
    serve_dispatcher(rig, undo={"maxFileBytes": 1_000})
    declare(rig, contract(code("go", scope="readonly"), version=4), go=script)
    rig.put({"big": "x" * 2_000})
    run_fleet(rig, expect=1)
    assert predicate_in(verdicts(rig)[0])["status"] == "rolled-back"
    assert (rig.text("big"), (rig.project / "other").exists()) == ("x" * 2_000, False)


def test_what_has_no_copy_is_reported(rig):
    serve_dispatcher(rig, undo={"exclude": ["big"]})
    declare(rig, contract(code("go", scope="readonly"), version=4), go="echo less > big")
    rig.put({"big": "x" * 2_000})
    assert "could not restore big" in run_fleet(rig, expect=1)["writeBoundaries"][0]["detail"]
    assert predicate_in(verdicts(rig)[0])["status"] == "rollback-incomplete"


def test_two_writers_are_judged_apart(rig):
    serve_dispatcher(rig)
    steps = code("a", writes=["a"]), code("b", writes=["b/c/"]), code("look", scope="readonly")
    scripts = {"a": "touch a", "b": "mkdir -p b/c; touch b/c/d", "look": "true"}
    declare(rig, contract(*steps, version=4, maxWorkers=3), **scripts)
    run_fleet(rig)
    found = [
        (v["stepIds"], v["changedPaths"], v["status"]) for v in map(predicate_in, verdicts(rig))
    ]
    assert found == [(["a", "look"], ["a"], "clean"), (["b"], ["b/c/d"], "clean")]


def test_status_sees_other_processes_and_a_drain_lets_running_work_end(rig):
    def status():
        return json.loads(rig.quire("fleet", "status", "--json").stdout)

    server = serve_dispatcher(rig, (), {"": [waits_for("go"), report()]})
    declare(rig, contract(agent("a"), agent("b", "a")))
    with rig.start("fleet", "run", "job") as process:
        wait_for(lambda: server.requests)
        (running,) = status()["running"]
        assert (running["agentId"], running["node"], running["heartbeat"]) == (
            "coder",
            "local",
            "alive",
        )
        assert "1 of 4 held" in rig.quire("fleet", "status").stdout
        assert '"draining"' in rig.quire("fleet", "drain", "--json").stdout
        rig.put({"go": ""})
        out, err = process.communicate()
    assert (process.returncode, out.split(",")[0]) == (2, "✓ a succeeded")
    assert "quire fleet resume" in err
    assert "draining" in rig.quire("run", "--agent", "coder", "X", expect=1).stderr
    rig.quire("fleet", "resume")
    assert steps_run(run_fleet(rig, "--resume")) == ["b"]
    assert (status()["running"], status()["totals"]["totalTokens"]) == ([], 440)


def test_progress_is_live_at_a_terminal(rig):
    serve_dispatcher(rig, (), {"": makes("x")})
    declare(rig, contract(agent("a"), loop("g", "a")), test="true")
    screen = rig.at_terminal("fleet", "run", "job")
    assert "\r\x1b[K\x1b[?7la write (running)" in screen
    assert "loop g: resolved after 1 check\r\nfleet job succeeded" in screen


def test_slash_fleet(rig):
    nodes = [{"id": "gpu", "slurm": {}, "labels": ["a100"]}]
    server = serve_dispatcher(rig, (), {"SLOW": [stream(999)]}, fleet={"nodes": nodes})
    terminal = Tmux(rig, columns=120)
    terminal.send("/run coder SLOW")
    terminal.expect("fleet 1")
    wait_for(lambda: asked_by_workers(server))
    terminal.send("/fleet")
    terminal.expect("slurm · unchecked · a100 · 0 of 2 workers")
    terminal.expect("coder · running · node local")


def test_a_resumed_run_needs_its_work_and_commits_none_of_the_users(rig):
    serve_dispatcher(rig, (), {"DO IT": commits("a")})
    steps = agent("a"), code("gate", "a"), code("commit", "gate", commitFrom=["a"])
    declare(rig, contract(*steps), gate="test -e mine")
    run_fleet(rig, expect=1)
    rig.quire("undo")
    assert "has been taken back" in rig.quire("fleet", "run", "job", "--resume", expect=2).stderr
    rig.quire("redo")
    rig.put({"mine": "private"})
    run_fleet(rig, "--resume")
    assert rig.git("status", "--porcelain") == "?? mine\n"


def test_a_refused_commit_keeps_the_index_and_one_made_by_hand_lets_the_run_go_on(rig):
    serve_dispatcher(rig, (), {"DO IT": commits("a")})
    declare(rig, contract(agent("a"), code("commit", "a", commitFrom=["a"])))
    rig.put({"a": "staged", ".git/hooks/pre-commit": "#!/bin/sh\nexit 1\n"})
    (rig.project / ".git/hooks/pre-commit").chmod(0o755)
    rig.git("add", "a")
    (rig.project / "a").unlink()
    assert run_fleet(rig, expect=1)["failed"] == ["commit"]
    assert rig.git("show", ":a") == "staged"
    rig.git("commit", "--no-verify", "-am", "By hand")
    assert "already committed" in rig.quire("fleet", "run", "job", "--resume").stdout


def test_a_linter_is_no_test_and_neither_is_an_empty_suite(rig):
    serve_dispatcher(rig, (), {"DO IT": commits("a")})
    style = loop("g", "a", check={"kind": "code", "command": "style", "scope": "readonly"})
    steps = agent("a"), style, code("commit", "g", commitFrom=["a"]), code("test", "commit")
    declare(rig, contract(*steps), style="true", test="echo No tests were found")
    assert "it ran no test" in rig.quire("fleet", "run", "job", expect=1).stdout
    assert (rig.git("show", "--name-only", "--format="), roles(rig)) == ("a\n", set())


def test_a_verdict_of_fail_fails_a_plain_step(rig):
    serve_dispatcher(rig, (), {"": [verdict(False)]})
    declare(rig, contract(agent("look", **REVIEWER)))
    assert run_fleet(rig, expect=1)["failed"] == ["look"]


def test_slots_that_only_commands_use_take_no_share_of_the_budget(rig):
    pricing = {"pricing": {"input": 1_000, "output": 0}}
    serve_dispatcher(
        rig, (), {"": [calls("ls"), calls("ls", path=".quire"), report()]}, target=pricing
    )
    later = [code(f"c{n}", "a", command="none") for n in range(4)]
    declare(rig, contract(agent("a"), *later, budgetUsd=0.4, maxWorkers=4), none="true")
    assert run_fleet(rig)["succeeded"]


def test_a_rollback_keeps_a_copy_sees_past_ignore_rules_and_spares_the_runs_log(rig):
    serve_dispatcher(rig)
    rig.commit({".gitignore": "", "paper": "old"})
    script = "echo new > paper; echo stray > .gitignore; touch stray; git commit -qm Oops paper"
    declare(rig, contract(code("go", **SOLVER), version=4), go=script)
    with (rig.project / "run.log").open("w") as log:
        rig.start("fleet", "run", "job", stdout=log, stderr=log).wait()
    found = predicate_in(verdicts(rig)[0])
    assert sorted(found["violations"]) == [".gitignore", "paper", "stray"]
    assert [each["path"] for each in found["unrecoverable"]] == [".git"]
    assert Path(found["kept"][0], "paper").read_text() == "new\n"
    assert f"kept in {found['kept'][0]}" in rig.text("run.log")


def test_each_json_line_has_a_type(rig):
    serve_dispatcher(rig, (), {"": makes("x")})
    declare(rig, contract(agent("a"), loop("g", "a")), test="true")
    assert run_fleet(rig, "--dry-run")["type"] == "plan"
    summary = run_fleet(rig)
    kinds = [each["type"] for each in (*summary["lines"], summary)]
    assert kinds == ["receipt", "code_step", "summary"]


def test_the_totals_keep_cached_tokens_out_of_the_input(rig):
    serve_dispatcher(rig, (), {"": makes("x")})
    rig.quire("run", "--agent", "coder", "X")
    (path,) = Paths.from_environment().receipts.glob("*.json")
    tokens = predicate_in(path)["tokens"]
    totals = json.loads(rig.quire("fleet", "status", "--json").stdout)["totals"]
    assert {name: totals[f"{name}Tokens"] for name in tokens} == tokens
    assert token_counts(Usage(1, 2, 30, 400), Usage(input=4)) == {
        "input": 5,
        "output": 2,
        "cacheRead": 30,
        "cacheWrite": 400,
        "reasoning": 0,
        "totalTokens": 437,
    }


def test_a_lone_worker_gives_notices_and_only_its_end_as_terminal_events(rig):
    serve_dispatcher(rig, (), {"": makes("x")})
    rig.put({".quire/settings.yaml": "noSuchKey: 1"})
    done = rig.quire("run", "--agent", "coder", "--json-events", "terminal", "X")
    *notices, end = json_lines(done.stdout)
    assert {each["type"] for each in notices} == {"notice"}
    assert (end["type"], end["state"]) == ("worker", "succeeded")


def test_the_list_knows_the_delegates_that_a_run_knows(rig):
    rig.serve(delegation={"agents": [{"id": "peer", "command": "true"}]})
    declare(rig, contract(agent("a", agent="peer")))
    fleets = json.loads(rig.quire("fleet", "list", "--json").stdout)["fleets"]
    assert {each["name"]: each["state"] for each in fleets}["job"] == "valid"
