"""The receipt of a run: what it says, how it is verified, and when a run is killed."""

import asyncio
import hashlib
import json
import os
import random
import shutil
import signal
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey
from support.folders import FIXTURES
from support.lab import open_lab
from support.rig import answering, forge, json_lines, need, predicate_in, wait_for
from support.server import calls, refuses, says, stream

from quire.receipts.archive import RunArchive
from quire.receipts.envelope import BadReceiptError, open_envelope
from quire.receipts.redaction import ReceiptRedactor
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say
from quire.workspace.git import head_commit

pytestmark = pytest.mark.system

MAKEFILE = "test:\n\tgrep -q good a.txt\n"


def one_run(rig, task="Say so.", **options):
    rig.serve(says("Ok."))
    rig.quire("run", task, **options)
    return rig.receipts[-1]["runId"]


def listed(rig):
    return json.loads(rig.quire("receipt", "list", "--json").stdout)["runs"]


def reviewer(rig):
    """Options for a command of another installation."""
    return {"env": os.environ | {"QUIRE_HOME": str(rig.root / "reviewer")}}


def test_a_receipt_tells_the_whole_run(rig):
    need("make", "bwrap")
    rig.commit({"Makefile": MAKEFILE, "a.txt": "bad\n"})
    before, head = rig.git("rev-parse", "HEAD^{tree}", "HEAD").split()
    rig.serve(
        calls("bash", command="make test"),
        calls("bash", command="echo good > a.txt"),
        calls("bash", command="git push --force", hosts=["example.org"]),
        calls("verify", check="test"),
        says("Mended."),
        target={"pricing": {"input": 1000, "output": 2000}},
    )
    done = rig.quire("run", "--autonomy", "full-auto", "--json", "Mend it.")
    rig.git("add", "a.txt")
    after, (receipt,) = rig.git("write-tree").strip(), rig.receipts

    assert json_lines(done.stdout)[-1]["runId"] == receipt["runId"]
    assert (receipt["task"], receipt["output"]) == ("Mend it.", "Mended.")
    assert (receipt["outcome"], receipt["verification"]) == ("completed", "validation_evidence")
    assert [*receipt["route"].values()] == ["lab", "openai-compat", "m", 32_768]
    assert (receipt["requests"], receipt["tokens"]["input"]) == (5, 500)
    assert receipt["costUsd"] == pytest.approx(0.6)
    counts = [[*tool.values()][:5] for tool in receipt["tools"]]
    assert counts == [["bash", 3, 1, 1, 1], ["verify", 1, 1, 0, 0]]
    assert receipt["safety"]["blocked"] == ["bash git push --force"]
    assert receipt["sandbox"] == {"network": False, "calls": {"bubblewrap": 3}, "outside": []}
    assert [*receipt["tree"].values()] == [head, before, after, ["a.txt"], 1, ["a.txt"], []]
    checks = [(c["check"], c["exitCode"], c["tree"]["before"]) for c in receipt["checks"]]
    assert checks == [("make test", 2, before), ("test", 0, after)]
    assert receipt["ledger"]["sha256"] == hashlib.sha256(rig.ledger.read_bytes()).hexdigest()
    assert "FAILED (exit 2): make test" in rig.quire("receipt", "show").stdout


async def test_the_tree_of_a_run_that_only_writes_is_the_whole_projects(rig):
    rig.commit({"other.txt": "kept\n"})
    await rig.use("write", path="new.txt", content="x\n")
    rig.git("add", "new.txt")
    tree = rig.receipts[0]["tree"]
    assert tree["before"] == rig.git("rev-parse", "HEAD^{tree}").strip()
    assert tree["after"] == rig.git("write-tree").strip()


