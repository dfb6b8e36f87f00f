"""Nodes: the results of their checks, and choosing one for a worker."""

import hashlib
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record, to_json
from quire.core.text import did_you_mean
from quire.core.version import VERSION
from quire.core.work import LOCAL, Placement, RunJudgement
from quire.dispatch.slots import utc_now
from quire.dispatch.transports import find_transport
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1
FAILURES_TO_OFFLINE = 2


def find_node(fleet: Fleet, name: str) -> Node | None:
    """Return a declared node, or None for this machine. Raise `UsageError` if unknown."""
    every = {LOCAL: None} | {node.id.lower(): node for node in fleet.nodes}
    if name.strip().lower() not in every:
        raise UsageError(f"There is no node `{name}` in fleet.nodes. {did_you_mean(name, every)}")
    return every[name.strip().lower()]


def placement_of(node: Node | None) -> Placement:
    return Placement(node.id, node.transport_name, node.host) if node else Placement()


def has_queue(node: Node) -> bool:
    """Tell whether work on a node waits in a scheduler's queue."""
    return find_transport(node.transport_name).scheduler is not None


def is_node_failure(end: RunJudgement) -> bool:
    return end.outcome in ("stalled", "spawn_failed") and not end.code


class Preflight(Record, frozen=True):
    """The result of checking a node.

    One that has `passed` may still have a `caveat`. `unseen` has the targets that it cannot reach.
    """

    checked_at: datetime
    passed: bool
    text: str
    caveat: bool = False
    unseen: tuple[str, ...] = ()
    sandbox: str | None = None


class _StoredPreflights(Record, frozen=True):
    version: int
    checks: dict[str, Preflight]


def last_preflight(paths: Paths, root: Path, node: Node) -> Preflight | None:
    return _read_preflights(paths).get(_preflight_key(root, node))


def store_preflight(paths: Paths, root: Path, node: Node, result: Preflight) -> None:
    with file_lock(paths.preflights):
        checks = _read_preflights(paths) | {_preflight_key(root, node): result}
        save_atomically(paths.preflights, to_json(_StoredPreflights(FORMAT_VERSION, checks)))


def _preflight_key(root: Path, node: Node) -> str:
    """Return a key that changes with the project, Quire's version and the connection."""
    digest = hashlib.sha256(to_json([str(root), VERSION, node.connection])).hexdigest()
    return f"{node.id}:{digest[:16]}"


def _read_preflights(paths: Paths) -> dict[str, Preflight]:
    with suppress(OSError, UsageError):  # then every node counts as unchecked
        return read_stored(
            paths.preflights, _StoredPreflights, newest=FORMAT_VERSION, remedy=""
        ).checks
    return {}


class NodeCandidates(Record, frozen=True):
    """The nodes that a step may run on.

    If `is_pinned`, the first is left only once it fails. If `is_queued`, all have a scheduler.
    """

    nodes: tuple[str, ...] = (LOCAL,)
    is_pinned: bool = False
    is_queued: bool = False

    def __str__(self) -> str:
        return (", or else " if self.is_pinned else " or ").join(self.nodes)


class NodePool:
    """The state of each node, and the choice among them.

    A node that keeps failing is offline for this process alone, until `quire doctor` passes it
    again.
    """

    def __init__(self, paths: Paths, root: Path) -> None:
        self._paths = paths
        self._root = root
        self._failures: dict[str, list[datetime]] = {}

    def state(self, node: Node) -> str:
        if (checked := last_preflight(self._paths, self._root, node)) is None:
            return "unchecked"
        failures = [at for at in self._failures.get(node.id, ()) if at > checked.checked_at]
        if not checked.passed:
            return "failed its check"
        return "offline" if len(failures) >= FAILURES_TO_OFFLINE else "online"

    def passed_at(self, node: Node) -> datetime | None:
        """Return when a node was last checked, if it passed."""
        checked = last_preflight(self._paths, self._root, node)
        return checked.checked_at if checked and checked.passed else None

    def record_outcome(self, node: str, end: RunJudgement) -> None:
        if is_node_failure(end):
            self._failures.setdefault(node, []).append(utc_now())
        elif end.outcome != "canceled":
            self._failures.pop(node, None)

    def require_online(self, fleet: Fleet, name: str) -> Node | None:
        """Return a node, or None for this machine. Raise `UsageError` if it cannot take work."""
        if node := find_node(fleet, name):
            find_transport(node.transport_name)  # a wrong name is the more useful error
            if (state := self.state(node)) != "online":
                raise UsageError(
                    f"The node `{node.id}` cannot be used: {state}. Run `quire doctor`."
                )
        return node

    def node_candidates(
        self, fleet: Fleet, pin: str | None, target: str | None, failover: bool
    ) -> NodeCandidates:
        """Return the nodes that a step may use. Raise `UsageError` for an unusable pin.

        A scheduler's job is charged for, so work goes to a node with a queue only if it is pinned
        there, and then fails over only to another such node.
        """
        node = self.require_online(fleet, pin or LOCAL)
        is_queued = node is not None and has_queue(node)
        online = (each for each in fleet.nodes if self.state(each) == "online")
        usable = [n.id for n in online if has_queue(n) == is_queued and self._reaches(n, target)]
        if not is_queued:
            usable.append(LOCAL)
        if pin is None:
            return NodeCandidates(tuple(usable))
        nodes = (node.id, *(usable if failover else [])) if node else (LOCAL,)
        return NodeCandidates(tuple(dict.fromkeys(nodes)), is_pinned=True, is_queued=is_queued)

    def place(
        self, fleet: Fleet, candidates: NodeCandidates, failed: Collection[str], load: Counter[str]
    ) -> str | None:
        """Return the node with the fewest workers, or None to wait for one that is full."""
        nodes = {node.id: node for node in fleet.nodes if node.id in candidates.nodes}
        online = [LOCAL, *(name for name, node in nodes.items() if self.state(node) == "online")]
        if not (usable := [name for name in candidates.nodes if name in online]):
            raise QuireError(f"The node `{candidates.nodes[0]}` is offline. Run `quire doctor`.")
        usable = [name for name in usable if name not in failed] or usable
        if candidates.is_pinned and usable[0] == candidates.nodes[0]:
            del usable[1:]
        free = [name for name in usable if name != LOCAL and load[name] < nodes[name].max_workers]
        return min(free, key=load.__getitem__, default=LOCAL if LOCAL in usable else None)

    def _reaches(self, node: Node, target: str | None) -> bool:
        checked = last_preflight(self._paths, self._root, node)
        return checked is not None and target not in checked.unseen
