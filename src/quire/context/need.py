"""An estimate of how much the model will need each unit again, for each of its tokens.

The weights follow how often later edits relied on each kind of message in recorded sessions.
What no edit shows, such as the need for an answer or a command's output, is a judgement.
"""

import math
from posixpath import basename

from quire.context.eviction import EvictionInput
from quire.context.path_index import PathIndex
from quire.context.timeline import excerpt_of
from quire.context.tokens import block_tokens, text_tokens
from quire.context.units import Unit, group_steps
from quire.core.messages import AssistantMessage

EXCERPT = 700
"""The new text of an edit, which a timeline shows."""
OWN_CHANGE = 450
"""A call that edits a file, which is the newest view of the very lines being worked on."""
REREAD = 330
"""A read of a file that was changed before it."""
LAST_ANSWER = 300
UNEDITED = 250
WRITTEN = 200
IN_PROGRESS = 150
"""A read of the file that was edited last."""
FINISHED = 90
"""A read of a file that was edited, after which the work moved on to others."""
SEARCH = 40
OTHER = 10
OUTDATED = -200
"""An older task list, or an older version of lines that were read again. It can always mislead."""

HALF_AGE = 12_000
"""A unit has half its weight once this many tokens have come after its step."""
FRESH = 150
FRESH_HALF_LIFE = 1_500
"""Whatever it is, a unit is needed for a short while."""
DOCUMENT = 2.5
"""A plan or a page that the model writes is revised far more often than its code."""
EARLIER_TURN = 0.4
NAMED = 1.6
"""A file that the user has named."""
OUTSIDE = 0.25
"""A file that is not in the project."""
LARGE_RESULT = 2_000
"""The size past which most of a result is never used."""

_PROSE = (".md", ".rst", ".tex")
_LIKE_READS = ("context", "dispatch")  # what the model recalled, and what workers found


def rate_need(state: EvictionInput, index: PathIndex) -> dict[Unit, float]:
    """Rate each reply, each timeline, and each result that is still whole."""
    steps = [step for step in group_steps(state.units) if step[0].is_reply]
    weights = {reply: _reply_weight(reply, results) for reply, *results in steps}
    for answer in [step[0] for step in steps if len(step) == 1][-1:]:
        weights[answer] = LAST_ANSWER
    for unit in (unit for unit in state.units if unit.timeline):
        weights[unit] = EXCERPT * text_tokens(excerpt_of([unit])) / unit.tokens
    last_changes = {path: unit for unit in index.results for path in unit.access.writes}
    for unit in (unit for unit in state.units if unit.call and not unit.evicted):
        weights[unit] = _result_weight(unit, index, last_changes)
    plans = [u for u in index.results if u.call and (u.call.name, u.outcome) == ("tasks", "ok")]
    weights |= {plan: OUTDATED for plan in plans[:-1] if not plan.evicted}
    asked = "\n".join(unit.message.text for unit in state.units if unit.is_from_user)
    # The model gets all the results of a step at once, so they are of one age.
    ends = {unit: step[-1].position + step[-1].tokens for step in steps for unit in step}
    ages = {u: state.added - ends.get(u, u.position + u.tokens) for u in weights}
    need = {u: _need(u, w * _relevance(u, w, asked), ages[u], state) for u, w in weights.items()}
    # However old it is, a file that is still to be edited in this turn outlasts finished ones.
    unedited = (u for u, w in weights.items() if u.call and w == UNEDITED and u.turn == state.turn)
    limit = min((need[unit] / 2 for unit in unedited), default=FINISHED)
    return need | {u: min(need[u], limit) for u, w in weights.items() if u.call and w == FINISHED}


def _relevance(unit: Unit, weight: float, asked: str) -> float:
    """Tell how likely an unedited file is to be edited, from where it is and who named it."""
    paths = [view.path for view in unit.access.views if view.lines]
    if weight != UNEDITED or not paths:
        return 1
    if any(basename(path) in asked for path in paths):
        return NAMED
    return 1 if any(path.startswith(f"{unit.root}/") for path in paths) else OUTSIDE


def _need(unit: Unit, weight: float, age: int, state: EvictionInput) -> float:
    if weight <= 0:
        return weight
    bulk: float = (1 + unit.tokens / LARGE_RESULT) ** 0.5 if unit.call else 1
    weight *= DOCUMENT if _changes_document(unit) else 1
    lasting = weight * (EARLIER_TURN if unit.turn < state.turn else 1) / (1 + age / HALF_AGE)
    return max(lasting, FRESH * math.exp2(-age / FRESH_HALF_LIFE)) / bulk


def _changes_document(unit: Unit) -> bool:
    calls = unit.message.calls if isinstance(unit.message, AssistantMessage) else []
    paths = [call.subject for call in calls if call.name in ("write", "edit")]
    paths += unit.timeline.written[-1:] if unit.timeline else ()
    return any(path.lower().endswith(_PROSE) for path in paths)


def _reply_weight(reply: Unit, results: list[Unit]) -> float:
    changes = (r.call for r in results if r.call and r.outcome == "ok" and r.access.writes)
    worths = ((WRITTEN if c.name == "write" else OWN_CHANGE) * block_tokens(c) for c in changes)
    return OTHER + sum(worths) / reply.tokens


def _result_weight(result: Unit, index: PathIndex, last_changes: dict[str, Unit]) -> float:
    assert result.call is not None
    newer = index.superseded_by(result)
    if newer and index.mutated_by(result):
        return OUTDATED
    if (newer and not newer.evicted) or index.resolved_by(result):
        return 0
    paths = [view.path for view in result.access.views if view.lines]
    if result.outcome != "ok" or not paths:
        shows_code = result.access.paths or "diff" in result.call.subject
        return UNEDITED if result.call.name in _LIKE_READS else SEARCH if shows_code else OTHER
    changes = [last_changes[path] for path in paths if path in last_changes]
    if not changes:
        return UNEDITED
    if all(change.position < result.position for change in changes):
        return REREAD
    latest = max(unit.step for unit in last_changes.values())
    return IN_PROGRESS if any(change.step == latest for change in changes) else FINISHED
