"""Workers on a node that shares no files with their orchestrator, and cannot reach its model."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support.lab import open_lab
from support.laptop import apart, ssh_node, work_from_laptop
from support.rig import need, processes, wait_for
from support.server import calls, refuses, says
from support.workers import (
    asked_by_workers,
    makes,
    report,
    settlements,
    told,
    verdict,
    worker_receipts,
)

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ssh")]

CODER = ("run", "--agent", "coder", "--node", "far")
CHECKED = {"Makefile": "test:\n\tgrep -q new a.txt\n", "a.txt": "old\n", "b.txt": "old\n"}
FIX = [
    calls("bash", command="echo new > a.txt; head -c 2000000 /dev/zero > made.npy"),
    calls("verify", check="test"),
]
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True) as hosts:
        yield hosts


@pytest.fixture
def workdir(rig, lab):
    with apart(rig, lab) as folder:
        yield folder


@pytest.fixture
def serve(rig, lab, workdir):
    def start(scripts, main=(), node=(), **settings):
        nodes = [ssh_node(workdir, **dict(node))]
        return work_from_laptop(rig, lab, nodes, main, scripts, **settings)

    return start


def on_node(workdir, name):
    return [path for path in workdir.glob(f"projects/*/*/*/{name}") if path.is_file()]


def test_work_that_was_checked_and_reviewed_there_earns_its_trailers_and_is_undone(rig, serve):
    need("make")
    rig.commit(CHECKED)
    rig.put({"input.h5": "data that a tree has by its size and time\n"})

    def answer(request):
        return report(re.search(r"/\S+/projects/\S+/a\.txt", told(request))[0])

    task = f"FIX {rig.project}/a.txt"
    main = [calls("dispatch", task=task, node="far", review={"node": "far"})]
    scripts = {
        "Review the project": [calls("git", op="diff"), verdict(True)],
        "FIX": [*FIX, answer],
    }
    server = serve(scripts, main)
    rig.quire("run", "Fix it.")
    assert "Merged from far: a.txt, made.npy" in (said := server.last.results[0]), said
    assert f'"{rig.project}/a.txt"' in worker_receipts(rig)[0]["output"]
    assert "+new" in asked_by_workers(server, "Review")[-1].results[0]
    assert [end["quality"] for end in settlements(rig)] == ["pass", "unmeasured"]
    assert rig.receipts[0]["verification"] == "validation_evidence"
    rig.git("add", "-A")
    committed = rig.quire("commit", "-m", "Fix").stdout
    for role in ("Assisted-by", "Tested-by", "Reviewed-by"):
        assert f"{role}: Quire" in rig.git("log", "-1"), committed
    rig.quire("receipt", "verify", "--commit", "HEAD")
    rig.quire("undo")
    assert rig.text("a.txt") == "old\n"


def test_a_workers_deletion_comes_back_and_a_purge_does_not(rig, serve, workdir):
    def purges(_):
        on_node(workdir, "b.txt")[0].unlink()
        return report("c.txt")

    rig.commit({"a.txt": "1", "b.txt": "2"})
    serve({"MOVE": [calls("bash", command="mv a.txt c.txt"), purges]}, autoCheck=False)
    assert "and so kept: b.txt" in rig.quire(*CODER, "MOVE", expect=1).stderr
    assert sorted(path.name for path in rig.project.glob("*.txt")) == ["b.txt", "c.txt"]


def test_an_edit_made_here_meanwhile_voids_the_check_or_conflicts(rig, serve):
    need("make")
    rig.commit(CHECKED)

    def edits(name):
        return lambda _: rig.put({name: "mine\n"}) or report("a.txt")

    theirs = calls("bash", command="echo theirs > a.txt")
    serve({"FIX": [*FIX, edits("b.txt")], "CLASH": [theirs, edits("a.txt")]})
    assert "do not count here, as they saw other files: b.txt" in rig.quire(*CODER, "FIX").stderr
    assert worker_receipts(rig)[0]["verification"] == "unvalidated_mutation"
    rig.git("add", "-A")
    committed = rig.quire("commit", "-m", "Fix").stdout
    assert "Assisted-by: Quire" in rig.git("log", "-1")
    assert "No Tested-by" in committed
    assert "merge_conflict" in (said := rig.quire(*CODER, "CLASH", expect=1).stderr)
    assert "a.txt.from-far" in said
    assert (rig.text("a.txt"), rig.text("a.txt.from-far")) == ("mine\n", "theirs\n")


def test_the_users_rules_and_guidance_travel_and_no_secret_does(rig, serve, workdir):
    key, header = "sk-kept-on-the-laptop-123", "header-kept-on-the-laptop"
    os.environ["LAB_KEY"] = key
    rig.commit({".gitignore": ".quire\nAGENTS.md\nmine.cfg\n", "data/x": "x\n", "plot.png": PNG})
    hook = {"id": "h", "on": "turn_start", "kind": "command"}
    rig.put(
        {
            "AGENTS.md": "IGNORED_HANDBOOK",
            "mine.cfg": "mine\n",
            ".quire/hooks.yaml": json.dumps([hook | {"argv": ["echo", "TRUSTED_HOOK"]}]),
            "../home/config/AGENTS.md": f"OWN_HANDBOOK {key}",
            "../home/config/say.sh": "echo OWN_SCRIPT",
            "../home/config/hooks.yaml": json.dumps(
                [hook | {"id": "own", "argv": ["sh", f"{rig.home}/config/say.sh"]}]
            ),
            "../home/config/skills/units/SKILL.md": "---\ndescription: SI\n---\nSKILL_BODY",
            "../home/config/safety.yaml": json.dumps(
                {"readOnlyPaths": [f"{rig.project}/data"], "deny": ["date"]}
            ),
        }
    )
    script = [
        calls("write", path="data/y", content="y\n"),
        calls("bash", command="date"),
        calls("context", scope="skills", query="units"),
        calls("bash", command="seq 90000"),
        calls("read", path="plot.png"),
        calls("write", path="mine.cfg", content="theirs\n"),
        report(),
    ]
    auth = {"apiKeyEnvVar": "LAB_KEY", "headers": {"X-Lab": header}}
    entry = f"bash -c 'exec {rig.entry} < <(exec tee -a input 2>&-)'"
    target = {"auth": auth, "capabilities": {"vision": True}}
    server = serve({"LOOK": script}, node={"entry": entry}, target=target)
    rig.quire("trust")
    assert "never sent: mine.cfg" in rig.quire(*CODER, "LOOK").stderr
    seen = json.dumps(server.last.messages)
    for words in ("IGNORED_HANDBOOK", "OWN_HANDBOOK", "TRUSTED_HOOK", "OWN_SCRIPT", "SKILL_BODY"):
        assert words in seen
    assert "data:image/png;base64,iVBOR" in seen
    assert [text[:6] for text in server.last.results[:2]] == ["Denied"] * 2
    assert rig.text("mine.cfg") == "mine\n"
    assert key in str(server.last.headers)
    sent = (workdir / "input").read_text()
    assert "LOOK" in sent
    assert "OWN_HANDBOOK [key hidden]" in seen
    assert not any(secret in sent for secret in (key, header, server.url))
    (saved,) = set(re.findall(r"/[\w/.-]+/blobs/\w+\.txt", rig.ledger.read_text()))
    assert Path(saved).is_relative_to(rig.home)
    assert "\n45000\n" in Path(saved).read_text()
    assert not [*workdir.glob("home/state/runs/*"), *on_node(workdir, "AGENTS.md")]


def test_plans_citations_and_candidates_come_back(rig, serve):
    rig.commit({"a.txt": "one\n"})
    cited = {"findings": [{"claim": "It is one.", "path": "a.txt", "line": 1}]}
    judged = {"winner": 1, "checks": [{"name": "read", "passed": True, "evidence": "fine"}]}
    main = [
        calls("dispatch", agent="architect", task="PLAN", node="far"),
        calls("dispatch", agent="scout", task="SURVEY", node="far"),
        calls("dispatch", task="RACE", node="far", mode="compete"),
    ]
    scripts = {
        "Candidate 1": [says(json.dumps(judged))],
        "PLAN": [calls("artifact", kind="plan", content="STEP_ONE\n")],
        "SURVEY": [
            calls("read", path=".quire/artifacts/PLAN.md"),
            calls("grep", pattern="one", path="a.txt"),
            says(json.dumps(cited)),
        ],
        "RACE": makes("won.txt"),
    }
    server = serve(scripts, main)
    rig.quire("run", "Go.")
    assert {end["outcome"] for end in settlements(rig)} == {"succeeded"}, server.last.results
    assert "STEP_ONE" in asked_by_workers(server, "SURVEY")[-1].results[0]
    assert settlements(rig)[1]["quality"] == "pass"
    assert rig.text("won.txt") == "made\n"


def test_the_work_of_a_failed_or_killed_run_is_kept_until_it_is_fetched(rig, serve, workdir):
    rig.commit({"a.txt": "one\n"})
    half = calls("write", path="half.txt", content="the half that was done\n")
    hang = calls("bash", command="touch killed.txt; sleep 999")
    serve({"FAIL": [half, refuses(401, "no")], "HANG": [hang]})
    said = rig.quire(*CODER, "FAIL", expect=1).stderr
    assert "answered 401" in said
    failed = re.search(r"quire fleet fetch (\w+)", said)[1]
    assert worker_receipts(rig)[0]["tree"]["changed"] == []
    with rig.start(*CODER, "HANG") as process:
        wait_for(lambda: on_node(workdir, "killed.txt"))
        assert "HANG" not in rig.quire("fleet", "fetch").stdout
        process.kill()
    assert not (rig.project / "half.txt").exists()
    _, _, killed = rig.quire("fleet", "fetch").stdout.splitlines()
    rig.quire("fleet", "fetch", killed.split()[0], "--discard")
    assert "half.txt" in rig.quire("fleet", "fetch", failed[:6].upper()).stdout
    rig.quire("fleet", "fetch", failed, expect=2)
    rig.quire("undo")
    assert sorted(path.name for path in rig.project.glob("*.txt")) == ["a.txt"]
    rig.quire("redo")
    rig.git("add", "-A")
    rig.quire("commit", "-m", "Half")
    assert "Assisted-by: Quire" in rig.git("log", "-1")


def test_a_laptop_that_sleeps_goes_on_from_the_work_that_was_done(rig, lab, serve, workdir):
    rig.commit({"a.txt": "one\n"})
    first = [calls("bash", command="echo hours > done.txt; sleep 999")]
    scripts = {"cut short": [calls("read", path="done.txt"), report("done.txt")], "WORK": first}
    server = serve(scripts, fleet={"silenceMs": 8_000})
    with rig.start(*CODER, "WORK") as process:
        wait_for(lambda: on_node(workdir, "done.txt"))
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: not any(Path(p.info["cwd"]).is_relative_to(workdir) for p in processes()))
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0, process.stderr.read()
    assert [end["outcome"] for end in settlements(rig)] == ["preempted", "succeeded"]
    assert "hours" in server.last.results[0]
    assert rig.text("done.txt") == "hours\n"
    assert rig.quire("fleet", "fetch").stdout == "No work is kept.\n"


def test_finished_work_is_kept_while_it_cannot_be_fetched(rig, serve, workdir):
    rig.commit({"a.txt": "one\n"})
    entry = f"sh -c '{rig.entry}; mv projects away; exit 0'"
    serve({"WORK": makes("done.txt")}, node={"entry": entry})
    said = rig.quire(*CODER, "WORK", expect=1).stderr
    assert "not_fetched" in said
    run = re.search(r"quire fleet fetch (\w+)", said)[1]
    assert "has not come back" in rig.quire("fleet", "fetch", run, expect=1).stderr
    (workdir / "away").rename(workdir / "projects")
    rig.quire("fleet", "fetch", run)
    assert rig.text("done.txt") == "made\n"


def test_a_contracts_write_boundary_holds_for_what_was_merged(rig, serve):
    step = {"id": "edit", "agent": "coder", "scope": "workspace", "writes": ["src/"]}
    header = {
        "version": 4,
        "name": "f",
        "maxWorkers": 1,
        "onFailure": "stop",
        "steps": [step | {"dependencies": []}],
    }
    rig.commit({".quire/fleets/f.md": f"---\n{json.dumps(header)}\n---\nBOUND\n"})
    both = calls("bash", command="mkdir src; echo 1 > src/in.txt; echo 2 > out.txt")
    serve({"BOUND": [both, report("src/in.txt")]}, workers={"default": {"node": "far"}})
    done = rig.quire("fleet", "run", "f", expect=1)
    assert "rolled back out.txt" in done.stdout + done.stderr
    assert (rig.text("src/in.txt"), (rig.project / "out.txt").exists()) == ("1\n", False)
    rig.quire("undo")
    assert not (rig.project / "src").exists()


def test_a_report_that_has_become_a_link_brings_no_hidden_file(rig, serve, workdir):
    (hidden := workdir / "servers/key").parent.mkdir(parents=True)
    hidden.write_text("hidden\n")
    names = [f".quire/artifacts/{name}.md" for name in ("plain", "linked")]
    rig.commit({"link.sh": f"cat {hidden}; ln -sfv {hidden} {names[1]}"})
    script = [calls("write", path=name, content="notes\n") for name in names]
    script += calls("bash", command="sh link.sh"), report()
    server = serve({"NOTE": script})
    rig.quire(*CODER, "--autonomy", "full-auto", "NOTE")
    said = server.last.results[-1]
    assert "->" in said
    assert "hidden" not in said.splitlines()
    assert rig.text(names[0]) == "notes\n"
    assert not (rig.project / names[1]).exists()
