"""Reading a turn's log: its touches as a stream, and its other lines."""

import random

import pytest

from quire.workspace.undo.changes import pair_touches, touches_of
from quire.workspace.undo.log import Credited, LogHeader, Settled, Touched, TurnLog
from quire.workspace.undo.versions import ABSENT, FileVersion


def random_lines(chance, has_ended):
    """Return lines in which some touches are never settled, and after a turn's end some twice."""
    lines, unsettled = [], set()
    for number in range(chance.randrange(60)):
        path, version = chance.choice("abcd"), FileVersion("file", size=number)
        if (path in unsettled or has_ended) and chance.random() < 0.8:
            lines.append(Settled(path, version, is_open=chance.random() < 0.3))
            unsettled -= set() if lines[-1].is_open else {path}
        else:
            lines.append(Touched(path, version, 0, number))
            unsettled.add(path)
    return lines


def last_word(touch, later):
    word = None
    for line in (each for each in later if each.path == touch.path):
        if isinstance(line, Touched):
            return word if word and not word.is_open else Settled(line.path, line.before)
        word = line
    return word


@pytest.mark.parametrize("has_ended", [True, False])
def test_each_touch_is_paired_with_the_last_word_on_it(has_ended):
    for seed in range(300):
        lines = random_lines(random.Random(seed), has_ended)
        touches = ((n, line) for n, line in enumerate(lines) if isinstance(line, Touched))
        expected = [(touch, last_word(touch, lines[n + 1 :])) for n, touch in touches]
        assert list(pair_touches(lines, has_ended=has_ended)) == expected, seed


def test_a_settled_touch_is_given_out_before_more_is_read():
    first = Touched("a", ABSENT, 0, 0), Settled("a", ABSENT)
    lines = iter([*first, later := Touched("b", ABSENT, 1, 1)])
    assert (next(pair_touches(lines, has_ended=False)), list(lines)) == (first, [later])


@pytest.mark.parametrize("name", ["plain", '"kind":"touch"', "not-utf-8-\udcff"])
def test_all_kinds_of_line_are_of_the_same_moment(tmp_path, name):
    header = LogHeader(2, "id", "session", name, "owner", "at")
    writer, reader = (TurnLog(tmp_path / "log", header) for _ in range(2))
    writer.path.touch()
    pair, credit = (Touched(name, ABSENT, 0, 0), Settled(name, ABSENT)), Credited(0, "other", name)
    writer.append(header, *pair, credit)
    assert reader.other_lines == [header, credit]
    writer.append(credit, *pair)
    assert list(touches_of(reader)) == [pair]
    assert list(touches_of(writer)) == [pair, pair]


def test_a_leftover_process_does_not_rewrite_what_an_undo_did():
    undone = Touched("a", ABSENT, -1, 0), Settled("a", FileVersion("file"))
    assert list(pair_touches([*undone, Settled("a", ABSENT, is_unchanged=True)])) == [undone]
