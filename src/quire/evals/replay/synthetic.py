"""Seeded synthetic sessions, each of which imitates one pattern of real work."""

import random
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from quire.core.messages import Text, ToolCall
from quire.ledger.trajectory import Trajectory, TrajectoryBuilder

TRACES_PER_CORPUS = 4


class _SyntheticSession:
    """A made-up project, and an agent that works on it."""

    def __init__(self, seed: str) -> None:
        self.rng = random.Random(seed)
        self.builder = TrajectoryBuilder()
        self.builder.root = "/project"
        self._serial = count()
        self.files = {
            f"src/part{n}.f90": [self._line() for _ in range(self.rng.randint(40, 260))]
            for n in range(120)
        }

    def some_files(self, how_many: int) -> list[str]:
        return self.rng.sample(sorted(self.files), how_many)

    def read(self, path: str) -> None:
        self._call("read", "\n".join(self.files[path]), path=path)

    def page(self, path: str) -> None:
        first = self.rng.randint(1, len(self.files[path]) - 30)
        text = "\n".join(self.files[path][first - 1 : first + 79])
        self._call("bash", text, command=f"sed -n '{first},{first + 79}p' {path}")

    def edit(self, path: str) -> None:
        lines = self.files[path]
        at = self.rng.randrange(len(lines))
        new = self._line()
        self._call(
            "edit", f"Edited {path}.", path=path, edits=[{"oldText": lines[at], "newText": new}]
        )
        lines[at] = new

    def build(self, *, fails: bool) -> None:
        log = (
            f"[{next(self._serial)}] Building {p}.o"
            for p in self.some_files(self.rng.randint(20, 120))
        )
        self._call(
            "bash", "\n".join([*log, "FAILED" if fails else "Passed"]), fails, command="make test"
        )

    def _line(self) -> str:
        return f"  u{next(self._serial)} = flux(u, {self.rng.random():.6f}) * dt"

    def _call(self, name: str, output: str, failed: bool = False, **arguments: Any) -> None:
        call_id = f"call{next(self._serial)}"
        self.builder.add_reply_block(Text("Next, the following step. " * self.rng.randint(1, 8)))
        self.builder.add_reply_block(ToolCall(call_id, name, arguments))
        self.builder.add_result(call_id, output, failed=failed)


def _survey(session: _SyntheticSession) -> None:
    """Play one turn that reads a whole project."""
    session.builder.add_user_message("Survey the solver.")
    for path in session.some_files(120):
        session.read(path)


def _refactor(session: _SyntheticSession) -> None:
    """Play many short turns, each of which changes a few files."""
    for turn in range(20):
        session.builder.add_user_message(f"Tidy module {turn}.")
        for path in (paths := session.some_files(2)):
            session.read(path)
        for _ in range(4):
            session.edit(session.rng.choice(paths))
        session.build(fails=False)


def _debug(session: _SyntheticSession) -> None:
    """Play one long turn that keeps returning to a few files, among long logs and shell reads."""
    session.builder.add_user_message("Find out why the run diverges.")
    for _ in range(4):
        for path in (suspects := session.some_files(2)):
            session.read(path)
        for attempt in range(10):
            session.page(*session.some_files(1))
            session.edit(session.rng.choice(suspects))
            session.build(fails=attempt < 9)


CORPORA: dict[str, Callable[[_SyntheticSession], None]] = {
    "survey": _survey,
    "refactor": _refactor,
    "debug": _debug,
}


def synthetic_traces(corpus: str, seed: int) -> Iterator[Trajectory]:
    for number in range(TRACES_PER_CORPUS):
        session = _SyntheticSession(name := f"{corpus}-{seed}-{number}")
        CORPORA[corpus](session)
        session.builder.add_reply_block(Text("Done."))
        yield session.builder.build(name)
