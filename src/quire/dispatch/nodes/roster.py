"""Which nodes can take work, and which of them takes the next."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.core.text import did_you_mean
from quire.core.work import LOCAL, RunJudgement
from quire.dispatch.admission import moment
from quire.dispatch.nodes.preflight import last_preflight
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node

FAILURES_TO_OFFLINE = 2


class NodeCandidates(Record, frozen=True):
    """The nodes that a step may run on. If `is_pinned`, the first is left only once it fails."""

    nodes: tuple[str, ...] = (LOCAL,)
    is_pinned: bool = False
    is_slurm: bool = False

    def __str__(self) -> str:
        return (", or else " if self.is_pinned else " or ").join(self.nodes)


def node_named(fleet: Fleet, name: str) -> Node | None:
    """Return None for this machine."""
    every = {LOCAL: None} | {node.id.lower(): node for node in fleet.nodes}
    if name.strip().lower() not in every:
        raise UsageError(f"There is no node `{name}` in fleet.nodes. {did_you_mean(name, every)}")
    return every[name.strip().lower()]


def blames_node(end: RunJudgement) -> bool:
    return end.outcome in ("stalled", "spawn_failed") and not end.code


class NodePool:
    """A node is offline for this process alone, and until `quire doctor` has passed it again."""

    def __init__(self, paths: Paths, root: Path) -> None:
        self._paths, self._root = paths, root
        self._failures: dict[str, list[datetime]] = {}

    def state(self, node: Node) -> str:
        if (checked := last_preflight(self._paths, self._root, node)) is None:
            return "unchecked"
        failures = [at for at in self._failures.get(node.id, ()) if at > checked.checked_at]
        if not checked.passed:
            return "failed its check"
        return "offline" if len(failures) >= FAILURES_TO_OFFLINE else "online"

    def note(self, node: str, end: RunJudgement) -> None:
        if blames_node(end):
            self._failures.setdefault(node, []).append(moment())
        elif end.outcome != "canceled":
            self._failures.pop(node, None)

    def node_candidates(
        self, fleet: Fleet, pin: str | None, target: str | None, failover: bool
    ) -> NodeCandidates:
        """Raise `UsageError` for a pin that cannot be kept.

        A job is charged for, so work goes to Slurm only if it is pinned there, and then stays.
        """
        node = node_named(fleet, pin or LOCAL)
        if node and (state := self.state(node)) != "online":
            raise UsageError(f"The node `{node.id}` cannot be used: {state}. Run `quire doctor`.")
        is_slurm = bool(node and node.slurm)
        alike = (each for each in fleet.nodes if bool(each.slurm) == is_slurm)
        usable = [n.id for n in alike if self.state(n) == "online" and self._sees(n, target)]
        if not is_slurm:
            usable.append(LOCAL)
        if pin is None:
            return NodeCandidates(tuple(usable))
        nodes = (node.id, *(usable if failover else [])) if node else (LOCAL,)
        return NodeCandidates(tuple(dict.fromkeys(nodes)), is_pinned=True, is_slurm=is_slurm)

    def place(
        self,
        fleet: Fleet,
        node_candidates: NodeCandidates,
        failed: Collection[str],
        load: Counter[str],
    ) -> str | None:
        """Return the node with the fewest workers, or None to wait for one that is full."""
        nodes = {node.id: node for node in fleet.nodes if node.id in node_candidates.nodes}
        online = [LOCAL, *(name for name, node in nodes.items() if self.state(node) == "online")]
        if not (usable := [name for name in node_candidates.nodes if name in online]):
            raise QuireError(
                f"The node `{node_candidates.nodes[0]}` is offline. Run `quire doctor`."
            )
        usable = [name for name in usable if name not in failed] or usable
        if node_candidates.is_pinned and usable[0] == node_candidates.nodes[0]:
            del usable[1:]
        free = [name for name in usable if name != LOCAL and load[name] < nodes[name].max_workers]
        return min(free, key=load.__getitem__, default=LOCAL if LOCAL in usable else None)

    def _sees(self, node: Node, target: str | None) -> bool:
        checked = last_preflight(self._paths, self._root, node)
        return checked is not None and target not in checked.unseen