async def test_each_turn_has_its_receipt_and_names_the_one_before(rig):
    model = ScriptedModel(call("bash", command="true", unsandboxed=True), say("A."), say("B."))
    async with rig.open(model, attended=True) as session:
        answering(session, allow=True)
        ids = [(await session.run(text)).run_id for text in ("One.", "Two.")]
    first, second = rig.receipts
    assert [first["runId"], second["runId"]] == ids
    assert (first["lineage"]["previousRunId"], second["lineage"]["previousRunId"]) == (None, ids[0])
    assert first["safety"]["approved"] == first["sandbox"]["outside"] == ["bash true"]
    assert (second["tools"], second["tree"]["before"], second["costUsd"]) == ([], None, None)
    rig.quire("receipt", "verify", ids[0])  # although the ledger has grown


async def test_a_check_in_the_background_has_its_tree(rig):
    need("make")
    rig.commit({"Makefile": MAKEFILE, "a.txt": "good\n"})
    job = call("bash", command="make test", background=True)
    await rig.play(job, call("jobs", action="wait", id="j1"))
    (check,) = rig.receipts[0]["checks"]
    tree = rig.git("rev-parse", "HEAD^{tree}").strip()
    assert (check["exitCode"], check["tree"]["before"], check["tree"]["after"]) == (0, tree, tree)


async def test_a_check_that_fails_after_its_turn_has_a_receipt_and_costs_the_trailer(rig):
    need("make")
    recipe = "test:\n\t@if [ -e late ]; then until [ -e go ]; do sleep 0.02; done; false; fi\n"
    rig.commit({"Makefile": recipe, ".gitignore": "go\nlate\n"})
    model = ScriptedModel(
        call("write", path="a.c", content="int a;\n"),
        call("bash", command="make test"),
        call("bash", command="touch late"),
        call("bash", command="make test", background=True),
        say("Done."),
    )
    async with rig.open(model) as session:
        await session.run("Add a.")
        rig.put({"go": ""})
        await asyncio.to_thread(wait_for, lambda: len(rig.receipts) == 2)
    turn, late = rig.receipts
    assert [[c["passed"] for c in run["checks"]] for run in (turn, late)] == [[True], [False]]
    assert late["lineage"]["previousRunId"] == turn["runId"]
    assert "Job ended after its turn" in late["task"]
    rig.quire("receipt", "verify", late["runId"])
    assert "No Tested-by" in rig.quire("commit", "-am", "Add a").stdout


def test_another_library_verifies_it(rig):
    path = rig.receipt_file(one_run(rig, "FIRST"))
    public = rig.quire("receipt", "key").stdout.strip()
    key = SSlibKey(public, "ed25519", "ed25519", {"public": public})
    envelope = Envelope.from_dict(json.loads(path.read_text()))
    assert list(envelope.verify([key], 1)) == [public]
    statement = json.loads(envelope.payload)
    assert envelope.payload_type == "application/vnd.in-toto+json"
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    assert statement["subject"][0]["digest"]["sha256"] == predicate_in(path)["ledger"]["sha256"]
    forge(path, b"FIRST", b"OTHER")
    with pytest.raises(VerificationError):
        Envelope.from_dict(json.loads(path.read_text())).verify([key], 1)


def test_verify_tells_a_change_from_an_untrusted_signer(rig):
    copy = shutil.copy(rig.receipt_file(one_run(rig, "FIRST")), rig.root / "sent.json")
    public = rig.quire("receipt", "key").stdout.strip()
    told = rig.quire("receipt", "verify", copy, expect=1, **reviewer(rig)).stdout
    assert f"signer {public} is not trusted" in told
    assert "changed" not in told

    (rig.root / "lab.pub").write_bytes(b"\xef\xbb\xbf" + public.upper().encode() + b"\r\n")
    rig.quire("receipt", "trust", rig.root / "lab.pub", "--name", "the lab", **reviewer(rig))
    assert "Signed by the lab" in rig.quire("receipt", "verify", copy, **reviewer(rig)).stdout
    rig.quire("receipt", "trust", "--remove", public, **reviewer(rig))
    rig.quire("receipt", "verify", copy, expect=1, **reviewer(rig))

    forge(copy, b"FIRST", b"OTHER")
    assert "has been changed" in rig.quire("receipt", "verify", copy, expect=1).stdout
    assert not rig.quire("receipt", "show", copy, expect=1).stdout


