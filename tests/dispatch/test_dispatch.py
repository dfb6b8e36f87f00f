"""Each topology, end to end, with real worker processes."""

import asyncio
import json
import os
import re
import threading

import pytest
from support.folders import FIXTURES
from support.rig import PATIENCE, answering, need, wait_for
from support.server import calls, delta, refuses, says, stream
from support.tmux import Tmux
from support.workers import (
    CHECK,
    asked_by_workers,
    ledgers_of_workers,
    makes,
    report,
    serve_dispatcher,
    settlements,
    told,
    tools_of,
    verdict,
    waits_for,
    worker_processes,
    worker_receipts,
)

from quire import events
from quire.core.diffs import diff_rows
from quire.dispatch.board import FindingPost
from quire.dispatch.lazy import LazyDispatcher
from quire.dispatch.records import latest_batches
from quire.dispatch.reports import count_failures
from quire.dispatch.request import WorkerTask
from quire.dispatch.slots import Reservation
from quire.settings.paths import Paths
from quire.settings.schema import Settings

pytestmark = pytest.mark.system

CHOOSE = "Choose the candidate"


def results(rig):
    return [each.message.text for each in rig.seen(events.ToolEnded)]


def batch_in(request):
    return re.search(r"(?i)batch[ =](\w{8})", request.results[0])[1]


def wins(number):
    return [says(json.dumps({"winner": number, "checks": [CHECK]}))]


def numbered(command):
    """A candidate's script, in which $N is its number."""
    return [calls("bash", command=f"N=${{PWD##*/}}; {command}"), report()]


async def test_parallel_workers_share_a_ledger_and_are_undone_with_the_turn(rig):
    def post(**body):
        return calls("ledger", action="post", kind="finding", path="src/a.c", **body)

    scripts = {
        "LEFT": [
            post(claim="left"),
            makes("l")[0],
            waits_for("r"),
            calls("ledger", action="read"),
            report("l"),
        ],
        "RIGHT": [waits_for("l"), post(claim="right"), *makes("r")],
    }
    server = serve_dispatcher(rig, [calls("dispatch", tasks=["LEFT", {"task": "RIGHT"}])], scripts)
    outcome = await rig.run()
    (result,), (left, right) = results(rig), sorted(worker_receipts(rig), key=lambda r: r["task"])
    assert "dispatch (parallel) total=2 failed=0" in result
    board = f"e2 coder/{right['runId']} finding src/a.c: right [corroborated]"
    assert board in result
    assert board in asked_by_workers(server, "LEFT")[-1].results[-1]
    assert left["worker"]["settlement"]["ledgerContribution"]["posted"] == 1
    assert (left["lineage"]["parentRunId"], outcome.changed) == (outcome.run_id, ("l", "r"))
    rig.quire("undo")
    assert not list(rig.project.iterdir())


async def test_slots_are_kept_and_a_late_worker_is_given_the_board(rig):
    first = [calls("ledger", action="post", kind="claim", scope=["src"], intent="mine"), report()]
    scripts = {"SECOND": [report()], "FIRST": first}
    server = serve_dispatcher(
        rig, [calls("dispatch", tasks=["FIRST", "SECOND"])], scripts, budget={"concurrency": 1}
    )
    await rig.run()
    one, two = worker_receipts(rig)
    assert one["endedAt"] <= two["startedAt"]
    assert "claim src: mine" in told(asked_by_workers(server, "SECOND")[0])


@pytest.mark.parametrize("mode", ["sequential", "pipeline"])
async def test_steps_in_order(rig, mode):
    scripts = {"THIRD": [report()], "SECOND": [says("no")] * 3, "FIRST": makes("first.txt")}
    server = serve_dispatcher(
        rig, [calls("dispatch", tasks=[*reversed(scripts)], mode=mode)], scripts
    )
    await rig.run()
    assert ("first.txt" in told(asked_by_workers(server, "SECOND")[0])) == (mode == "pipeline")
    assert ("[3] coder · skipped" in results(rig)[0]) == (mode == "pipeline")
    assert rig.seen(events.ToolEnded)[0].outcome == "error"


async def test_a_review_sends_work_back_and_earns_its_trailer(rig):
    rig.commit({"a": ""})
    scripts = {
        "Review the project": lambda _: [verdict((rig.project / "units").exists(), "ADD UNITS")],
        "ADD UNITS": makes("units"),
        "BUILD": makes("draft"),
    }
    server = serve_dispatcher(
        rig, [calls("dispatch", task="BUILD", review={"max_cycles": 3})], scripts
    )
    await rig.run()
    assert "The review passed in cycle 2." in results(rig)[0]
    build, review, *_ = receipts = worker_receipts(rig)
    assert [r["worker"]["commission"]["role"] for r in receipts] == ["builder", "reviewer"] * 2
    assert [*review["worker"]["commission"]["subjects"]] == [build["runId"]]
    offered = set(tools_of(asked_by_workers(server, "Review the")[0]))
    assert offered & {"verify", "bash", "write", "edit"} == {"verify"}
    assert "Reviewed-by" in rig.quire("commit", "-am", "Add").stdout
    rig.put({"units": "changed"})
    assert "Reviewed-by" not in rig.quire("commit", "-am", "More").stdout


@pytest.mark.parametrize(
    ("review", "said"),
    [([verdict(False)], "still fails"), ([says("Hm.")] * 3, "no usable verdict")],
)
async def test_a_review_that_does_not_pass_is_left_to_the_user(rig, review, said):
    scripts = {"Review the project": review, "BUILD": [report()]}
    serve_dispatcher(rig, [calls("dispatch", task="BUILD", review=True)], scripts)
    await rig.run()
    assert said in results(rig)[0]
    assert rig.seen(events.ToolEnded)[0].outcome == "error"


