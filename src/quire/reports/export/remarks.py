"""The entries that an export tells in one sentence."""

from typing import assert_never

from quire.context.working_set import WorkingSet
from quire.ledger import entries
from quire.reports.export.parts import RemarkPart


def remark_on(entry: entries.Entry, before: WorkingSet) -> RemarkPart | None:  # noqa: C901
    """Return None for an entry that is routine, or that is shown as another kind of part."""
    match entry:
        case entries.ModelSet(model=model):
            text = f"The model is now {model.target}/{model.name}, window {model.window:,}."
            return RemarkPart(text) if before.model else None
        case entries.AutonomySet():
            return RemarkPart(f"Autonomy is now {entry.level}.") if before.autonomy else None
        case entries.Checked(passed=True):
            return RemarkPart(f"Check passed: {entry.check}", "good")
        case entries.Checked():
            return RemarkPart(f"Check failed: {entry.check}", "bad")
        case entries.TurnClosed():
            return _ending(entry)
        case entries.BoardSet():
            done = sum(not task.is_open for task in entry.tasks)
            return RemarkPart(f"Tasks: {done} of {len(entry.tasks)} are settled.")
        case entries.Remembered():
            return RemarkPart("The session's memory changed.")
        case entries.WorkerBegan():
            return RemarkPart(f"The worker {entry.agent} began run {entry.run}.")
        case entries.WorkerRan():
            return RemarkPart(f"The worker {entry.agent} ended run {entry.run}.")
        case entries.Recalled():
            return RemarkPart(f"Recalled {entry.ref}: {entry.tokens_readmitted:,} tokens")
        case entries.Granted():
            return RemarkPart(f"Approved for the session: {'; '.join(map(str, entry.grants))}")
        case entries.Protected():
            verb = "Released" if entry.released else "Protected"
            return RemarkPart(f"{verb} {entry.path}: {entry.reason}")
        case entries.Branched():
            return RemarkPart("The session came back to this point. What it left is not shown.")
        case entries.Unrecognised():
            return RemarkPart(f"This version of Quire cannot read entry {entry.id}.", "doubtful")
        case (
            entries.PromptSet()
            | entries.TurnOpened()
            | entries.Snapshotted()
            | entries.Settled()
            | entries.Said()
            | entries.ToolReturned()
            | entries.Evicted()
            | entries.Summarised()
        ):
            return None
        case _:
            assert_never(entry)


def _ending(turn: entries.TurnClosed) -> RemarkPart | None:
    unverified = turn.verification == "unvalidated_mutation"
    if turn.status == "completed" and not unverified:
        return None
    text = f"Turn {turn.status}" + (", with unverified changes" if unverified else "")
    text += f": {turn.reason}" if turn.reason else "."
    return RemarkPart(text, "bad" if turn.status == "failed" else "doubtful")
