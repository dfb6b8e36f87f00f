"""Turns stored in each version of the format, and in a newer one."""

import json
import shutil

import pytest
from support.folders import FIXTURES
from support.undo import (
    logs_of,
    redo,
    store_of,
    undo,
)

from quire import QuireError
from quire.settings.paths import Paths
from quire.workspace.undo.log import FORMAT_VERSION
from quire.workspace.undo.store import open_store

pytestmark = pytest.mark.system


async def install(rig, sample):
    async with open_store(Paths.from_environment(), rig.project) as store:
        store.create()
        shutil.copytree(FIXTURES / sample, store.folder, dirs_exist_ok=True)


def files_of(rig):
    return {
        path.name: (path.stat().st_mode & 0o777, path.read_text()) for path in rig.project.iterdir()
    }


@pytest.mark.parametrize(
    ("sample", "deleted"), [("snapshots-v1", {}), ("snapshots-v2", {"b.txt": (0o644, "gone\n")})]
)
async def test_a_stored_sample_can_be_undone_and_redone(rig, sample, deleted):
    rig.put({"a.txt": "new\n"})
    (rig.project / "a.txt").chmod(0o644)
    await install(rig, sample)
    before = {"a.txt": (0o600, "old\n"), **deleted}
    after = files_of(rig)
    for move, expected in ((undo, before), (redo, after), (undo, before)):
        await move(rig)
        assert files_of(rig) == expected


async def test_a_turn_that_version_1_had_undone_can_be_redone_and_undone(rig):
    rig.put({"a.txt": "old\n"})
    (rig.project / "a.txt").chmod(0o600)
    await install(rig, "snapshots-v1")
    (log,) = store_of(rig).glob("turns/*")
    old, new = (json.loads(line)["snapshot"] for line in log.read_text().splitlines()[1:3])
    moved = {"kind": "moved", "before": new, "after": old, "at": "2026-12-25T21:00:00.000Z"}
    with log.open("a") as file:
        file.write(f"\n{json.dumps({'kind': 'moving', 'snapshot': new})}\n{json.dumps(moved)}\n")
    await redo(rig)
    assert files_of(rig) == {"a.txt": (0o644, "new\n")}
    await undo(rig)
    assert files_of(rig) == {"a.txt": (0o600, "old\n")}


async def test_a_newer_log_is_refused_whatever_its_header_holds(rig):
    await install(rig, "snapshots-v2")
    header = {"version": FORMAT_VERSION + 1, "owner": {"host": "h"}}
    (store_of(rig) / "turns/a.jsonl").write_text(json.dumps(header))
    with pytest.raises(QuireError, match="from a newer Quire"):
        logs_of(rig)
