"""The files that a message names: with `@`, or as the path of an image."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_WORD = re.compile(r"""(?<!\S)(@?)(?:"([^"\n]+)"|'([^'\n]+)'|((?:\\ |\S)+))""")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def find_mentions(text: str, root: Path) -> list[Path]:
    """Return the existing files that a text names: with `@`, or as the path of an image.

    A path may be quoted or escaped, as it is when a file is dropped on the terminal.
    """
    return list(dict.fromkeys(_find_files(text, root)))


def _find_files(text: str, root: Path) -> Iterator[Path]:
    for at_sign, double, single, bare in _WORD.findall(text):
        name = double or single or bare.replace("\\ ", " ")
        for spelling in (name, name.rstrip(".,;:!?)")):
            path = root / os.path.expanduser(spelling)  # noqa: PTH111
            if (at_sign or spelling.lower().endswith(_IMAGE_SUFFIXES)) and os.path.isfile(path):  # noqa: PTH113
                yield path
                break