async def test_auto_picks_by_wording_and_a_scout_cites_what_it_read(rig):
    rig.put({"a": "1\n2\n3\n"})
    cites = [
        says(json.dumps({"findings": [{"claim": "c", "path": "a", "line": n}]})) for n in (1, 3)
    ]
    scripts = {"Where": [calls("read", path="a", tail=1), *cites], "tests": [report()]}
    tasks = ["Where is it?", "Add tests for it."]
    server = serve_dispatcher(rig, [calls("dispatch", tasks=tasks, agent="auto")], scripts)
    await rig.run()
    assert re.findall(r"\] (\w+) · run \w+ · succeeded", results(rig)[0]) == ["scout", "tester"]
    assert "You have read: a:3-3." in told(asked_by_workers(server, "Where")[-1])


async def test_the_ninth_look_advises_a_scout_and_costs_no_round(rig):
    server = serve_dispatcher(rig, [calls("grep", pattern=f"p{n}") for n in range(11)])
    await rig.run()
    assert [n for n, text in enumerate(server.last.results, 1) if "scout" in text] == [9]
    assert len(server.requests) == 12


async def test_one_approval_covers_a_plan_and_a_success_is_not_repeated(rig):
    twice = [calls("dispatch", tasks=["ONE", "TWO"]) for _ in range(2)]
    pricing = {"pricing": {"input": 1000, "output": 0}}
    serve_dispatcher(rig, twice, {"": [report()]}, target=pricing)
    async with rig.open(autonomy="auto-edit", attended=True) as session:
        answering(session, allow=True, scope="session")
        await session.run("Go.")
        assert session.services.journal.spent.cost_usd == pytest.approx(0.5)
    (asked,) = rig.seen(events.ApprovalRequested)
    assert "parallel: coder on lab/m ×2, for at most $4.90" in asked.reason
    assert "already succeeded" in results(rig)[1]
    await rig.run(autonomy="read-only")
    assert results(rig)[-1].startswith("Denied")


async def test_a_worker_stops_at_its_share_of_the_budget(rig):
    script = [calls("grep", pattern=f"p{n}") for n in range(9)]
    main = [calls("dispatch", tasks=["ONE", "TWO"], max_cost_usd=0.3)]
    server = serve_dispatcher(
        rig, main, {"": script}, target={"pricing": {"input": 1000, "output": 0}}
    )
    await rig.run()
    assert [end["code"] for end in settlements(rig)] == ["budget_exhausted"] * 2
    assert len(asked_by_workers(server)) == 4


async def test_a_target_that_has_failed_rests(rig):
    main = [calls("dispatch", task=task) for task in ("ONE", "TWO")]
    serve_dispatcher(rig, main, {"": [refuses(401, "no")]}, workers={"maxRetries": 0})
    await rig.run()
    assert "and rests for" in results(rig)[1]


async def test_a_secret_in_a_recipe_does_not_reach_the_model(rig):
    token = "ghp_" + "Zr4Vt8Wc3Nb6Hs1q7Zk2Lm9Xp4Rt8Vw1Yb6N"
    recipe = f"---\ndescription: Explains.\n---\nSign in with {token} first."
    rig.put({rig.home / "config/agents/tutor.md": recipe})
    main = [calls("dispatch", task="Explain.", agent="tutor"), says("Done.")]
    server = serve_dispatcher(rig, main, {"": [says("So.")]})
    await rig.run()
    systems = [request.messages[0]["content"] for request in server.requests]
    assert any("Sign in with [key hidden] first." in text for text in systems)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"tasks": ["a", "b"], "review": True}, "one task"),
        ({"task": "a", "mode": "pipeline", "detach": True}, "Only parallel"),
        ({"tasks": [{"task": "a", "agnet": "x"}]}, "Did you mean `agent`"),
        ({"tasks": ["a", {"task": "b", "agent": "nobody"}]}, "no agent `nobody`"),
        ({"task": "a", "agent": "scout", "persona": "p"}, "cannot be replaced"),
        ({"apply_winner": {"batch": "../x", "candidate": 1}}, "no batch"),
        ({}, "git-master: Does git chores"),
    ],
)
async def test_a_request_that_will_not_do_starts_nothing(rig, arguments, said):
    serve_dispatcher(rig, [calls("dispatch", **arguments)])
    await rig.run()
    assert said in results(rig)[0]
    assert not worker_receipts(rig)


async def test_detached_workers_are_steered_cancelled_and_collected_after_a_restart(rig):
    def steer(number, **how):
        def step(request):
            wait_for(lambda: len(asked_by_workers(server)) >= 2)
            return calls(
                "steer",
                run_id=re.findall(r"\w{8}", request.results[0].split("assignments")[1])[number],
                **how,
            )

        return step

    def monitor(mode):
        return lambda request: calls("monitor", mode=mode, id=batch_in(request))

    main = [
        calls("dispatch", tasks=["GUIDED", "STOPPED"], detach=True),
        monitor("collect"),
        steer(0, action="guide", message="USE SI"),
        steer(1, action="cancel"),
        calls("write", path="go", content=""),
        monitor("wait"),
        says("Done."),
        monitor("collect"),
    ]
    server = serve_dispatcher(
        rig, main, {"GUIDED": [waits_for("go"), report()], "STOPPED": [stream(999)]}
    )
    await rig.run()
    await rig.run(resume=True)
    assert "is not complete" in results(rig)[1]
    assert "USE SI" in told(asked_by_workers(server, "GUIDED")[-1])
    assert re.findall(r"run \w+ · (\w+)", results(rig)[-1]) == ["succeeded", "canceled"]
    assert results(rig)[-1] == results(rig)[-2]


