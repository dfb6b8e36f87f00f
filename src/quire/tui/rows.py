"""The line that stands for a tool call, and the body that it unfolds to."""

import re
from collections.abc import Iterator
from itertools import islice

from rich.text import Text

from quire.core.events import CallOutcome, ToolEnded
from quire.core.messages import ToolCall
from quire.core.records import Record, to_json
from quire.core.text import counted, duration, one_line
from quire.tui.drawings import diff_lines, verbatim
from quire.tui.ink import MARGIN, line_of, styled

BODY = 2 * MARGIN

_MARKS = {
    "ok": ("✓", "good"),
    "error": ("✗", "bad"),
    "blocked": ("⊘", "warning"),
    "interrupted": ("■", "warning"),
}
_FAILURE_LINES = 4
_NEW_FILE_LINES = 20


class CallRow(Record, frozen=True):
    """All that is kept of a call. Its body stays in the ledger, as the entry `entry`."""

    entry: str
    tool: str
    target: str
    outcome: CallOutcome
    result: str
    seconds: float

    @classmethod
    def of(cls, event: ToolEnded) -> "CallRow":
        call, seconds = event.call, event.duration_ms / 1000
        return cls(event.entry, call.name, target_of(call), event.outcome, _result(event), seconds)

    def line(self, width: int, evicted: str | None = None) -> str:
        """The target gives way first, so that the result and the time are always seen."""
        result = f" · {self.result}" if self.result else ""
        tail = styled(f"{result} · {duration(self.seconds)}", "quiet")
        if evicted:
            tail = (
                styled(f"  evicted · {evicted}", "quiet")
                if width < 80
                else tail + styled(f"  evicted · {evicted}", "quiet")
            )
        head = Text.assemble(
            _MARKS[self.outcome],
            " ",
            styled(self.tool, "strong"),
            styled(f" {self.target}".rstrip()),
        )
        head.truncate(max(16, width - MARGIN - tail.cell_len), overflow="ellipsis")
        return line_of(head + tail, width)


def target_of(call: ToolCall) -> str:
    return call.summary.removeprefix(call.name).strip()


def glimpse(event: ToolEnded, width: int) -> Iterator[str]:
    """Draw what is worth seeing unasked: a change, a warning about it, or why a call failed."""
    text = event.message.text
    if diff := event.details.get("diff"):
        lines = diff_lines(diff, width, BODY)
        yield from islice(lines, _NEW_FILE_LINES if diff.startswith("@@ -0,0 ") else None)
        if next(lines, None) is not None:
            yield line_of(Text("…", "quiet"), width, BODY)
        yield from verbatim(
            "\n".join(re.findall(r"(?m)^Line \d+: .*", text)), width, "warning", BODY
        )
    elif event.outcome == "blocked":
        # Where the user was asked, the rule has just been printed, and only their answer is news.
        rule, _, answer = text.removesuffix(" The call did not run.").partition("]. ")
        yield from verbatim(answer or rule, width, "quiet", BODY)
    elif event.outcome == "error":
        said = [line for line in text.split("\n") if line.strip() and not line.startswith("[exit ")]
        said = said[2:] if "failedTests" in event.details else said  # which the row has told
        is_command = event.call.name in ("bash", "jobs")
        for line in said[-_FAILURE_LINES:] if is_command else said[:_FAILURE_LINES]:
            yield line_of(styled(line, "quiet"), width, BODY)


def body(event: ToolEnded, width: int) -> Iterator[str]:
    """Draw a call's arguments where its row cut them short, and all that the model was told."""
    if command := event.call.arguments.get("command"):
        whole = "" if command == target_of(event.call) else f"$ {command}"
        yield from verbatim(whole, width, "", BODY)
    if diff := event.details.get("diff"):
        yield from diff_lines(diff, width, BODY)
    elif not command and len(event.call.arguments) > 1:
        yield from verbatim(to_json(event.call.arguments).decode(), width, "", BODY)
    yield from verbatim(event.message.text.rstrip("\n"), width, "quiet", BODY)


def _result(event: ToolEnded) -> str:
    details, text = event.details, event.message.text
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
    seen = details.get("observation", {})
    if event.call.name == "verify" and " passed (" in text:
        return "passed"
    if seen.get("totalBytes") == 0 or not seen.get("totalCount"):
        return one_line(text.strip("()."), 24).lower()
    unit, shown, total = seen["unit"], seen["shownCount"], seen["totalCount"]
    singular = {"matches": "match", "entries": "entry"}.get(unit, unit.removesuffix("s"))
    count = counted(1, singular) if total == 1 else f"{total:,} {unit}"
    return f"{shown:,} of {count}" if shown < total else count
