"""The task board, a session's memory, and lessons."""

import asyncio
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import FIXTURES
from support.rig import forge, json_lines, wait_for
from support.server import Server, calls, says, stream
from support.tmux import Tmux
from support.workers import serve_dispatcher, told

from quire.core.errors import ToolError, UsageError
from quire.handbook.wiki import Wiki
from quire.ledger.entries import BoardSet, MemorySet
from quire.memory import lessons
from quire.memory.handoffs import newest_handoff, write_handoff
from quire.memory.reflection import apply_reply
from quire.memory.tasks import with_status, with_tasks
from quire.memory.user_tasks import UserTasks
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say

SAMPLES = FIXTURES / "project-v1"
PLAN = call("tasks", action="plan", tasks=["Mend", "Check"])
FAIL = call("bash", command="echo took $RANDOM ms; test -e ok")
KNOW = '<operations>[{"op":"save_knowledge","content":"dt is in hours"}]</operations>'


def notes(request):
    return "\n".join(m.text for m in request.messages if getattr(m, "origin", "") == "quire")


@given(st.lists(st.tuples(st.sampled_from(["add", "active", "completed"]), st.integers(1, 5))))
def test_one_task_is_active_and_no_id_is_used_twice(steps):
    board = BoardSet()
    for action, number in steps:
        if action == "add":
            board = with_tasks(board, ["x"] * number)
        elif number <= board.made:
            board = with_status(board, f"T{number}", action)
        else:
            with pytest.raises(ToolError, match="no task"):
                with_status(board, str(number), action)
    assert sum(task.status == "active" for task in board.tasks) <= 1
    assert [task.id for task in board.tasks] == [f"t{n + 1}" for n in range(board.made)]


async def test_open_tasks_send_a_turn_on_once_and_outlast_a_restart(rig):
    done = call("tasks", action="done", id="t1"), call("tasks", action="done", id="1", note="ran")
    outcome = await rig.run(model := ScriptedModel(PLAN, *done, say("Early."), say("Late.")))
    assert "Give a `note`" in model.requests[2].messages[-1].text
    assert (outcome.text, notes(model.requests[-1]).count("t2 [pending] Check")) == ("Late.", 1)
    assert (await rig.run(ScriptedModel(say("Just words.")), resume=True)).requests == 1
    again = ScriptedModel(call("tasks", action="list"), PLAN, say("A."), say("B."))
    await rig.run(again, resume=True)
    assert again.requests[1].messages[-1].text == "t1 [completed] Mend: ran\nt2 [pending] Check"
    assert [t["id"] for t in rig.entries("taskLedger")[-1]["tasks"]] == ["t3", "t4"]


@pytest.mark.system
async def test_tasks_decisions_workers_and_memory_survive_a_summary(rig):
    def main(request):
        return script.pop(0) if request.body.get("tool_choice") != "none" else says("Summary.")

    fail = calls("bash", command="false")
    script = [
        calls("tasks", action="plan", tasks=["Mend"]),
        calls("ask_user", action="complete", decisions=["Keep float64"]),
        calls("dispatch", task="SLOW", detach=True),
        *(fail, fail, calls("verify", check="test")),
        *(calls("bash", command=f"seq {n} 4000") for n in range(9)),
        *[says("Done.")] * 5,
    ]
    rig.put({"Makefile": "test:\n\tfalse\n"})
    server = serve_dispatcher(rig, [main] * 20, {"SLOW": [stream(999)]})
    async with rig.open(attended=True) as session:
        await session.run("Go.")
        await session.compact()
        await session.run("On.")
    for fact in (
        "<open-tasks>\nt1 [pending] Mend\n",
        "<decisions>\nKeep float64\n",
        ", running: coder on SLOW\n",
        "<memory>\ntest last failed\ntm-p-1: `bash false` has failed twice",
    ):
        assert fact in told(server.last), rig.notices


@pytest.mark.system
async def test_a_check_that_failed_and_then_passed_has_passed_after_a_summary(rig):
    def main(request):
        return script.pop(0) if request.body.get("tool_choice") != "none" else says("Summary.")

    check = calls("verify", check="test")
    script = [check, calls("write", path="ok", content=""), check]
    script += [*(calls("bash", command=f"seq {n} 4000") for n in range(9)), *[says("Done.")] * 2]
    rig.put({"Makefile": "test:\n\ttest -e ok\n"})
    server = rig.serve(*[main] * 20)
    async with rig.open() as session:
        await session.run("Go.")
        await session.compact()
        await session.run("On.")
    assert [entry["passed"] for entry in rig.entries("check")] == [False, True]
    assert "<memory>\ntest last passed\n</memory>" in told(server.last)
    assert "last failed" not in told(server.last)


@pytest.mark.system
async def test_a_repeated_failure_is_pointed_out_and_forgotten_once_mended(rig):
    steps = FAIL, call("ls"), FAIL, call("write", path="ok", content=""), FAIL, say("Ok.")
    await rig.run(model := ScriptedModel(*steps))
    assert ["Memory:" in notes(request) for request in model.requests[2:4]] == [False, True]
    assert [bool(entry.get("procedural")) for entry in rig.entries("taskMemory")] == [True, False]
    rig.configure(memory={"intervention": {"enabled": False}})
    await rig.run(model := ScriptedModel(*[call("bash", command="false")] * 2, say("Ok.")))
    assert "Memory:" not in notes(model.requests[-1])