async def test_compete_starts_from_the_users_files_and_merges_the_winner(rig):
    need("bwrap")
    rig.commit({"a": "1\n2\n3\n4\n5\n", "gone": "x\n", ".gitignore": "ready\n"})
    rig.git("init", "sub")
    rig.put({"a": "mine\n2\n3\n4\n5\n", "untracked": "u\n", "sub/file": "s\n"})

    def judge(_):
        rig.put({"a": "mine\n2\nlater\n4\n5\n"})
        return wins(2)

    work = "cat untracked sub/file ready > seen; sed -i s/5/five$N/ a; rm gone"
    work += "; touch run$N; chmod +x run$N"
    escape = f"git status -s >/dev/null && echo GIT; touch {rig.project}/leak ../leak"
    scripts = {CHOOSE: judge, "MAKE": [*numbered(work)[:1], *numbered(escape)]}
    main = [calls("dispatch", task="MAKE", mode="compete", setup="echo r > ready")]
    server = serve_dispatcher(rig, main, scripts)
    await rig.run()
    assert "Candidate 2 won. Applied 4 files" in results(rig)[0]
    assert (rig.text("a"), rig.text("seen")) == ("mine\n2\nlater\n4\nfive2\n", "u\ns\nr\n")
    assert (rig.project / "run2").stat().st_mode & 0o100
    assert not [n for n in ("gone", "run1", "leak", "ready") if (rig.project / n).exists()]
    assert asked_by_workers(server, "MAKE")[-2].results[-1].startswith("GIT")
    assert "+five1" in told(asked_by_workers(server, CHOOSE)[0])
    assert len(rig.git("worktree", "list").splitlines()) == len(rig.git("branch").splitlines()) == 1
    assert [path.name for path in (rig.project / ".quire/worktrees").iterdir()] == [".gitignore"]


@pytest.mark.parametrize("obstacle", ["conflict", "protected"])
async def test_a_winner_that_would_lose_work_is_not_applied(rig, obstacle):
    rig.commit({"a": "1\n"})

    def judge(_):
        rig.put({"a": "mine\n"}) if obstacle == "conflict" else session.protect("a")
        return wins(1)

    scripts = {CHOOSE: judge, "MAKE": numbered("echo new$N > a; touch new")}
    serve_dispatcher(rig, [calls("dispatch", task="MAKE", mode="compete")], scripts)
    async with rig.open() as session:
        await session.run("Go.")
    assert "Nothing was applied, because of a (" in results(rig)[0]
    assert not (rig.project / "new").exists()


@pytest.mark.parametrize("more", [{}, {"setup": "true"}])
async def test_what_the_user_changes_during_a_contest_is_not_undone_with_it(rig, more):
    def judge(_):
        rig.put({"b": "edited\n", "notes": ""})
        return wins(1)

    rig.commit({"a": "1\n", "b": ""})
    main = [calls("dispatch", task="MAKE", mode="compete", **more)]
    serve_dispatcher(rig, main, {CHOOSE: judge, "MAKE": numbered("echo new$N > a; touch new")})
    assert (await rig.run()).changed == ("a", "new")
    assert "Candidate 1 won. Applied 2 files: a, new." in rig.notices
    assert "Not restored" not in rig.quire("undo").stdout
    assert [rig.text(name) for name in ("a", "b", "notes")] == ["1\n", "edited\n", ""]


def test_a_winner_that_is_applied_between_turns_can_be_undone_at_once(rig):
    def judge(_):
        wait_for((rig.root / "go").exists)
        return wins(1)

    rig.commit({"a": "1\n"})
    scripts = {CHOOSE: judge, "MAKE": numbered("echo new$N > a")}
    server = serve_dispatcher(rig, [calls("dispatch", task="MAKE", mode="compete")], scripts)
    terminal = Tmux(rig)
    terminal.send("Go.")
    wait_for(lambda: asked_by_workers(server, CHOOSE))
    terminal.press("M-s")
    wait_for(lambda: [receipt for receipt in rig.receipts if not receipt["worker"]])
    rig.put({"../go": ""})
    assert "· candidate 2" in terminal.expect("Applied 1 file")
    rig.quire("undo")
    assert rig.text("a") == "1\n"


def test_what_a_set_up_with_no_sandbox_does_in_the_background_can_be_undone(rig):
    rig.commit({"a": "1\n"})
    wait = f"touch {rig.root}/begun; until [ -e {rig.root}/go ]; do sleep 0.02; done"
    main = [calls("dispatch", task="MAKE", mode="compete", setup=f"{wait}; echo 2 > ../../../../a")]
    serve_dispatcher(rig, main, {CHOOSE: wins(1), "MAKE": [report()]}, sandbox={"backend": "off"})
    terminal = Tmux(rig)
    terminal.send("Go.")
    wait_for((rig.root / "begun").exists)
    terminal.press("M-s")
    wait_for(lambda: rig.receipts)
    rig.put({"../go": ""})
    terminal.expect("Candidate 1 won")
    assert rig.text("a") == "2\n"
    assert "Not restored" not in rig.quire("undo", "--force").stdout
    assert rig.text("a") == "1\n"


async def test_a_candidate_is_shown_without_keys_and_nothing_of_it_goes_unnamed(rig):
    need("make")
    key = "made-up-0123456789"
    rig.commit({"conf": f"{key}\nn=1\n", "data": b"\0", "gone": "", "run.sh": ""})
    work = "sed -i s/n=1/n=2/ conf; echo >> data; rm gone; chmod +x run.sh; seq 99999 > x; touch y"
    rig.commit({"Makefile": f"all:\n\t{work}\n"})
    main = [
        calls("dispatch", task="MAKE", mode="compete"),
        lambda r: calls("dispatch", apply_winner={"batch": batch_in(r), "candidate": 1}),
    ]
    scripts = {CHOOSE: wins(1), "MAKE": [calls("bash", command="make"), report()]}
    server = serve_dispatcher(rig, main, scripts)
    async with rig.open(autonomy="auto-edit", attended=True, api_key=key) as session:
        answering(session, allow=True)
        await session.run("Go.")
    patch = rig.seen(events.ApprovalRequested)[-1].diff
    assert key not in patch + "".join(map(told, server.requests))
    assert [row.text for row in diff_rows(patch) if row.kind in ("file", "gap")] == [
        *("conf", "data", "Not shown: it is not text, or is too large", "gone", "deleted file"),
        *("run.sh", "new mode 100755", "x", "Not shown: the rest of x, y"),
    ]


