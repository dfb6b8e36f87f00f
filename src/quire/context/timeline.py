"""Timelines: what a run of old steps read, changed, ran and concluded, in a row for each.

A timeline is a note and holds no call, so that a model has no shortened call to imitate.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from quire.context.access import ALL_LINES, LAST_LINE, FileView, asks_for_help, relative_path
from quire.context.tokens import PER_MESSAGE, text_tokens
from quire.context.units import Unit, group_steps
from quire.core.messages import TIMELINE_HEADING, AssistantMessage, ToolCall
from quire.core.patch_calls import expand_patch_call, replacements
from quire.core.patches import BEGIN, END
from quire.core.records import Record, strings_in
from quire.core.text import format_count, format_list, line_count, one_line
from quire.ledger.entries import Timeline

NOTE_TOKENS = PER_MESSAGE + text_tokens(TIMELINE_HEADING)
"""What a timeline takes apart from its rows."""

# A row is a ref, one of these words, and the rest. A higher figure keeps it for longer.
_LIFETIMES = {"answered": 6, "changed": 4, "said": 3, "ran": 1.5, "read": 1, "used": 1}
_ROW = re.compile(rf"\w+ (?P<subject>(?P<kind>{'|'.join(_LIFETIMES)}) .*?)(?: -> .*)?")
_PATCH = re.compile(rf"(?ms)^{re.escape(BEGIN)}$.*?^{re.escape(END)}$")
_FAILURES = {"error": "failed", "blocked": "denied", "interrupted": "interrupted"}

_SUBJECT_WIDTH = 90
_SAID_WIDTH = 200
_ANSWER_WIDTH = 400
_CHANGE_WIDTH = 70
_MAX_FILES = 60
_EXCERPT = "\nThe last of these steps put in this text:\n"
_PUT_IN = " -> put in "
_LEFT_OUT = "Older steps are not listed. Search for them by path or query."


class Run(Record, frozen=True):
    """Adjacent steps and timelines to fold into one, with any `excerpt` of the last."""

    units: Sequence[Unit]
    excerpt: str = ""


def excerpt_of(step: Sequence[Unit]) -> str:
    """Return the text that a step's edits put in, which is about half of their calls."""
    if timeline := step[0].timeline:
        return "".join(timeline.text.partition(_EXCERPT)[1:])
    made = (each for u in step if u.call and _has_written(u) for each in _expand_patch(u.call))
    calls = (call for call in made if call.name == "edit")
    passages = [
        f"--- {call.subject}\n{new}" for call in calls for _, new in replacements(call) if new
    ]
    # The model takes a line in this role that starts so for Quire's own word.
    passages = [text for text in passages if "[quire]" not in text]
    return _EXCERPT + "\n".join(passages) if passages else ""


def rows_of(step: Sequence[Unit]) -> list[str]:
    """Return the rows for a reply and its results, or those of an earlier timeline."""
    reply, *results = step
    if reply.timeline:
        return list(filter(_ROW.fullmatch, reply.timeline.text.partition(_EXCERPT)[0].split("\n")))
    rows = [_call_row(reply, result) for result in results]
    if reply.ref and (text := reply.message.text.strip()):
        is_whole = isinstance(reply.message, AssistantMessage) and reply.message.stop == "stop"
        is_answer = is_whole and not results
        kind, width = ("answered", _ANSWER_WIDTH) if is_answer else ("said", _SAID_WIDTH)
        rows.insert(0, f'{reply.ref} {kind} "{one_line(text, width)}"')
    return [row for row in rows if _ROW.fullmatch(row)]  # a row needs a ref


def rows_tokens(rows: Iterable[str]) -> int:
    return sum(text_tokens(row + "\n") for row in rows)


def make_timelines(runs: Sequence[Run], room: int | None) -> list[Timeline]:
    """Fold each run of steps. With `room`, the rows that matter least are left out to fit it."""
    rows = [[row for step in group_steps(run.units) for row in rows_of(step)] for run in runs]
    every = [row for each in rows for row in each]
    kept = set(every) if room is None else _rows_that_fit(every, room)
    return [_timeline(run, own, kept) for run, own in zip(runs, rows, strict=True)]


def files_touched(units: Iterable[Unit]) -> tuple[list[str], list[str]]:
    """Return the files that units read and wrote, relative to the project, the latest last."""
    read: list[str] = []
    written: list[str] = []
    for unit in (unit for unit in units if unit.outcome == "ok"):
        viewed = (view.path for view in unit.access.views if view.lines)
        read += (
            unit.timeline.read if unit.timeline else (relative_path(unit.root, p) for p in viewed)
        )
        written += (relative_path(unit.root, path) for path in unit.access.writes)
    return read, written


def latest_paths(paths: Sequence[str], most: int) -> tuple[str, ...]:
    """Return the last of some paths, each once and in order."""
    return tuple(dict.fromkeys(reversed(paths)))[:most][::-1]


