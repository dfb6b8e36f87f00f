"""The check that a node must pass before it gets work."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from shlex import quote
from tempfile import NamedTemporaryFile

from quire.core.process import Runner
from quire.core.records import new_id
from quire.core.text import format_count, format_list, format_size
from quire.core.work import Attestation
from quire.dispatch import protocol
from quire.dispatch.build import build_id
from quire.dispatch.connection import NodeConnection
from quire.dispatch.nodes import Preflight, store_preflight
from quire.dispatch.slots import utc_now
from quire.dispatch.transports import NodeError, NodeUnreachableError, Transport, open_transport
from quire.dispatch.workdir import (
    SHARE_WORKDIR,
    in_workdir,
    install_advice,
    refuse,
    stale_reason,
    start_script,
    with_script,
)
from quire.models.runtimes import RUNTIMES
from quire.settings.paths import Paths
from quire.settings.schema import Node, Settings

PREFLIGHT_SECONDS = 20
OLDEST_GIT = "2.31"
GIVE_WORKDIR = (
    "Give the node a `workdir`, where it keeps a copy of its own, or put the project and "
    "QUIRE_HOME on a file system that it mounts"
)


class NodeCheck:
    """One check of a node, by a probe that is started there.

    The probe looks for files made a moment ago, which tell a shared folder from a copy of it.
    """

    def __init__(
        self, paths: Paths, root: Path, settings: Settings, node: Node, runner: Runner
    ) -> None:
        """Raise `UsageError` if the node has no usable transport."""
        self._paths = paths
        self._root = root
        self._settings = settings
        self._node = node
        self._runner = runner
        self._transport = open_transport(node, root, runner)
        self._login_lacks_git = False
        self.link: NodeConnection | None = None
        """The connection to the probe, if it got that far."""

    async def run(self, start: str | None = None, seconds: float = PREFLIGHT_SECONDS) -> Preflight:
        """Return the result. `start` is a line of shell that replaces the node's `start_script`."""
        node = self._node
        try:
            async with self._markers() as markers:
                if not node.entry:  # which may enter a container that has other mounts
                    tests = (f"[ -e {quote(f)} ] || {refuse(self._unshared(f))}" for f in markers)
                    script = "; ".join([*tests, start or start_script(node, self._paths)])
                    node = with_script(node, script)
                result = await self._probe(node, markers, seconds)
        except NodeError as error:
            return self._failure(str(error))
        if result.passed and self._login_lacks_git:
            return self._failure(
                "git, which carries the project, is missing on its login host. Install it there, "
                "or put it on the PATH that `ssh HOST COMMAND` gets"
            )
        return result

    @asynccontextmanager
    async def _markers(self) -> AsyncIterator[tuple[str, ...]]:
        """Yield new files that a worker must see. Those in a `workdir` are relative to it."""
        if self._node.workdir:
            yield (await self._mark_workdir(),)
            return
        with ExitStack() as stack:
            names = []
            for folder in (self._root, self._paths.state, self._paths.config):
                with suppress(OSError):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    file = stack.enter_context(NamedTemporaryFile(dir=folder, prefix=".quire-"))
                    names.append(file.name)
            yield tuple(names)

    async def _mark_workdir(self) -> str:
        """Make the `workdir` at the login host with a new file in it, and remove old such files."""
        self._login_lacks_git = not await make_workdir(self._transport, self._root)
        marker = f"home/.probe-{new_id()}"
        await self._transport.output_of(
            f"cd {in_workdir(self._node)} && : >{marker} && "
            "{ find home -maxdepth 1 -name '.probe-*' -mmin +600 -delete; true; }",
            seconds=PREFLIGHT_SECONDS,
        )
        return marker

    def _unshared(self, marker: str) -> str:
        if self._node.workdir:
            return f"its compute nodes do not share its workdir. {SHARE_WORKDIR}"
        return f"it does not share {Path(marker).parent}. {GIVE_WORKDIR}"

    async def _probe(self, node: Node, markers: tuple[str, ...], seconds: float) -> Preflight:
        settings = self._settings
        place, urls = (".", {}) if node.workdir else (str(self._root), _own_server_urls(settings))
        probe = protocol.Probe(protocol.VERSION, place, settings.sandbox, markers, urls)
        frames: list[object] = []
        self.link = link = NodeConnection(
            probe, frames.append, node, fleet=settings.fleet, paths=self._paths, runner=self._runner
        )
        give_up = partial(link.stop, "timed_out", f"it gave no answer in {seconds:g} s", 0)
        timer = asyncio.get_running_loop().call_later(seconds, give_up)
        try:
            await link.run(None)
        finally:
            timer.cancel()
        if link.is_queued and link.cause and link.cause[0] == "timed_out":
            text = (
                f"{link.transport.scheduler} took a job, which was still queued, so nothing is "
                "known of where it runs."
            )
            return Preflight(utc_now(), True, text, caveat=True)
        probed = next((each for each in frames if isinstance(each, protocol.Probed)), None)
        if not (probed and link.attestation):
            why = link.refusal or (link.cause and link.cause[1]) or "it is not a Quire worker"
            is_rootless = not node.workdir and why.startswith(f"{self._root}: No such file")
            return self._failure(self._unshared(f"{self._root}/_") if is_rootless else why)
        if fault := self._fault(probed):
            return self._failure(fault)
        return _describe_node(link.attestation, probed)

    def _fault(self, probed: protocol.Probed) -> str | None:
        if probed.build != build_id():
            return stale_reason(self._node.id)
        if probed.unseen_files:
            return self._unshared(probed.unseen_files[0])
        if not probed.is_writable:
            return "it cannot write to Quire's state folder"
        if self._node.workdir and not probed.git:
            return (
                "git is missing where its work runs. Install it there, or add a line such as "
                "`module load git` to `slurm.setup`"
            )
        return None

    def _failure(self, why: str) -> Preflight:
        if self._node.entry:
            why = why.replace(install_advice(self._node.id), "Update what its `entry` runs")
        return Preflight(utc_now(), False, f"{why.rstrip('.')}.")


