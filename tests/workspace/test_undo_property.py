"""Random file operations by real commands, while the user writes too, are undone and redone.

`QUIRE_TEST_UNDO_SEEDS=100:600` runs those seeds in place of the usual few.
"""

import os
import random
import sys
import threading
from contextlib import contextmanager

import pytest
from support import file_operations
from support.undo import LARGE, ON_LINUX, tree_state

from quire.core.process import Launch
from quire.settings.paths import Paths
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.history import UndoHistory
from quire.workspace.undo.moves import redo, undo
from quire.workspace.undo.recorder import ChangeRecorder
from quire.workspace.undo.store import open_store

pytestmark = [pytest.mark.system, ON_LINUX]

SEEDS = range(*map(int, os.environ.get("QUIRE_TEST_UNDO_SEEDS", "0:20").split(":")))
FILES = ["a", "b", "big", "d/a", "d/big", "d/e/a", "twin"]
PATHS = [*FILES, *FILES, "new", "d", "d/e", "f", "f/a", "f/big", "f/e"]
# Each turn has its own, since what is new there is no change, and would be in the way of undo.
PATHS += ["../temporary-TURN/old", "../temporary-TURN/new", "../temporary-TURN/new/a"]
VERBS = ["write", "write-large", "append", "open", "truncate", "map", "exchange", "symlink"]
VERBS += ["link", "chmod", "touch", "remove", "mkdir", "rename", "rename", "pause"]


def random_command(chance, paths):
    return [
        " ".join(map(chance.choice, (VERBS, paths, paths, "012345678")))
        for _ in range(chance.randint(1, 7))
    ]


@contextmanager
def user_writing(project, texts):
    """Have the user write, and save by renaming as editors do. `texts` has what they last wrote."""
    stop = threading.Event()

    def work():
        while not stop.wait(0.002):
            texts["notes"] += "x"
            with (project / "notes").open("a") as file:
                file.write("x")
            texts["paper"] = str(len(texts["notes"]))
            (project / "paper.new").write_text(texts["paper"])
            (project / "paper.new").replace(project / "paper")

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


async def run_turn(store, commands):
    """Run commands as a turn, and tell whether undo finds that it changed anything."""
    notices = []
    recorder = ChangeRecorder(store, "session", notices.append)
    recorder.begin_turn("task")
    for steps in commands:
        async with recorder.span() as span:
            argv = [sys.executable, "-IS", file_operations.__file__, str(len(LARGE)), *steps]
            runner = span.intercept(store.runner, Coverage(store, temporary=[store.root.parent]))
            assert await runner.run(Launch(argv, store.root, None), notices.append) == 0
    recorder.close()
    assert not notices
    history = UndoHistory(store)
    return bool((await history.load(history.logs[-1])).changes)


@pytest.mark.parametrize("seed", SEEDS)
async def test_undo_and_redo_restore_the_agents_changes_and_leave_the_users(rig, seed):
    chance = random.Random(seed)
    texts = {"notes": "", "paper": ""}
    rig.put({name: name.encode() + LARGE * ("big" in name) for name in FILES[:-1]} | texts)
    (rig.project / "twin").hardlink_to(rig.project / chance.choice(FILES[:-1]))
    paths = chance.sample(PATHS, chance.randint(3, 10))  # few, so that the steps meet

    def state():
        assert {name: rig.text(name) for name in texts} == texts
        return tree_state(rig.project, without=texts)

    states = [state()]
    async with open_store(Paths.from_environment(), rig.project) as store:
        for turn in range(chance.randint(1, 3)):
            rig.put({f"../temporary-{turn}/old": "old"})
            names = [path.replace("TURN", str(turn)) for path in paths]
            commands = [random_command(chance, names) for _ in range(chance.randint(1, 3))]
            print(commands)  # shown if the test fails
            with user_writing(rig.project, texts):
                has_changed = await run_turn(store, commands)
            if has_changed:
                states.append(state())
            assert state() == states[-1]
        for _ in range(2):
            for expected in states[-2::-1]:
                assert not (await undo(store, None, "stop")).lost
                assert state() == expected
            for expected in states[1:]:
                assert not (await redo(store, "stop")).lost
                assert state() == expected