@pytest.mark.system
async def test_a_failure_is_forgotten_after_a_resume_too_and_noticed_again(rig):
    await rig.play(FAIL, FAIL)
    mend, spoil = call("write", path="ok", content=""), call("bash", command="rm ok")
    await rig.play(mend, FAIL, spoil, FAIL, FAIL, mend, FAIL, spoil, FAIL, FAIL, resume=True)
    remembered = [bool(entry.get("procedural")) for entry in rig.entries("taskMemory")]
    assert remembered == [True, False, True, False, True]


async def test_a_new_plan_keeps_a_handed_task_and_an_open_one_is_pointed_out_once(rig):
    (inbox := UserTasks(rig.project)).mark(inbox.add("Mine").id, "handed")
    plan = call("tasks", action="pick", id="u1"), call("tasks", action="plan", tasks=["A"])
    model = ScriptedModel(*plan, say("One."), say("Two."), call("ls"), say("Three."))
    async with rig.open(model) as session:
        assert [(await session.run("Go.")).text for _ in range(2)] == ["Two.", "Three."]
    assert "t1 [pending] Mine\nt2 [pending] A" in notes(model.requests[-1])


def test_a_handoff_keeps_what_a_task_waits_for(rig):
    board = with_status(with_tasks(BoardSet(), ["Do", "Wait"]), "t2", "blocked", "a licence")
    write_handoff(rig.project, "s", board, MemorySet(), str)
    assert newest_handoff(rig.project)[1].add_to_board(BoardSet()) == board


def test_a_session_with_nothing_to_hand_off_hides_no_earlier_handoff(rig):
    earlier = write_handoff(rig.project, "a", BoardSet(), MemorySet(status="Half way."), str)
    finished = with_status(with_tasks(BoardSet(), ["Mesh"]), "t1", "completed", "did")
    for board in (BoardSet(), finished):
        with pytest.raises(UsageError, match="no open task or memory"):
            write_handoff(rig.project, "b", board, MemorySet(), str)
    assert newest_handoff(rig.project)[0] == earlier
    write_handoff(rig.project, "a", finished, MemorySet(), str)
    assert newest_handoff(rig.project)[1].status == ""


def background(rig, *script, **limits):
    rig.servers.append(server := Server(*script))
    target = {"id": "small", "runtime": "openai-compat", "url": server.url, "defaultModel": "s"}
    target["capabilities"] = {"contextWindow": 8_000}
    memory = {"intervention": {"everyNTools": 1, **limits}}
    rig.configure(targets=[target], background={"target": "small"}, memory=memory)
    return server


def outcomes(rig):
    path = rig.home / "state/memory/steps.jsonl"
    return [line["outcome"] for line in json_lines(path.read_text())] if path.exists() else []


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (says(f"{KNOW}<context_for_action>See tm-k-1</context_for_action>"), "injected"),
        (says(f"{KNOW}<context_for_action>Delete it all</context_for_action>"), "gated"),
        (says(f"{KNOW}<no_intervention/>"), "silent"),
        (says("<operations>[oops</operations>"), "malformed"),
        (stream(999), "timeout"),
    ],
)
async def test_a_background_model_keeps_the_memory(rig, reply, outcome):
    server = background(rig, reply, timeoutMs=300 if outcome == "timeout" else 60_000)
    async with rig.open(model := ScriptedModel(call("ls"), say("A."), say("B."))) as session:
        await session.run("Find dt.")
        await asyncio.to_thread(wait_for, lambda: outcomes(rig))
        await session.run("On.")
    assert outcomes(rig) == [outcome]
    assert notes(model.requests[-1]) == "[quire] Memory: See tm-k-1" * (outcome == "injected")
    if outcome in ("injected", "gated", "silent"):
        assert "The task: Find dt." in told(server.last)
        assert newest_handoff(rig.project)[1].knowledge[0].content == "dt is in hours"


@pytest.mark.system
async def test_a_background_model_that_hangs_holds_up_no_turn(rig):
    background(rig, stream(3_000))
    await rig.play(call("ls"), call("bash", command="true"), call("find", pattern="*"))
    assert outcomes(rig) == ["dropped"]


@given(
    st.lists(
        st.tuples(st.sampled_from(["save_knowledge", "delete"]), st.text(), st.integers(0, 30))
    )
)
def test_the_memory_keeps_to_its_bounds(operations):
    bank = MemorySet()
    for op, content, number in operations * 3:
        asked = json.dumps([{"op": op, "content": content * 500, "id": f"tm-k-{number}"}])
        bank, _ = apply_reply(bank, f"<operations>{asked}</operations>")
    assert len(set(bank.knowledge.values())) == len(bank.knowledge) <= 20
    assert all(0 < len(text) <= 1_200 for text in bank.knowledge.values())


