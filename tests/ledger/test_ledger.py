"""The ledger: its format, its branches, its lock, and what survives a crash."""

import errno
import fcntl
import json
import os
import random
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import FIXTURES
from support.rig import assert_paired, wait_for
from support.server import calls, says

from quire import UsageError, events
from quire.context.recall import recall
from quire.context.working_set import WorkingSet
from quire.core.messages import UserMessage
from quire.ledger.entries import KnownEntry, Unrecognised
from quire.ledger.reader import LedgerReader
from quire.ledger.writer import Ledger
from quire.testing import ScriptedModel, call, say

SAMPLE = FIXTURES / "ledger-v1.jsonl"


def test_the_version_1_sample_opens_whole():
    ledger = LedgerReader(SAMPLE)
    entries = list(ledger.entries(list(ledger.locations)))
    assert len(entries) == SAMPLE.read_text().count("\n") - 1
    assert not any(isinstance(entry, Unrecognised) for entry in entries)
    assert {type(entry) for entry in entries} == set(get_args(KnownEntry))
    view = WorkingSet("/home/user/demo", ledger.branch())
    *words, checkpoint, question, answer = (message.text for message in view.messages)
    assert words == ["Tighten it.", "Make it 6.", "Read big.txt.", "Only digits?", "Explain."]
    assert "Tighten the tolerance." in checkpoint
    assert (question, answer) == ("Sure?", "Yes.")
    recalled = [UserMessage(recall(view, ledger, ref)).text for ref in view.absent]
    assert {"tol = 3\n", "0123456789\n" * 90, "Now 6."} < set(recalled)
    assert "Abandoned." not in recalled


def test_the_sample_with_timelines_opens_folded_and_gives_back_its_steps():
    ledger = LedgerReader(FIXTURES / "ledger-v1-timeline.jsonl")
    view = WorkingSet("/home/user/demo", ledger.branch())
    task, edited, written, _, result, answer = (message.text for message in view.messages)
    assert (task, answer) == ("Tighten it, and write the tables.", "Done.")
    assert result == "Created table5.txt (260 lines)."
    assert edited.endswith("put in this text:\n--- tol.py\n6")
    rows = [row.split() for row in written.split("\n")[1:]]  # two events made them
    assert [row[2] for row in rows] == [f"table{n}.txt" for n in range(5)]
    for number, (ref, *_) in enumerate(rows):
        assert UserMessage(recall(view, ledger, ref)).text.endswith(f"{number} 0123456789\n" * 260)


async def test_what_was_sent_can_be_rebuilt_from_the_ledger(rig):
    model = ScriptedModel(say("Hm.") + call("ls") + call("read", path="gone"), say("Done."))
    await rig.run(model)
    view = WorkingSet("/", LedgerReader(rig.ledger).branch())
    assert (view.prompt, view.messages[:-1]) == (
        model.requests[1].prompt,
        model.requests[1].messages,
    )
    assert rig.ledger.parent.stat().st_mode & 0o077 == 0


@given(st.data())
def test_damage_anywhere_costs_only_the_lines_it_touches(tmp_path_factory, data):
    content = SAMPLE.read_bytes()
    start = data.draw(st.integers(content.index(b"\n") + 1, len(content)))
    end = data.draw(st.integers(start, len(content)))
    damaged = data.draw(
        st.sampled_from([content[:start], content[:start] + bytes(end - start) + content[end:]])
    )
    path = tmp_path_factory.getbasetemp() / "damaged.jsonl"
    path.write_bytes(damaged)
    ledger = LedgerReader(path)
    intact = [line for line in content.splitlines()[1:] if line in damaged]
    assert list(ledger.locations) == [json.loads(line)["id"] for line in intact]
    assert_paired(WorkingSet("/", ledger.branch()).messages)


async def test_a_torn_last_line_is_reported_kept_and_followed_by_a_fresh_one(rig):
    await rig.run(ScriptedModel(say("One.")), "First.")
    torn = rig.ledger.read_bytes()[:-20]
    rig.ledger.write_bytes(torn)
    model = ScriptedModel(say("Two."))
    await rig.run(model, "Second.", resume=True)
    assert "Skipped 1 damaged line" in rig.notices
    assert rig.ledger.read_bytes().startswith(torn + b"\n{")
    assert [message.text for message in model.requests[0].messages] == ["First.", "One.", "Second."]


@pytest.mark.system
def test_a_kill_during_a_call_is_recorded_as_an_interruption(rig):
    server = rig.serve(calls("bash", command="echo 1 > started; sleep 999"), says("Ok."))
    with rig.start("run", "--autonomy", "full-auto", "First.") as process:
        rig.written("started")
        assert "in use by another Quire" in rig.quire("run", "--continue", "No.", expect=2).stderr
        process.kill()
    rig.quire("run", "--continue", "Go on.")
    assert "interrupted" in server.last.results[0]
    assert [entry["outcome"] for entry in rig.entries("toolResult")] == ["interrupted"]


