"""/view and /commit, the commands for receipts."""

import asyncio
from pathlib import Path

from quire.chat.controller import ChatController
from quire.chat.ledger_events import format_time
from quire.chat.registry import command
from quire.core.errors import QuireError
from quire.core.screen import PickerRow, StyledText, Table
from quire.core.text import format_count, format_list


@command("view [verify] [run]", anytime=True, words=["verify"])
async def view(chat: ChatController, argument: str) -> None:
    """Show a run's receipt and findings, or verify it."""
    from quire.receipts.display import receipt_rows, verdict_rows
    from quire.receipts.evidence import RunEvidence

    words = argument.lower().split()
    verifies = words[:1] == ["verify"]
    if not (path := await _choose_receipt(chat, " ".join(words[verifies:]))):
        return
    evidence = await asyncio.to_thread(RunEvidence.load, chat.services.paths, path)
    show = chat.screen.show
    faults = evidence.verdict.faults
    if verifies:
        ending = StyledText("NOT verified.", "bad") if faults else StyledText("Verified.", "good")
        show(Table(f"Receipt {path.stem}", verdict_rows(evidence.verdict)), ending)
        return
    if evidence.receipt:
        show(Table("Receipt", receipt_rows(evidence.receipt)))
    warnings = (each for each in evidence.findings if each.severity == "warn")
    show(*(StyledText(f"{each.tag}: {each.message}", "warning") for each in warnings))


@command("commit [message]")
async def commit(chat: ChatController, message: str) -> None:
    """Commit with the trailers that receipts back, and seal a receipt for the commit."""
    from quire.receipts.commits.committer import Committer
    from quire.receipts.commits.repository import Repository

    await chat.session.configure({})
    screen = chat.screen
    repository = await Repository.containing(chat.services.tool_env.runner, chat.root)
    committer = Committer(chat.services.paths, repository, chat.settings.attribution)
    staged, unstaged = await committer.staged_paths(), await committer.unstaged_paths()
    everything = False
    if unstaged:
        choices = [_files_row(False, "What is staged", staged)] if staged else []
        choices.append(_files_row(True, "All changes", staged | unstaged))
        if (picked := await screen.pick("Commit", choices)) is None:
            return
        everything = picked
    elif not (staged or await committer.is_merging()):
        raise QuireError("There is nothing to commit.")
    if not (text := message or await screen.ask_text("Commit message")):
        return
    screen.show_running("Committing")
    try:
        done = await committer.commit(text, everything=everything)
    finally:
        screen.show_running(None)
    screen.show(StyledText(done.report), *(StyledText(each, "warning") for each in done.warnings))


async def _choose_receipt(chat: ChatController, name: str) -> Path | None:
    """Return the path of the named run's receipt, or of the one that the user picks."""
    from quire.receipts.archive import RunArchive, runs_in_project
    from quire.receipts.display import VERIFICATION_LABELS
    from quire.receipts.index import receipt_path

    runs = await asyncio.to_thread(RunArchive, chat.services.paths)
    if name:
        return runs.find(name)
    rows = runs_in_project(runs.paths, await asyncio.to_thread(runs.sealed_rows), chat.root)
    del rows[chat.settings.guardrails.max_dispatch_runs :]
    chat.screen.show(*(StyledText(fault, "warning") for fault in runs.faults))
    if not rows:
        raise QuireError("No run here has a receipt yet.")
    choices = [
        PickerRow(
            receipt_path(runs.paths, row.run_id),
            row.task,
            f"{format_time(row.started_at)} · {row.outcome} · "
            f"{VERIFICATION_LABELS[row.verification]}",
            f"{row.run_id} · {row.model}",
        )
        for row in rows
    ]
    return await chat.screen.pick("Runs", choices)


def _files_row(everything: bool, label: str, names: set[str]) -> PickerRow[bool]:
    note = f"{format_count(len(names), 'file')}: {format_list(sorted(names), 4)}"
    return PickerRow(everything, label, note)
