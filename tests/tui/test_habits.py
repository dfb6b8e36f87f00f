"""The commands that people know from other agents, in a real tmux."""

import json
import re
from base64 import b64encode

import pytest
from support.rig import wait_for
from support.server import calls, says
from support.tmux import Tmux
from support.workers import asked_by_workers, makes, serve_dispatcher, told, verdict

pytestmark = pytest.mark.system


def test_status_copy_compact_and_clear(rig):
    answer = "It is **π**.\n\n    x = 1"
    (rig.home / "config/prompts").mkdir()
    (rig.home / "config/prompts/init.md").write_text("My own start.")
    server = rig.serve(says(answer), says("Afresh."))
    terminal = Tmux(rig)
    sent = terminal.record()
    for command, told_user in [("/copy", "no answer to copy"), ("/compact", "nothing to summ")]:
        terminal.send(command)
        terminal.expect(told_user)
    terminal.send("What is it?")
    terminal.expect("x = 1")
    terminal.send("/copy 2")
    terminal.expect("Give a number from 1")
    terminal.send("/copy")
    terminal.expect("Copied 3 lines.")
    assert terminal.tmux("show-buffer") == answer
    wait_for(lambda: b"\x1b]52;c;%b\x07" % b64encode(answer.encode()) in sent())
    terminal.send("/status")
    terminal.expect(f"session {rig.ledger.parent.name} context")
    terminal.send("/clear")
    terminal.expect("/help for", 2)
    assert "What is it?" not in terminal.tmux("capture-pane", "-p")
    terminal.send("/init")
    terminal.expect("Afresh.")
    assert "My own start." in told(server.requests[1])
    assert "What is it?" not in told(server.requests[1])


def test_review_reads_the_uncommitted_change_and_then_the_branch(rig):
    rig.commit({"a.py": "x = 1\n", ".env": "A=1\n"})
    server = serve_dispatcher(rig, scripts={"Review": [verdict(False, "a.py:1 divides by zero")]})
    terminal = Tmux(rig)
    for command, words in [("/review", "nothing to review"), ("/review mian", "no branch or")]:
        terminal.send(command)
        terminal.expect(words)
    rig.git("switch", "-c", "topic")
    rig.commit({"b.py": "on_the_branch = 1\n"})
    rig.put({"a.py": "x = 1 / 0\n", "new.py": "untracked = 1\n", ".env": "A=never-to-be-shown\n"})
    terminal.send("/review mind the units")
    terminal.expect("Verdict: fail │ ✗ review: a.py:1 divides by zero")
    terminal.send("/review main")
    terminal.expect("Verdict: fail", 2)
    first, second = map(told, asked_by_workers(server))
    assert all(words in first for words in ("+x = 1 / 0", "+untracked = 1", "mind the units"))
    assert ("on_the_branch" in first, "on_the_branch" in second) == (False, True)
    assert "never-to-be-shown" not in first + second
    terminal.send("Mend it.")
    terminal.expect("Done.")
    assert "divides by zero" in told(server.requests[-1])


def test_an_agent_is_addressed_unless_a_file_has_its_name(rig):
    rig.commit({"tester": "the file's own words\n"})
    server = serve_dispatcher(rig, scripts={"Make it": makes("made")})
    terminal = Tmux(rig)
    terminal.type("@cod")
    terminal.expect("› @coder")
    terminal.press("Tab")
    terminal.send("Make it")
    assert "│ Changed: made" in terminal.expect("✓ ok")
    assert rig.text("made") == "made\n"
    terminal.send("@scout look")
    terminal.expect("Ask for it in words")
    terminal.send("@tester is what?")
    terminal.expect("Done.")
    assert "the file's own words" in told(server.requests[-1])


def test_a_losing_candidate_is_applied_and_undone(rig):
    rig.commit({"a": "old\n"})

    def candidate(request):
        number = request.messages[0]["content"].partition(" on Linux")[0][-1]
        return makes(f"made{number}")

    check = {"name": "best", "passed": True, "evidence": "read it"}
    judge = [says(json.dumps({"winner": 1, "checks": [check]}))]
    main = [calls("dispatch", task="MAKE", mode="compete")]
    serve_dispatcher(rig, main, {"Choose the": judge, "MAKE": candidate})
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("Not verified")
    terminal.send("/apply 7")
    terminal.expect("no candidate 7")
    terminal.send("/apply")
    terminal.expect("won · 1 file")
    terminal.press("Down", "Enter")
    terminal.expect("Apply candidate 2?")
    terminal.press("Down", "Enter")
    terminal.expect("Applied 1 file: made2.")
    assert rig.text("made2") == "made\n"
    terminal.send("/undo")
    terminal.expect("Undid “Apply candidate 2")
    assert [path.name for path in rig.project.glob("made*")] == ["made1"]


def test_a_job_that_is_waited_for_shows_its_last_lines_and_typing_is_shown_for_approval(rig):
    rig.serve(
        calls("bash", command="sh", interactive=True),
        calls("jobs", action="send", text="seq 101 120; sleep 999", timeout_ms=999_000),
        autonomy="suggest",
    )
    terminal = Tmux(rig)
    terminal.send("Go.")
    for words in ("Allow this bash", "would be typed: seq 101 120; sleep 999"):
        terminal.expect(words)
        terminal.expect("Allow once")
        terminal.press("Enter")
    assert " 115\n" not in terminal.expect("116 117 118 119 120")


def test_a_long_change_in_a_new_repository_is_read_from_a_file(rig):
    rig.git("init")
    rig.put({"a.py": "x = 1\n" * 3_000 + "the_last_line = 1\n"})

    def read(request):
        return calls("read", path=re.search(r"Read all of it in (\S+)", told(request))[1], tail=5)

    server = serve_dispatcher(rig, scripts={"Review": [read, verdict(True)]})
    terminal = Tmux(rig)
    terminal.send("/review")
    terminal.expect("Verdict: pass")
    assert "+the_last_line" in server.requests[-1].results[0]


def test_a_review_gets_no_bytes_of_a_plot(rig):
    rig.commit({"n.ipynb": "{}\n"})
    rig.put({"n.ipynb": json.dumps({"image/png": "iVBO" * 5_000, "after": 1}, indent=1)})
    server = serve_dispatcher(rig, scripts={"Review": [verdict(True)]})
    terminal = Tmux(rig)
    terminal.send("/review")
    terminal.expect("Verdict: pass")
    assert '"[… 20000 characters cut …]",\n> + "after": 1' in told(server.requests[-1])


def test_a_diagnosis_is_shown_as_text(rig):
    report = {"diagnosis": "prev is NULL.", "reproduction": "reproduced", "evidence": ["a.c:7"]}
    serve_dispatcher(rig, scripts={"Why": [says(json.dumps(report))]})
    terminal = Tmux(rig)
    terminal.send("@debugger Why does it crash?")
    screen = terminal.expect("✓ ok")
    for line in "prev is NULL.", "Reproduction: reproduced", "- a.c:7":
        assert f"│ {line}" in screen
