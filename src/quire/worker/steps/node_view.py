"""What the sandboxes on one node of a job are given: the launcher's client, names and peers."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import join
from tempfile import NamedTemporaryFile

from quire.core.records import Record
from quire.dispatch import protocol
from quire.settings.paths import Paths
from quire.storage.saving import save_atomically
from quire.worker.steps import relay
from quire.workspace.files import digest, real_path
from quire.workspace.interception.peers import PeerGuard

_HOSTS = Path("/etc/hosts")


class NodePaths(Record, frozen=True):
    """The `Allocation`'s `hidden` and `shown` paths on one node."""

    hidden: list[str]
    shown: list[str]


class HostOrder(Record, frozen=True):
    """The first line of a task host's input. It keeps an undo log if it `records`."""

    limits: protocol.Command
    records: bool
    withheld: list[str]
    launcher: str
    node_variable: str
    paths: dict[str, NodePaths]
    name: str
    secret: str


class NodeView:
    """The part of a `JobView` that is the same for a command and for its tasks."""

    def __init__(self, launcher: Path, paths: NodePaths, peers: PeerGuard | None) -> None:
        cache = Paths.from_environment().build_cache
        self.peers = peers
        self.sockets: Sequence[Path] = ()
        self.client, self.relay = _install_client(real_path(cache), launcher.name)
        self.hidden: Sequence[Path] = list(map(Path, paths.hidden))
        python = real_path(Path(sys.base_prefix))
        self.shown: Sequence[Path] = [self.client.parent, python, *map(Path, paths.shown)]
        # In the launcher's own place, since build systems remember where they found it.
        stand_ins = {real_path(launcher): self.client}
        self._names = NamedTemporaryFile(prefix="hosts-", dir=cache, buffering=0)  # noqa: SIM115
        with suppress(OSError):
            self._names.write(_HOSTS.read_bytes())
            stand_ins[real_path(_HOSTS)] = Path(self._names.name)
        self.stand_ins: Mapping[Path, Path] = stand_ins

    def add_names(self, lines: Iterable[str]) -> None:
        """Add lines to the sandboxes' `/etc/hosts`, as they can reach no name server."""
        self._names.write("".join(f"\n{line}\n" for line in lines).encode())

    def close(self) -> None:
        with suppress(OSError):
            self._names.close()


def own_names(node: str) -> list[str]:
    """Return this node's line for `/etc/hosts`, if its name has an address."""
    import socket

    with suppress(OSError):
        full, aliases, addresses = socket.gethostbyname_ex(name := socket.gethostname())
        return [" ".join([addresses[0], *dict.fromkeys([full, name, node, *aliases])])]
    return []


def _install_client(cache: Path, name: str) -> tuple[Path, list[str]]:
    """Put the client where commands cannot change it. Return it, and the words that run `relay`."""
    source = Path(relay.__file__).read_bytes()
    python = os.path.realpath(sys.executable)
    folder = cache / "launchers" / digest(source + os.fsencode(python))
    words = [python, "-I", "-S", str(folder / "relay.py")]
    client = folder / name
    if not os.access(client, os.X_OK):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_atomically(folder / "relay.py", source)
        # With -p, bash reads no start-up file, and passes on exported functions untouched.
        save_atomically(client, os.fsencode(f'#!/bin/bash -p\nexec {join(words)} launcher "$@"\n'))
        client.chmod(0o700)
    return client, words
