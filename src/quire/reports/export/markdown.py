"""An export as Markdown. Untrusted text is in a fence or a code span that it cannot close."""

import re
from collections.abc import Iterable, Iterator
from typing import assert_never

from quire.core.messages import Image
from quire.core.text import escape_controls
from quire.reports.export.document import (
    SIGNATURE,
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
from quire.reports.export.safe_markdown import is_harmless


def render_markdown(document: SessionExport) -> str:
    facts = "\n".join(f"- {label}: {_code_span(fact)}" for label, fact in document.facts.items())
    blocks = [block for part in document.parts for block in _render_part(part) if block]
    return "\n\n".join([SIGNATURE, f"# {_code_span(document.title)}", facts, *blocks]) + "\n"


def _render_part(part: Part) -> Iterator[str]:
    match part:
        case MessagePart():
            yield from (f"## {part.speaker}", _code_block(part.text), *_image_lines(part.images))
        case StepPart():
            about = "about " if part.estimated else ""
            yield f"### Step {part.number} · {about}{part.tokens:,} tokens"
        case ReplyPart():
            yield _blockquote(part.text)
        case ThoughtPart():
            yield from (f"**Thinking**{_eviction_tag(part.evicted)}", _code_block(part.text))
        case CallPart():
            line = filter(None, (f"**{_code_span(part.call.summary)}**", part.outcome, part.time))
            yield " · ".join(line) + _eviction_tag(part.evicted)
            yield from (
                _code_block(part.arguments),
                _code_block(part.output),
                _code_block(part.diff, "diff"),
            )
            yield from _image_lines(part.images)
        case CompactionPart():
            yield from (_code_span(part.text), part.summary and _blockquote(part.summary))
        case RemarkPart():
            yield _code_span(part.text)
        case _:
            assert_never(part)


def _blockquote(text: str) -> str:
    """Quote a reply, so that whatever it leaves open ends there. One that is unsafe is fenced."""
    quotation = "\n".join(f"> {line}" for line in escape_controls(text).strip("\n").split("\n"))
    return quotation if is_harmless(quotation) else _code_block(text, "markdown")


def _code_block(text: str, language: str = "text") -> str:
    fence = _backticks(text, 3)
    body = text.removesuffix("\n")
    return f"{fence}{language}\n{body}\n{fence}" if text else ""


def _code_span(text: str) -> str:
    line = " ".join(escape_controls(text).split()) or " "
    ticks = _backticks(line, 1)
    pad = " " if "`" in line else ""
    return f"{ticks}{pad}{line}{pad}{ticks}"


def _backticks(text: str, minimum: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    return "`" * max([minimum, *(len(run) + 1 for run in re.findall("`+", text))])


def _eviction_tag(evicted: str | None) -> str:
    return f" · *evicted · {evicted}*" if evicted else ""


def _image_lines(images: Iterable[Image]) -> list[str]:
    return [f"Image {_code_span(image.blob)}" for image in images]
