"""Other agents as workers, and finding them. The other agent here is `quire acp`."""

import json
import os
from pathlib import Path

import pytest
from support.editor import COMMAND
from support.rig import wait_for
from support.server import calls, says, stream
from support.tmux import Tmux
from support.workers import settlements, worker_receipts

from quire.core.effects import Calls, Reads, Runs, Unknown, Writes
from quire.extensions import interop, resources
from quire.worker.acp_client import AcpToolCall

pytestmark = pytest.mark.system

WRITE = calls("write", path="made.txt", content="made\n")


def delegating(rig, theirs, ours=(), agent=(), **settings):
    """The other agent has a home and a server of its own, and there it may do anything."""
    other = rig.serve(*theirs, autonomy="full-auto")
    rig.put({"../other/config/settings.yaml": rig.settings_file.read_text()})
    own = {"id": "Peer", "command": COMMAND[0], "args": COMMAND[1:]}
    own["env"] = {"QUIRE_HOME": str(rig.root / "other")}
    return other, rig.serve(*ours, delegation={"agents": [own | dict(agent)]}, **settings)


def test_a_delegate_works_under_our_policy_with_a_receipt_and_undo(rig):
    rig.commit({"AGENTS.md": "HANDBOOK"})
    other, _ = delegating(rig, [WRITE, calls("bash", command="touch ran"), says("All done.")])
    assert rig.quire("run", "--agent", "peer", "Make it.").stdout.startswith("All done.")
    assert (rig.text("made.txt"), (rig.project / "ran").exists()) == ("made\n", False)
    assert other.requests[0].messages[1]["content"].endswith("\nMake it.")
    (receipt,) = rig.receipts
    assert settlements(rig)[0]["outcome"] == "succeeded"
    assert "made.txt" in json.dumps(receipt)
    assert [(e["message"]["toolName"], e["outcome"]) for e in rig.entries("toolResult")] == [
        ("edit", "ok"),
        ("execute", "blocked"),
    ]
    rig.quire("receipt", "verify", receipt["runId"])
    rig.quire("undo")
    assert not (rig.project / "made.txt").exists()
    assert "peer " in rig.quire("agents").stdout


@pytest.mark.parametrize(
    ("governance", "autonomy", "is_made"),
    [
        ("clio-policy", "read-only", False),
        ("deny-all", "full-auto", False),
        ("agent-managed", "suggest", True),
    ],
)
def test_governance(rig, governance, autonomy, is_made):
    delegating(rig, [WRITE, says("Ok.")], agent={"toolGovernance": governance}, autonomy=autonomy)
    rig.quire("run", "--agent", "peer", "Go.")
    assert (rig.project / "made.txt").exists() == is_made


@pytest.mark.parametrize(
    "hook",
    [
        "on: before_tool, tools: [write], effect: {kind: block_tool, reason: No}",
        "on: turn_start, effect: {kind: protect_path, path: made.txt}",
    ],
)
def test_hooks_hold_a_delegate(rig, hook):
    delegating(rig, [WRITE, says("Ok.")], autonomy="full-auto")
    rig.put({"../home/config/hooks.yaml": f"- {{id: h, kind: effect, {hook}}}"})
    rig.quire("run", "--agent", "peer", "Go.")
    assert not (rig.project / "made.txt").exists()


@pytest.mark.parametrize(
    ("fields", "effects"),
    [
        ({"kind": "read", "raw_input": {"filepath": ".env"}}, [Reads("/p/.env")]),
        ({"kind": "read", "title": "Read it"}, [Unknown()]),
        (
            {"kind": "move", "locations": [{"path": "a"}, {"path": "/b"}]},
            [Writes("/p/a"), Writes("/b")],
        ),
        ({"kind": "execute", "raw_input": {"command": ["rm", "a b"]}}, [Runs("rm 'a b'", "/p")]),
        ({"kind": "fetch"}, [Calls("peer/fetch")]),
    ],
)
def test_what_another_agents_call_is_taken_to_do(fields, effects):
    (call := AcpToolCall("1")).fields = fields
    assert list(call.effects("peer", Path("/p"))) == effects


def test_the_model_dispatches_to_a_delegate_only_with_leave(rig):
    ours = [calls("dispatch", task="Make it.", agent="peer"), says("Done.")]
    _, server = delegating(rig, [WRITE, says("THEIRS")], ours * 2)
    rig.quire("run", "Go.")
    assert "needs approval" in server.last.results[0]
    rig.quire("run", "--autonomy", "full-auto", "Go.")
    assert "THEIRS" in server.last.results[0]
    assert len(worker_receipts(rig)) == 1


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"persona": "Be terse."}, "another program"),
        ({"mode": "compete"}, "another program"),
        ({"model": "x"}, "another program"),
    ],
)
def test_what_cannot_be_enforced_is_refused(rig, more, why):
    ours = [calls("dispatch", task="Go.", agent="peer", options=more), says("Done.")]
    _, server = delegating(rig, [], ours, autonomy="full-auto")
    rig.quire("run", "Go.")
    assert why in server.last.results[0]


