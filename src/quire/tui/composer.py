"""The composer: the multi-line editor where the user types, with history and suggestions."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import fragment_list_to_text
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.layout.screen import Char

from quire.core.records import Record, to_json
from quire.core.text import KB, MB, escape_controls
from quire.storage.json_lines import append_line, read_records

FORMAT_VERSION = 1
MAX_READ = 2 * MB
"""How much of the end of the file is used."""
MAX_SAVED = 64 * KB

_MAX_LENGTH = 5_000


class _HistoryEntry(Record, frozen=True):
    version: int
    text: str


class InputHistory:
    """The stored lines of one project, and the composer's position among them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._draft = ""

    @cached_property
    def lines(self) -> list[str]:
        """The lines, oldest first. A repeated one stands only at its latest place."""
        texts = []
        with suppress(OSError):
            entries = read_records(self._path, _HistoryEntry, last_bytes=MAX_READ)
            texts = [entry.text for entry in entries]
        return list(dict.fromkeys(reversed(texts)))[::-1]

    def add(self, text: str) -> None:
        self.lines[:] = [*(line for line in self.lines if line != text), text]
        self._position = 0
        if len(text) <= MAX_SAVED:
            with suppress(OSError):  # a full disk is no reason to lose the message too
                append_line(self._path, to_json(_HistoryEntry(FORMAT_VERSION, text)))

    def step(self, back: int, draft: str) -> str:
        """Return an older or a newer line. Past the newest is what was being typed."""
        self._draft = self._draft if self._position else draft
        self._position = max(0, min(len(self.lines), self._position + back))
        return self.lines[-self._position] if self._position else self._draft


class Suggestion(Record, frozen=True):
    """A completion. `text` replaces the `typed` characters before the cursor."""

    text: str
    typed: str
    note: str = ""


class Composer:
    """The text being typed, its suggestions, and the history of what was sent."""

    def __init__(self, history: InputHistory) -> None:
        self.history = history
        self.buffer = Buffer(multiline=True, tempfile_suffix=".md")
        self.suggest: Callable[[str], Sequence[Suggestion]] = lambda _: ()
        self.suggestions: Sequence[Suggestion] = ()
        self.selected = 0
        self.buffer.on_text_changed += lambda _: self.refresh()
        self.buffer.on_cursor_position_changed += lambda _: self.refresh()

    @property
    def message(self) -> str:
        """The text without blank lines around it. The first of several lines keeps its indent."""
        text = re.sub(r"\A\s*\n", "", self.buffer.text.rstrip())
        return text if "\n" in text else text.strip()

    def refresh(self) -> None:
        self.suggestions = self.suggest(self.buffer.document.text_before_cursor)
        self.selected = 0

    def set_text(self, text: str) -> None:
        """Replace the text. It was not typed, so nothing is suggested for it."""
        self.buffer.document = Document(text)
        self.suggestions = ()

    def prepend(self, lines: Sequence[str]) -> None:
        self.set_text("\n".join(filter(None, (*lines, self.buffer.text))))

    def paste(self, text: str) -> None:
        self.buffer.insert_text(escape_controls(text.replace("\r\n", "\n").replace("\r", "\n")))
        self.suggestions = ()

    def clear(self) -> None:
        """Empty the composer. What it held can be had again from the history."""
        if text := self.message:
            self.history.add(text)
        self.buffer.reset()
        self.suggestions = ()

    def move(self, up: bool) -> None:
        """Move among suggestions, or lines, or at the first or last line through the history."""
        document = self.buffer.document
        if self.suggestions:
            self.selected = (self.selected + (-1 if up else 1)) % len(self.suggestions)
        elif document.on_first_line if up else document.on_last_line:
            self.browse(up)
        elif up:
            self.buffer.cursor_up()
        else:
            self.buffer.cursor_down()

    def browse(self, older: bool) -> None:
        self.set_text(self.history.step(1 if older else -1, self.buffer.text))

    def complete(self) -> None:
        """Accept the selected suggestion."""
        suggestion = self.suggestions[self.selected]
        self.buffer.delete_before_cursor(len(suggestion.typed))
        self.buffer.insert_text(suggestion.text + ("" if suggestion.text.endswith("/") else " "))

    def handle_enter(self) -> bool:
        """Handle Enter, and return whether to send. It may instead complete or continue a line."""
        before = self.buffer.document.text_before_cursor
        if self.suggestions and self.suggestions[self.selected].text != self.suggestions[0].typed:
            self.complete()
            return False
        if before.endswith("\\") and not before.endswith("\\\\"):
            self.buffer.delete_before_cursor()
            self.buffer.insert_text("\n")
            return False
        return bool(self.message)


def is_pasted(event: KeyPressEvent) -> bool:
    """Tell whether a key is part of an unannounced paste: more keys came in the same instant."""
    following = next(iter(event.key_processor.input_queue), None)
    return bool(following and re.fullmatch(r"[^\x00-\x08\x0e-\x1f\x7f]", following.data))


def editing_keys(composer: Composer, send: Callable[[], None]) -> KeyBindings:
    """Bind the keys that cannot be rebound. They work from the first moment."""
    bindings = KeyBindings()

    @bindings.add("enter")
    def _(event: KeyPressEvent) -> None:
        if is_pasted(event):
            composer.buffer.insert_text("\n")
        else:
            send()

    @bindings.add("tab")
    def _(event: KeyPressEvent) -> None:
        if is_pasted(event):
            composer.buffer.insert_text("\t")
        elif composer.suggestions:
            composer.complete()

    bindings.add(Keys.BracketedPaste)(lambda event: composer.paste(event.data))
    bindings.add("up")(lambda _: composer.move(up=True))
    bindings.add("down")(lambda _: composer.move(up=False))
    return bindings


class WordWrap(Processor):
    """A processor that wraps between words, where prompt_toolkit wraps between characters.

    It pads each row to its end, so that the next word starts a new one.
    """

    def __init__(self, margin: int) -> None:
        self._margin = margin

    def apply_transformation(self, transformation_input: TransformationInput) -> Transformation:
        text = fragment_list_to_text(transformation_input.fragments)
        width = transformation_input.width - self._margin
        if len(text) > _MAX_LENGTH or width < 2:
            return Transformation(transformation_input.fragments)
        shown = ""
        offsets = []
        column = 0
        for word in re.findall(r" |[^ ]+", text):
            sizes = [Char(letter).width for letter in word]
            if column + sum(sizes) > width >= sum(sizes):
                shown = shown + " " * (width - column)
                column = 0
            for letter, size in zip(word, sizes, strict=True):
                offsets.append(len(shown))
                shown = shown + letter
                column = size if column + size > width else column + size
        offsets.append(len(shown))
        return Transformation(
            [("", shown)],
            source_to_display=lambda at: offsets[min(at, len(text))],
            display_to_source=lambda at: max(0, bisect_right(offsets, at) - 1),
        )
