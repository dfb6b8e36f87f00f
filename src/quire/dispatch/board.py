"""The agent ledger, a bounded board that workers share, and the `ledger` tool.

Only the orchestrator writes to the board.
"""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.effects import UsesSession
from quire.core.errors import ToolError
from quire.core.records import Record, to_json
from quire.core.schema import SchemaError, convert_strictly
from quire.core.text import KB, one_line
from quire.core.tool import Tool, tool
from quire.core.work import BoardContribution

MAX_ENTRIES = 200
MAX_POSTS = 20
"""The most posts by one run."""

Short = Annotated[str, Meta(min_length=1, max_length=200)]
Long = Annotated[str, Meta(min_length=1, max_length=400)]

Kind = Literal["claim", "finding", "review"]


class _Post(Record, frozen=True, tag_field="kind", forbid_unknown_fields=True):
    """What a worker posts. It has no field for who is speaking."""


class ClaimPost(_Post, frozen=True, tag="claim"):
    """A worker's notice of the paths that it is about to change."""

    scope: Annotated[list[Short], Meta(min_length=1, max_length=8)]
    intent: Short


class FindingPost(_Post, frozen=True, tag="finding"):
    """Something that a worker found out, and where."""

    claim: Long
    path: Long | None = None
    line: Annotated[int, Meta(ge=1)] | None = None


class ReviewPost(_Post, frozen=True, tag="review"):
    """A worker's verdict on the entry named by `target`."""

    target: Short
    passed: bool
    evidence: Long


Body = ClaimPost | FindingPost | ReviewPost


class BoardEntry(Record, frozen=True):
    """A post with its author. `paths` are the body's, relative to the author's workspace."""

    sequence: int
    run: str
    agent: str
    body: Body
    paths: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return f"e{self.sequence}"


class Board:
    """The posts of one batch's workers."""

    def __init__(self, name: str, on_change: Callable[[], None]) -> None:
        self.name = name
        self.is_closed = False
        self._on_change = on_change
        self.entries: list[BoardEntry] = []
        self._refused = Counter[str]()
        self._subscribers: list[Callable[[Sequence[BoardEntry]], None]] = []

    def subscribe(self, listener: Callable[[Sequence[BoardEntry]], None]) -> Callable[[], None]:
        """Send a listener every entry so far and each new one. Return what unsubscribes it."""
        listener(tuple(self.entries))
        self._subscribers.append(listener)
        return lambda: self._subscribers.remove(listener)

    def post(self, run: str, agent: str, root: str, body: Body) -> str | None:
        """Add a post under the author that the orchestrator names, or return why not."""
        if refusal := self._refusal(run, body):
            self._refused[run] += 1
            return refusal
        named = body.scope if isinstance(body, ClaimPost) else [getattr(body, "path", None)]
        paths = (posixpath.relpath(posixpath.join(root, path), root) for path in named if path)
        self.entries.append(
            posted := BoardEntry(len(self.entries) + 1, run, agent, body, tuple(paths))
        )
        for listener in self._subscribers:
            listener([posted])
        self._on_change()
        return None

    def contribution(self, run: str) -> BoardContribution:
        own = [entry for entry in self.entries if entry.run == run]
        digest = hashlib.sha256(to_json(own)).hexdigest()
        return BoardContribution(self.name, len(own), self._refused[run], digest)

    def _refusal(self, run: str, body: Body) -> str | None:
        if self.is_closed or len(self.entries) >= MAX_ENTRIES:
            return f"The ledger is {'closed' if self.is_closed else 'full'}."
        if sum(entry.run == run for entry in self.entries) >= MAX_POSTS:
            return f"You have made your {MAX_POSTS} posts."
        if isinstance(body, ReviewPost) and all(entry.id != body.target for entry in self.entries):
            return f"There is no entry `{body.target}`."
        return None


def render_board(
    entries: Sequence[BoardEntry], is_shown: Callable[[BoardEntry], bool] = lambda _: True
) -> str:
    """Return the entries as text, a line each. Nothing is merged, counted or scored."""
    lines = (
        f"{e.id} {e.agent}/{e.run} {one_line(_describe(e), 700)}{_marks(e, entries)}"
        for e in entries
        if is_shown(e)
    )
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    return "\n".join([f"agent ledger ({count}, sequence {len(entries)})", *lines])


def _describe(entry: BoardEntry) -> str:
    match body := entry.body:
        case ClaimPost():
            return f"claim {', '.join(entry.paths)}: {body.intent}"
        case FindingPost():
            line = f":{body.line}" if body.line else ""
            return f"finding{''.join(f' {path}{line}' for path in entry.paths)}: {body.claim}"
        case ReviewPost():
            return (
                f"review of {body.target} {'passed' if body.passed else 'failed'}: {body.evidence}"
            )


def _marks(entry: BoardEntry, entries: Sequence[BoardEntry]) -> str:
    peers = [e for e in entries if e.run != entry.run and type(e.body) is type(entry.body)]
    marks = []
    if isinstance(entry.body, FindingPost):
        is_shared = any(peer.paths == entry.paths for peer in peers)
        cited = "corroborated" if is_shared else "uncorroborated"
        marks.append(cited if entry.paths else "ungrounded lead")
    elif overlaps := [peer.id for peer in peers if _overlap(peer.paths, entry.paths)]:
        marks.append(f"overlaps {', '.join(overlaps)}")
    reviews = ((e.id, e.body) for e in entries if isinstance(e.body, ReviewPost))
    if against := [
        name for name, review in reviews if review.target == entry.id and not review.passed
    ]:
        marks.append(f"disputed by {', '.join(against)}")
    return "".join(f" [{mark}]" for mark in marks)


def _overlap(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    pairs = (sorted((f"{a}/", f"{b}/"), key=len) for a in ours for b in theirs)
    return any("./" in (short, long) or long.startswith(short) for short, long in pairs)


def ledger_tool(
    mirror: Sequence[BoardEntry], post: Callable[[Body], Awaitable[str | None]]
) -> Tool:
    """Make a worker's `ledger` tool.

    The orchestrator keeps `mirror` up to date. `post` returns its refusal, if there is one.
    """

    @tool(effects=lambda _: [UsesSession()], cap=50 * KB)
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
                body = convert_strictly(
                    {k: v for k, v in fields.items() if v not in (None, "")}, Body
                )
            except SchemaError as error:
                raise ToolError(f"Nothing was posted: {error}") from None
            if refusal := await post(body):
                raise ToolError(refusal)

        def is_shown(entry: BoardEntry) -> bool:
            is_wanted = not kinds or entry.body.__struct_config__.tag in kinds
            return is_wanted and entry.sequence > since

        return render_board(mirror, is_shown)

    return ledger