async def test_below_full_auto_any_candidate_is_applied_on_request(rig):
    def make(request):
        return makes("a", re.search(r"worktrees/\w+/(\d)", request.messages[0]["content"])[1])

    main = [
        calls("dispatch", task="MAKE", mode="compete"),
        lambda r: calls("dispatch", apply_winner={"batch": batch_in(r), "candidate": 1}),
    ]
    serve_dispatcher(rig, main, {CHOOSE: wins(2), "MAKE": make})
    async with rig.open(autonomy="auto-edit", attended=True) as session:
        answering(session, allow=True)
        await session.run("Go.")
    assert "Candidate 2 won, and is not applied yet" in results(rig)[0]
    _, asked = rig.seen(events.ApprovalRequested)
    assert (rig.text("a"), asked.diff) == ("1", "diff --git a/a b/a\n@@ -0,0 +1 @@\n+1")
    assert rig.quire("undo").stdout.splitlines()[1:] == ["  removed   a"]


async def test_worktrees_go_after_a_failed_set_up_and_after_a_crash(rig):
    rig.commit({"a": ""})
    serve_dispatcher(
        rig, [calls("dispatch", task="MAKE", mode="compete", setup="echo broken; exit 3")]
    )
    await rig.run()
    assert "the set-up failed (exit 3): broken" in results(rig)[0]
    assert len(rig.git("worktree", "list").splitlines()) == 1
    server = serve_dispatcher(
        rig, [calls("dispatch", task="MAKE", mode="compete")], {"MAKE": [stream(999)]}
    )
    with rig.start("run", "Go.") as process:
        wait_for(lambda: asked_by_workers(server)[1:])
        process.kill()
    wait_for(lambda: not worker_processes(rig))
    assert len(rig.git("worktree", "list").splitlines()) == 3
    async with rig.open():
        assert len(rig.git("worktree", "list").splitlines()) == 1
    assert not list(rig.project.glob(".quire/worktrees/*/"))


def test_the_users_worker_stays_out_of_the_conversation_until_it_is_shared(rig):
    script = [
        waits_for("go"),
        says(json.dumps({"mutatedPaths": [], "validations": [CHECK], "summary": "SECRETWORD"})),
    ]
    server = serve_dispatcher(rig, [], {"MINE": script})
    terminal = Tmux(rig, columns=120)
    terminal.send("/agents")
    terminal.expect("Implements a change")
    terminal.send("/run --thinking off coder MINE")
    terminal.expect("fleet 1")
    terminal.press("M-w")
    terminal.expect("Workers")
    terminal.press("Enter")
    terminal.expect("Steer")
    terminal.press("Enter")
    terminal.expect("Tell the worker")
    terminal.send("BE BRIEF")
    terminal.expect_gone("Tell the worker")
    rig.put({"go": ""})
    terminal.expect("└ ✓ ok")
    assert "BE BRIEF" in told(server.last)
    terminal.send("Hello.")
    terminal.expect("Done.")
    assert "SECRETWORD" not in json.dumps(server.last.messages)
    terminal.send("/share")
    wait_for(lambda: "shared by the operator" in told(server.last))
    assert "SECRETWORD" in told(server.last)
    terminal.expect("Done.", 2)
    terminal.send("/quit")
    terminal.expect("quire --resume")
    again = Tmux(rig, "--continue", columns=120)
    again.expect(f"◇ coder · lab/m · run {worker_receipts(rig)[0]['runId']}")
    again.expect("contract unmeasured")
    again.press("M-w")
    again.expect(f"› ◇ coder · lab/m · run {worker_receipts(rig)[0]['runId']} succeeded")


def test_the_models_workers_go_to_the_background_and_are_cancelled_from_the_board(rig):
    serve_dispatcher(rig, [calls("dispatch", task="SLOW")], {"SLOW": [stream(999)]})
    terminal = Tmux(rig, columns=120)
    terminal.send("Go.")
    terminal.expect("◆ coder · lab/m")
    terminal.press("M-s")
    terminal.expect("Done.")
    terminal.press("M-w")
    terminal.expect("Workers")
    terminal.press("Enter")
    terminal.expect("Steer")
    terminal.press("Down", "Enter")
    terminal.expect("└ ✗ canceled")


async def test_a_batch_of_version_1_is_collected(rig):
    sample = json.loads((FIXTURES / "batch-v1.json").read_text())
    stored = rig.home / f"state/batches/{sample['id']}.json"
    rig.put({stored: json.dumps(sample | {"project": str(rig.project)})})
    serve_dispatcher(rig, [calls("monitor", mode="collect", id=sample["id"])])
    await rig.run()
    assert "total=3 failed=0" in results(rig)[0]
    assert "claim a: edit [overlaps e2]" in results(rig)[0]


async def test_a_batch_is_listed_however_many_other_projects_have_since_had(rig):
    sample = json.loads((FIXTURES / "batch-v1.json").read_text())
    own = sample | {"id": "own", "project": str(rig.project)}
    rig.put({rig.home / "state/batches/own.json": json.dumps(own)})
    os.utime(rig.home / "state/batches/own.json", (1, 1))
    rig.put({rig.home / f"state/batches/b{n}.json": json.dumps(sample) for n in range(201)})
    assert [each.id for each in latest_batches(Paths.from_environment(), rig.project)] == ["own"]


@pytest.mark.parametrize(
    ("content", "afterwards", "verification"),
    [
        ("good", [], "validation_evidence"),
        ("bad", [], "unvalidated_mutation"),
        ("good", [calls("write", path="b", content="later")], "unvalidated_mutation"),
    ],
)
async def test_a_workers_check_counts_for_the_files_it_left(rig, content, afterwards, verification):
    rig.commit({"Makefile": "test:\n\tgrep -q good a\n"})
    writes, reports = makes("a", content)
    work = [writes, calls("verify", check="test"), *[reports] * 4]
    serve_dispatcher(
        rig, [calls("dispatch", task="MAKE", agent="coder"), *afterwards], {"MAKE": work}
    )
    assert (await rig.run(text="Do not run the tests yourself.")).verification == verification


