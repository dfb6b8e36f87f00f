"""/new, /clear, /resume, /tree, /fork, /export and /decisions: the commands for conversations."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress

from quire.chat.controller import ChatController
from quire.chat.ledger_events import PastTurn, format_time, list_turns
from quire.chat.registry import KeyBinding, command
from quire.context.working_set import decisions_in
from quire.core.errors import QuireError
from quire.core.screen import PickerRow, StyledText, Table
from quire.core.text import format_count
from quire.ledger import entries
from quire.ledger.overview import SessionOverview, build_overview
from quire.ledger.reader import LedgerReader
from quire.ledger.store import SessionStore
from quire.workspace.files import display_path

MAX_LISTED = 200

_FILES_STAY = StyledText("Files are as they were. /undo puts changes back.", "quiet")


@command("new")
async def new(chat: ChatController, _: str) -> None:
    """Start a new conversation."""
    if await _confirm_leaving(chat):
        await chat.open()


@command("clear", gives_way=True)
async def clear(chat: ChatController, _: str) -> None:
    """Clear the screen, and start a new conversation. /resume has the old one."""
    if await _confirm_leaving(chat):
        chat.screen.clear()
        await chat.open()


@command("resume [words]")
async def resume(chat: ChatController, query: str) -> None:
    """Go on with an earlier conversation in this project."""
    found = await asyncio.to_thread(_list_other_sessions, chat)
    if not found:
        raise QuireError("There is no other conversation in this project yet.")
    choices = []
    for each in found:
        note = f"{format_time(each.updated_at)} · {format_count(each.turns, 'turn')}"
        choices.append(PickerRow(each.id, each.task, note, f"{each.model}\n{each.task}"))
    if (chosen := await chat.screen.pick("Resume", choices, query)) and await _confirm_leaving(
        chat
    ):
        await chat.open(chosen)


@command("tree [words]", keys=[KeyBinding("session.tree", "alt+t", "Go back to an earlier turn")])
async def tree(chat: ChatController, query: str) -> None:
    """Go on from an earlier turn, on any branch."""
    ledger = chat.journal.ledger
    turns, active = await _read_turns(chat, every_branch=True), set(ledger.lineage())
    current_turn = next((turn for turn in reversed(turns) if turn.last in active), None)
    choices = []
    for each in turns:
        label = "· " * each.depth + each.words
        is_current = each is current_turn
        choices.append(PickerRow(each, label, format_time(each.at), each.answer, is_current))
    if (turn := await chat.screen.pick("Go on after", choices, query)) and turn is not current_turn:
        chat.session.branch(turn.last)
        await chat.announce_switch()
        chat.screen.show(_FILES_STAY)


@command("fork [words]")
async def fork(chat: ChatController, query: str) -> None:
    """Copy the conversation, to here or to before a message, and go on in the copy."""
    turns = reversed(await _read_turns(chat, every_branch=False))
    here: tuple[str | None, str] = (None, "")
    choices = [PickerRow(here, "Here, with everything")]
    choices += [PickerRow((t.before, t.words), t.words, format_time(t.at), t.answer) for t in turns]
    if (chosen := await chat.screen.pick("Fork before", choices, query)) and await _confirm_leaving(
        chat
    ):
        entry, words = chosen
        await chat.open(chat.session.fork(entry))
        chat.screen.show(_FILES_STAY)
        chat.screen.set_input(words)


async def _read_turns(chat: ChatController, *, every_branch: bool) -> list[PastTurn]:
    ledger = chat.journal.ledger
    if turns := await asyncio.to_thread(list_turns, ledger, every_branch=every_branch):
        return turns
    raise QuireError("This conversation has no turns yet.")


async def _confirm_leaving(chat: ChatController) -> bool:
    """Return whether to leave the session. If jobs are running, the user is asked."""
    if not (running := chat.services.jobs.running_here):
        return True
    choices = [PickerRow(False, "Stay"), PickerRow(True, "Go, and stop them")]
    title = f"This conversation has {format_count(len(running), 'running job')}"
    return bool(await chat.screen.pick(title, choices))


def _list_other_sessions(chat: ChatController) -> list[SessionOverview]:
    found: list[SessionOverview] = []
    for path in SessionStore(chat.services.paths.sessions).ledgers(chat.root):
        with suppress(QuireError, OSError):  # `quire session list` names those that are damaged
            if (each := build_overview(LedgerReader(path))).turns and each.id != chat.session.id:
                found.append(each)
        if len(found) == MAX_LISTED:
            break
    return found


@command("export [path]", anytime=True)
async def export(chat: ChatController, path: str) -> None:
    """Save the conversation as one HTML page, or as Markdown for a path that ends in .md."""
    from quire.reports.export import export_session

    name = os.path.expanduser(path.strip("'\""))  # noqa: PTH111
    ledger = chat.session.ledger_path
    destination = chat.start / name if name else None
    saved = await asyncio.to_thread(
        lambda: export_session(LedgerReader(ledger), chat.services.paths, destination)
    )
    chat.notify(f"Saved {display_path(chat.start, saved)}")


@command(
    "decisions", anytime=True, keys=[KeyBinding("decisions.open", "alt+d", "Show what you decided")]
)
async def decisions(chat: ChatController, _: str) -> None:
    """Show your answers, your standing approvals, and what was refused."""
    rows = await asyncio.to_thread(_decision_rows, chat.journal.ledger)
    lasting = sorted(("always", str(grant)) for grant in chat.services.tool_env.safety_rules.grants)
    in_project = Table("In this project (see `quire approvals --help`)", lasting)
    chat.show_tables(Table("Decisions", rows), in_project, empty="Nothing has been decided yet.")


def _decision_rows(ledger: LedgerReader) -> list[tuple[str, str]]:
    branch = ledger.branch()
    return [(format_time(each.at), text) for each in branch for text in _describe_decisions(each)]


def _describe_decisions(entry: entries.Entry) -> Iterator[str]:
    match entry:
        case entries.ToolReturned(outcome="blocked", message=result):
            yield result.text.removesuffix(" The call did not run.")
        case entries.ToolReturned():
            yield from decisions_in(entry)
        case entries.Granted():
            yield from (f"Allowed for the session: {grant}" for grant in entry.grants)
        case entries.Protected():
            yield f"{'Released' if entry.released else 'Protected'} {entry.path}: {entry.reason}"
