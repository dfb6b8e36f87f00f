"""The `credential_present` tool."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.patterns import lazy_pattern
from quire.core.text import MB, format_size
from quire.core.tool import ToolContext, tool
from quire.storage.reading import decode_text
from quire.workspace.files import open_regular, resolve

MAX_BYTES = 1 * MB

# A quoted value is taken whole, so that a line inside it cannot pass for a name. Nor can
# base64 that ends in `==`.
_ASSIGNMENT = lazy_pattern(
    r"""^[ \t]*+(?:export[ \t]++)?(\w++)[ \t]*+=(?!=)
    (?: [ \t]*+ "((?:\\.|[^"\\])*+) "? | [ \t]*+ '([^']*+) '? | [ \t]++ \# | ([^\n]*+) )""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)


@tool(capability="read-only", effects=lambda _: [Reads()])
def credential_present(
    session: ToolContext,
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")],
    *,
    source: Literal["auto", "environment", "file"] = "auto",
    file: str | None = None,
) -> dict[str, Any]:
    """Tell whether a secret variable is set, without showing it.

    `name` is the variable's whole name, and a blank value counts as not set. `source` is where
    to look: Quire's `environment`, a `file` of NAME=value lines, or both. `file` is `.env` by
    default. The reply lists the places that were `checked`, and names the first that has it.
    """
    found: dict[str, bool] = {}
    checked = []
    if source != "file":
        found["environment"] = bool(os.environ.get(name, "").strip())
        checked.append("environment")
    path = resolve(session.root, file or ".env")
    # Unless it was asked for, `.env` may well be absent, or be a virtualenv.
    if source == "file" or (source == "auto" and (file or path.is_file())):
        found["file"] = _assigned(path).get(name, False)
        checked.append(file or ".env")
    where = next((place for place, is_set in found.items() if is_set), None)
    return {"name": name, "present": where is not None, "source": where, "checked": checked}


def _assigned(path: Path) -> dict[str, bool]:
    """Tell, for each name in a file, whether its last assignment gives it a value."""
    with open_regular(path) as opened:
        data = opened.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ToolError(
            f"{path} is over {format_size(MAX_BYTES)}. Name a file of NAME=value lines."
        )
    assignments = _ASSIGNMENT.findall(decode_text(data).replace("\r", "\n"))
    return {name: bool("".join(value).strip()) for name, *value in assignments}
