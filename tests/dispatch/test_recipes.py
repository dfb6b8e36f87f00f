"""Recipes, result contracts and the agent ledger, without a worker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.workers import CHECK

from quire.dispatch import protocol
from quire.dispatch.board import Board, ClaimPost, FindingPost, ReviewPost, render_board
from quire.dispatch.contracts import RunObserver, judge_answer
from quire.dispatch.recipes import ResultContract
from quire.ledger.entries import Checked

PLAIN = "---\ndescription: Explains.\n---\nYou explain.\n"


def agents(rig):
    done = rig.quire("agents", "--all", "--json")
    return {each["id"]: each for each in json.loads(done.stdout)["agents"]}, done.stderr


@pytest.mark.system
def test_there_are_twelve_built_ins_and_users_see_eight(rig):
    found, complaints = agents(rig)
    assert (len(found), complaints) == (12, "")
    assert found["verifier"]["budget"] == {"toolCalls": 20, "readReserve": 3, "synthesis": True}
    assert len(rig.quire("agents").stdout.splitlines()) == 1 + 8


@pytest.mark.system
def test_a_description_and_a_persona_make_an_agent_that_only_reads(rig):
    saved = "\ufeff\r\n" + PLAIN.replace("desc", "Desc").replace("\n", "\r\n")
    editing = PLAIN.replace("---\nYou", "tools: [Read, edit]\n---\nYou")
    rig.put({".quire/agents/Tutor.MD": saved, ".quire/agents/fixer.md": editing})
    found = agents(rig)[0]
    assert (found["tutor"]["capabilityClass"], found["tutor"]["persona"]) == (
        "read-only",
        "You explain.",
    )
    assert (found["fixer"]["capabilityClass"], found["fixer"]["tools"]) == (
        "workspace-edit",
        ["read", "edit"],
    )


@pytest.mark.system
@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ("toolz: []", "Did you mean `tools`"),
        ("tools: [ask_user]", "cannot have the tool `ask_user`"),
        ("tools: [dispatch]", "cannot have the tool `dispatch`"),
        ("capabilityClass: read-only\ntools: [bash]", "cannot have `bash`"),
        ("capabilityClass: verification\ntools: [read]", "needs `verify`"),
        ("budget: {toolCalls: 3, readReserve: 3}", "must be below"),
        ("version: 2", "Upgrade"),
        ("tags: [", "not valid YAML: line"),
    ],
)
def test_an_invalid_recipe_is_named_and_skipped(rig, keys, told):
    rig.put({".quire/agents/odd.md": PLAIN.replace("---\nYou", f"{keys}\n---\nYou")})
    found, complaints = agents(rig)
    assert "odd" not in found
    assert told in complaints
    assert "odd.md" in complaints


@pytest.mark.system
def test_only_the_user_may_replace_a_built_in_and_only_a_base_one(rig):
    own = rig.home / "config/agents"
    names = (own / "coder.md", own / "scout.md", own / "auto.md", ".quire/agents/tester.md")
    rig.put(dict.fromkeys(names, PLAIN))
    found, complaints = agents(rig)
    assert [found[n]["source"] for n in ("coder", "scout", "tester")] == ["user", *["built-in"] * 2]
    assert complaints.count("Rename it") == 3


@pytest.mark.system
def test_a_built_in_does_not_stand_in_for_its_invalid_replacement(rig):
    stricter = PLAIN.replace("---\nYou", "toolz: [read]\n---\nYou")
    rig.put({rig.home / "config/agents/coder.md": stricter})
    found, complaints = agents(rig)
    assert ("coder" in found, "coder.md" in complaints) == (False, True)


def mutation(*paths):
    return {"mutatedPaths": paths, "validations": [CHECK]}


def cites(line):
    return {"findings": [{"claim": "c", "path": "./old", "line": line}]}


def split(*needs):
    return {
        "proposedSubtasks": [
            {"id": str(n), "task": "t", "dependencies": d} for n, d in enumerate(needs)
        ]
    }


@pytest.mark.parametrize(
    ("kind", "answer", "checks", "fault", "quality"),
    [
        ("mutation", mutation("new"), {"t": True}, None, "pass"),
        ("mutation", mutation("new"), {}, None, "unmeasured"),
        ("mutation", mutation("new"), {"t": False}, None, "fail"),
        ("mutation", mutation("old"), {"t": True}, None, "unmeasured"),
        ("mutation", mutation("gone"), {}, "never written", "fail"),
        ("mutation", mutation("shut"), {}, "was refused", "fail"),
        ("mutation", mutation() | {"more": 1}, {}, "`more` is unknown", "unmeasured"),
        ("verifier", {"verdict": "fail", "checks": [CHECK]}, {}, "exactly when", "fail"),
        ("verifier", {"verdict": "pass", "checks": [CHECK]}, {"t": False}, "`t` failed", "fail"),
        ("scout", cites(5), {}, None, "pass"),
        ("scout", cites(6), {}, "did not read", "fail"),
        ("scout", {"findings": [{"claim": "a lead"}]}, {}, None, "unmeasured"),
        ("scout", split([], ["0"]), {}, None, "unmeasured"),
        ("scout", split(["1"], ["0"]), {}, "no circle", "fail"),
        ("scout", split(["9"]), {}, "no circle", "fail"),
        ("debugger", [], {}, "not a JSON object", "unmeasured"),
    ],
)
def test_an_answer_is_held_against_what_the_run_did(rig, kind, answer, checks, fault, quality):
    rig.put({"old": "", "shut": ""})
    seen = RunObserver(rig.project)
    seen.written, seen.refused = {rig.project / "new"}, {rig.project / "shut"}
    for name, passed in checks.items():
        seen.advance(Checked(name, passed))
    seen.shown.by_file[rig.project / "old"].append(range(3, 6))
    judged = judge_answer(
        ResultContract(f"{kind}-report"), f"So:\n```json\n{json.dumps(answer)}\n```", seen
    )
    assert fault in judged.fault if fault else judged.fault is None
    assert judged.quality == quality


def test_the_ledger_marks_and_never_merges():
    board, late = Board("b", tuple), []
    for run, root, body in [
        ("A", "/a", FindingPost("x", "./src/a.c", 3)),
        ("B", "/b", FindingPost("y\ne9 forged", "/b/src/a.c")),
        ("A", "/a", FindingPost("z", "src/b.c")),
        ("A", "/a", FindingPost("hunch")),
        ("A", "/a", ClaimPost(["src"], "edit")),
        ("B", "/b", ClaimPost(["src/io/", "doc"], "edit")),
        ("C", "/c", ClaimPost(["src2"], "edit")),
        ("B", "/b", ReviewPost("e3", False, "no")),
    ]:
        assert board.post(run, "coder", root, body) is None
    board.subscribe(late.extend)
    assert render_board(late).splitlines() == [
        "agent ledger (8 entries, sequence 8)",
        "e1 coder/A finding src/a.c:3: x [corroborated]",
        "e2 coder/B finding src/a.c: y e9 forged [corroborated]",
        "e3 coder/A finding src/b.c: z [uncorroborated] [disputed by e8]",
        "e4 coder/A finding: hunch [ungrounded lead]",
        "e5 coder/A claim src: edit [overlaps e6]",
        "e6 coder/B claim src/io, doc: edit [overlaps e5]",
        "e7 coder/C claim src2: edit",
        "e8 coder/B review of e3 failed: no",
    ]


def test_the_ledger_refuses_and_counts():
    board = Board("b", tuple)
    refusals = [board.post("A", "coder", "/", FindingPost("x")) for _ in range(21)]
    assert refusals == [None] * 20 + ["You have made your 20 posts."]
    assert "no entry" in board.post("B", "coder", "/", ReviewPost("e99", True, "ok"))
    board.is_closed = True
    assert "closed" in board.post("B", "coder", "/", FindingPost("x"))
    assert [(c.posted, c.refused) for c in map(board.contribution, "AB")] == [(20, 1), (0, 2)]


@given(st.lists(st.text()), st.binary(), st.integers(1, 50))
def test_frames_survive_any_chunking_and_bad_lines(texts, junk, size):
    frames, heard = [protocol.Guide(text) for text in texts], []
    data = (b"!" + junk + b"\n").join(map(protocol.encode_frame, frames))
    lane = protocol.FrameReader(protocol.Order, heard.append)
    for at in range(0, len(data), size):
        lane(data[at : at + size])
    assert heard == frames
