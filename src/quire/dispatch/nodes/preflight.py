"""Trying a node before it is given work, and remembering how that went."""

import asyncio
import hashlib
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from quire.core.errors import UsageError
from quire.core.process import Runner
from quire.core.records import Record, to_json
from quire.core.text import counted, listed, size_label
from quire.core.version import VERSION
from quire.dispatch import protocol
from quire.dispatch.admission import moment
from quire.dispatch.nodes.link import NodeConnection
from quire.models.runtimes import RUNTIMES
from quire.settings.paths import Paths
from quire.settings.schema import Node, Settings
from quire.storage.saving import locked, save
from quire.storage.stored import read_stored

FORMAT_VERSION = 1
LIMIT_SECONDS = 20


class Preflight(Record, frozen=True):
    """A node that has `passed` may still have a `caveat`. `unseen` has targets that it lacks."""

    checked_at: datetime
    passed: bool
    text: str
    caveat: bool = False
    unseen: tuple[str, ...] = ()


class _Kept(Record, frozen=True):
    version: int
    checks: dict[str, Preflight]


def last_preflight(paths: Paths, root: Path, node: Node) -> Preflight | None:
    return _kept(paths).get(_key(root, node))


async def preflight(
    paths: Paths, root: Path, settings: Settings, node: Node, runner: Runner
) -> Preflight:
    """A file made a moment ago tells a shared folder from a copy of it."""
    with ExitStack() as stack:
        files = []
        for folder in (root, paths.state, paths.config):
            with suppress(OSError):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                files.append(stack.enter_context(NamedTemporaryFile(dir=folder, prefix=".quire-")))
        names = tuple(file.name for file in files)
        probe = protocol.Probe(
            protocol.VERSION, str(root), settings.sandbox, names, _urls(settings)
        )
        heard: list[object] = []
        link = NodeConnection(
            probe, heard.append, node, fleet=settings.fleet, paths=paths, runner=runner
        )
        give_up = partial(link.stop, "timed_out", f"it gave no answer in {LIMIT_SECONDS} s", 0)
        stack.callback(asyncio.get_running_loop().call_later(LIMIT_SECONDS, give_up).cancel)
        await link.run(None)
    result = _judged(
        link, next((each for each in heard if isinstance(each, protocol.Probed)), None)
    )
    with locked(paths.preflights):
        checks = _kept(paths) | {_key(root, node): result}
        save(paths.preflights, to_json(_Kept(FORMAT_VERSION, checks)))
    return result


def _judged(link: NodeConnection, seen: protocol.Probed | None) -> Preflight:
    if link.is_queued and link.cause and link.cause[0] == "timed_out":
        told = "Slurm took a job, which was still queued, so nothing is known of where it runs."
        return Preflight(moment(), True, told, caveat=True)
    if not (seen and link.attestation):
        why = link.refusal or (link.cause and link.cause[1]) or "it is not a Quire worker"
        return Preflight(moment(), False, f"{why.rstrip('.')}.")
    if folders := [str(Path(file).parent) for file in seen.unseen_files]:
        remedy = "Put the project and QUIRE_HOME on a file system that it mounts."
        return Preflight(moment(), False, f"it does not share {listed(folders, 3)}. {remedy}")
    if not seen.is_writable:
        return Preflight(moment(), False, "it cannot write to Quire's state folder.")
    said, unseen = link.attestation, seen.unseen_targets
    facts = [said.host, counted(said.cpus or 0, "CPU"), size_label(seen.memory)]
    facts.append(f"sandbox {said.sandbox}" if said.sandbox else "no sandbox")
    if unseen:
        facts.append(f"cannot reach the target {listed(unseen, 5)}")
    return Preflight(moment(), True, ", ".join(facts), bool(unseen or not said.sandbox), unseen)


def _urls(settings: Settings) -> dict[str, str]:
    """A cloud may be behind a proxy, so only the user's own servers are tried."""
    known = ((t, RUNTIMES.get(t.runtime.lower())) for t in settings.targets)
    urls = {
        target.id: target.url or " ".join(filter(None, (runtime.url, runtime.former_url)))
        for target, runtime in known
        if runtime and not runtime.is_cloud
    }
    return {name: url for name, url in urls.items() if url}


def _key(root: Path, node: Node) -> str:
    """A check is void once the project, Quire's version or the way to the node is another."""
    way = node.host, node.user, node.port, node.entry, node.slurm is None
    return f"{node.id}:{hashlib.sha256(to_json([str(root), VERSION, way])).hexdigest()[:16]}"


def _kept(paths: Paths) -> dict[str, Preflight]:
    with suppress(OSError, UsageError):  # then every node counts as unchecked
        return read_stored(paths.preflights, _Kept, newest=FORMAT_VERSION, remedy="").checks
    return {}
