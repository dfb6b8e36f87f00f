"""The checkpoint that replaces summarised messages: the summary, refs and lists of files."""

from collections.abc import Iterable, Sequence
from itertools import chain

from quire.context.access import relative_path
from quire.context.cuts import SummaryCut
from quire.context.markers import ref_rows
from quire.context.tokens import PER_MESSAGE, text_tokens
from quire.context.working_set import WorkingSet
from quire.core.messages import Usage
from quire.core.text import block, clip_line
from quire.ledger.entries import Summarised

_MAX_FILES = 20
_OPENING = (
    "The earlier part of this conversation is summarised below. The user's own messages from it "
    "are above, as far as they fit. "
    'Nothing is lost: context(scope="recall") takes a ref, a path or a query.'
)


def summarised(
    view: WorkingSet,
    cut: SummaryCut,
    summary: str,
    pinned_notes: Sequence[str] = (),
    usage: Usage | None = None,
) -> Summarised:
    """Build the ledger entry for a cut. `pinned_notes` are repeated word for word."""
    earlier = view.summary
    succeeded = [unit for unit in cut.before if unit.outcome == "ok"]
    written = (path for unit in succeeded for path in unit.access.writes)
    modified = _latest_paths(view, earlier.modified_files if earlier else (), written)
    viewed = (each.path for unit in succeeded for each in unit.access.views if each.lines)
    read = _latest_paths(view, earlier.read_files if earlier else (), viewed)
    dropped = [f"{u.ref}: {clip_line(u.message.text, 400)}" for u in cut.lost_words][-3:]
    sections = [
        _OPENING,
        summary,
        *pinned_notes,
        block("user-messages-left-out", dropped),
        block("recallable-refs", _recallable_rows(view, cut)),
        block("read-files", [path for path in read if path not in modified]),
        block("modified-files", modified),
    ]
    checkpoint = "\n\n".join(filter(None, sections))
    change = text_tokens(checkpoint) + PER_MESSAGE - cut.freed
    return Summarised(
        summary=summary,
        checkpoint=checkpoint,
        first_kept=next((unit.ref for unit in cut.tail if unit.ref), None),
        trigger=cut.trigger,
        tokens_before=view.tokens,
        tokens_after=round((view.meter.estimate + change) * view.meter.scale),
        carried=tuple(unit.ref for unit in cut.carried),
        read_files=read,
        modified_files=modified,
        usage=usage,
    )


def _recallable_rows(view: WorkingSet, cut: SummaryCut) -> list[str]:
    """List the results that will be absent, except those whose markers stay in view."""
    leaving = [
        (unit.ref, unit.call.summary)
        for unit in reversed(cut.before)
        if unit.ref and unit.call and not unit.is_absent and unit not in cut.carried
    ]
    marked = {unit.ref for unit in cut.tail if unit.call and unit.is_absent}
    earlier = ((ref, call) for ref, call in view.absent_calls() if ref not in marked)
    return ref_rows(chain(leaving, earlier), len(leaving) + view.absent_call_count - len(marked))


def _latest_paths(
    view: WorkingSet, earlier: Iterable[str], paths: Iterable[str]
) -> tuple[str, ...]:
    in_order = [*earlier, *(relative_path(view.root, path) for path in paths)]
    return tuple(dict.fromkeys(reversed(in_order)))[:_MAX_FILES][::-1]
