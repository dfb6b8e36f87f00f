"""A story as Markdown. Untrusted text is in a fence or a code span that it cannot close."""

import re
from collections.abc import Iterable, Iterator
from typing import assert_never

from quire.core.messages import Image
from quire.core.text import printable
from quire.reports.export.parts import (
    CallPart,
    CompactionPart,
    MessagePart,
    Part,
    RemarkPart,
    ReplyPart,
    SessionExport,
    StepPart,
    ThoughtPart,
)
from quire.reports.export.placing import SIGNATURE
from quire.reports.export.prose import is_harmless


def as_markdown(story: SessionExport) -> str:
    facts = "\n".join(f"- {label}: {_span(fact)}" for label, fact in story.facts.items())
    blocks = [block for part in story.parts for block in _blocks(part) if block]
    return "\n\n".join([SIGNATURE, f"# {_span(story.title)}", facts, *blocks]) + "\n"


def _blocks(part: Part) -> Iterator[str]:
    match part:
        case MessagePart():
            yield from (f"## {part.speaker}", _fenced(part.text), *_named(part.images))
        case StepPart():
            about = "about " if part.estimated else ""
            yield f"### Step {part.number} · {about}{part.tokens:,} tokens"
        case ReplyPart():
            yield _quoted(part.text)
        case ThoughtPart():
            yield from (f"**Thinking**{_tag(part.evicted)}", _fenced(part.text))
        case CallPart():
            line = filter(None, (f"**{_span(part.call.summary)}**", part.outcome, part.time))
            yield " · ".join(line) + _tag(part.evicted)
            yield from (_fenced(part.arguments), _fenced(part.output), _fenced(part.diff, "diff"))
            yield from _named(part.images)
        case CompactionPart():
            yield from (_span(part.text), part.summary and _quoted(part.summary))
        case RemarkPart():
            yield _span(part.text)
        case _:
            assert_never(part)


def _quoted(text: str) -> str:
    """Whatever a reply leaves open ends with its quotation."""
    quotation = "\n".join(f"> {line}" for line in printable(text).strip("\n").split("\n"))
    return quotation if is_harmless(quotation) else _fenced(text, "markdown")


def _fenced(text: str, language: str = "text") -> str:
    fence, body = _backticks(text, 3), text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}" if text else ""


def _span(text: str) -> str:
    line = " ".join(printable(text).split()) or " "
    ticks, pad = _backticks(line, 1), " " if "`" in line else ""
    return f"{ticks}{pad}{line}{pad}{ticks}"


def _backticks(text: str, fewest: int) -> str:
    """Return a run that is longer than any in the text."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _tag(evicted: str | None) -> str:
    return f" · *evicted · {evicted}*" if evicted else ""


def _named(images: Iterable[Image]) -> list[str]:
    return [f"Image {_span(image.blob)}" for image in images]
