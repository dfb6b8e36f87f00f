"""/run, /agents, /share, the board of workers, and their lines above the composer."""

import asyncio
import re
from collections import Counter
from functools import partial
from typing import Any

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, Panel, command, gauge
from quire.core.errors import UsageError
from quire.core.messages import WORKER_RESULT
from quire.core.schema import SchemaError, convert_strictly, fit_to_schema, schema_of
from quire.core.screen import PickerRow, StyledText, Table, Tone
from quire.core.text import clip_line, did_you_mean
from quire.core.work import WorkerRun
from quire.dispatch.lazy import LazyDispatcher
from quire.dispatch.request import WorkerTask
from quire.ledger.entries import WorkerRunEnded

_FLAGS = {
    "--agent-profile": "profile",
    "--runtime": "runtime",
    "--target": "target",
    "--model": "model",
    "--node": "node",
    "--thinking": "thinking_level",
    "--tool-profile": "tool_profile",
    "--require": "requires",
    "--share": "",
}
_MAX_LIVE = 5
_MAX_PAST = 50
_LIVE_PROSE = 6


@command("run [flags] agent task", anytime=True)
async def run(chat: ChatController, argument: str) -> None:
    """Start a worker. The model learns of its result only with --share or /share."""
    worker_task, shares = _parse_run(argument)
    session = chat.session
    batch = chat.dispatcher.start_for_user(worker_task)
    await asyncio.wait([batch.task], timeout=1)
    if not (batch.is_over or any(each.runs for each in batch.assignments.values())):
        chat.screen.show(StyledText("The worker waits for a free slot. Alt+W lists it.", "quiet"))
    await asyncio.wait([batch.task])
    if batch.record.failed:
        chat.screen.show(StyledText(batch.record.conclusion, "bad"))
    ended = (each.last for each in batch.assignments.values())
    for each in filter(None, ended) if shares and chat.session is session else ():
        _share(chat, each)


@command("delegate [--share] agent task", anytime=True)
async def delegate(chat: ChatController, argument: str) -> None:
    """Give a task to another coding agent, under Quire's policy."""
    names = [each.id.lower() for each in chat.session.services.settings.delegation.agents]
    if not names:
        raise UsageError("There are no delegates. /interop looks for other agents.")
    if (words := argument.removeprefix("--share").lower().split())[1:] and words[0] in names:
        return await run.action(chat, argument)
    raise UsageError(f"Give one of {', '.join(names)}, and a task.")


@command("agents", anytime=True)
async def agents(chat: ChatController, _: str) -> None:
    """List the agents that /run can start."""
    recipes = chat.dispatcher.recipes().all
    chat.screen.show(Table("Agents", [(r.id, r.description) for r in recipes if r.is_for_users]))


@command("share [run]", anytime=True)
async def share(chat: ChatController, name: str) -> None:
    """Give the model a worker's result, by default that of the last one that you started."""
    from quire.chat.past_workers import load_past_run

    start = name.strip().lower()
    ran = _ended_workers(chat)
    own = [e.run for e in ran if e.origin == "user" and not e.is_internal]
    found = [e.run for e in ran if e.run.startswith(start)] if start else own
    if not found or (start and found[1:]):
        raise UsageError("Name one worker that has ended in this conversation. Alt+W lists them.")
    if (past := load_past_run(chat.dispatcher.context.paths, found[-1])) is None:
        raise UsageError(f"Run {found[-1]} cannot be shared: receipt unavailable.")
    _share(chat, past)


@command(
    "workers", anytime=True, keys=[KeyBinding("dispatchBoard.toggle", "alt+w", "Show the workers")]
)
async def workers(chat: ChatController, _: str) -> None:
    """List this session's workers, and steer or cancel one."""
    from quire.chat.past_workers import load_past_run
    from quire.dispatch.reports import run_heading, run_report, tool_line

    dispatcher = chat.dispatcher
    queued = [each for each in dispatcher.assignments if not (each.runs or each.is_over)]
    live = {run.id: run for run in dispatcher.runs}
    earlier = (
        load_past_run(dispatcher.context.paths, e.run)
        for e in _ended_workers(chat)[-_MAX_PAST:]
        if e.run not in live
    )
    runs = {run.id: run for run in earlier if run} | live
    if not (runs or queued):
        return chat.screen.show(StyledText("No worker has run yet. /run starts one.", "quiet"))
    rows = [
        PickerRow(r.id, run_heading(r), _progress(r), tool_line(r)) for r in reversed(runs.values())
    ]
    rows += [
        PickerRow(e.id, f"{e.step.recipe.id} · {e.step.worker_task.task}", "queued") for e in queued
    ]
    if (name := await chat.screen.pick("Workers", rows)) is None:
        return None
    if name in runs and runs[name].settlement:
        return chat.screen.show(StyledText(run_report(runs[name])))
    return await _control_worker(chat, name)


