"""The later uses of each result in a trace. Only scoring and the oracle may look at them."""

import re
from collections import defaultdict
from collections.abc import Iterator

from quire.context.units import Unit
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Message, Text, ToolCall
from quire.core.records import Record, strings_in
from quire.ledger.trajectory import Trajectory

# The line numbers of `cat -n`, `nl` and Claude Code, and the signs of a patch's lines.
_GUTTER = re.compile(r"^(?:[ \t]*\d+(?:\t|→)|[+])", re.MULTILINE)
_HUNK_START = re.compile(r"^(?:@@|\*\*\* |--- |\+\+\+ |diff ).*\n", re.MULTILINE)


class ReplacedPassage(Record, frozen=True):
    """A replaced passage, without white space, and the refs of the messages that showed it."""

    passage: str
    sources: frozenset[str]

    def is_shown_in(self, text: str) -> bool:
        return self.passage in _normalize(text)


class FutureUses:
    """The steps that need each result again, found in a view where nothing is evicted."""

    def __init__(self, trace: Trajectory) -> None:
        self.edits: defaultdict[int, list[ReplacedPassage]] = defaultdict(list)
        """By step, the passages that it replaced and that an earlier message showed."""
        self.references: defaultdict[int, set[str]] = defaultdict(set)
        """By step, the earlier results that showed a file which the step reads or changes."""
        self.changes: defaultdict[int, list[frozenset[str]]] = defaultdict(list)
        """By step, for each file that a command changed, the earlier results that showed it."""
        self.sizes: dict[str, int] = {}
        """The tokens of each message."""
        self.uses: defaultdict[str, list[int]] = defaultdict(list)
        """By result, the later steps that have either kind of need for it."""
        texts: dict[str, str] = {}
        readers: defaultdict[str, list[Unit]] = defaultdict(list)
        for unit in WorkingSet(trace.root, trace.entries).units:
            for passage in filter(None, map(_normalize, _replaced_passages(unit.message))):
                if shown := frozenset(ref for ref, text in texts.items() if passage in text):
                    self.edits[unit.step].append(ReplacedPassage(passage, shown))
            texts[unit.ref] = _normalize("\n".join(_shown_texts(unit.message)))
            self.sizes[unit.ref] = unit.tokens
            for path in unit.access.paths:
                reads = frozenset(u.ref for u in readers[path] if u.step < unit.step)
                self.references[unit.step] |= reads
                if reads and path in unit.access.writes and not unit.tool_access.writes:
                    self.changes[unit.step].append(reads)
            for view in unit.access.views if unit.outcome == "ok" else ():
                if view.lines:
                    readers[view.path].append(unit)
        for step in sorted({*self.edits, *self.references}):
            for ref in self.references[step].union(*(edit.sources for edit in self.edits[step])):
                self.uses[ref].append(step)

    def next_use(self, ref: str, step: int) -> int | None:
        return next((later for later in self.uses.get(ref, ()) if later > step), None)


def _normalize(text: str) -> str:
    """Remove what differs between a file and a view of it: gutters and white space."""
    return "".join(_GUTTER.sub("", text).split())


def _shown_texts(message: Message) -> Iterator[str]:
    for block in message.content:
        if isinstance(block, Text):
            yield block.text
        elif isinstance(block, ToolCall):
            yield from strings_in(block.arguments)


def _replaced_passages(message: Message) -> Iterator[str]:
    """Yield the old text of each edit and of each hunk of a patch."""
    for call in message.calls if isinstance(message, AssistantMessage) else ():
        match call.name, call.arguments:
            case "edit", {"edits": list(edits)}:
                yield from (
                    str(edit.get("oldText", "")) for edit in edits if isinstance(edit, dict)
                )
            case "bash", {"command": str(command)} if "\n@@" in command:
                for hunk in _HUNK_START.split(command)[1:]:
                    yield "\n".join(x[1:] for x in hunk.split("\n") if x.startswith((" ", "-")))