def test_a_changed_ledger_and_a_swapped_receipt_are_found(rig):
    first = one_run(rig, "FIRST")
    rig.ledger.write_text(rig.ledger.read_text().replace("FIRST", "OTHER"))
    verdict = json.loads(rig.quire("receipt", "verify", first[:6], "--json", expect=1).stdout)
    assert [point["aspect"] for point in verdict["points"] if not point["holds"]] == ["ledger"]
    shutil.copy(rig.receipt_file(one_run(rig)), rig.receipt_file(first))
    assert "has been replaced" in rig.quire("receipt", "verify", first, expect=1).stdout


def test_no_damage_to_an_envelope_goes_unnoticed():
    data = next((FIXTURES / "receipts-v1/state/receipts").iterdir()).read_bytes()
    sound, rng = open_envelope(data), random.Random(1)
    for _ in range(500):
        at = rng.randrange(len(data))
        try:
            found = open_envelope(data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + 1 :])
        except BadReceiptError:
            continue
        assert found.statement == sound.statement


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"payload": 1}'], ids=range(5)
)
def test_a_corrupt_receipt_is_named_and_hides_no_other(rig, content):
    bad, good = one_run(rig), one_run(rig)
    rig.receipt_file(bad).write_bytes(content)
    done = rig.quire("receipt", "list")
    assert f"{bad}.json is damaged" in done.stderr
    assert good in done.stdout
    assert bad not in done.stdout
    assert "is damaged" in rig.quire("receipt", "verify", bad, expect=1).stdout
    assert f"{bad}.json is damaged" in rig.quire("doctor", expect=1).stdout  # as no model is listed


def test_a_receipt_that_another_quire_seals_meanwhile_is_not_taken_for_a_damaged_one(rig):
    class Overtaken(RunArchive):
        def sealed_rows(self):
            rows = super().sealed_rows()
            one_run(rig, cwd=rig.root)
            return rows

    own = one_run(rig)
    assert Overtaken(Paths.from_environment()).newest(rig.project).stem == own


def test_the_newest_is_found_from_a_subfolder_and_is_not_passed_over_when_damaged(rig):
    _, newest = one_run(rig), one_run(rig)
    rig.put({"deep/file": ""})
    assert newest in rig.quire("receipt", "verify", cwd=rig.project / "deep").stdout
    rig.receipt_file(newest).write_text("{")
    assert f"{newest}.json is damaged" in rig.quire("receipt", "verify", expect=1).stdout


def test_the_index_is_rebuilt(rig):
    ids = [one_run(rig), one_run(rig)]
    rows, index = listed(rig), rig.home / "state/runs.jsonl"
    assert [row["runId"] for row in rows] == ids[::-1]
    index.write_bytes(b"\0\0" + index.read_bytes()[:-9])
    assert listed(rig) == rows
    index.unlink()
    assert listed(rig) == rows
    assert len(json_lines(index.read_text())) == 2


def test_runs_that_fail_or_are_cancelled_have_receipts(rig):
    server = rig.serve(refuses(401, "no"), stream(999))
    rig.quire("run", "Go.", expect=1)
    with rig.start("run", "Go.") as process:
        wait_for(lambda: server.requests[1:])
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert [each["outcome"] for each in rig.receipts] == ["failed", "cancelled"]
    assert "answered 401" in rig.receipts[0]["reason"]


def killed_in_a_command(rig, *then):
    rig.commit({"a.txt": "a\n"})
    rig.serve(calls("bash", command="sleep 600"), *then)
    with rig.start("run", "--autonomy", "full-auto", "Wait.") as process:
        wait_for(rig.sleepers)
        assert [row["outcome"] for row in listed(rig)] == ["running"]
        assert (
            "has not ended"
            in rig.quire("receipt", "show", listed(rig)[0]["runId"], expect=2).stderr
        )
        process.kill()


