"""Units, which are the messages of the working set, and the markers of evicted ones."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from msgspec.structs import replace

from quire.context.access import PathAccess, absolute_path, asks_for_help, tool_access
from quire.context.tokens import message_tokens
from quire.core.events import CallOutcome
from quire.core.messages import (
    EVICTED_PREFIX,
    AssistantMessage,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from quire.core.patterns import lazy_pattern
from quire.core.text import byte_length, format_size, line_count, one_line
from quire.ledger.entries import Timeline

MARKER_REF = lazy_pattern(re.escape(EVICTED_PREFIX) + r"(\w+)")

_ERROR = lazy_pattern(
    r"(?:[Ee]rror|ERROR|Exception|[Ff]atal|[Ff]ailed|FAIL|FAILED)(?:\[\w+\])?: *\S"
)
# What Quire adds to a command's output, other than how the command ended.
_REMARK = lazy_pattern(r"\[(?:undo\] |bash: |.* does not count as a check, )")
_FOLDERS = lazy_pattern(r"(?<!\S)/(?:[\w.+-]+/)+")

_PREVIEW = 120
_OUTLINE = 100
_MAX_REFS = 8


@dataclass(eq=False)
class Unit:
    """One message of the working set. `ref` is the id of its ledger entry.

    `turn` counts the user's messages, and `step` the replies. A result has the `call` that it
    answers. Once evicted, its message holds the marker. `position` is the number of tokens that had
    entered the working set before it.
    """

    ref: str
    message: Message
    turn: int
    step: int
    root: str
    call: ToolCall | None = None
    outcome: CallOutcome | None = None
    observation: Mapping[str, Any] = field(default_factory=dict)
    hashes: Mapping[str, str] = field(default_factory=dict)
    evicted: bool = False
    position: int = 0
    outline: str = ""
    """What a result said, in a line that outlasts its eviction."""
    timeline: Timeline | None = None
    tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = message_tokens(self.message)

    def move(self, moved: Callable[[str], str]) -> None:
        """Follow a move of the project, given a function from an old path to the new one."""
        self.root = moved(self.root)
        self.hashes = {moved(path): digest for path, digest in self.hashes.items()}
        for name in ("tool_access", "access"):
            vars(self).pop(name, None)

    @property
    def is_from_user(self) -> bool:
        return isinstance(self.message, UserMessage) and self.message.origin != "quire"

    @property
    def is_reply(self) -> bool:
        return isinstance(self.message, AssistantMessage)

    @property
    def is_absent(self) -> bool:
        """Whether only a marker stands for it. An evicted reply has lost only its reasoning."""
        return self.evicted and not self.is_reply

    @property
    def has_thinking(self) -> bool:
        return any(isinstance(block, Thinking) and block.text for block in self.message.content)

    @cached_property
    def _call_tokens(self) -> int:
        return message_tokens(AssistantMessage((self.call,))) if self.call else 0

    @property
    def tokens_with_call(self) -> int:
        """The tokens of this unit and of the call that it cannot be sent without."""
        return self.tokens + self._call_tokens

    @property
    def named_path(self) -> str | None:
        """The one file that the call was about, as the model wrote it."""
        path = self.call.arguments.get("path") if self.call else None
        return path if isinstance(path, str) else None

    @cached_property
    def tool_access(self) -> PathAccess:
        """What the call touched, if it was to one of the file tools."""
        return tool_access(self.call, self.observation, self.root) if self.call else PathAccess()

    @cached_property
    def access(self) -> PathAccess:
        """What the call touched, by way of the shell too. It is parsed only when first needed."""
        if self.timeline:  # it shows no file, so it has no views
            paths = (absolute_path(self.root, path) for path in self.timeline.written)
            return PathAccess(writes=tuple(paths))
        if self.call is None or self.call.name != "bash" or asks_for_help(self.call):
            return self.tool_access
        from quire.context.shell_access import shell_access

        arguments = self.call.arguments
        options = arguments.get("options")
        folder = (options if isinstance(options, dict) else {}).get("cwd", arguments.get("cwd"))
        return shell_access(
            str(arguments.get("command")), absolute_path(self.root, str(folder or "."))
        )


def timeline_unit(ref: str, timeline: Timeline, last: Unit) -> Unit:
    """Return the note that stands for a run of steps, given the last unit of that run."""
    message = UserMessage((Text(timeline.text),), origin="quire")
    unit = Unit(ref, message, last.turn, last.step, last.root, outcome="ok", timeline=timeline)
    unit.position = last.position
    return unit


def group_steps(units: Iterable[Unit]) -> list[list[Unit]]:
    """Group each reply with its results. Any other message is a group of its own."""
    groups: list[list[Unit]] = []
    for unit in units:
        if unit.call and groups:
            groups[-1].append(unit)
        else:
            groups.append([unit])
    return groups


def outline_of(result: ToolMessage) -> str:
    """Return a result's most telling part: a check's first error, a command's end, or the start."""
    text = result.text
    is_check = result.is_error and result.tool_name in ("bash", "verify")
    if is_check and (error := _ERROR.search(text)):
        start = max(text.rfind("\n", 0, error.start()) + 1, error.start() - 4 * _OUTLINE)
        line = text[start : error.end() + 4 * _OUTLINE].partition("\n")[0]
        return one_line(_FOLDERS.sub("…/", line), _OUTLINE)
    if result.tool_name != "bash":
        return one_line(text[: 4 * _OUTLINE], _OUTLINE)
    lines = [line for line in text[-20 * _OUTLINE :].split("\n") if not _REMARK.match(line)]
    ending = " ".join(" ".join([line for line in lines if line.strip()][-3:]).split())
    return ending if len(ending) <= _OUTLINE else "…" + ending[-_OUTLINE:]


