"""The interactive terminal, in a real tmux."""

import json
import os
import re
import signal
import time

import psutil
import pytest
from rich.cells import cell_len
from support.rig import PNG, is_running, need, wait_for
from support.server import call_delta, calls, delta, refuses, says, stream, usage
from support.tmux import Tmux

from quire.storage.spilling import BATCH
from quire.tui.screen import MAX_REPLAYED

pytestmark = pytest.mark.system

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x1b[31mred\x9b1m\u202e"
GATE = "echo begun; until [ -e go ]; do sleep 0.02; done"


def asked(server, number=-1):
    """Return the user's side of a request's last message."""
    return server.requests[number].messages[-1]["content"]


def edit(path, old, new):
    return calls("edit", path=path, edits=[{"oldText": old, "newText": new}])


def test_a_conversation_from_its_start_panel_to_its_footer(rig):
    need("bwrap")
    rig.commit({"a.py": "tol = 1e-3\n"})
    answer = "## Done\n\nIt is **tight**: `vector<int>`\n\n```python\ndef f():\n    return 'x'\n```"
    thought = stream(
        delta(reasoning_content="one two three"),
        delta(content=answer),
        usage(1000, 10, prompt_tokens_details={"cached_tokens": 900}),
    )
    rig.serve(
        edit("a.py", "1e-3", "1e-6"), thought, target={"pricing": {"input": 1000, "output": 0}}
    )
    terminal = Tmux(rig)
    terminal.expect("on main model lab/m, 32,768 tokens autonomy auto-edit sandbox bubblewrap")
    terminal.send("Tighten it.")
    screen = terminal.expect("Not verified")
    assert re.search(r"✓ edit a.py · \+1 -1 · \S+s\n +1 - tol = 1e-3\n +1 \+ tol = 1e-6\n", screen)
    assert "∴ thought · 3 words\n\n  Done\n\n  It is tight: vector<int>\n\n    def f():" in screen
    assert screen.count("❯") == 2
    terminal.expect("lab/m · main · auto-edit · bubblewrap")
    terminal.expect("cache 82% · $1.10")
    coloured = terminal.screen("-e")
    assert "\x1b[7m6" in coloured
    assert "\x1b[35mdef" in coloured
    terminal.press("M-r")
    terminal.expect("one two three")
    terminal.press("C-g", "o")
    terminal.expect("Edited a.py at line 1.")
    terminal.send("/cost")
    terminal.expect("requests 2 input 1,100 tokens, 900 cached")


def test_escape_sequences_never_reach_the_terminal(rig):
    rig.put({"a": HOSTILE, f"b{HOSTILE[:12]}": ""})
    rig.serve(
        calls("write", path="c", content=HOSTILE),
        calls("bash", command=f"cat a; sleep 0.3; false # {HOSTILE}"),
        calls("ask_user", questions=[{"question": HOSTILE, "options": [{"label": HOSTILE}]}]),
        stream(
            delta(reasoning_content=HOSTILE),
            delta(content=f"{HOSTILE} &#x202e; [a]({HOSTILE})\n```{HOSTILE}\n{HOSTILE}\n```\nEnd"),
        ),
        autonomy="suggest",
    )
    terminal = Tmux(rig)
    sent = terminal.record()
    terminal.send("Go.")
    for title in ("Allow this write", "Allow this bash", "type your own"):
        terminal.expect(title)
        terminal.press("Enter")
    terminal.expect("End")
    terminal.press("M-o", "M-o", "M-r")
    terminal.type("@b")
    terminal.expect("@b\\x1b]0;owned")
    wait_for(lambda: b"@b" in sent())
    for sequence in ("\x1b]", "\x1b[2J", "\x1b[31mred", "\x9b", "\u202e"):
        assert sequence.encode() not in sent()


def test_enter_steers_alt_enter_queues_and_output_is_live(rig):
    server = rig.serve(
        calls("bash", command=GATE), says("One."), says("Two."), autonomy="full-auto"
    )
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("begun", 2)
    terminal.send("Later.", "M-Enter")
    terminal.expect("queued: Later.")
    terminal.send("Use SI.")
    terminal.expect("steering: Use SI.")
    rig.put({"go": ""})
    terminal.expect("Two.")
    assert asked(server, 1) == "Use SI."
    assert asked(server, 2).endswith("Later.")


def test_a_variable_sets_when_a_silent_turn_is_flagged(rig):
    os.environ["QUIRE_STATUS_STUCK_MS"] = "100"
    rig.serve(stream(999))
    terminal = Tmux(rig)
    terminal.send("Go.")
    assert re.search(r"Silent for [\d.]+m?s", terminal.expect("Silent for"))


def test_escape_cancels_and_gives_back_what_was_waiting(rig):
    server = rig.serve(
        calls("bash", command="sleep 999"),
        stream(delta(content="Half"), 999),
        says("Fine."),
        autonomy="full-auto",
    )
    terminal = Tmux(rig)
    terminal.send("Go.")
    wait_for(rig.sleepers)
    terminal.send("Waiting.")
    terminal.expect("steering")
    terminal.press("Escape")
    terminal.expect("Cancelled. ❯ Waiting.")
    assert not rig.sleepers()
    terminal.press("Enter")
    terminal.expect("Half")
    terminal.send("Instead.", "M-i")
    terminal.expect("Fine.")
    assert asked(server) == "Instead."


@pytest.mark.parametrize("announced", [["-p"], []])
def test_a_paste_is_one_message(rig, announced):
    server = rig.serve(says("Got it."))
    terminal = Tmux(rig)
    terminal.paste("first\n\tsecond\nthird", *announced)
    terminal.expect("third")
    terminal.press("C-j")
    terminal.send("fourth\\")
    terminal.expect_gone("fourth\\")
    terminal.send("fifth")
    terminal.expect("Got it.")
    assert len(server.requests) == 1
    assert asked(server).endswith("first\n\tsecond\nthird\nfourth\nfifth")


def test_paths_complete_and_attach_and_the_editor_opens(rig):
    rig.put({"src/deep/solver.f90": "end\n", "my plot.png": PNG})
    os.environ["EDITOR"] = "sed -i s/Explain/Improve/"
    server = rig.serve(says("Seen."), target={"capabilities": {"vision": True}})
    terminal = Tmux(rig)
    terminal.type("Explain 'my plot.png' @solv")
    terminal.expect("› @src/deep/solver.f90")
    terminal.press("Tab", "M-g")
    terminal.expect("Improve")
    terminal.press("Enter")
    terminal.expect("with an image, src/deep/solver.f90 Seen.")
    assert "data:image/png" in str(asked(server))
    assert '<file path="src/deep/solver.f90">' in str(asked(server))


def test_history_is_kept_browsed_and_searched(rig):
    rig.serve(says("A."), says("B."))
    first = Tmux(rig)
    for line, answer in (("alpha one", "A."), ("beta two", "B.")):
        first.send(line)
        first.expect(f"{line} {answer}")
    terminal = Tmux(rig)
    terminal.press("Up")
    terminal.expect("❯ beta two")
    terminal.press("Down", "C-r")
    terminal.expect("Your messages")
    terminal.send("ph")
    terminal.expect("❯ alpha one")


def test_shell_escapes_and_unknown_commands(rig):
    server = rig.serve(says("Ok."))
    terminal = Tmux(rig)
    terminal.send("!echo told $((6*7))")
    terminal.expect("told 42")
    terminal.send("!!echo kept $((7*8)); exit 3")
    terminal.expect("kept 56 exit 3")
    terminal.send("/undoo")
    terminal.expect("There is no command /undoo. Did you mean `/undo`?")
    terminal.press("C-a", "\\", "C-e")
    terminal.expect("❯ \\/undoo")
    terminal.press("Enter")
    terminal.expect("Ok.")
    sent = json.dumps(server.last.messages[1:])
    assert "told 42" in sent
    assert "kept" not in sent
    assert asked(server).endswith("\n/undoo")


def test_an_approval_shows_all_of_a_diff_or_a_command_and_rings(rig):
    long = "".join(f"line {n}\n" for n in range(90))
    command = "\n".join(f"touch f{n}" for n in range(60))
    server = rig.serve(
        calls("write", path="a", content=long),
        calls("bash", command=command),
        calls("bash", command="touch more"),
        says("Over."),
        autonomy="suggest",
    )
    terminal = Tmux(rig, rows=16)
    terminal.send("Go.")
    screen = terminal.expect("Allow this write call?")
    assert all(f"{n + 1} + line {n}\n" in screen for n in range(90))
    assert "Asked by the main agent · rule autonomy:write" in screen
    assert terminal.fact("window_bell_flag") == "1"
    terminal.send("Too long.")
    terminal.expect(command)
    terminal.expect("Allow this bash call?")
    terminal.press("Down", "Enter")
    terminal.expect("Over.")
    assert "Too long." in server.last.results[0]
    assert ((rig.project / "a").exists(), (rig.project / "more").exists()) == (False, True)
    terminal.press("M-d")
    terminal.expect("Allowed for the session: run `touch …`")


def test_keys_meant_for_the_composer_do_not_answer_an_approval(rig):
    rig.serve(
        calls("bash", command=f"git init -q; {GATE}"),
        calls("bash", command="git stash drop", unsandboxed=True),
        says("Ok."),
        autonomy="full-auto",
    )
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("begun", 2)
    began = time.monotonic()
    terminal.type("x")
    rig.put({"go": ""})
    wait_for(lambda: terminal.press("1") or "Asked by" in terminal.screen())
    terminal.press("1")
    may_have_paused = time.monotonic() > began + 1  # after a pause, keys are the dialog's by right
    terminal.expect("Allow once")
    if may_have_paused:
        terminal.press("C-u")
    terminal.send("3.11 please")
    terminal.expect('The user refused, and said: "3.11 please"')
    assert "Nothing is approved" in rig.quire("approvals").stdout


@pytest.mark.parametrize("key", ["Escape", "C-c"])
def test_an_approval_can_be_left_by_cancelling_the_turn(rig, key):
    server = rig.serve(calls("bash", command="touch a"), autonomy="suggest")
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("Allow once")
    terminal.press(key)
    terminal.expect("Cancelled.")
    assert (len(server.requests), os.listdir(rig.project)) == (1, [])


def test_prose_never_becomes_part_of_a_command(rig):
    server = rig.serve(stream(delta(content="Half"), 999), says("Ok."), says("Seen."))
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("Half")
    terminal.send("!ls")
    terminal.expect("queued: !ls")
    terminal.send("touch up", "M-Enter")
    terminal.expect("queued: touch up")
    terminal.press("Escape")
    terminal.expect("Not run: !ls")
    terminal.press("Enter")
    terminal.expect("Ok.")
    terminal.paste("! Undefined\ntouch log", "-p")
    terminal.expect("touch log")
    terminal.press("Enter")
    terminal.expect("Seen.")
    assert (asked(server), os.listdir(rig.project)) == ("! Undefined\ntouch log", [])


def test_ask_user_is_a_form(rig):
    options = [{"label": "CG", "description": "symmetric"}, {"label": "GMRES"}, {"label": "LU"}]
    questions = [
        {"question": "Solver?", "options": options},
        {"question": "Also?", "options": options, "multi_select": True},
        {"question": "Why?"},
    ]
    server = rig.serve(calls("ask_user", questions=questions), says("Ok."))
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("1/3 · Solver?")
    terminal.press("Down", "Enter")
    terminal.expect("2/3 · Also?")
    terminal.press("Tab", "Up", "Tab", "Enter")
    terminal.expect("3/3 · Why?")
    terminal.send("Speed")
    terminal.expect("Ok.")
    assert re.findall("Answer: (.*)", server.last.results[0]) == ["GMRES", "CG, LU", "Speed"]
    terminal.send("/decisions")
    terminal.expect("Decisions")
    terminal.expect("Answer: CG, LU")


def test_tree_fork_new_and_resume(rig):
    server = rig.serve(*(says(f"Answer {n}.") for n in range(6)))
    terminal = Tmux(rig)

    def turn(words, number):
        terminal.send(words)
        terminal.expect(f"Answer {number}.")
        return [
            m["content"].rpartition("\n")[2] for m in server.last.messages if m["role"] == "user"
        ]

    def pick(command, title, typed):
        terminal.send(command)
        screen = terminal.expect(f"{title} > ")
        terminal.send(typed)
        terminal.expect_gone("type to filter")
        return screen

    turn("apples", 0)
    turn("pears", 1)
    assert re.search(r"apples +\d\d:\d\d", pick("/tree", "Go on after", "app"))
    assert turn("plums", 2) == ["apples", "plums"]
    pick("/tree", "Go on after", "pea")
    assert turn("figs", 3) == ["apples", "pears", "figs"]
    pick("/fork", "Fork before", "fig")
    terminal.expect("puts changes back. ❯ figs", 2)
    assert turn(" too", 4) == ["apples", "pears", "figs too"]
    terminal.send("/new")
    terminal.expect("/help for", 5)
    screen = pick("/resume", "Resume", "apples")
    assert not any(folder.name in screen for folder in rig.home.glob("state/sessions/*/*"))
    terminal.expect("/help for", 6)
    assert turn("last", 5) == ["apples", "pears", "figs too", "last"]


def test_continue_and_resume_from_the_command_line(rig):
    rig.serve(calls("ls"), says("Earlier answer."))
    rig.quire("run", "Earlier task.")
    terminal = Tmux(rig, "--continue")
    terminal.expect("❯ Earlier task. ✓ ls")
    terminal.expect("Earlier answer.")
    terminal.press("C-d")
    terminal.expect(f"quire --resume {rig.ledger.parent.name} exit 0")
    Tmux(rig, "--resume", rig.ledger.parent.name[:5], ready="Earlier answer.")
    Tmux(rig, "--resume", ready="› Earlier task.")
    assert "needs a terminal" in rig.quire("--continue", expect=2).stderr
    assert "Move it after" in rig.quire("--autonomy", "suggest", "run", "x", expect=2).stderr


def test_the_first_call_of_a_long_session_unfolds_live_and_resumed(rig):
    count = max(BATCH, MAX_REPLAYED // 2) + 10
    rig.put({f"f{n}x": f"body of {n}." for n in range(count)})
    rig.serve(*(calls("read", path=f"f{n}x") for n in range(count)), says("All read."))

    def unfold_the_first():
        terminal.press("C-o")
        terminal.expect("Unfold > ")
        terminal.send("f0x")
        terminal.expect("body of 0.")
        terminal.press("C-d")
        terminal.expect("exit 0")

    terminal = Tmux(rig)
    terminal.send("Read them.")
    terminal.expect("All read. ❯")
    unfold_the_first()
    terminal = Tmux(rig, "--continue", ready="All read. ❯")
    unfold_the_first()


def test_diff_undo_redo_and_export(rig):
    rig.put({"a": "old\n", "b": "old\n"})
    rig.serve(edit("a", "old", "new"), edit("b", "old", "new"), says("Ok."))
    terminal = Tmux(rig)
    terminal.send("Renew.")
    terminal.expect("Not verified")
    terminal.send("/diff")
    terminal.expect("Changes of “Renew.” a 1 - old 1 + new b")
    rig.put({"b": "mine\n"})
    terminal.send("/undo")
    terminal.expect("may hold changes of yours: b What about those?")
    terminal.send("Leave")
    terminal.expect("Undid “Renew.” restored a")
    assert (rig.text("a"), rig.text("b")) == ("old\n", "mine\n")
    terminal.send("/redo")
    terminal.expect("Redid")
    assert rig.text("a") == "new\n"
    terminal.send("/export talk.md")
    terminal.expect("Saved talk.md")
    assert "Renew." in rig.text("talk.md")


def test_model_thinking_and_settings_apply_from_the_next_turn(rig):
    server = rig.serve(
        says("One."),
        calls("write", path="a", content=""),
        says("Two."),
        says("Three."),
        target={"wireModels": ["big"]},
    )
    saved = json.loads(rig.settings_file.read_text())
    rig.settings_file.write_text(f"# mine\ntargets: {json.dumps(saved['targets'])}\n")
    terminal = Tmux(rig)
    terminal.send("/model")
    terminal.expect("Model > ")
    terminal.send("bi")
    terminal.expect("Now using lab/big")
    terminal.press("BTab")
    terminal.expect("lab/big (off)")
    terminal.press("BTab")
    terminal.expect("lab/big (minimal)")
    terminal.send("/settings maxTokens")
    terminal.expect("defaults.maxTokens 32768")
    terminal.press("Enter")
    terminal.expect("Enter sends")
    terminal.press("C-u")
    terminal.send("777")
    terminal.expect("Save it")
    terminal.press("Down", "Enter")
    terminal.expect("is 777, saved")
    assert rig.settings_file.read_text().startswith("# mine\n")
    terminal.send("Go.")
    terminal.expect("One.")
    body = server.last.body
    assert (body["model"], body["max_tokens"], body["reasoning_effort"]) == ("big", 777, "minimal")
    rig.settings_file.write_text(rig.settings_file.read_text() + "autonomy: read-only\n")
    terminal.send("Again.")
    terminal.expect("denied")
    terminal.expect("Two.")
    rig.settings_file.write_text("autonomy: [")
    terminal.send("More.")
    terminal.expect("The earlier settings stay in force")
    terminal.expect("Three.")


def test_plan_mode_reads_only_until_the_plan_is_accepted(rig):
    write = calls("write", path="a", content="")
    server = rig.serve(
        write,
        says("1. Write a."),
        says("1. Write."),
        says("1. A."),
        calls("write", path="a", content=""),
        says("Done."),
    )
    terminal = Tmux(rig)
    terminal.send("/plan Make a.")
    terminal.expect("Carry it out")
    assert "Plan mode is on" in asked(server, 0)
    assert not (rig.project / "a").exists()
    terminal.send("Shorter.")
    terminal.expect("1 Write. The plan")
    terminal.press("Escape")
    terminal.expect_gone("Carry it out")
    terminal.send("/new")
    terminal.expect("Plan mode: the model can only read", 2)
    terminal.send("Again.")
    terminal.expect("Carry it out")
    terminal.press("Down", "Enter")
    terminal.expect("Done.")
    assert (rig.project / "a").exists()


def test_settings_offers_what_can_be_typed_and_can_end_plan_mode(rig):
    server = rig.serve(
        says("Ok."),
        fleet={"nodes": [{"id": "n", "host": "node-b"}]},
        delegation={"agents": [{"id": "peer", "command": "true"}]},
        workers={"profiles": {"autonomy": {"target": "lab"}}},
    )
    terminal = Tmux(rig)
    terminal.send("/plan")
    terminal.expect("Plan mode: the model can only read")
    terminal.send("/settings autonomy")
    terminal.expect("autonomy read-only")
    terminal.expect_gone("workers.profiles")
    terminal.press("Enter")
    terminal.expect("full-auto")
    terminal.send("full-auto")
    terminal.expect("Save it")
    terminal.press("Enter")
    terminal.expect("Plan mode is off. Autonomy is full-auto.")
    terminal.send("/new")
    terminal.send("Go.")
    terminal.expect("Ok.")
    assert "Plan mode is on" not in asked(server, 0)


@pytest.mark.parametrize("compact", ["/compact", "/context compact"])
def test_evictions_are_tagged_explained_and_recalled(rig, compact):
    rig.put({f"f{n}": f"body {n}\n" + "word " * 1500 for n in range(40)})

    def read(n):
        arguments = json.dumps({"path": f"f{n}"})
        return stream(call_delta("read", arguments, index=0, id=f"c{n}"), finish="tool_calls")

    def read_until_an_eviction(request):
        if request.body.get("tool_choice") == "none":
            return says("## Goal\nRead.")
        if "[evicted ref=" in json.dumps(request.messages):
            return stream(delta(content="Read."), usage(5000, 5))
        return read(len(server.requests) - 2)

    server = rig.serve(
        says("Hello."),
        *[read_until_an_eviction] * 40,
        target={"capabilities": {"contextWindow": 20000}},
    )
    terminal = Tmux(rig)
    terminal.send("Hi.")
    terminal.expect("Hello.")
    terminal.send("Read them.")
    screen = terminal.expect("Read. ❯")
    assert re.search(r"✓ read f\d+ · .*  evicted · \w+\n", screen)
    gone = sum(len(each["evicted"]) for each in rig.entries("contextEviction"))
    assert screen.count("evicted · ") == 6
    assert f"and {gone - 6} earlier" in screen
    terminal.send("/context")
    screen = terminal.expect("last cold turn working-set eviction (expected)")
    assert re.search(r"tool results +[\d,]+ +\d+%", screen)
    assert re.search(r"policy +adaptive-v1\n +evicted +[1-9]", screen)
    terminal.press("C-o")
    terminal.expect("Unfold > ")
    terminal.send("f0 evicted")
    terminal.expect("body 0")
    terminal.send("/context recall f1")
    terminal.expect("Recall > ")
    terminal.press("Enter")
    terminal.expect("The model does not get this.")
    assert rig.entries("contextRecall")[0]["trigger"] == "operator"
    terminal.send(f"{compact} the numbers")
    terminal.expect("summarised")
    assert "the numbers" in asked(server)


def test_jobs_are_counted_and_listed(rig):
    rig.serve(calls("bash", command=GATE, background=True), says("Started."), autonomy="full-auto")
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("· 1 job")
    terminal.press("M-u")
    terminal.expect("j1 (running")
    rig.put({"go": ""})
    terminal.expect("Job j1 ended, exit 0")
    terminal.expect_gone("· 1 job")


@pytest.mark.parametrize("columns", [40, 200])
def test_wide_characters_fit_and_a_resize_leaves_no_trace(rig, columns):
    wide = "温度の計算🙂" * 12
    rig.put({"a": "x\n"})
    rig.serve(edit("a", "x", wide), says(f"{wide}\n\n| a | b |\n|-|-|\n| {wide} | 2 |\n\nEnd"))
    terminal = Tmux(rig, columns=columns, rows=20)
    terminal.send("Go.")
    terminal.expect("Not verified")
    terminal.send("/help")
    terminal.expect("dispatchBoard.toggle")
    assert max(map(cell_len, terminal.screen("-J").splitlines())) <= columns
    assert terminal.screen().count("温") == 36
    draft = "a draft that is long enough to be wrapped again, more than once"
    terminal.type(draft)
    for width in (30, 120, 50):
        terminal.resize(width)
        terminal.type(str(width))
    screen = terminal.expect(f"le) ❯ {draft}3012050")
    assert (screen.count("❯"), screen.count("auto-edit")) == (2, 2)


def test_a_frame_that_erases_the_live_part_draws_it_again_and_still_takes_pastes(rig):
    rig.serve(stream(*[delta(content="More.\n\n"), 0.01] * 20, delta(content="The end.")))
    terminal = Tmux(rig)
    sent = terminal.record()
    terminal.resize(90)
    terminal.send("Go.")
    wait_for(lambda: b"The end." in sent())
    frames = re.split(rb"\x1b\[\?2026[hl]", sent())[:-1]
    erasing = [frame.rpartition(b"\x1b[?2004l")[2] for frame in frames if b"\x1b[J" in frame]
    assert erasing
    assert all(b"\x1b[?2004h" in rest and b"auto-edit" in rest for rest in erasing)


def test_a_resize_leaves_an_editors_screen_alone(rig):
    os.environ["EDITOR"] = "sh -c 'printf Editing; read line; printf Edited'"
    rig.serve()
    terminal = Tmux(rig)
    sent = terminal.record()
    terminal.press("M-g")
    terminal.expect("Editing")
    terminal.resize(60)
    terminal.press("Enter")
    wait_for(lambda: b"Edited" in sent())
    assert b"Editing\r\nEdited" in sent()


def test_no_color(rig):
    os.environ["NO_COLOR"] = "1"
    rig.put({"a": "x = 1\n"})
    rig.serve(edit("a", "1", "2"), says("`a`\n```python\nimport b\n```"))
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("Not verified")
    terminal.send("/context")
    terminal.expect("Working set")
    codes = {
        code
        for found in re.findall(r"\x1b\[([\d;]*)m", terminal.screen("-e"))
        for code in found.split(";")
    }
    assert {"1", "7"} <= codes <= {"0", "1", "2", "7", "39", "49"}


def test_keys_can_be_rebound(rig):
    rig.serve(
        keybindings={
            "clio.model.select": "F2",
            "Thinking.Cycle": ["ctrl+r"],
            "exit": "q",
            "exti": "f3",
        }
    )
    terminal = Tmux(rig)
    terminal.expect("`q` is no key")
    terminal.expect("Did you mean `exit`?")
    terminal.press("C-r")
    terminal.expect("(off)")
    terminal.press("F2")
    terminal.expect("Model > ")


@pytest.mark.parametrize(
    ("how", "status"),
    [("/quit", 0), ("C-d", 0), ("C-c", 0), (signal.SIGTERM, 143), (signal.SIGHUP, 129)],
)
def test_the_terminal_is_restored_and_nothing_is_left_running(rig, how, status):
    rig.serve(calls("bash", command="sleep 999"), autonomy="full-auto")
    terminal = Tmux(rig)
    terminal.send("Go.")
    wait_for(rig.sleepers)
    if how == "/quit":
        terminal.send(how)
    elif how == "C-c":
        terminal.press(how)
        terminal.expect("Cancelled. ❯ lab/m")
        terminal.tmux("send-keys", how, how)
    elif how == "C-d":
        terminal.press(how)
    else:
        psutil.Process(int(terminal.fact("pane_pid"))).children()[0].send_signal(how)
    assert "Traceback" not in terminal.expect(f"exit {status} restored")
    assert terminal.fact("wrap_flag") == "1"
    assert not rig.sleepers()
    assert rig.entries("turnEnd")[0]["status"] == "cancelled"


def test_a_closed_terminal_ends_quire_and_its_commands(rig):
    rig.serve(calls("bash", command="sleep 999"), autonomy="full-auto")
    terminal = Tmux(rig)
    terminal.send("Go.")
    wait_for(rig.sleepers)
    (process,) = psutil.Process(int(terminal.fact("pane_pid"))).children()
    terminal.close()
    wait_for(lambda: not is_running(process.pid) and not rig.sleepers())
    assert rig.entries("turnEnd")


def test_a_failure_to_start_or_to_answer_is_explained(rig):
    Tmux(rig, "--target", "none", ready="There is no target").expect("exit 2 restored")
    rig.serve(refuses(401, "bad key"), says("Now it works."))
    terminal = Tmux(rig)
    terminal.send("Go.")
    terminal.expect("✗ Failed:")
    terminal.send("Again.")
    terminal.expect("Now it works.")
