"""One trial of undo: a turn, a fault in one phase, the recovery, and the checks on all three."""

import asyncio
import json
import os
import random
import re
import shutil
import signal
import tempfile
import traceback
import zlib
from collections import defaultdict
from contextlib import aclosing, suppress
from functools import partial

from soak.fault_injection import BALLAST, SURVIVABLE, FaultInjector
from soak.undo_projects import ToolWrite, differing_paths, read_state

from quire.core.errors import QuireError
from quire.core.process import Launch, ignore
from quire.settings.paths import Paths
from quire.settings.schema import UndoSettings
from quire.workspace.files import replace_content, resolve
from quire.workspace.processes import Processes
from quire.workspace.undo import moves
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.git_files import index_identity
from quire.workspace.undo.history import UndoHistory
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import UndoStore

PHASES = ("save", "undo", "redo")

EXACT = "restored exactly"
REFUSED = "refused, naming the file whose save was destroyed"
UNLOGGED = "restored, but for new paths or modes whose log lines a power cut took"
FORCED = "restored with --force, as a power cut made a change look like the user's"
IN_PLACE = "restored exactly, after a file with several names was half rewritten in place"
PARTED = "restored, but two names of one file came back as two files"

_NOTHING_TO_DO = ("No turn has changes left", "Nothing has been undone")
_HUNG_SECONDS = 120