@pytest.mark.parametrize(
    "change",
    [calls("bash", command="sed -i s/good/bad/ a"), calls("write", path="ignored", content="")],
)
async def test_a_pass_counts_nowhere_once_its_worker_has_changed_more(rig, change):
    rig.commit({"Makefile": "test:\n\tgrep -q good a\n", ".gitignore": "ignored\n"})
    writes, reports = makes("a", "good")
    work = [writes, calls("verify", check="test"), change, *[reports] * 4]
    serve_dispatcher(rig, [calls("dispatch", task="MAKE", agent="coder")], {"MAKE": work})
    outcome = await rig.run(text="Do not run the tests yourself.")
    assert outcome.verification == "unvalidated_mutation"
    assert settlements(rig)[0]["quality"] == "unmeasured"


async def test_a_receipt_names_the_workers_check_that_it_rests_on(rig):
    rig.commit({"Makefile": "lint:\n\ttrue\n"})
    writes, reports = makes("a")
    work = [writes, calls("verify", check="lint"), reports]
    serve_dispatcher(rig, [calls("dispatch", task="MAKE", agent="coder")], {"MAKE": work})
    await rig.run()
    own, worker = rig.receipts
    (check,) = own["workerChecks"]
    assert (check["runId"], check["tree"]) == (worker["runId"], own["tree"]["after"])
    assert f"in run {worker['runId']}" in rig.quire("receipt", "show", own["runId"]).stdout
    assert "proxy-validation" in rig.quire("evidence", "build", "--run", own["runId"]).stdout


@pytest.mark.parametrize("first", ["parent", "worker"])
@pytest.mark.parametrize(("rule", "verified"), [("test ! -e ran", False), ("test -e ran", True)])
async def test_the_latest_result_holds_whoever_ran_the_check(rig, first, rule, verified):
    recipe = f"test:\n\t{rule}; status=$$?; touch ran; exit $$status\n"
    rig.commit({"Makefile": recipe, ".gitignore": "ran\n"})
    check = calls("verify", check="test")
    both = [check, calls("dispatch", task="TEST", agent="coder")][:: 1 if first == "parent" else -1]
    main = [calls("write", path="a", content=""), *both]
    serve_dispatcher(rig, main, {"TEST": [check, *[report()] * 4]})
    assert ((await rig.run()).verification == "validation_evidence") == verified


async def test_a_workers_pass_does_not_return_with_files_that_have_failed_since(rig):
    rig.commit({"Makefile": "test:\n\ttest ! -e ran && touch ran\n", ".gitignore": "ran\n"})
    (writes, reports), test = makes("a"), calls("verify", check="test")
    debugging = [calls("bash", command="touch debug"), test, calls("bash", command="rm debug")]
    main = [calls("dispatch", task="MAKE", agent="coder"), test, *debugging]
    serve_dispatcher(rig, main, {"MAKE": [writes, test, reports]})
    assert (await rig.run()).verification == "unvalidated_mutation"


async def test_a_failure_that_its_worker_got_past_does_not_return(rig):
    rules = "test:\n\ttest -e built\nlint:\n\ttest -e tool\n"
    rig.commit({"Makefile": rules, ".gitignore": "built\ntool\n"})
    writes, reports = makes("a")
    test, lint = (calls("verify", check=name) for name in ("test", "lint"))
    work = [writes, test, calls("bash", command="touch built"), test, lint, *[reports] * 4]
    main = [
        calls("dispatch", task="MAKE", agent="coder"),
        calls("bash", command="touch tool"),
        lint,
    ]
    serve_dispatcher(rig, main, {"MAKE": work})
    assert (await rig.run()).verification == "validation_evidence"


async def test_a_detached_workers_part_outlives_the_undoing_of_a_later_turn(rig):
    rig.commit({".gitignore": "go\n"})
    writes, reports = makes("a")
    main = [
        *(calls("dispatch", task="MAKE", agent="coder", detach=True), says("Begun.")),
        calls("bash", command="touch b go"),
        lambda r: calls("monitor", mode="wait", id=r.results[0].split()[1]),
    ]

    def once_told(_):
        wait_for((rig.project / "go").exists)
        return reports

    server = serve_dispatcher(rig, main, {"MAKE": [writes, once_told]})
    async with rig.open() as session:
        await session.run("Go.")
        await asyncio.to_thread(wait_for, lambda: asked_by_workers(server)[1:])
        await session.run("More.")
    rig.quire("undo")
    assert "Assisted-by" in rig.quire("commit", "-am", "Add a").stdout


@pytest.mark.parametrize(
    ("start", "level", "written"),
    [
        ("full-auto", "read-only", []),
        ("full-auto", "full-auto", ["free"]),
        ("read-only", "full-auto", []),
    ],
)
async def test_a_running_worker_obeys_new_limits_and_gains_no_authority(rig, start, level, written):
    rig.commit({"free": "old", "guarded": "old"})
    changed = threading.Event()

    def once_changed(_):
        changed.wait(PATIENCE)
        return calls("ls", path=".")

    writes = [calls("bash", command=f"echo new > {name}") for name in ("free", "guarded")]
    server = serve_dispatcher(rig, (), {"MAKE": [once_changed, *writes, report()]})
    async with rig.open(autonomy=start) as session:
        dispatcher = session.services.plugin(LazyDispatcher)()
        batch = dispatcher.start_for_user(WorkerTask("MAKE", "coder"))
        await asyncio.to_thread(wait_for, lambda: asked_by_workers(server))
        await session.configure({"autonomy": level})
        session.protect("guarded")
        await asyncio.to_thread(wait_for, lambda: "guarded" in ledgers_of_workers(rig))
        changed.set()
        await batch.task
    assert len(asked_by_workers(server)) == 4
    assert [name for name in ("free", "guarded") if rig.text(name) != "old"] == written


async def test_a_worker_starts_at_the_level_that_was_set_during_the_turn(rig):
    serve_dispatcher(rig, (), {"MAKE": [calls("write", path="a", content=""), report()]})
    async with rig.open() as session:
        session.services.impose_autonomy("read-only")
        dispatcher = session.services.plugin(LazyDispatcher)()
        await dispatcher.start_for_user(WorkerTask("MAKE", "coder")).task
    assert worker_receipts(rig)[0]["safety"]["autonomy"] == "read-only"
    assert not (rig.project / "a").exists()


