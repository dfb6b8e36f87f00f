"""Dropping old snapshots."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from quire.settings.schema import UndoSettings
from quire.storage.owners import is_alive
from quire.workspace.snapshots.log import read_logs
from quire.workspace.snapshots.store import SnapshotStore

_DAY_SECONDS = 24 * 3600

_GRACE_HOURS = 1  # what is newer may belong to a snapshot that is being taken


async def prune(store: SnapshotStore) -> None:
    """At most once a day, drop turns past the limits and the stores of abandoned projects."""
    stamp = store.folder / "pruned"
    if not store.folder.exists() or (stamp.exists() and _age(stamp) < _DAY_SECONDS):
        return
    stamp.write_text(str(store.limits.keep_days))
    max_age = store.limits.keep_days * _DAY_SECONDS
    for other in filter(_is_abandoned, store.folder.parent.iterdir()):
        shutil.rmtree(other, ignore_errors=True)
    ages = [_age(path) for path in store.folder.glob("turns/*.jsonl")]
    if len(ages) <= store.limits.keep_turns and max(ages, default=0) <= max_age:
        return  # without reading them, as a long turn's is large
    logs = read_logs(store)
    surplus = logs[: -store.limits.keep_turns]
    ended = (log for log in logs if not log.is_running)
    dropped = [log for log in ended if log in surplus or _age(log.path) > max_age]
    if not dropped or _is_in_use(store, max_age):
        return
    for log in dropped:
        log.path.unlink()
    kept = {snapshot for log in logs if log not in dropped for snapshot in log.snapshots}
    named = {snapshot.notes for snapshot in kept}
    for notes in store.folder.glob("notes/*"):
        if notes.name not in named and _age(notes) > _GRACE_HOURS * 3600:
            notes.unlink()
    trees = sorted({snapshot.tree for snapshot in kept})
    (store.folder / "packed-refs").write_text("".join(f"{t} refs/kept/{t}\n" for t in trees))
    await store.output("gc", "--quiet", f"--prune={_GRACE_HOURS}.hours.ago")


def _is_abandoned(folder: Path) -> bool:
    """Tell whether a store has been unused for the `keepDays` that it last noted."""
    days = UndoSettings().keep_days
    with suppress(OSError, ValueError):
        days = int((folder / "pruned").read_text())
    used = (folder, *folder.glob("turns/*"), *folder.glob("work/*"))
    return all(_age(path) > days * _DAY_SECONDS for path in used)


def _is_in_use(store: SnapshotStore, silence: float) -> bool:
    """Remove dead Quires' indexes, and tell whether a live one's may need unlogged objects."""
    in_use = False
    for index in store.folder.glob("work/*_*_*.*"):
        if is_alive(index.name.removesuffix(".lock").rpartition(".")[0], index, silence):
            in_use = True
        else:
            index.unlink(missing_ok=True)
    return in_use


def _age(path: Path) -> float:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return 0