@pytest.mark.system
def test_kills_at_random_moments_lose_nothing_that_was_sent(rig):
    rig.put({"f": "".join(f"{n}\n" for n in range(2000))})
    server = rig.serve(*(calls("read", path="f", offset=n + 1, limit=1) for n in range(2000)))
    rng = random.Random(7)
    for attempt in range(5):
        sent = len(server.requests)
        with rig.start("run", *["--continue"] * bool(attempt), "Go.") as process:
            wait_for(lambda sent=sent: len(server.requests) > sent + 1)
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
    server.script[:] = [says("Ok.")] * 2
    rig.quire("run", "--continue", "Finish.")
    assert all(server.last.results[: len(r.results)] == r.results for r in server.requests)


@pytest.mark.system
def test_a_full_disk_ends_the_run_clearly_and_the_session_goes_on(rig):
    rig.put({"big": "0123456789\n" * 1500})
    server = rig.serve(calls("ls"), calls("read", path="big"), says("Ok."))
    full = rig.quire("run", "First.", expect=1, largest_file=12_000)
    assert "Earlier entries are intact" in full.stderr
    rig.quire("run", "--continue", "Go on.")
    listing, cut = server.last.results
    assert listing == "big"
    assert "interrupted" in cut


async def test_a_newer_format_is_refused_and_left_alone(rig):
    await rig.play()
    newer = rig.ledger.read_bytes().replace(b'"version":1', b'"version":2', 1)
    rig.ledger.write_bytes(newer)
    with pytest.raises(UsageError, match="Upgrade Quire"):
        await rig.play(resume=True)
    assert rig.ledger.read_bytes() == newer
    assert os.listdir(rig.ledger.parent) == ["current.jsonl"]


async def test_an_unknown_kind_stays_in_the_chain_and_in_a_fork(rig):
    await rig.run(ScriptedModel(say("One.")), "First.")
    future = json.dumps({"kind": "future", "id": "f1", "parent": rig.entries("turnEnd")[0]["id"]})
    rig.ledger.write_text(rig.ledger.read_text() + future + "\n")
    model = ScriptedModel(say("Two."))
    async with rig.open(model, resume=True) as session:
        await session.run("Second.")
        fork = session.ledger_path.parent.parent / session.fork() / "current.jsonl"
    assert len(model.requests[0].messages) == 3
    assert future in fork.read_text()
    assert not rig.notices


async def test_a_branch_and_a_fork_go_on_from_an_earlier_entry(rig):
    model = ScriptedModel(*map(say, "ABCDE"))
    async with rig.open(model) as session:
        await session.run("a")
        point = rig.seen(events.MessageAdded)[-1].entry
        await session.run("b")
        before = session.ledger_path.read_bytes()
        fork = session.fork(point)
        session.branch(point)
        await session.run("c")
        with pytest.raises(UsageError, match="has no entry"):
            session.branch("nothing")
    await rig.run(model, "d", resume=session.id)
    await rig.run(model, "e", resume=fork)
    seen = ["".join(message.text for message in request.messages) for request in model.requests]
    assert seen == ["a", "aAb", "aAc", "aAcCd", "aAe"]
    assert session.ledger_path.read_bytes().startswith(before)


async def test_continue_passes_over_a_session_in_which_nothing_was_said(rig):
    model = ScriptedModel(say("A"), say("B"))
    await rig.run(model, "a")
    async with rig.open(model):
        pass
    await rig.run(model, "b", resume=True)
    assert len(model.requests[1].messages) == 3


class TestWriterLock:
    @pytest.fixture
    def path(self, tmp_path):
        return Path(shutil.copy(SAMPLE, tmp_path / "current.jsonl"))

    @pytest.fixture
    def without_flock(self, monkeypatch):
        def unsupported(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        monkeypatch.setattr(fcntl, "flock", unsupported)

    def test_an_owner_on_another_node_is_respected(self, path):
        (path.parent / "writer").symlink_to("another-node:12")
        with pytest.raises(UsageError, match=r"another-node:12.*If it has ended, delete"):
            Ledger(path)

    def test_it_holds_where_flock_fails(self, path, without_flock):
        with closing(Ledger(path)), pytest.raises(UsageError, match="in use"):
            Ledger(path)
        Ledger(path).close()

    def test_a_dead_owner_is_replaced_where_flock_fails(self, path, without_flock):
        (path.parent / "writer").symlink_to(f"{os.uname().nodename}:{2**30}")
        with closing(Ledger(path)):
            assert str((path.parent / "writer").readlink()).endswith(f":{os.getpid()}")
