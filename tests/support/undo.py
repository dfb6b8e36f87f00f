"""Running shell text as a turn, and checking that undo and redo are exact."""

import asyncio
import functools
import hashlib
import stat
import sys

import pytest

from quire.settings.paths import Paths
from quire.testing import call
from quire.workspace.interception.supervisor import start_supervised
from quire.workspace.sandbox.landlock_exec import abi_version
from quire.workspace.undo import moves
from quire.workspace.undo.log import Settled, read_logs
from quire.workspace.undo.store import UndoStore, open_store
from quire.workspace.undo.versions import SMALL
from support.programs import need

LARGE = b"0123456789abcde\n" * (SMALL // 16 + 1)
"""The content of a file that is known by its time, and not copied for a rename or an append."""

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="interception needs Linux")


def use_backend(rig, name, *, writable=(), **undo):
    """Choose the sandbox and the settings of undo, or skip the test."""
    if name == "bubblewrap":
        need("bwrap")
    elif name == "landlock" and not abi_version():
        pytest.skip("this kernel has no Landlock")
    rig.configure(sandbox={"backend": name, "writable": list(map(str, writable))}, undo=undo)


def tree_state(root, *, without=(".git", ".quire")):
    """Return the mode of each path under a folder, with its link's target or its content's hash."""
    found = {}
    for path in root.rglob("*"):
        name = path.relative_to(root)
        if set(without).isdisjoint(name.parts):
            mode = path.lstat().st_mode
            content = stat.S_ISREG(mode) and hashlib.sha1(path.read_bytes()).hexdigest()
            found[str(name)] = oct(mode), str(path.readlink()) if path.is_symlink() else content
    return found


def script_call(rig, text, *, python=False, **arguments):
    """Return a call that runs text from a file, where the rules on commands cannot see it."""
    script = rig.root / f"script-{hashlib.sha1(text.encode()).hexdigest()[:8]}"
    script.write_text(text)
    program = f"{sys.executable} -IS" if python else "bash -e"
    return call("bash", command=f"{program} {script}", **arguments)


async def run_scripts(rig, *texts, python=False):
    """Run each text as a command of one turn, and return what the model is told of the last."""
    ended = await rig.play(*(script_call(rig, text, python=python) for text in texts))
    assert [each.details.get("exitCode") for each in ended] == [0] * len(texts), ended
    return ended[-1].message.text


def store_of(rig):
    return Paths.from_environment().snapshots_of(rig.project)


def saved_files(rig, kind):
    """Return the store's `links`, `copies` or `rebuildable` files."""
    return list(store_of(rig).glob(f"saved/*/{kind}/*"))


def logs_of(rig):
    return read_logs(UndoStore(Paths.from_environment(), rig.project, None, None))


def is_settled(rig, path):
    """Tell whether a turn has noted how it left a path."""
    lines = (line for log in logs_of(rig) for line in log.path_lines())
    return any(isinstance(line, Settled) and line.path == path for line in lines)


def written_by_agent(rig):
    """Return the files for which the last turn takes credit."""
    closed = rig.entries("turnEnd")[-1]
    return sorted(set(closed["changed"]) - set(closed.get("borrowed", ())))


async def undo(rig, on_conflict="stop"):
    async with open_store(Paths.from_environment(), rig.project) as store:
        return await moves.undo(store, None, on_conflict)


async def redo(rig):
    async with open_store(Paths.from_environment(), rig.project) as store:
        return await moves.redo(store, "stop")


async def assert_reversible(rig, *texts, python=False, state=None):
    """Run a turn, then undo, redo and undo it. Each must give the same `state` as it had."""
    state = state or (lambda: tree_state(rig.project))
    before = state()
    await run_scripts(rig, *texts, python=python)
    after = state()
    assert after != before
    for move, expected in ((undo, before), (redo, after), (undo, before)):
        assert not (await move(rig)).lost
        assert state() == expected


class _Bystander:
    """A `WriteObserver` that lets everything go on."""

    def before(self, operation):
        pass

    def report_failure(self, error):
        raise error

    def tick(self):
        return False

    def finish(self):
        pass


def in_fallback(test):
    """Run an async test under another seccomp listener, so that undo falls back on snapshots."""

    @functools.wraps(test)
    def run(**fixtures):
        def start():
            asyncio.run(test(**fixtures))

        return start_supervised(start, _Bystander()) if sys.platform == "linux" else start()

    return run