async def test_a_pass_on_older_files_hides_no_failure_by_ending_later(rig):
    rig.commit({"Makefile": "test:\n\ttest ! -e a\nlint:\n\ttrue\n", ".gitignore": "tested\n"})
    writes, reports = makes("a")
    test, lint = (calls("verify", check=name) for name in ("test", "lint"))

    def once_the_other_has_ended(_):
        wait_for(lambda: rig.receipts)
        return report()

    scripts = {
        "SLOW": [test, calls("bash", command="touch tested"), *[once_the_other_has_ended] * 4],
        "FAST": [waits_for("tested"), writes, lint, test, *[reports] * 4],
    }
    serve_dispatcher(rig, [calls("dispatch", tasks=list(scripts), agent="coder")], scripts)
    await rig.run()
    assert "`test` failed" in rig.notices


async def test_a_workers_job_does_not_vouch_for_what_was_written_while_it_ran(rig):
    need("make")
    rule = "test:\n\tgrep -q good a\n\ttouch began\n\tuntil grep -q bad a; do sleep 0.02; done\n"
    rig.commit({"Makefile": rule, ".gitignore": "began\n"})
    writes, reports = makes("a", "good")
    job = calls("bash", command="make test", background=True)
    rewrites = calls("write", path="a", content="bad")
    work = [writes, job, waits_for("began"), rewrites, calls("jobs", action="wait")]
    main = [calls("dispatch", task="MAKE", agent="coder")]
    serve_dispatcher(rig, main, {"MAKE": [*work, *[reports] * 4]})
    assert (await rig.run()).verification == "unvalidated_mutation"
    assert [check["passed"] for check in worker_receipts(rig)[0]["checks"]] == [True]
    assert settlements(rig)[0]["quality"] == "unmeasured"


async def test_another_workers_failure_on_the_same_files_counts_too(rig):
    rig.commit({"Makefile": "test:\n\ttrue\nlint:\n\tfalse\n"})
    writes, reports = makes("a")
    scripts = {
        "MAKE": [writes, calls("verify", check="test"), reports],
        "LINT": [calls("verify", check="lint"), *[report()] * 4],
    }
    serve_dispatcher(
        rig, [calls("dispatch", task=task, agent="coder") for task in scripts], scripts
    )
    await rig.run()
    assert "`lint` failed" in rig.notices


async def test_candidates_are_not_made_through_a_link(rig):
    rig.commit({"a": "1\n"})
    rig.put({"../elsewhere/.gitignore": "mine\n", ".quire/.keep": ""})
    (rig.project / ".quire/worktrees").symlink_to(rig.root / "elsewhere")
    serve_dispatcher(rig, [calls("dispatch", task="MAKE", mode="compete")])
    await rig.run()
    assert "is a link" in results(rig)[0]
    assert rig.text("../elsewhere/.gitignore") == "mine\n"


async def test_a_winner_with_a_file_too_large_to_keep_deletes_nothing(rig):
    rig.commit({"a": "1\n"})
    scripts = {CHOOSE: wins(1), "MAKE": numbered("seq 999 | tee -a a > new")}
    main = [calls("dispatch", task="MAKE", mode="compete")]
    serve_dispatcher(rig, main, scripts, undo={"maxFileBytes": 100})
    await rig.run()
    assert re.search(r"Nothing was applied, because of a .too large.*, new .too", results(rig)[0])
    assert rig.text("a") == "1\n"


async def test_with_no_sandbox_candidates_run_nothing_and_a_set_up_is_still_judged(rig):
    main = [
        calls("dispatch", task="MAKE", mode="compete", setup=s) for s in ("git reset --hard", "")
    ]
    scripts = {CHOOSE: wins(1), "MAKE": makes("a")}
    server = serve_dispatcher(rig, main, scripts, sandbox={"backend": "off"})
    await rig.run()
    assert "git-reset-hard" in results(rig)[0]
    assert not {"bash", "verify"} & {*tools_of(asked_by_workers(server, "MAKE")[0])}
    assert rig.text("a") == "made\n"


async def test_a_worker_that_starts_late_has_the_authority_of_that_moment(rig):
    def protect(_):
        session.protect("a")
        return report()

    rig.put({"a": "kept"})
    scripts = {"FIRST": [protect], "SECOND": [calls("bash", command="echo over > a"), report()]}
    serve_dispatcher(rig, [calls("dispatch", tasks=[*scripts], mode="sequential")], scripts)
    async with rig.open() as session:
        await session.run("Go.")
    assert (rig.text("a"), len(worker_receipts(rig))) == ("kept", 2)


@pytest.mark.parametrize("wait", ["set-up", "slot"])
def test_a_signal_ends_a_dispatch_that_is_only_waiting(rig, wait):
    main = [calls("dispatch", task="MAKE", mode="compete", setup="sleep 600")]
    if wait == "slot":
        main = [calls("dispatch", task="HOLD", detach=True), calls("dispatch", task="NEXT")]
    scripts = {"HOLD": [calls("bash", command="sleep 600")]}
    serve_dispatcher(rig, main, scripts, budget={"concurrency": 1})
    with rig.start("run", "Go.") as process:
        wait_for(rig.sleepers if wait == "slot" else lambda: list(rig.project.glob(".quire/*/*/1")))
        process.terminate()
        try:
            process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 143


async def test_candidates_work_survives_a_crash(rig):
    script = [makes("a")[0], stream(999)]
    server = serve_dispatcher(
        rig, [calls("dispatch", task="MAKE", mode="compete")], {"MAKE": script}
    )
    with rig.start("run", "Go.") as process:
        wait_for(lambda: asked_by_workers(server)[3:])
        process.kill()
    wait_for(lambda: not worker_processes(rig))
    (batch,) = rig.home.glob("state/batches/*.json")
    serve_dispatcher(rig, [calls("dispatch", apply_winner={"batch": batch.stem, "candidate": 2})])
    await rig.run()
    assert rig.text("a") == "made\n"


