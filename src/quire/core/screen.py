"""The `Screen` protocol and its views: what a slash command may ask of any front end."""

from collections.abc import Sequence
from typing import Generic, Literal, Protocol, TypeVar

from quire.core.records import Record

Tone = Literal["plain", "quiet", "strong", "good", "warning", "bad", "accent"]

T = TypeVar("T")


class StyledText(Record, frozen=True):
    """Text, shown as it stands."""

    text: str
    tone: Tone = "plain"


class Table(Record, frozen=True):
    """Rows in columns, of which the first names the row."""

    title: str
    rows: Sequence[Sequence[str]]


class StackedBar(Record, frozen=True):
    """Named parts of a whole, drawn as a bar with a legend. The rest is free."""

    title: str
    parts: Sequence[tuple[str, int]]
    whole: int


class Patch(Record, frozen=True):
    """A unified diff."""

    text: str


View = StyledText | Table | StackedBar | Patch


class PickerRow(Record, Generic[T], frozen=True):
    """A row of a picker. `note` stands beside the label, and `detail` is shown on request."""

    value: T
    label: str
    note: str = ""
    detail: str = ""
    current: bool = False


class Screen(Protocol):
    """The front end, as a slash command sees it."""

    def show(self, *views: View) -> None:
        """Add to the transcript."""

    def show_running(self, label: str | None, output: str = "") -> None:
        """Show the end of the output of the user's own command, or stop showing it."""

    async def pick(self, title: str, choices: Sequence[PickerRow[T]], query: str = "") -> T | None:
        """Return the value that the user picks, or None if they pick none."""

    async def ask_choice(self, title: str, options: Sequence[PickerRow[str]]) -> str | None:
        """Return an option's value or the user's own words, or None if they decline."""

    async def ask_text(self, title: str, text: str = "", *, secret: bool = False) -> str | None:
        """Return a line that the user types, or None if they decline."""

    def set_input(self, text: str) -> None:
        """Put text where the user types, for them to change and send."""

    def redraw_conversation(self) -> None:
        """Show the conversation anew, because another session or branch is now open."""

    def clear(self) -> None:
        """Empty the screen."""

    def copy(self, text: str) -> None:
        """Ask for a text to be put on the user's clipboard."""

    def keys(self) -> Sequence[tuple[str, str]]:
        """List the keys as they are bound, with what each does."""

    def quit(self) -> None:
        """End the program."""
