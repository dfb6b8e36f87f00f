"""The files that a message names: with `@`, or as the path of an image."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_WORD = re.compile(r"""(?<!\S)(@?)(?:"([^"\n]+)"|'([^'\n]+)'|((?:\\ |\S)+))""")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def mentioned(text: str, root: Path) -> list[Path]:
    """Return those that exist. A path may be quoted or escaped, as when a file is dropped in."""
    return list(dict.fromkeys(_files(text, root)))


def _files(text: str, root: Path) -> Iterator[Path]:
    for at_sign, double, single, bare in _WORD.findall(text):
        name = double or single or bare.replace("\\ ", " ")
        for spelling in (name, name.rstrip(".,;:!?)")):
            path = root / os.path.expanduser(spelling)  # noqa: PTH111
            if (at_sign or spelling.lower().endswith(_IMAGES)) and os.path.isfile(path):  # noqa: PTH113
                yield path
                break
