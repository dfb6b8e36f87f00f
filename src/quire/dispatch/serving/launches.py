"""The stored record of the latest job of each served target, which all of a user's Quires share."""

import hashlib
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from quire.core.records import Record, to_json
from quire.dispatch.transports import JOB_PREFIX
from quire.settings.paths import Paths
from quire.settings.schema import Node
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

VERSION = 1

NAME_PREFIX = f"{JOB_PREFIX}serve-"


class ServerLaunch(Record, frozen=True):
    """One job of a served target. It is saved before the job is submitted, so that none is lost."""

    version: int
    target: str
    name: Annotated[str, Meta(pattern=rf"^{NAME_PREFIX}\w+\Z")]
    """Of the job, and of its folder on the node."""
    node: Node
    command: str
    key: str
    job: str | None = None
    submitter: str | None = None
    """The process that is submitting it, until that is over."""
    failures: int = 0
    """How many launches in a row before it ended without having answered."""

    def __repr__(self) -> str:
        return f"ServerLaunch({self.name})"

    def runs(self, command: str, node: Node) -> bool:
        """Tell whether this is the job that these settings ask for."""
        own = self.node
        return (self.command, own.connection, own.slurm) == (command, node.connection, node.slurm)


class LaunchFile:
    """The file of one target's `ServerLaunch`. Only its owner can read it."""

    def __init__(self, paths: Paths, target: str) -> None:
        digest = hashlib.sha256(target.encode(errors="replace")).hexdigest()[:16]
        self.path: Path = paths.served_models / f"{digest}.json"

    def load(self) -> ServerLaunch | None:
        remedy = f"Cancel any job whose name starts with {NAME_PREFIX}, and delete the file"
        try:
            return read_stored(self.path, ServerLaunch, newest=VERSION, remedy=remedy)
        except FileNotFoundError:
            return None

    def swap(self, old: ServerLaunch | None, new: ServerLaunch | None) -> bool:
        """Save `new` unless another launch has taken the place of `old`, and tell which."""
        with file_lock(self.path):
            if getattr(self.load(), "name", None) != (old and old.name):
                return False
            if new:
                save_atomically(self.path, to_json(new))
            else:
                self.path.unlink(missing_ok=True)
            return True
