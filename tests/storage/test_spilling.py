"""What grows with each step is kept on disk, and behaves as it would in memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import need

from quire.core.errors import QuireError
from quire.storage import spilling
from quire.storage.spilling import BATCH, SpillingDict

KEYS = st.sampled_from([*range(12), "0", "", "'", "é", "\udce9", "\udcea", "a\0b", 2**70])
VALUES = st.none() | st.integers() | st.text(st.characters())

FILLING = """
import os, sys
from contextlib import suppress
from pathlib import Path
from quire.storage.spilling import BATCH, SpillingDict

filler = Path(os.environ["TMPDIR"], "filler")
for batches in range(8):
    made, expected = SpillingDict(), {}
    for n in range((batches + 2) * BATCH):
        if n == batches * BATCH + batches % 2:
            with suppress(OSError):
                filler.write_bytes(bytes(2_000_000))
        for key in (f"key {n * 7919 % 10_007}", "key 0"):
            made[key] = expected[key] = "x" * n
    assert list(made.oldest_first()) == list(made.items()) == list(expected.items())
    assert not made.spills
    filler.unlink()
"""


@given(st.dictionaries(KEYS, VALUES), st.lists(st.tuples(KEYS, VALUES), max_size=40), KEYS)
def test_it_is_a_dictionary_wherever_its_items_are(first, assignments, wanted):
    table, expected = SpillingDict(dict(first)), dict(first)
    with mock.patch.object(spilling, "BATCH", 3):
        for key, value in assignments:
            table[key] = expected[key] = value
        assert list(table.oldest_first()) == list(table.items()) == list(expected.items())
        assert list(table.newest_first()) == list(reversed(expected.items()))
    assert len(table) == len(expected)
    assert (wanted in table, table.get(wanted)) == (wanted in expected, expected.get(wanted))


@pytest.mark.parametrize("spills", [True, False])
def test_only_the_newest_items_are_held(spills):
    values = [[n] for n in range(3 * BATCH + 5)]
    table = SpillingDict(spills=spills)
    for key, value in enumerate(values):
        table[key] = value
    held = [value for key, value in enumerate(values) if table[key] is value]
    assert held == (values[-5:] if spills else values)


def test_a_reading_gives_what_there_was_when_it_began():
    table = SpillingDict({n: n for n in range(BATCH)})
    table[BATCH] = BATCH
    for key, value in table.oldest_first():
        table[-1 - key] = value
    assert len(table) == 2 * (BATCH + 1)


def test_threads_read_it_while_it_grows():
    table = SpillingDict()

    def read(count):
        return [table[n] for n in range(count)], list(table)[:count]

    with ThreadPoolExecutor(3) as pool:
        readings = {}
        for n in range(10 * BATCH):
            table[n] = n
            if n % 97 == 0:
                readings[n] = pool.submit(read, n)
    assert all(each.result() == ([*range(n)], [*range(n)]) for n, each in readings.items())


def test_a_batch_that_is_on_its_way_to_the_disk_is_counted_once():
    class Watched(dict):
        def pop(self, *arguments):
            if not counts:
                counts.append(pool.submit(len, table))
                wait(counts, timeout=0.2)  # which runs out, if the reader is kept waiting
            return super().pop(*arguments)

    table, counts = SpillingDict(Watched.fromkeys(range(BATCH))), []
    with ThreadPoolExecutor(1) as pool:
        table[BATCH] = None
    assert counts[0].result() == BATCH + 1


@pytest.mark.system
def test_a_disk_that_fills_loses_nothing(tmp_path):
    need("unshare", "mount")
    small_disk = 'mount -t tmpfs -o size=2000000 none "$TMPDIR" && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", small_disk, "sh", sys.executable, "-c", FILLING]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)


def unnamed_files():
    if not Path("/proc/self/fd").exists():
        pytest.skip("open files cannot be listed here")
    links = (each for each in Path("/proc/self/fd").iterdir() if each.is_symlink())
    return {name: each for each in links if (name := os.readlink(each)).endswith("(deleted)")}


def make_spilled(value):
    """Return a dictionary that has spilled to disk, and the name of its file."""
    before = unnamed_files()
    table = SpillingDict(dict.fromkeys(range(BATCH), value))
    table[BATCH] = value
    (name,) = unnamed_files().keys() - before.keys()
    return table, name


def test_its_file_has_no_name_and_is_closed_with_it():
    table, name = make_spilled(0)
    del table
    assert name not in unnamed_files()


def test_what_another_wrote_into_its_file_is_not_loaded():
    table, name = make_spilled("ours" * 100)
    file = unnamed_files()[name]
    file.write_bytes(file.read_bytes().replace(b"ours", b"evil"))
    with pytest.raises(QuireError, match=r"something else has changed it.*--continue"):
        list(table.oldest_first())