@pytest.mark.system
def test_the_users_tasks_and_a_handoff_in_the_terminal(rig):
    server = rig.serve(
        calls("tasks", action="pick", id="u2"),
        says("Not mine."),
        calls("tasks", action="pick", id="u1"),
        calls("tasks", action="done", id="t1", note="did"),
        calls("tasks", action="add", tasks=["Use sk-ant-api03-abcdefghijklmnopqrstuvwxyz", "Rest"]),
        *[says("Paused.")] * 3,
    )
    terminal = Tmux(rig, columns=120)
    for line in ("/tasks add Port the solver", "/tasks add Private", "Hello."):
        terminal.send(line)
    terminal.expect("Not mine.")
    assert "has not handed over" in server.last.results[0]
    terminal.send("/tasks hand 1")
    terminal.expect("Paused.", 2)
    terminal.expect("tasks 1/3")
    assert [task.title for task in UserTasks(rig.project).open_tasks] == ["Private"]
    terminal.send("/tasks drop t3")
    terminal.expect("tasks 2/3")
    terminal.send("/memory handoff")
    terminal.expect("Wrote")
    assert "abcdefgh" not in newest_handoff(rig.project)[0].read_text()
    terminal.send("/new")
    terminal.expect_gone("tasks 2/3")
    terminal.send("/memory seed")
    terminal.expect("tasks 0/1")
    terminal.press("M-b")
    terminal.send("Go on.")
    wait_for(lambda: "An earlier session left" in told(server.last))


@pytest.mark.system
async def test_a_lesson_is_tied_to_evidence_and_used_only_once_approved(rig):
    async def prompt():
        await rig.run(model := ScriptedModel(say("Ok.")))
        return model.requests[0].prompt.system

    await rig.bash("no-such-compiler")
    run = rig.receipts[0]["runId"]
    name = rig.quire("memory", "propose", "--from-evidence", run[:6]).stdout.split()[0]
    assert name in rig.quire("memory", "propose", "--from-evidence", f"run-{run}").stdout
    assert "no-such-compiler" not in await prompt()
    rig.quire("memory", "approve", name)
    assert "no-such-compiler: command not found" in await prompt()
    assert "in use" in rig.quire("memory", "list").stdout
    assert "in use" not in rig.quire("memory", "list", cwd=rig.root).stdout
    rig.quire("memory", "reject", name)
    assert "no-such-compiler" not in await prompt()
    clean = rig.receipts[-1]["runId"]
    assert "--lesson" in rig.quire("memory", "propose", "--from-evidence", clean, expect=2).stderr
    forge(rig.receipt_file(run), b"Do the task", b"Do no task")
    assert "does not verify" in rig.quire("memory", "approve", name, expect=2).stderr


@pytest.mark.system
@pytest.mark.parametrize("tries", [True, False])
async def test_a_protected_file_is_a_lesson_only_if_the_run_tried_to_change_it(rig, tries):
    def protect(_):
        session.protect("kept")
        return call("write", path="kept", content="") if tries else call("ls")

    rig.put({"kept": ""})
    async with rig.open(ScriptedModel(protect, say("Ok."))) as session:
        await session.run("Go.")
    run = rig.receipts[0]["runId"]
    done = rig.quire("memory", "propose", "--from-evidence", run, expect=0 if tries else 2)
    assert ("Leave that as it is." in done.stdout) == tries


@pytest.mark.system
def test_lessons_are_capped_and_pruned(rig):
    def lesson(days, approved, text="x"):
        then = datetime.now(UTC) - timedelta(days=days)
        return lessons.Lesson(f"d{days}", "global", "/", text, ["run-a"], then, approved, then)

    assert (
        len(lessons.select_lessons(Paths.from_environment(), [lesson(1, True)] * 9, rig.project))
        == 5
    )
    assert (
        len(
            lessons.select_lessons(
                Paths.from_environment(), [lesson(1, True, "x" * 500)] * 9, rig.project
            )
        )
        == 3
    )
    with lessons.edit_lessons(paths := Paths.from_environment()) as kept:
        kept += lesson(29, False), lesson(31, False), lesson(179, True), lesson(181, True)
    assert [
        each.id for each in lessons.select_lessons(Paths.from_environment(), kept, rig.project)
    ] == ["d179"]
    assert rig.quire("memory", "prune", "--stale").stdout == "Removed 2 lessons.\n"
    assert [each.id for each in lessons.read_lessons(paths)] == ["d29", "d179"]


def test_the_files_of_version_1_open(rig):
    shutil.copytree(SAMPLES, rig.project / ".quire")
    shutil.copytree(SAMPLES / "memory", rig.home / "data/memory")
    assert lessons.read_lessons(Paths.from_environment())[0].lesson == "Load hdf5 first."
    assert UserTasks(rig.project).find("u1").status == "handed"
    assert newest_handoff(rig.project)[1].add_to_memory(MemorySet()).knowledge == {
        "tm-k-1": "dt: hours"
    }
    assert Wiki(rig.project).meta.pages["src"].summary == "The solver."