def without_thinking(message: AssistantMessage) -> AssistantMessage:
    """Drop the reasoning. Where a server sent it in a field, that field must still go back."""
    blocks = [
        Thinking("", {"field": block.opaque["field"]})
        if isinstance(block, Thinking) and block.opaque
        else block
        for block in message.content
        if not isinstance(block, Thinking) or (message.calls and "field" in (block.opaque or ()))
    ]
    return replace(message, content=tuple(blocks))


def short_marker(unit: Unit, reason: str, _by: str | None) -> str:
    """Return a marker that repeats nothing which the call or the system text says."""
    why = "" if reason == "age_horizon" else f" reason={reason}"
    return f"{EVICTED_PREFIX}{unit.ref}{why} size={format_size(byte_length(unit.message.text))}]"


def full_marker(unit: Unit, reason: str, by: str | None) -> str:
    """Return a marker in Clio Coder's form, which holds no time and no counter.

    `by` is the ref of the result that made it redundant.
    """
    assert unit.call is not None
    body = unit.message.text
    lines = line_count(body)
    offload = unit.observation.get("offloadPath")
    fields = {
        "reason": reason,
        "by": by,
        "tool": unit.call.name,
        "path": unit.named_path,
        "size": f"{lines} lines/{format_size(byte_length(body))}",
        "offload": offload,
        "recall": f'context(scope="recall", ref="{unit.ref}")',
    }
    if not offload and reason == "failure_resolved":
        fields["first_line"] = _quoted_preview(body.lstrip().partition("\n")[0])
    elif not offload:
        fields["preview"] = _quoted_preview(body)
    written = (f"{key}={one_line(value, 400)}" for key, value in fields.items() if value)
    return f"{EVICTED_PREFIX}{unit.ref} {' '.join(written)}]"


def ref_rows(newest_first: Iterable[tuple[str, str]], count: int) -> list[str]:
    """List the newest of `count` refs with their labels, and count the rest."""
    rows = [f"{ref} ({label})" for ref, label in islice(newest_first, _MAX_REFS)][::-1]
    more = count - len(rows)
    return rows + ([f"and {more} more"] if more else [])


def _quoted_preview(text: str) -> str:
    start = " ".join(text.split(maxsplit=_PREVIEW)[:_PREVIEW])[:_PREVIEW]
    return '"' + start.replace("\\", "\\\\").replace('"', '\\"') + '"'