async def test_a_session_that_is_held_to_some_folders_has_no_delegate(rig):
    ours = [calls("dispatch", task="Go.", agent="peer"), says("Done.")]
    other, server = delegating(rig, [WRITE], ours)
    await rig.run(write_roots=["src"])
    assert "cannot be held" in server.last.results[0]
    assert not other.requests


@pytest.mark.parametrize(
    ("agent", "why"),
    [
        ({"command": "no-such-agent"}, "could not be started"),
        ({"command": "sh", "args": ["-c", "echo log in first >&2; exit 1"]}, "log in first"),
        ({"command": "sleep", "args": ["999"], "connectTimeoutMs": 200}, "connectTimeoutMs"),
        ({"turnTimeoutMs": 500}, "turnTimeoutMs"),
        ({"stallTimeoutMs": 500}, "stallTimeoutMs"),
    ],
)
def test_a_broken_or_slow_delegate_fails_with_a_reason_and_a_receipt(rig, agent, why):
    delegating(rig, [stream(999)], agent=agent)
    assert why in rig.quire("run", "--agent", "peer", "Go.", expect=1).stderr
    assert [each["outcome"] for each in settlements(rig)] == ["failed"]
    assert not rig.sleepers()


def test_stopping_quire_stops_the_delegates_commands(rig):
    delegating(rig, [calls("bash", command="sleep 999")], autonomy="full-auto")
    with rig.start("run", "--agent", "peer", "Go.") as process:
        wait_for(rig.sleepers)
        process.terminate()
    wait_for(lambda: not rig.sleepers())
    assert settlements(rig)[0]["outcome"] == "canceled"


def test_delegate_in_the_terminal_asks_the_user(rig):
    rig.put({"AGENTS.md": "HANDBOOK"})
    script = [calls("bash", command="touch ran"), says("THEIRS")]
    other, _ = delegating(rig, script, agent={"projectContext": "bounded"})
    terminal = Tmux(rig)
    terminal.send("/delegate nobody Go.")
    terminal.expect("Give one of peer")
    terminal.send("/delegate peer Go.")
    terminal.expect("call by the worker peer")
    terminal.send("1")
    terminal.expect("THEIRS")
    assert (rig.project / "ran").exists()
    assert "HANDBOOK" in other.last.messages[1]["content"]


@pytest.fixture
def opencode(rig, monkeypatch):
    def install(version):
        rig.put({"../bin/opencode": f"#!/bin/sh\necho {version}\n", "../user/.gemini/chat": "MINE"})
        (rig.root / "bin/opencode").chmod(0o755)

    monkeypatch.setenv("PATH", f"{rig.root / 'bin'}:{os.environ['PATH']}")
    rig.serve()
    install("1.0")
    return install


def test_without_a_terminal_agents_are_only_listed(rig, opencode):
    before = rig.settings_file.read_text()
    listed = " ".join(rig.quire("configure", "--interop").stdout.split())
    assert "opencode can be a delegate 1.0" in listed
    assert "gemini found" in listed
    assert (rig.settings_file.read_text(), (rig.home / "state").exists()) == (before, False)


def test_an_answer_holds_until_the_agent_changes(rig, opencode):
    terminal = Tmux(rig)
    terminal.send("/interop")
    terminal.expect("Let Quire delegate to opencode")
    terminal.press("Enter")
    wait_for((rig.home / "state/interop.json").exists)
    assert "declined" in rig.quire("configure", "--interop").stdout
    assert "opencode" not in rig.quire("agents").stdout
    opencode("2.0")
    terminal.send("/interop")
    terminal.expect("can be a delegate 2.0")
    terminal.expect("Let Quire delegate to opencode")
    terminal.press("Down", "Enter")
    wait_for(lambda: "opencode" in rig.quire("agents").stdout)
    assert [path.name for path in rig.root.glob("user/.gemini/*")] == ["chat"]


async def test_nothing_is_written_under_any_folder_of_another_agent(rig):
    pairs = [pair for kind in resources._OTHER_AGENTS_FOLDERS.values() for pair in kind]
    homes = [*(home for home, _ in pairs), *(known[1] for known in interop._KNOWN_AGENTS.values())]
    folders = {*(f"~/{name}" for name in homes), *(name for _, name in pairs)}
    for folder in folders:
        assert "noWritePaths" in await rig.use("write", path=f"{folder}/x", content="x"), folder
