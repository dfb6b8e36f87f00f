"""Evidence bundles and their findings."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.rig import forge, json_lines, need
from support.server import calls, refuses, says

from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

MAKEFILE = "all:\n\ttest -e ok\ntest:\n\tfalse\n"
WRITE = calls("write", path="ok", content="x")


def built(rig, *words, expect=0):
    return json.loads(rig.quire("evidence", "build", "--json", *words, expect=expect).stdout)


def warned(bundle):
    return {each["tag"] for each in bundle["findings"] if each["severity"] == "warn"}


def test_a_bundle_has_all_its_files_and_no_secret(rig):
    os.environ["DEPLOY_TOKEN"] = "made-up-0815"
    rig.put({"a.txt": "alpha made-up-0815\n"})
    rig.serve(calls("read", path="a.txt"), says("It says made-up-0815."))
    rig.quire("run", "Read it.")
    bundle, run = built(rig), rig.receipts[0]["runId"]
    files = {path.name: path.read_text() for path in Path(bundle["folder"]).iterdir()}
    assert bundle["folder"] == str(rig.home / f"data/evidence/run-{run}")
    assert sorted(files) == bundle["overview"]["files"]
    assert len(files) == 11
    assert not [name for name, text in files.items() if "made-up" in text]
    assert "alpha [key hidden]" in files["trace.raw.jsonl"]
    assert "Read it." in files["transcript.md"]
    assert [e["label"] for e in json_lines(files["tool-events.jsonl"])] == ["a.txt"]
    assert [e["decision"] for e in json_lines(files["audit-linked.jsonl"])] == ["allow"]
    assert bundle["overview"]["tags"] == ["audit-linked", "session-linked"]
    assert [*bundle["overview"]["totals"].values()] == [1, 1, 220, None, False]
    (rig.root / "copy.json").write_text(
        json.dumps(json.loads(files["receipt.json"])["receipts"][0])
    )
    rig.quire("receipt", "verify", rig.root / "copy.json")
    assert json.loads(rig.quire("evidence", "inspect", run[:5], "--json").stdout) == bundle


@pytest.mark.parametrize(
    ("script", "tags"),
    [
        ([refuses(401, "no")], "auth-failure"),
        ([refuses(502, "busy")] * 4, "provider-transient"),
        ([refuses(404, "no such route")], "wrong-runtime"),
        ([refuses(400, "odd")], "unknown"),
        ([refuses(400, "maximum context length is 100 tokens")] * 20, "context-overflow"),
        ([calls("ls") for _ in range(4)], "tool-loop"),
        ([WRITE], "no-validation"),
        ([WRITE, calls("verify", check="build")], "proxy-validation"),
        ([calls("verify", check="build")], "build-failure"),
        ([calls("bash", command="make test")], "test-failure"),
        ([calls("bash", command="no-such-program")], "missing-dependency"),
        ([calls("bash", command="sleep 999", timeout_ms=50)], "timeout"),
        ([calls("bash", command="true", cwd="gone")], "cwd-missing"),
        (
            [calls("bash", command="git reset --hard", unsandboxed=True)],
            "blocked-tool destructive-cleanup",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_each_kind_of_trouble_has_its_tag(rig, script, tags):
    need("make")
    rig.put({"Makefile": MAKEFILE})
    rig.serve(*script, says("Done."), autoCheck=False)
    await rig.run()
    assert warned(built(rig)) == set(tags.split())


async def test_protections_and_commands_with_no_sandbox_are_found(rig):
    rig.put({"kept": "x"})
    rig.configure(sandbox={"backend": "off"})
    model = ScriptedModel(
        call("write", path="kept", content="y"), call("bash", command="true"), say("Ok.")
    )
    async with rig.open(model) as session:
        session.protect("kept")
        await session.run("Go.")
    assert warned(built(rig)) == {"blocked-tool", "protected-artifact", "escalation"}


async def test_a_bad_receipt_still_yields_a_bundle(rig):
    async with rig.open(ScriptedModel(say("One."), say("Two."), say("Three."))) as session:
        runs = [(await session.run(text)).run_id for text in ("FIRST", "SECOND", "THIRD")]
    forge(rig.receipt_file(runs[0]), b"FIRST", b"OTHER")
    bundle = built(rig, "--session", session.id, expect=1)
    assert [*bundle["overview"]["statuses"].values()] == ["unknown", "completed", "completed"]
    assert [f["runId"] for f in bundle["findings"] if f["tag"] == "receipt-integrity"] == runs[:1]
    transcript = Path(built(rig, "--run", runs[1])["folder"], "transcript.md").read_text()
    assert "SECOND" in transcript
    assert "THIRD" not in transcript

    Path(bundle["folder"], "overview.json").write_text("{")
    listing = rig.quire("evidence", "list")
    assert f"session-{session.id} is damaged" in listing.stderr
    assert f"run-{runs[1]}" in listing.stdout


async def test_what_is_missing_or_changed_is_said(rig):
    await rig.use("ls")
    rig.ledger.write_text(rig.ledger.read_text().replace("Done.", "Gone."))
    assert warned(built(rig, expect=1)) == {"receipt-integrity", "best-effort-link"}
    shutil.rmtree(rig.home / "state/sessions")
    shutil.rmtree(rig.home / "state/audit")
    assert warned(built(rig)) == {"session-missing", "audit-missing"}


async def test_a_forks_bundle_has_the_runs_that_it_copied(rig):
    async with rig.open(ScriptedModel(say("One."))) as session:
        run, fork = (await session.run("Go.")).run_id, session.fork()
    assert built(rig, "--session", fork)["overview"]["statuses"] == {run: "completed"}


@pytest.mark.parametrize(
    ("old", "new", "fields"),
    [
        (b'"outcome":"completed"', b'"outcome":"failed"', "`outcome`"),
        (b'"requests":2', b'"requests":"two","extra":1', "`requests`, `extra`"),
        (b'"count":1', b'"count":7', "`tools[0].count`"),
        (b'"ledger":{"path":"', b'"ledger":{"path":"gone/', None),
        (b'"predicate":{', b'"predicate":[', None),
        (None, None, "`output`, `ledger.sha256`"),
    ],
)
async def test_a_failed_build_names_the_fields_that_diverged(rig, old, new, fields):
    await rig.use("ls")
    if old:
        forge(rig.receipt_file(rig.receipts[0]["runId"]), old, new)
    else:
        rig.ledger.write_text(rig.ledger.read_text().replace("Done.", "Gone."))
    said = built(rig, expect=1)["findings"][0]["message"]
    assert said.partition(" differ in ")[2] == (f"{fields}." if fields else "")