class Trial:
    """A fresh copy of a project on one disk, with Quire's home on the same or another."""

    def __init__(self, project, project_disk, home_disk):
        self._project = project
        self._disks = project_disk, home_disk
        self._root = project_disk / "project"
        self._home = home_disk / "home"
        self._outcome = EXACT
        self._destroyed = []
        """The content of each save that the fault destroyed."""
        self._fault = None
        self.reports = defaultdict(list)
        """What the latest child reported, by kind."""

    def __enter__(self):
        self._project.build(self._root)
        self._before = read_state(self._root)
        return self

    def __exit__(self, *_):
        self._remove_ballast()
        for folder in (self._root, self._home):
            shutil.rmtree(folder, ignore_errors=True)

    def rehearse(self):
        """Go through the phases with no fault, and return the sites of each one's steps."""
        sites = {}
        for phase in PHASES:
            self._run_child(phase)
            sites[phase] = self.reports["step"]
            if phase == "save":
                self._after = read_state(self._root)
            else:
                self._require(self._before if phase == "undo" else self._after, phase)
        return sites

    def strike(self, phase, fault, step):
        """Strike at a step of a phase and recover. Return the outcome, or fail an assertion."""
        if phase != "save":
            self._run_child("save")
            self._after = read_state(self._root)
        if phase == "redo":
            self._move("undo")
        self._fault = fault
        self._chance = random.Random(f"{self._project.seed} {phase} {fault} {step}")
        self._run_child(phase, step)
        return self.reports["outcome"][0] if self.reports["outcome"] else self._recover(phase)

    def _run_child(self, phase, step=0):
        """Run a phase in a child, and wait for it and for all that it leaves behind."""
        with tempfile.TemporaryFile(buffering=0) as file:

            def report(kind, text):
                file.write(json.dumps([kind, text]).encode() + b"\n")

            if not (child := os.fork()):
                try:
                    self._be_child(phase, step, report)
                except BaseException:
                    report("error", traceback.format_exc())
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            with suppress(ChildProcessError):
                while True:
                    os.wait()
            file.seek(0)
            self.reports = defaultdict(list)
            for kind, text in map(json.loads, file.read().splitlines()):
                self.reports[kind].append(text)
        assert status in (0, -signal.SIGKILL), f"{phase} ended with status {status}"
        assert not self.reports["error"], self.reports["error"][0]
        assert not self.reports["uncounted"], f"not counted: {self.reports['uncounted']}"

    def _be_child(self, phase, step, report):
        signal.alarm(_HUNG_SECONDS)
        chance = self._chance if self._fault else None
        folders = self._root, self._home
        injector = FaultInjector(folders, self._home, self._fault, step, chance, report)
        injector.install()
        with suppress(*((QuireError, OSError) if self._fault else ())):
            if phase == "save":
                self._with_store(self._play_turn)
            else:
                self._move(phase)
        injector.clear()
        if self._fault in SURVIVABLE and step % 2:  # as with /undo, in the session that met it
            report("outcome", self._recover(phase))

    def _with_store(self, work):
        async def run():
            paths = Paths(*(self._home / name for name in Paths.__struct_fields__))
            async with aclosing(Processes(self._root)) as runner:
                return await work(UndoStore(paths, self._root, runner, UndoSettings()))

        return asyncio.run(run())

    async def _play_turn(self, store):
        recorder = ChangeRecorder(store, "session", ignore)
        recorder.begin_turn("Change things.")
        for call in self._project.calls:
            with suppress(QuireError, OSError):  # the model is told, and goes on
                if isinstance(call, ToolWrite):
                    async with recorder.span([path := resolve(self._root, call.path)]):
                        replace_content(path, call.text.encode())
                else:
                    async with recorder.span(scan=self._project.is_scanned) as span:
                        runner = store.runner
                        if not self._project.is_scanned:
                            runner = span.intercept(runner, Coverage(store))
                        await runner.run(Launch(["sh", "-c", call], self._root), ignore)
        recorder.close()

    def _move(self, name, on_conflict="stop"):
        """Undo or redo, unless that is done already."""
        move = partial(moves.undo, name=None) if name == "undo" else moves.redo
        try:
            return self._with_store(partial(move, on_conflict=on_conflict))
        except QuireError as error:
            if not str(error).startswith(_NOTHING_TO_DO):
                raise
        return None

    def _recover(self, phase):
        """Clear the fault and finish the move. Then the moves after it must work too."""
        self._remove_ballast()
        if phase == "save":
            state = read_state(self._root)
            self._after = {path: state[path] for path in state if not _is_draft(path)}
        else:
            self._require_whole_files()
        if self._fault == "torn save":
            self._tear_a_save()
        for name in ("redo", "undo") if phase == "redo" else ("undo", "redo", "undo"):
            if not self._finish(name, phase):
                break
        if self._fault == "power cut":
            self._with_store(_show_turns)
        return self._outcome

    def _finish(self, name, phase):
        """Make a move and check it. Tell whether it was exact."""
        expected = self._before if name == "undo" else self._after
        may_lack_lines = (self._fault, phase, name) == ("power cut", "save", "undo")
        start = read_state(self._root)
        try:
            self._move_or_force(name, may_lack_lines)
        except QuireError as refusal:
            obstacles = re.findall(r"(\S+) \(Directory not empty\)", str(refusal))
            if not (may_lack_lines and obstacles):
                self._check_refusal(name, str(refusal), start, expected)
                return False
            for folder in obstacles:  # an unlogged file is in the way, and the user is told
                for path in (self._root / folder).iterdir():
                    path.unlink()
            self._move_or_force(name, may_lack_lines)
            self._outcome = UNLOGGED
            self._require_earlier_bytes()
            return False
        if may_lack_lines:
            return self._require_earlier_bytes()
        self._require(expected, name)
        return True

    def _move_or_force(self, name, may_lack_lines):
        try:
            self._move(name)
        except moves.ConflictError as conflict:
            # A change that a power cut took from the log or from the file looks like the user's.
            emptied = {os.path.relpath(each, self._root) for each in self.reports["unsynced"]}
            if not (may_lack_lines or emptied.issuperset(conflict.paths)):
                raise
            self._move(name, "overwrite")
            self._outcome = FORCED

    def _check_refusal(self, name, message, start, expected):
        """Check that a refusal has good cause, and that all else can be restored."""
        victims = {
            path
            for path, entry in expected.items()
            if entry.content and any(each.startswith(entry.content) for each in self._destroyed)
        }
        assert any(path in message for path in victims), f"{name} refused: {message}"
        present = read_state(self._root).items()
        assert present <= start.items(), f"{name} refused, but changed files"
        assert all(_is_draft(path) for path, _ in start.items() - present), "it removed files"
        left = self._move(name, "keep").lost
        state = read_state(self._root)
        for path in differing_paths(state, expected):
            related = [path, *expected.get(path, state.get(path)).names]
            is_named = any(_is_nested(each, other) for each in related for other in left)
            assert is_named, f"{name} passed over {path!r} and did not say so"
        self._outcome = REFUSED

    def _require(self, expected, name):
        state = read_state(self._root)
        _require_none(differing_paths(state, expected), f"after {name}", state, expected)
        if any(state[path].names != entry.names for path, entry in expected.items()):
            self._outcome = PARTED

    def _require_earlier_bytes(self):
        """Check all but new paths and modes, whose lines Quire does not wait to sync."""
        state = read_state(self._root)
        differing = differing_paths(state, self._before)
        wrong = {
            path
            for path in differing & self._before.keys()
            if path not in state or state[path][::2] != self._before[path][::2]
        }
        _require_none(wrong, "after undo", state, self._before)
        self._outcome = UNLOGGED if differing else self._outcome
        return not differing

    def _require_whole_files(self):
        """Check that a move that was cut short left each file wholly old or wholly new."""
        state = read_state(self._root)
        for path in {*self._before, *self._after}:
            found, old, new = (each.get(path) for each in (state, self._before, self._after))
            versions = [each and each[:3] for each in (old, new)]
            is_folder = any(each and each.kind == "d" for each in (old, new))
            if (found and found[:3]) in versions or path == ".git/logs/HEAD":
                continue
            if is_folder and (not found or found.kind == "d"):  # no rename can replace a folder
                continue
            contents = [each.content for each in (old, new) if each]
            if found and len(found.names) > 1 and found.content in contents:
                continue  # its mode is already that of the name to which it is going back
            is_linked = found and any(each and len(each.names) > 1 for each in (old, new))
            assert is_linked, f"{path!r} is {found}: neither {old} nor {new}"
            self._outcome = IN_PLACE

    def _tear_a_save(self):
        """Empty a saved file or cut it short. One that is still a file of the project is spared."""
        places = (*self._home.glob("**/saved/*/*/*"), *self._root.glob(".quire/saved/*/*/*"))
        if self._project.is_scanned:
            places += tuple(self._home.glob(f"**/objects/??/{'?' * 38}"))
        statuses = ((self._root / path).lstat() for path in read_state(self._root))
        live = {(status.st_dev, status.st_ino) for status in statuses}
        saves = [
            path
            for path in sorted(places, key=lambda path: (path.read_bytes(), path.parent.name))
            if path.stat().st_size and (path.stat().st_dev, path.stat().st_ino) not in live
        ]
        if saves:
            save = self._chance.choice(saves)
            content = save.read_bytes()
            self._destroyed += [content, (index_identity(content) or "").encode()]
            if save.parents[1].name == "objects":
                kind, _, data = zlib.decompress(content).partition(b"\0")
                if not kind.startswith(b"blob"):  # a tree is no one file's save
                    return
                self._destroyed.append(data)
                save.chmod(0o600)
            os.truncate(save, self._chance.choice([0, self._chance.randrange(len(content))]))

    def _remove_ballast(self):
        for disk in self._disks:
            (disk / BALLAST).unlink(missing_ok=True)


async def _show_turns(store):
    """Do as `quire diff` does, which needs the store to be a sound git folder."""
    history = UndoHistory(store)
    for turn in await history.turns():
        await history.patch(turn)


def _is_draft(path):
    return os.path.basename(path).startswith(".quire-")


def _is_nested(path, other):
    return f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/")


def _require_none(paths, when, state, expected):
    lines = [f"{p!r} is {state.get(p)}, not {expected.get(p)}" for p in sorted(paths)]
    assert not lines, f"{when}: {'; '.join(lines[:5])}"