def test_a_killed_run_is_sealed_as_interrupted_only_once_it_is_dead(rig):
    killed_in_a_command(rig)
    assert [row["outcome"] for row in listed(rig)] == ["interrupted"]
    (receipt,) = rig.receipts
    assert (receipt["task"], receipt["tools"][0]["interrupted"]) == ("Wait.", 1)
    assert (receipt["tree"]["before"], receipt["tree"]["after"]) == (None, None)
    rig.quire("receipt", "verify", receipt["runId"])
    assert not list(rig.home.glob("state/running/*"))


def test_the_next_run_seals_a_killed_one_and_takes_none_of_its_work(rig):
    killed_in_a_command(rig, says("Back."))
    rig.quire("run", "--continue", "Again.")
    told = [(r["task"], r["outcome"], r["requests"], len(r["tools"])) for r in rig.receipts]
    assert told == [("Wait.", "interrupted", 1, 1), ("Again.", "completed", 1, 0)]


def test_a_run_of_another_machine_is_not_taken_for_dead(rig):
    killed_in_a_command(rig)
    (word,), link = rig.home.glob("state/running/*.json"), rig.ledger.with_name("writer")
    word.write_text(json.dumps(json.loads(word.read_text()) | {"writer": "node7:1"}))
    link.unlink()
    link.symlink_to("node7:1")
    assert [row["outcome"] for row in listed(rig)] == ["running"]
    link.unlink()
    assert [row["outcome"] for row in listed(rig)] == ["interrupted"]


def test_a_damaged_key_fails_no_run_and_loses_no_receipt(rig):
    first, key = one_run(rig), rig.home / "config/keys/signing.json"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    key.write_text("{")
    rig.serve(says("Ok."))
    assert f"has no receipt yet: {key} is damaged" in rig.quire("run", "Go.").stderr
    key.unlink()
    assert [row["outcome"] for row in listed(rig)] == ["completed"] * 2
    rig.quire("receipt", "verify", first)


def test_runs_that_start_together_make_one_key(rig):
    rig.serve(*[says("Ok.")] * 4)
    for process in [rig.start("run", "Go.") for _ in range(4)]:
        process.communicate()
    assert len({row["signers"][0] for row in listed(rig)}) == 1
    assert len(rig.receipts) == 4


async def test_a_job_cannot_read_a_key_that_is_made_after_it_began(rig):
    need("bwrap")
    key = rig.home / "config/keys/signing.json"
    waiting = (
        f"until [ -e go ]; do sleep 0.02; done; cat {key.parent.parent}/k?ys/* > seen; echo > over"
    )
    model = ScriptedModel(call("bash", command=waiting, background=True), say("Begun."))
    async with rig.open(model) as session:
        await session.run("Go.")
        assert key.exists()
        rig.put({"go": ""})
        wait_for((rig.project / "over").exists)
    assert rig.text("seen") == ""


def test_the_receipt_names_the_slurm_job(rig):
    with open_lab(slurm=True) as lab:
        job = [
            *lab.on(cwd=rig.project),
            "srun",
            "--job-name=probe",
            "sh",
            "-c",
            'echo $SLURM_JOB_ID; exec "$@"',
            "-",
        ]
        rig.serve(target={"url": "127.0.0.1:9"})
        number = rig.quire("run", "Go.", launcher=job, expect=1).stdout.strip()
    found = rig.receipts[0]["identity"]["job"]
    assert (found["scheduler"], found["id"]) == ("slurm", number)
    assert found["partition"]


