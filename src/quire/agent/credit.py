"""Giving credit for what a call's commands change and commit."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from quire.core.effects import Effect, Runs
from quire.core.errors import describe_error
from quire.receipts.commits.hooks import ROLES_VARIABLE, attributing_environment
from quire.safety.routine import is_history_checkout
from quire.settings.paths import Paths
from quire.settings.schema import Attribution
from quire.workspace.undo.log import Author
from quire.workspace.undo.spans import Span


def trailer_variables(
    author: Author,
    paths: Paths,
    root: Path,
    attribution: Attribution,
    warn: Callable[[str], object],
) -> Mapping[str, str | None]:
    """Install the hooks by which `git commit` adds trailers, and return what names them."""
    if author == "other":
        return {ROLES_VARIABLE: None}
    try:
        return attributing_environment(paths, root, attribution, is_delegate=author == "delegate")
    except OSError as error:
        warn(f"The agent's commits get no trailers: {describe_error(error)}.")
        return {}


def assign_credit(effects: Sequence[Effect], span: Span, *, by_user: bool) -> None:
    """Take no credit for what the user's command writes, or what git brings in from history."""
    commands = (effect.command for effect in effects if isinstance(effect, Runs))
    span.checks_out = not by_user and any(map(is_history_checkout, commands))
    if by_user or span.checks_out:
        span.credit("other")
