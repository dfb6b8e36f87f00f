"""A project's snapshots, for front ends that work on them without a session."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.workspace.processes import Processes
from quire.workspace.snapshots.store import SnapshotStore


@asynccontextmanager
async def open_store(paths: Paths, folder: Path) -> AsyncIterator[SnapshotStore]:
    """Open the snapshots of the nearest folder, this one or one above it, that has any."""
    roots = (each for each in (folder, *folder.parents) if paths.snapshots_of(each).exists())
    root = next(roots, folder)
    async with aclosing(Processes(root)) as runner:
        yield SnapshotStore(paths, root, runner, load_configuration(paths, root).settings.undo)