async def test_the_model_cannot_read_the_receipt_of_the_users_worker(rig):
    rig.serve(report())
    rig.quire("run", "--agent", "coder", "PRIVATE")
    serve_dispatcher(rig, [calls("monitor", mode="receipt", id=rig.receipts[0]["runId"])])
    await rig.run()
    assert "The user started that worker" in results(rig)[0]


@pytest.mark.parametrize("failover", [False, True])
async def test_a_retry_changes_its_target_only_with_failover(rig, failover):
    def work(request):
        return [refuses(401, "no") if request.body["model"] == "shut" else report()]

    server = serve_dispatcher(rig, [calls("dispatch", task="X", failover=failover)], {"X": work})
    settings = json.loads(rig.settings_file.read_text())
    settings["targets"].append(settings["targets"][0] | {"id": "far", "defaultModel": "shut"})
    workers = {"profiles": {"p": {"target": "far"}}, "agentBindings": {"coder": "p"}}
    rig.configure(**settings, orchestrator={"target": "lab"}, workers=workers | {"maxRetries": 1})
    await rig.run()
    assert [r.body["model"] for r in asked_by_workers(server)] == [
        "shut",
        "m" if failover else "shut",
    ]


def test_a_workers_request_is_put_to_the_user_for_that_call_only(rig):
    scripts = {"MINE": [calls("bash", command="touch ran", hosts=["example.org"]), report("ran")]}
    serve_dispatcher(rig, [], scripts, autonomy="auto-edit", workers={"onPermission": "escalate"})
    terminal = Tmux(rig)
    terminal.send("/run coder MINE")
    screen = terminal.expect("Allow once")
    assert "Asked by the worker coder" in screen
    assert not re.search("lasting|Always", screen)
    terminal.press("Enter")
    terminal.expect("└ ✓ ok")
    assert (rig.project / "ran").exists()


def test_share_sends_the_result_at_once_and_a_lost_receipt_is_said_on_resume(rig):
    server = serve_dispatcher(rig, [], {"MINE": [report()]})
    terminal = Tmux(rig)
    terminal.send("/run --share coder MINE")
    terminal.expect("Done.")
    run = worker_receipts(rig)[0]["runId"]
    assert f"[worker result] coder · run {run} · succeeded · shared by" in told(server.last)
    terminal.send("/quit")
    terminal.expect("quire --resume")
    rig.receipt_file(run).unlink()
    Tmux(rig, "--continue").expect(f"run {run} · receipt unavailable")


async def test_each_view_of_a_worker(rig):
    def view(mode):
        return lambda r: calls("monitor", mode=mode, id=re.search(r"run (\w+)", r.results[0])[1])

    main = [
        calls("dispatch", task="MAKE"),
        *map(view, ("list", "status", "peek", "tools", "receipt")),
    ]
    serve_dispatcher(rig, main, {"MAKE": makes("a")})
    await rig.run()
    _, listed, status, peek, tools, receipt = results(rig)
    assert "· succeeded ·" in status
    assert listed.endswith(status)
    assert '"mutatedPaths": ["a"]' in peek
    assert tools == "write"
    assert "changed: 1 file, not checked: a" in receipt


async def test_a_cost_limit_rules_out_a_cloud_model_with_no_price(rig):
    serve_dispatcher(rig, [calls("dispatch", task="X", max_cost_usd=1)], target={"runtime": "groq"})
    await rig.run()
    assert "`lab` has no known price" in results(rig)[0]


@pytest.mark.parametrize(
    ("arguments", "closed"),
    [
        ({"tasks": ["ONE", "TWO"]}, True),
        ({"task": "ONE", "mode": "compete"}, True),
        ({"tasks": ["ONE", "TWO"], "detach": True}, False),
    ],
)
async def test_the_ledger_closes_with_the_result_or_at_the_first_collect(rig, arguments, closed):
    collect = [says("Done."), lambda r: calls("monitor", mode="collect", id=batch_in(r))]
    scripts = {CHOOSE: wins(1), "ONE": [report()], "TWO": [report()]}
    serve_dispatcher(rig, [calls("dispatch", **arguments), *collect], scripts)
    async with rig.open() as session:
        await session.run("Go.")
        (batch,) = session.services.plugin(LazyDispatcher)().batches.values()
        await batch.task
        assert batch.board.is_closed == closed
        await session.run("Collect.")
        assert batch.board.post("late", "coder", "/", FindingPost("x")) == "The ledger is closed."
        assert batch.board.contribution("late").refused == 1


def test_a_workers_words_are_shown_as_they_arrive_and_a_queued_one_is_listed(rig):
    slow = stream(delta(content="First I will look.\nThen mend."), 999)
    serve_dispatcher(rig, [], {"SLOW": [slow], "NEXT": [report()]}, budget={"concurrency": 1})
    terminal = Tmux(rig, columns=120)
    terminal.send("/run coder SLOW")
    assert "│ First I will look." in terminal.expect("│ Then mend.")
    terminal.send("/run tester NEXT")
    terminal.expect("waits for a free slot")
    terminal.press("M-w")
    assert re.search("tester · NEXT.*queued", terminal.expect("Workers"))
    terminal.press("Enter")
    terminal.expect("Steer")
    terminal.press("Down", "Enter")
    terminal.expect("└ ✓ ok")


def test_a_workers_request_outlasts_the_models_turn(rig):
    def answer_once_asked(_):
        terminal.expect("Allow once")
        return says("Done.")

    scripts = {"MINE": [calls("bash", command="touch ran"), report("ran")]}
    escalate = {"autonomy": "auto-edit", "workers": {"onPermission": "escalate"}}
    server = serve_dispatcher(rig, [answer_once_asked], scripts, **escalate)
    terminal = Tmux(rig)
    terminal.send("Hello.")
    wait_for(lambda: server.requests)
    terminal.send("/run coder MINE")
    wait_for(lambda: rig.receipts)
    terminal.press("Enter")
    terminal.expect("└ ✓ ok")
    assert (rig.project / "ran").exists()


