"""Redaction of text that may leave the machine."""

import re
from contextlib import suppress

from quire.core.errors import QuireError
from quire.core.text import KB
from quire.models.keys import known_keys
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Target
from quire.workspace.secrets.redactor import Redactor

HIDDEN = "[hidden]"

_VALUE = r"""(?:"[^"\n]+"|'[^'\n]+'|[^\s"'&;|]+)"""


class ReceiptRedactor(Redactor):
    """A redactor for text that nobody will edit, and that can therefore lose a little code."""

    marker = HIDDEN
    is_eager = True

    def __call__(self, text: str, most: int | None = None) -> str:
        """Redact a text. Past `most` characters it is cut, with a note that says so."""
        if most is None or len(text) <= most:
            return super().__call__(text)
        kept = super().__call__(text[: most + 4 * KB])  # no key is cut in two
        return f"{kept[:most]} [cut from {len(text):,} characters]"


def configured_keys(paths: Paths) -> set[str]:
    """Return the keys of the user's own targets."""
    targets: list[Target] = []
    with suppress(QuireError):  # an error in the settings must not hide receipts
        targets = load_configuration(paths, paths.config).settings.targets
    return known_keys(targets, paths)


def redact_assignments(command: str) -> str:
    """Hide what each variable is set to, unless that is a small number."""
    return re.sub(
        rf"(?<![\w-])([A-Za-z_]\w*=)(?!\d{{1,3}}(?:\s|$)){_VALUE}", rf"\1{HIDDEN}", command
    )
