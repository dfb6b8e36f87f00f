"""An export as Markdown. Untrusted text is in a fence or a code span that it cannot close."""

import re
from collections.abc import Iterable, Iterator
from typing import assert_never

from quire.core.emphasis import escape_literal_marks
from quire.core.messages import Image
from quire.core.text import escape_controls
from quire.reports.export.document import SIGNATURE, SessionExport
from quire.reports.export.parts import (
    CallPart,
    CheckPart,
    CompactionPart,
    MessagePart,
    Part,
    RemarkPart,
    ReplyPart,
    StepPart,
    ThoughtPart,
)
from quire.reports.export.safe_markdown import is_harmless

_FAILED = "**✗** "
_PLAIN = re.compile(r"""(?:[^\W_]|[ ,;?!'"()/%+=…-]|:(?!\S)|(?<!www)\.|(?<=[^\W_])_(?=[^\W_]))*""")


def render_markdown(document: SessionExport) -> str:
    facts = "\n".join(f"- {label}: {_code_span(fact)}" for label, fact in document.facts.items())
    blocks = [block for part in document.parts for block in _render_part(part) if block]
    return "\n\n".join([SIGNATURE, f"# {_heading(document.title)}", facts, *blocks]) + "\n"


def _render_part(part: Part) -> Iterator[str]:  # noqa: C901
    match part:
        case MessagePart():
            yield from (f"## {part.speaker}", _code_block(part.text), *_image_lines(part.images))
            for name, text in part.files:
                yield from (f"Attached {_code_span(name)}", _code_block(text))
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
            for file in part.changes.diffs:
                yield from (_code_span(file.heading), _code_block(file.hunks, "diff"))
            yield _code_block("\n".join(part.changes.notes))
            yield from _image_lines(part.images)
            for check in part.checks:
                yield from _render_part(check)
        case CheckPart():
            yield ("" if part.passed else _FAILED) + _code_span(part.heading)
            yield _code_block("\n".join(filter(None, (part.facts.summary, part.facts.error))))
        case CompactionPart():
            yield from (_code_span(part.text), part.summary and _blockquote(part.summary))
        case RemarkPart():
            yield (_FAILED if part.tone == "bad" else "") + _code_span(part.text)
        case _:
            assert_never(part)


def _heading(text: str) -> str:
    """Return plain words as they are, and put any that a viewer might act on in a code span."""
    return text if _PLAIN.fullmatch(text) else _code_span(text)


def _blockquote(text: str) -> str:
    """Quote a reply, so that whatever it leaves open ends there. One that is unsafe is fenced."""
    lines = escape_literal_marks(escape_controls(text)).strip("\n").split("\n")
    quotation = "\n".join(f"> {line}" for line in lines)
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
