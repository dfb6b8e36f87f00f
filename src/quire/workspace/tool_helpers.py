"""Parameter types, effect declarations and result builders that several tools share."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from quire.core.effects import Effect, Reads, Writes
from quire.core.errors import ToolError
from quire.core.tool import ResultExtent, ToolResult

Positive = Annotated[int, Meta(ge=1, le=10**15)]
NotEmpty = Annotated[str, Meta(min_length=1)]


def reads_path(args: Any) -> list[Effect]:
    return [Reads(args.path)]


def writes_path(args: Any) -> list[Effect]:
    return [Writes(args.path)]


def check_path(
    root: Path, path: str, hidden: Callable[[Path], bool] | None, *, creates: bool = False
) -> str:
    """Raise `ToolError` if a path does not exist and one that looks like it does.

    Where a call `creates` the file, a difference of case may be meant, as in `a.F90`, so it is
    returned as a remark. Without `hidden`, only the project's names are told.
    """
    wanted = root / os.path.expanduser(path)  # noqa: PTH111
    if os.path.lexists(wanted):
        return ""
    from quire.workspace.lookalikes import check_spelling

    return check_spelling(root, wanted, hidden or (lambda p: not p.is_relative_to(root)), creates)


def require_folder(path: Path) -> Path:
    if not path.is_dir():
        raise ToolError(f"{path} {'is not a folder' if path.exists() else 'does not exist'}.")
    return path


def list_result(items: Sequence[str], unit: str, limit: int, *, counted_all: bool) -> ToolResult:
    """Return a result that shows the first `limit` items, a line each."""
    cut = len(items) > limit
    total = len(items) if counted_all or not cut else limit
    more = f"limit={2 * limit}" if cut else None
    extent = ResultExtent(unit, min(len(items), limit), total, cut and not counted_all, more)
    return ToolResult("\n".join(items[:limit]) or f"No {unit}.", extent=extent)
