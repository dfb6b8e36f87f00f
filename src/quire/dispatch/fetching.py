"""Merging, with a receipt of its own, the work that an unfinished run has left on a node."""

from contextlib import closing

from msgspec.structs import replace

from quire.agent.receipt_writer import opening_entry
from quire.core.records import new_id
from quire.core.work import RunJudgement
from quire.dispatch.attempt import closing_entry
from quire.dispatch.context import DispatchContext
from quire.dispatch.copies import MergeResult
from quire.dispatch.node_work import NodeWork, WorkRecord
from quire.ledger.entries import RunJudged, TurnClosed
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger


async def fetch_kept_work(context: DispatchContext, record: WorkRecord) -> MergeResult:
    """Merge kept work as a turn that can be undone. If that raises, the work is still kept."""
    work = NodeWork(context, record)
    merged = await work.merge(session := new_id(), None)
    order = replace(record.order, origin="user", parent_session=None, parent_run=None)
    settings = context.permissions().settings
    store = SessionStore(context.paths.sessions)
    with closing(Ledger(store.create(context.root, for_worker=True, name=session))) as ledger:
        opened = ledger.append(
            opening_entry(context.root, record.model, settings, record.run, order)
        )
        context.receipt_writer.open(ledger, opened)
        end = RunJudgement("succeeded", detail=f"The user fetched the work of run {record.run}.")
        closed = closing_entry(end, merged.closing_entry(TurnClosed("completed")))
        for entry in (merged.snapshot, RunJudged(end), closed):
            ledger.append(entry)
        await context.receipt_writer.seal(opened.run)
    await work.release()
    return merged.result