async def test_a_worker_started_for_a_dispatch_that_is_refused_ends_with_the_turn(rig):
    serve_dispatcher(rig, [calls("dispatch", task="X", agent="nobody")])
    async with rig.open() as session:
        await session.run("Go.")
        await asyncio.to_thread(wait_for, lambda: not worker_processes(rig))


def test_requests_of_two_workers_are_put_in_turn_and_escape_denies(rig):
    scripts = {"ONE": makes("one.txt"), "TWO": makes("two.txt")}
    serve_dispatcher(rig, [], scripts, autonomy="suggest", workers={"onPermission": "escalate"})
    terminal = Tmux(rig, columns=120)
    terminal.send("/run coder ONE")
    terminal.send("/run coder TWO")
    wait_for(lambda: len(asked_by_workers(rig.servers[0])) == 2)
    (first,) = set(re.findall(r"\w+\.txt", terminal.expect("call by the worker coder")))
    terminal.press("Escape")
    (second,) = {"one.txt", "two.txt"} - {first}
    terminal.expect(second)
    terminal.expect("Allow once")
    terminal.press("Enter")
    terminal.expect("└ ✓ ok")
    assert [path.name for path in rig.project.iterdir()] == [second]


async def test_a_batch_in_the_queue_is_cancelled_or_said_to_have_failed(rig):
    def cancel(request):
        assignment = request.results[-1].split("assignments ")[1][:8]
        return calls("steer", run_id=assignment, action="cancel")

    def wait(request):
        return calls("monitor", mode="wait", id=batch_in(request))

    main = [calls("dispatch", task="X", detach=True), cancel, wait, says("Done.")]
    serve_dispatcher(rig, main)
    async with Reservation(Paths.from_environment(), Settings(), "user", 4).held():
        await rig.run()
        assert "it was cancelled" in results(rig)[-1]
        serve_dispatcher(
            rig, [calls("dispatch", task="X", detach=True)], fleet={"queueTimeoutMs": 200}
        )
        async with rig.open() as session:
            await session.run("Go.")
            (batch,) = session.services.plugin(LazyDispatcher)().batches.values()
            await batch.task
    assert "did not come free" in rig.notices
    assert count_failures(batch.record) == 1


async def test_the_models_wait_is_sent_to_the_background_too(rig):
    wait = lambda request: calls("monitor", mode="wait", id=batch_in(request))  # noqa: E731
    serve_dispatcher(
        rig, [calls("dispatch", task="SLOW", detach=True), wait], {"SLOW": [stream(999)]}
    )
    async with rig.open() as session:
        turn, dispatcher = (
            asyncio.create_task(session.run("Go.")),
            session.services.plugin(LazyDispatcher)(),
        )
        while not dispatcher.detach():
            await asyncio.sleep(0.05)
        await turn
    assert "is not complete" in results(rig)[-1]


async def test_a_new_session_finds_the_models_batches_and_not_the_users(rig):
    serve_dispatcher(rig, [calls("dispatch", task="X")], {"X": [report()]})
    await rig.run()
    rig.quire("run", "--agent", "coder", "X")
    own, users = (receipt["worker"]["commission"] for receipt in worker_receipts(rig))
    names = (own["assignment"], users["batch"])
    serve_dispatcher(
        rig, [calls("monitor"), *(calls("monitor", mode="collect", id=n) for n in names)]
    )
    await rig.run()
    listing, collected, refused = results(rig)[1:]
    assert re.findall(r"batch (\w+)", listing) == [own["batch"]]
    assert "total=1 failed=0" in collected
    assert "The user started" in refused


async def test_a_builder_that_fails_is_not_called_a_failed_review(rig):
    main = [calls("dispatch", task="X", review=True), calls("dispatch", task="X")]
    serve_dispatcher(rig, main, {"X": [refuses(400, "odd")]}, workers={"maxRetries": 0})
    await rig.run()
    assert "The builder did not succeed" in results(rig)[0]
    assert len(worker_receipts(rig)) == 2  # and a refused request does not rest its target


def test_a_failure_is_shared_with_its_reason_and_a_killed_run_is_named_on_resume(rig):
    scripts = {"BAD": [refuses(400, "too odd")], "SLOW": [stream(999)]}
    server = serve_dispatcher(rig, [], scripts, workers={"maxRetries": 0})
    terminal = Tmux(rig, columns=120)
    terminal.send("/run --share coder BAD")
    terminal.expect("Done.")
    assert "too odd" in told(server.last)
    terminal.send("/run coder SLOW")
    wait_for(lambda: asked_by_workers(server, "SLOW"))
    worker_processes(rig)[0].parent().kill()
    Tmux(rig, "--continue", columns=120).expect("had not ended")


@pytest.mark.parametrize("backend", ["off", "auto"])
def test_a_packaged_tool_that_runs_programs_needs_a_sandbox_in_a_candidate(rig, backend):
    if backend == "auto":
        need("bwrap")
    code = "import quire\n@quire.tool(kind='execute')\ndef solve(): 'Run the solver.'"
    info = "../site/labtools-1.dist-info"
    recipe = "---\ndescription: Solves.\ntools: [read, write, solve]\n---\nYou solve."
    rig.put({"../site/labtools.py": code, "../home/config/agents/solver.md": recipe})
    rig.put({f"{info}/entry_points.txt": "[quire.tools]\nsolve = labtools:solve\n"})
    rig.put({f"{info}/METADATA": "Name: labtools\nVersion: 1\n"})
    main = [calls("dispatch", task="MAKE", agent="solver", mode="compete")]
    scripts = {CHOOSE: wins(1), "MAKE": [says("Made.")]}
    server = serve_dispatcher(rig, main, scripts, sandbox={"backend": backend})
    rig.quire("run", "Go.", env=os.environ | {"PYTHONPATH": str(rig.root / "site")})
    tools = tools_of(asked_by_workers(server, "MAKE")[0])
    assert tools == ["read", "write", *(["solve"] if backend == "auto" else [])]
