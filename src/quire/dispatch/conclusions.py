"""What a batch comes to once its steps are over."""

from quire.core.errors import QuireError, UsageError
from quire.core.text import counted, listed
from quire.dispatch.briefs import verdict_of
from quire.dispatch.context import DispatchContext
from quire.dispatch.contracts import parsed
from quire.dispatch.merging import apply_edits
from quire.dispatch.recipes import ResultContract
from quire.dispatch.records import BatchRecord


async def conclude(host: DispatchContext, record: BatchRecord, applies: bool) -> tuple[str, bool]:
    """Return a sentence, if the topology has one, and whether it means failure.

    With `applies`, the winner of a contest is brought into the project.
    """
    last = {each.step: each.runs[-1] for each in record.assignments if each.runs}
    if record.topology == "review":
        newest = [*last.values()][-1:]
        verdict = (
            verdict_of(newest[0]) if newest and newest[0].commission.role == "reviewer" else None
        )
        if verdict and verdict.verdict == "pass":
            return f"The review passed in cycle {len(last) // 2}.", False
        if not (newest and newest[0].commission.role == "reviewer"):
            return "The builder did not succeed, so its work was not reviewed.", True
        how = "still fails" if verdict else "gave no usable verdict"
        return f"The review is exhausted: it {how}. The work is left as it is, for the user.", True
    if record.topology != "compete":
        return "", False
    judge = last.get("judge")
    is_usable = judge is not None and judge.state == "succeeded"
    winner = (
        str(parsed(ResultContract("judge-report"), judge.answer).winner)
        if judge and is_usable
        else ""
    )
    how = f'To apply one, use apply_winner={{"batch":"{record.id}","candidate":{winner or 1}}}.'
    if winner not in record.candidates or last[winner].state != "succeeded":
        return f"There is no winner. {how}", True
    if not applies:
        return f"Candidate {winner} won, and is not applied yet. {how}", False
    try:
        return f"Candidate {winner} won. {await apply_candidate(host, record, winner)}", False
    except QuireError as error:
        return f"Candidate {winner} won. {error} {how}", True


async def apply_candidate(host: DispatchContext, record: BatchRecord, candidate: str) -> str:
    if (edits := record.candidates.get(candidate)) is None:
        raise UsageError(f"Batch {record.id} has no candidate {candidate}.")
    async with host.changing([host.root / edit.path for edit in edits]):
        await apply_edits(host.runner, host.root, host.paths.blobs, edits, host.is_guarded)
    return f"Applied {counted(len(edits), 'file')}: {listed([edit.path for edit in edits], 10)}."