async def preflight(
    paths: Paths, root: Path, settings: Settings, node: Node, runner: Runner
) -> Preflight:
    """Check a node, and store and return the result.

    Raise `UsageError` if the node has no usable transport.
    """
    result = await NodeCheck(paths, root, settings, node, runner).run()
    store_preflight(paths, root, node, result)
    return result


async def make_workdir(transport: Transport, root: Path) -> bool:
    """Make a node's `workdir` at its login host, and tell whether that host has git.

    Raise `NodeError` if the folder cannot be made, or is no fit place for the project at `root`.
    """
    node = transport.node
    script = f"folder={in_workdir(node)}; "
    script += 'case $folder in /*) ;; *) echo "$folder is not absolute" >&2; exit 1;; esac; '
    if not transport.login.is_remote:
        inside = 'echo "$folder is inside the project" >&2; exit 1'
        script += f"case $folder/ in {quote(str(root))}/*) {inside};; esac; "
    script += 'mkdir -p -m 700 "$folder/home" && { command -v git || true; }'
    try:
        return bool((await transport.output_of(script, seconds=PREFLIGHT_SECONDS)).strip())
    except NodeUnreachableError:
        raise
    except NodeError as error:
        remedy = "Set `workdir` to a folder that you can write there"
        raise NodeError(f"its workdir cannot be made. {error} {remedy}.") from None


def _describe_node(attestation: Attestation, probed: protocol.Probed) -> Preflight:
    unseen = probed.unseen_targets
    facts = [
        attestation.host,
        format_count(attestation.cpus or 0, "CPU"),
        format_size(probed.memory),
    ]
    facts.append(f"sandbox {attestation.sandbox}" if attestation.sandbox else "no sandbox")
    if unseen:
        facts.append(f"cannot reach the target {format_list(unseen, 5)}")
    if is_old := bool(probed.git) and is_old_git(probed.git):
        facts.append(f"{probed.git}, though snapshots need {OLDEST_GIT} or newer")
    caveat = bool(unseen or is_old or not attestation.sandbox)
    return Preflight(utc_now(), True, ", ".join(facts), caveat, unseen, attestation.sandbox)


def is_old_git(said: str) -> bool:
    """Tell whether the output of `git version` is that of no git, or of one too old."""
    return [*map(int, re.findall(r"\d+", said)[:2])] < [*map(int, OLDEST_GIT.split("."))]


def _own_server_urls(settings: Settings) -> dict[str, str]:
    """Return the urls of the user's own servers. A cloud may be behind a proxy."""
    known = ((t, RUNTIMES.get(t.runtime.lower())) for t in settings.targets)
    urls = {
        target.id: target.url or " ".join(filter(None, (runtime.url, runtime.former_url)))
        for target, runtime in known
        if runtime and not (runtime.is_cloud or target.serve)
    }
    return {name: url for name, url in urls.items() if url}
