"""Ledger entries as plain text, for `quire session show` and for the sentences of an export."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from quire.core.messages import Block, Image, Text, Thinking, ToolCall, UserMessage
from quire.core.records import to_json
from quire.core.text import format_count, format_list, one_line
from quire.ledger import entries
from quire.ledger.overview import SessionOverview

_INDENT = " " * 21
_PREVIEW_LINES = 3


def render_transcript(
    session: SessionOverview, shown: Iterable[entries.Entry], *, full: bool
) -> Iterator[str]:
    """Yield a heading for the session, and then each entry with its id."""
    usage = session.usage
    yield f"Session {session.id} in {session.cwd}"
    if session.parent_session:
        yield f"Forked from {session.parent_session}"
    estimate = " (estimated)" if usage.estimated else ""
    yield (
        f"{format_count(session.turns, 'turn')}; {usage.prompt:,} tokens in, "
        f"{usage.cache_read:,} of them cached; {usage.output:,} out{estimate}\n"
    )
    for entry in shown:
        label, text = describe_entry(entry, full=full)
        yield f"{entry.id}  {label:<9}  " + text.strip().replace("\n", "\n" + _INDENT)


def describe_entry(entry: entries.Entry, *, full: bool = False) -> tuple[str, str]:  # noqa: C901
    """Return an entry's one-word label and its details. Without `full`, long text is shortened."""
    match entry:
        case entries.MessageEntry(message=message):
            label = message.origin if isinstance(message, UserMessage) else "assistant"
            return label, "\n".join(_describe_block(block, full) for block in message.content)
        case entries.ToolReturned(message=result):
            text = result.text if full else _preview(result.text)
            return "result", f"{result.tool_name}: {entry.outcome}\n{text}"
        case entries.PromptSet(prompt=prompt):
            return "tools", ", ".join(tool.name for tool in prompt.tools)
        case entries.ModelSet(model=model):
            return "model", f"{model.target}/{model.name}, window {model.window:,}"
        case entries.AutonomySet():
            return "autonomy", entry.level
        case entries.Evicted(evicted=items):
            listed = [f"{item.ref} {item.reason}" for item in items] if full else []
            listed += [each.text for each in entry.timelines if full]
            heading = f"{entry.extent} by {entry.policy_id}; {token_change(entry)}"
            return "evicted", "\n".join([heading, *listed])
        case entries.Recalled():
            return "recalled", f"{entry.ref}, by the {entry.trigger}"
        case entries.Summarised(checkpoint=text):
            return "summary", f"{token_change(entry)}\n{text if full else _preview(entry.summary)}"
        case entries.RequestDiscarded():
            return "request", "its reply was cut, cancelled or not used"
        case entries.RootChanged():
            return "root", entry.root
        case entries.Granted():
            return "approved", "; ".join(map(str, entry.grants))
        case entries.Protected():
            return "released" if entry.released else "protected", f"{entry.path}: {entry.reason}"
        case entries.Checked():
            heading = f"{'passed' if entry.passed else 'failed'}: {entry.check}"
            return "check", "\n".join(
                filter(None, (heading, entry.facts.summary, entry.facts.error))
            )
        case entries.TurnOpened():
            return "run", entry.run
        case entries.WorkerRunStarted() | entries.WorkerRunEnded():
            did = "began" if isinstance(entry, entries.WorkerRunStarted) else "ended"
            return "worker", f"{entry.agent} {did} run {entry.run}"
        case entries.BoardSet():
            return "tasks", "; ".join(f"{t.id} {t.status} {t.title}" for t in entry.tasks)
        case entries.MemorySet():
            notes = entry.status, *entry.knowledge.values(), *entry.procedural.values()
            return "memory", "; ".join(filter(None, notes))
        case entries.ShellChanged():
            return "shell", format_list(list(entry.changes), len(entry.changes) if full else 8)
        case entries.RunJudged():
            return "settled", entry.settlement.outcome
        case entries.Snapshotted():
            return "tree", entry.tree
        case entries.TurnClosed():
            return "end", ": ".join(filter(None, (entry.status, entry.reason)))
        case entries.Branched():
            return "branch", f"goes on from {entry.parent}, leaving {entry.left}"
        case entries.Unrecognised():
            return "unknown", "an entry that this version cannot read; --json shows it"
        case _:
            assert_never(entry)


def token_change(entry: entries.Evicted | entries.Summarised, arrow: str = "to") -> str:
    return f"{entry.tokens_before:,} {arrow} {entry.tokens_after:,} tokens"


def _describe_block(block: Block, full: bool) -> str:
    match block:
        case Text():
            return block.text
        case Thinking():
            return f"(thinking) {block.text if full else one_line(block.text, 80)}"
        case ToolCall():
            return (
                f"> {block.name} {to_json(block.arguments).decode()}"
                if full
                else f"> {block.summary}"
            )
        case Image():
            return f"(image {block.blob})"
        case _:
            assert_never(block)


def _preview(text: str) -> str:
    lines = text.rstrip().split("\n")
    more = len(lines) - _PREVIEW_LINES
    kept = [line[:100] for line in lines[:_PREVIEW_LINES]]
    return "\n".join(kept + ([f"({format_count(more, 'more line')})"] if more > 0 else []))