def test_a_receipt_holds_no_credential(rig):
    secrets = {"LAB": "made-up-4711", "DEPLOY_TOKEN": "made-up-0815"}
    rig.serve(says("It is made-up-0815."), target={"auth": {"apiKeyEnvVar": "LAB"}})
    rig.quire("run", "Use made-up-4711.", env=os.environ | secrets)
    (receipt,) = rig.receipts
    assert (receipt["task"], receipt["output"]) == ("Use [hidden].", "It is [hidden].")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("DB_PASSWORD=hunter2 pytest", "DB_PASSWORD=[hidden] pytest"),
        ("AWS_SECRET_ACCESS_KEY='a b' make", "AWS_SECRET_ACCESS_KEY='[hidden]' make"),
        ("pytest --token abc -q", "pytest --token [hidden] -q"),
        ('{"api_key": "abc"}', '{"api_key": "[hidden]"}'),
        ("DB_PASS=a MYSQL_PWD=b HF_KEY=c", "DB_PASS=[hidden] MYSQL_PWD=[hidden] HF_KEY=[hidden]"),
        ('PASSWORD = "hunter2"', 'PASSWORD = "[hidden]"'),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: Basic [hidden]"),
        ("password: hunter2", "password: [hidden]"),
        ("-H 'Authorization: Bearer abcdefghijkl'", "-H 'Authorization: Bearer [hidden]'"),
        ("https://me:pw@example.org/a", "https://[hidden]@example.org/a"),
        (f"use ghp_{'x' * 30}.", "use [hidden]."),
        (
            f"BEGIN PRIVATE KEY-----\n{'A' * 64}\n-----END",
            "BEGIN PRIVATE KEY-----\n[hidden]\n-----END",
        ),
        *((text, text) for text in ("max_tokens=5", "the token: a word", "task-0123456789abcdef")),
    ],
)
def test_what_has_the_shape_of_a_credential_is_struck(rig, text, left):
    assert ReceiptRedactor(())(text) == left


@given(st.text(), st.text(), st.integers(0, 40))
def test_no_cut_leaves_the_start_of_a_key(before, after, most):
    assert "made-" not in ReceiptRedactor({"made-up-key"})(f"{before} made-up-key {after}", most)


def test_the_checked_out_commit_is_read_wherever_git_keeps_it(rig):
    assert head_commit(rig.project) is None
    rig.commit({"a": ""})
    rig.git("worktree", "add", rig.root / "linked")
    head = rig.git("rev-parse", "HEAD").strip()
    for change in (["status"], ["pack-refs", "--all"], ["checkout", "--detach"]):
        rig.git(*change)
        assert head_commit(rig.project) == head_commit(rig.root / "linked") == head
    rig.git("checkout", "--orphan", "unborn")
    assert head_commit(rig.project) is None


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["verify", "nothing"], "--commit` takes a commit"),
        (["show"], "No run here"),
        (["trust", "abc"], "64 hex digits"),
        (["trust", "--remove", "a" * 64], "is not trusted"),
        (["verify", "x", "--commit", "HEAD"], "only one"),
        (["verify", "--commit", "HEAD"], "git repository"),
    ],
)
def test_a_slip_is_explained(rig, words, told):
    assert told in rig.quire("receipt", *words, expect=2).stderr


def test_what_version_1_stored_is_read(rig):
    shutil.copytree(FIXTURES / "receipts-v1", rig.home, dirs_exist_ok=True)
    (run,), (commit,) = (
        rig.home.glob("state/receipts/*.json"),
        rig.home.glob("state/commits/*.json"),
    )
    assert "Mend a.txt." in rig.quire("receipt", "show", run.stem).stdout
    assert "Tested-by" in rig.quire("receipt", "show", commit).stdout
    assert run.stem in rig.quire("receipt", "list", "--all").stdout
    assert "audit-linked" in rig.quire("evidence", "inspect", run.stem).stdout
    assert rig.quire("receipt", "key").stdout.strip() == open_envelope(run.read_bytes()).signers[0]
    run.unlink()
    word = rig.home / "state/running" / run.name
    rig.put({word: (FIXTURES / "receipts-v1/state/running" / run.name).read_bytes()})
    assert "completed" in rig.quire("receipt", "show", run.stem).stdout
