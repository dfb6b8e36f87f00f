"""Prompt templates: `NAME.md` is the command `/NAME`."""

import re
import shlex
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import one_line
from quire.extensions.markdown import read_markdown
from quire.extensions.places import ResourceFolders

_SLOT = re.compile(r"\$(?:([1-9])(?![.,]?\d)|@|ARGUMENTS\b)")


class Template(Record, frozen=True):
    name: str
    description: str
    hint: str
    body: str
    path: Path
    origin: str
    distrust: str | None

    def filled(self, given: str) -> str:
        """Words are split as a shell would. If the body has no place for them, they follow it."""
        if self.distrust:
            raise UsageError(f"{self.path} is not used. {self.distrust}")
        try:
            words = shlex.split(given)
        except ValueError:  # an apostrophe in ordinary prose
            words = given.split()

        def value(slot: re.Match[str]) -> str:
            """One that has no word may be a price, or part of an `awk` program."""
            return [*words[int(slot[1]) - 1 :], slot[0]][0] if slot[1] else given.strip()

        text = _SLOT.sub(value, self.body)
        return text if text != self.body else f"{text}\n\n{given}".strip()


def find_templates(places: ResourceFolders) -> dict[str, Template]:
    found: dict[str, Template] = {}
    for place in places.folders("prompts"):
        for path in sorted(
            filter(Path.is_file, place.path.rglob("*.[mM][dD]")), key=_deepest_first
        ):
            try:
                keys, body = read_markdown(path)
            except UsageError as error:
                places.warn(f"Skipped a template. {error}")
                continue
            name, about = path.stem.lower(), one_line(str(keys.get("description") or body), 100)
            if body and not (place.distrust and name in found):
                hint = str(keys.get("argument-hint", ""))
                found[name] = Template(name, about, hint, body, path, place.origin, place.distrust)
    return found


def _deepest_first(path: Path) -> tuple[int, Path]:
    """Folders only group templates, and of two with one name the outer wins."""
    return -len(path.parts), path