def _timeline(folded: Run, rows: list[str], kept: set[str]) -> Timeline:
    run = folded.units
    read, written = (latest_paths(paths, _MAX_FILES) for paths in files_touched(run))
    lines = [row for row in rows if row in kept]
    if len(lines) < len(rows) or any(u.timeline and _LEFT_OUT in u.timeline.text for u in run):
        listed = "\n".join(row for row in lines if " changed " in row)
        others = [one_line(path, _SUBJECT_WIDTH) for path in written if path not in listed][::-1]
        changes = f" They changed {format_list(others, _MAX_FILES // 2)}." if others else ""
        lines.insert(0, _LEFT_OUT + changes)
    text = "\n".join([TIMELINE_HEADING, *lines]) + folded.excerpt
    freed = sum(unit.tokens for unit in run) - PER_MESSAGE - text_tokens(text)
    steps = sum(not (unit.call or unit.timeline) for unit in run)
    return Timeline(tuple(unit.ref for unit in run if unit.ref), text, freed, steps, read, written)


def _rows_that_fit(rows: Sequence[str], room: int) -> set[str]:
    """Choose rows by age and kind. Of those on one subject, only the latest stays, edits aside.

    So a failure is never listed without the pass that followed it.
    """
    ages: dict[str, tuple[float, str]] = {}
    for age, row in enumerate(reversed(rows), start=1):
        if parts := _ROW.fullmatch(row):
            subject = row if parts["kind"] == "changed" and _PUT_IN in row else parts["subject"]
            ages.setdefault(subject, (age / _LIFETIMES[parts["kind"]], row))
    kept = set()
    for _, row in sorted(ages.values()):
        if (room := room - rows_tokens([row])) < 0:
            break
        kept.add(row)
    return kept


def _call_row(reply: Unit, result: Unit) -> str:
    """Describe a call, under the ref of the side that holds its bulk."""
    call = result.call
    assert call is not None
    access = result.access
    ref = result.ref or reply.ref
    failure = _FAILURES.get(result.outcome or "interrupted")
    files = "" if failure else _listed(relative_path(result.root, path) for path in access.writes)
    if not (failure or files) and _is_read(result):
        return f"{ref} read {_listed(_views(result))}"
    if files and call.name != "bash":
        return f"{reply.ref or ref} changed {files}{_change(call)}"
    subject = one_line(call.subject or " ".join(strings_in(call.arguments)), _SUBJECT_WIDTH)
    whole = f"(call: {reply.ref})" if reply.ref and subject.endswith("…") else ""
    outcome = (failure, result.outline and f'"{result.outline}"', whole)
    ending = f" -> {' '.join(filter(None, outcome))}" if any(outcome) else ""
    has_run = call.name in ("bash", "verify") and call.subject and not asks_for_help(call)
    if has_run and call.name == "bash":
        return f"{ref} {f'changed {files} with' if files else 'ran'} `{subject}`{ending}"
    kind = "ran" if has_run else "used"
    return f"{ref} {kind} {one_line(f'{call.name} {subject}', 2 * _SUBJECT_WIDTH)}{ending}"


def _expand_patch(call: ToolCall) -> list[ToolCall]:
    """Return the calls that a patch amounts to, even if it was given to a shell."""
    if call.name == "bash" and (patch := _PATCH.search(call.subject)):
        call = ToolCall(call.id, "apply_patch", {"patch": patch[0]})
    return expand_patch_call(call)


def _has_written(result: Unit) -> bool:
    return result.outcome == "ok" and bool(result.access.writes)


def _is_read(result: Unit) -> bool:
    """Tell whether a result shows nothing but the lines that its call names."""
    access = result.access
    if result.call and result.call.name == "read":
        return bool(access.views)
    is_plain = not (access.mixed or result.observation.get("truncated"))
    return is_plain and bool(access.views) and all(view.lines for view in access.views)


def _listed(names: Iterable[str]) -> str:
    return format_list([one_line(name, _SUBJECT_WIDTH) for name in names], 4)


def _views(result: Unit) -> Iterator[str]:
    return (relative_path(result.root, view.path) + _range(view) for view in result.access.views)


def _range(view: FileView) -> str:
    if view.lines is None:
        return " in part"
    if view.lines == ALL_LINES:
        return ""
    return f":{view.lines[0]}-{'' if view.lines[1] == LAST_LINE else view.lines[1]}"


def _change(call: ToolCall) -> str:
    """Say in a few words what a call of `write` or `edit` did."""
    if isinstance(content := call.arguments.get("content"), str):
        return f" -> wrote {format_count(line_count(content), 'line')}"
    added = (line for old, new in replacements(call) for line in new.split("\n") if line not in old)
    text = one_line(" ".join(added), _CHANGE_WIDTH)
    return text and f'{_PUT_IN}"{text}"'
