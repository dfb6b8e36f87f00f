"""Prompt templates: `NAME.md` is the command `/NAME`."""

import re
import shlex
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import one_line
from quire.extensions.resources import ResourceFolders, read_markdown

_SLOT = re.compile(r"\$(?:([1-9])(?![.,]?\d)|@|ARGUMENTS\b)")


class Template(Record, frozen=True):
    """A prompt with slots for arguments. `hint` says which ones it takes."""

    name: str
    description: str
    hint: str
    body: str
    path: Path
    origin: str
    untrusted_reason: str | None

    def fill(self, given: str) -> str:
        """Fill in the arguments, split as a shell would. If there is no slot, they are appended."""
        if self.untrusted_reason:
            raise UsageError(f"{self.path} is not used. {self.untrusted_reason}")
        try:
            words = shlex.split(given)
        except ValueError:  # an apostrophe in ordinary prose
            words = given.split()

        def value(slot: re.Match[str]) -> str:
            """Return a slot's text. One with no word stays: it may be a price, or part of `awk`."""
            return [*words[int(slot[1]) - 1 :], slot[0]][0] if slot[1] else given.strip()

        text = _SLOT.sub(value, self.body)
        return text if text != self.body else f"{text}\n\n{given}".strip()


def find_templates(folders: ResourceFolders) -> dict[str, Template]:
    """Find the templates by name. An untrusted one never hides a trusted one."""
    found: dict[str, Template] = {}
    for source in folders.find_folders("prompts"):
        files = filter(Path.is_file, source.path.rglob("*.[mM][dD]"))
        for path in sorted(files, key=_deepest_first):
            try:
                keys, body = read_markdown(path)
            except UsageError as error:
                folders.warn(f"Skipped a template. {error}")
                continue
            name = path.stem.lower()
            about = one_line(str(keys.get("description") or body), 100)
            if body and not (source.untrusted_reason and name in found):
                hint = str(keys.get("argument-hint", ""))
                found[name] = Template(
                    name, about, hint, body, path, source.origin, source.untrusted_reason
                )
    return found


def _deepest_first(path: Path) -> tuple[int, Path]:
    """Sort deeper files first, so that of two templates with one name the outer wins."""
    return -len(path.parts), path
