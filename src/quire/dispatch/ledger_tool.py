"""The `ledger` tool, which only workers have."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from quire.core.effects import Attends
from quire.core.errors import ToolError
from quire.core.schema import MisfitError, validated
from quire.core.text import KB
from quire.core.tool import Tool, tool
from quire.dispatch.board import BoardEntry, Body, render_board

Kind = Literal["claim", "finding", "review"]


def ledger_tool(
    mirror: Sequence[BoardEntry], post: Callable[[Body], Awaitable[str | None]]
) -> Tool:
    """Make a worker's `ledger` tool.

    The orchestrator keeps `mirror` up to date. `post` returns its refusal, if there is one.
    """

    @tool(effects=lambda _: [Attends()], cap=50 * KB)
    async def ledger(
        action: Literal["post", "read"],
        kind: Kind | None = None,
        scope: tuple[str, ...] | None = None,
        intent: str | None = None,
        claim: str | None = None,
        path: str | None = None,
        line: int | None = None,
        target: str | None = None,
        passed: bool | None = None,
        evidence: str | None = None,
        *,
        kinds: tuple[Kind, ...] = (),
        since: int = 0,
    ) -> str:
        """Read or post to the board that you share with the workers beside you. Post a claim (scope
        of paths, intent) before you edit, a finding (claim, path, line), or a review (target entry,
        passed, evidence).

        `kinds` and `since`, a sequence number, narrow what is shown.
        """
        if action == "post":
            fields: dict[str, object] = {"kind": kind, "scope": scope, "intent": intent}
            fields |= {"claim": claim, "path": path, "line": line}
            fields |= {"target": target, "passed": passed, "evidence": evidence}
            try:
                body = validated({k: v for k, v in fields.items() if v not in (None, "")}, Body)
            except MisfitError as error:
                raise ToolError(f"Nothing was posted: {error}") from None
            if refusal := await post(body):
                raise ToolError(refusal)

        def is_shown(entry: BoardEntry) -> bool:
            is_wanted = not kinds or entry.body.__struct_config__.tag in kinds
            return is_wanted and entry.sequence > since

        return render_board(mirror, is_shown)

    return ledger