async def _control_worker(chat: ChatController, name: str) -> None:
    from quire.dispatch.reports import run_report

    assignment = chat.dispatcher.find(name)
    actions = [PickerRow(each.lower(), each) for each in ("Steer", "Cancel", "Show")]
    action = await chat.screen.pick(f"Run {name}", actions)
    if action == "steer" and (text := await chat.screen.ask_text("Tell the worker")):
        if assignment.is_over:
            raise UsageError("That worker has ended, so it was not told.")
        assignment.guide(text)
    elif action == "cancel":
        assignment.cancel()
    elif action == "show" and assignment.last:
        chat.screen.show(StyledText(run_report(assignment.last)))


@command(
    "background",
    anytime=True,
    keys=[KeyBinding("dispatch.background", "alt+s", "Let workers run on")],
)
async def background(chat: ChatController, _: str) -> None:
    """Let the model go on while the workers that it waits for keep running."""
    if not chat.dispatcher.detach():
        chat.screen.show(StyledText("The model is waiting for no worker.", "quiet"))


@gauge(rank=2, place=65)
def fleet(chat: ChatController) -> StyledText | None:
    counts = Counter[str](each.commission.started_by for each in _running_workers(chat))
    if len(counts) > 1:
        from quire.dispatch.reports import ORIGIN_MARKS

        parts = (f"{mark}{counts[who]}" for who, mark in ORIGIN_MARKS.items() if who in counts)
        return StyledText(" ".join(parts), "accent")
    return StyledText(f"fleet {counts.total()}", "accent") if counts else None


def _live_lines(chat: ChatController, width: int) -> list[StyledText]:
    running = _running_workers(chat)
    room = _LIVE_PROSE // max(1, len(running))
    lines = [line for run in running[:_MAX_LIVE] for line in _live_block(run, width, room)]
    more = len(running) - _MAX_LIVE
    return lines + ([StyledText(f"and {more} more", "quiet")] if more > 0 else [])


def _live_block(run: WorkerRun, width: int, room: int) -> list[StyledText]:
    """Draw a heading, and down a rail as many of the newest lines as there is `room` for."""
    from textwrap import wrap

    from quire.dispatch.reports import run_heading, tool_line

    tone: Tone = "bad" if run.context >= 0.95 else "warning" if run.context >= 0.8 else "quiet"
    about = " · ".join(filter(None, (run_heading(run), _progress(run), tool_line(run))))
    paragraphs = run.answer[-width * _LIVE_PROSE :].splitlines()
    prose = [line for each in paragraphs for line in wrap(each, max(10, width - 6))]
    return [StyledText(about, tone), *(StyledText(f"│ {line}") for line in prose[-max(1, room) :])]


live = Panel(_live_lines)


def _progress(run: WorkerRun) -> str:
    return run.state if run.state != "running" else f"running, context {run.context:.0%}"


def _running_workers(chat: ChatController) -> list[WorkerRun]:
    dispatcher = chat.session.services.plugin(LazyDispatcher)
    return (
        [each for each in dispatcher.instance.runs if not each.settlement]
        if dispatcher.instance
        else []
    )


def _ended_workers(chat: ChatController) -> list[WorkerRunEnded]:
    branch = chat.session.services.journal.ledger.branch()
    return [entry for entry in branch if isinstance(entry, WorkerRunEnded)]


def _share(chat: ChatController, run: WorkerRun) -> None:
    from quire.dispatch.reports import MAX_SHOWN

    about = f"{WORKER_RESULT} {run.commission.agent} · run {run.id} · {run.state}"
    said = "\n".join(filter(None, (run.settlement.detail if run.settlement else None, run.answer)))
    note = f"{about} · shared by the operator\n{clip_line(said, MAX_SHOWN)}"
    chat.enqueue(f"/share {run.id}", partial(chat.run_turn, note, attaches=False))


def _parse_run(argument: str) -> tuple[WorkerTask, bool]:
    values: dict[str, Any] = {"requires": []}
    shares = False
    rest = argument.strip()
    while found := re.match(r"(--share)\s+|(--[\w-]+)[=\s]\s*(\S+)\s*", rest):
        flag = found[1] or found[2]
        rest = rest[found.end() :]
        if flag not in _FLAGS:
            raise UsageError(f"/run has no flag {flag}. {did_you_mean(flag, _FLAGS)}")
        shares |= flag == "--share"
        if flag != "--share":
            values[_FLAGS[flag]] = (
                [*values["requires"], found[3]] if flag == "--require" else found[3]
            )
    if len(words := rest.split(maxsplit=1)) < 2:
        raise UsageError("Give an agent and a task, as in: /run tester Cover the parser")
    try:
        given = fit_to_schema(
            values | {"agent": words[0], "task": words[1]}, schema_of(WorkerTask), convert=False
        )
        return convert_strictly(given, WorkerTask), shares
    except SchemaError as error:
        raise UsageError(str(error)) from None
