"""The transcript's row for a tool call, and the preview or the full body under it."""

import re
from collections.abc import Iterator
from itertools import islice

from rich.text import Text

from quire.core.events import CallOutcome, ToolEnded
from quire.core.messages import ToolCall
from quire.core.records import Record, to_json
from quire.core.text import format_count, format_duration, one_line
from quire.tui.rendering import INDENT, MARGIN, render_diff, render_line, render_text, styled

_MARKS = {
    "ok": ("✓", "good"),
    "error": ("✗", "bad"),
    "blocked": ("⊘", "warning"),
    "interrupted": ("■", "warning"),
}
_FAILURE_LINES = 4
_NEW_FILE_LINES = 20


class CallRow(Record, frozen=True):
    """The summary of a finished call. Its body stays in the ledger, in the entry `entry`."""

    entry: str
    tool: str
    target: str
    outcome: CallOutcome
    result: str
    seconds: float

    @classmethod
    def of(cls, event: ToolEnded) -> "CallRow":
        call = event.call
        seconds = event.duration_ms / 1000
        result = _summarise_result(event)
        return cls(event.entry, call.name, call_target(call), event.outcome, result, seconds)

    def line(self, width: int, evicted: str | None = None) -> str:
        """Render the row. The target is cut first, so that the result and the time always show."""
        result = f" · {self.result}" if self.result else ""
        tail = styled(f"{result} · {format_duration(self.seconds)}", "quiet")
        if evicted:
            tag = styled(f"  evicted · {evicted}", "quiet")
            tail = tag if width < 80 else tail + tag
        target = styled(f" {self.target}".rstrip())
        head = Text.assemble(_MARKS[self.outcome], " ", styled(self.tool, "strong"), target)
        head.truncate(max(16, width - MARGIN - tail.cell_len), overflow="ellipsis")
        return render_line(head + tail, width)


def call_target(call: ToolCall) -> str:
    """Return what a call acts on: its summary without the tool's name."""
    return call.summary.removeprefix(call.name).strip()


def render_preview(event: ToolEnded, width: int) -> Iterator[str]:
    """Render what shows under a folded row: a change, a warning about it, or why a call failed."""
    text = event.message.text
    if diff := event.details.get("diff"):
        lines = render_diff(diff, width, INDENT)
        yield from islice(lines, _NEW_FILE_LINES if diff.startswith("@@ -0,0 ") else None)
        if next(lines, None) is not None:
            yield render_line(Text("…", "quiet"), width, INDENT)
        for warning in re.findall(r"(?m)^Line \d+: .*", text):
            yield from render_text(warning, width, "warning", INDENT)
    elif event.outcome == "blocked":
        # Where the user was asked, the rule has just been printed, and only their answer is news.
        rule, _, answer = text.removesuffix(" The call did not run.").partition("]. ")
        yield from render_text(answer or rule, width, "quiet", INDENT)
    elif event.outcome == "error":
        output = [row for row in text.split("\n") if row.strip() and not row.startswith("[exit ")]
        if "failedTests" in event.details:  # the row already sums these two lines up
            output = output[2:]
        is_command = event.call.name in ("bash", "jobs")
        for line in output[-_FAILURE_LINES:] if is_command else output[:_FAILURE_LINES]:
            yield render_line(styled(line, "quiet"), width, INDENT)


def render_body(event: ToolEnded, width: int) -> Iterator[str]:
    """Render the arguments that a call's row cut short, and all that the model was told."""
    if command := event.call.arguments.get("command"):
        whole = "" if command == call_target(event.call) else f"$ {command}"
        yield from render_text(whole, width, "", INDENT)
    if diff := event.details.get("diff"):
        yield from render_diff(diff, width, INDENT)
    elif not command and len(event.call.arguments) > 1:
        yield from render_text(to_json(event.call.arguments).decode(), width, "", INDENT)
    yield from render_text(event.message.text.rstrip("\n"), width, "quiet", INDENT)


def _summarise_result(event: ToolEnded) -> str:
    """Sum up a call's result in a few words."""
    details = event.details
    text = event.message.text
    if event.outcome in ("blocked", "interrupted"):
        return "denied" if event.outcome == "blocked" else "interrupted"
    if diff := details.get("diff"):
        return "+{} -{}".format(*(len(re.findall(rf"(?m)^\{sign}", diff)) for sign in "+-"))
    if failed := details.get("failedTests"):
        return f"{len(failed)} failed"
    if status := details.get("exitCode"):
        return f"exit {status}"
    if event.outcome == "error":
        return "failed"
    if job := details.get("job"):
        return f"job {job}"
    observation = details.get("observation", {})
    if event.call.name == "verify" and " passed (" in text:
        return "passed"
    if observation.get("totalBytes") == 0 or not observation.get("totalCount"):
        return one_line(text.strip("()."), 24).lower()
    unit = observation["unit"]
    shown = observation["shownCount"]
    total = observation["totalCount"]
    singular = {"matches": "match", "entries": "entry"}.get(unit, unit.removesuffix("s"))
    count = format_count(1, singular) if total == 1 else f"{total:,} {unit}"
    return f"{shown:,} of {count}" if shown < total else count
