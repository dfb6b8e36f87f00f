"""The append-only log, and the names of owners."""

import os
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.core.records import to_json
from quire.storage.json_lines import append_line, read_records
from quire.storage.owners import host_of, is_alive, is_alive_here, this_process


@given(texts=st.lists(st.text(), min_size=1, max_size=5), lost=st.integers(2, 3))
def test_a_torn_line_costs_only_itself(tmp_path_factory, texts, lost):
    path = tmp_path_factory.mktemp("log") / "log.jsonl"
    for text in texts:
        append_line(path, to_json(text))
    os.truncate(path, path.stat().st_size - lost)
    append_line(path, to_json("next"))
    assert list(read_records(path, str)) == [*texts[:-1], "next"]


def test_a_line_of_another_type_or_nested_too_deeply_is_passed_over(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(b'[1]\n"a"\n\n' + b"[" * 100_000 + b"\n[2]")
    assert list(read_records(path, list)) == [[1], [2]]


def test_only_the_end_of_a_log_can_be_read(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(b'"one"\n"two"\n"six"\n')
    assert list(read_records(path, str, last_bytes=9)) == ["six"]


def test_a_new_log_is_private(tmp_path):
    append_line(path := tmp_path / "new/log.jsonl", b"1")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


@pytest.mark.parametrize("short", [False, True])
def test_an_owner_lives_as_long_as_its_process(short):
    code = f"from quire.storage.owners import *; print(this_process(short={short}))"
    ended = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert (is_alive_here(this_process(short=short)), is_alive_here(ended)) == (True, False)
    assert host_of(ended) == os.uname().nodename


def test_a_later_process_with_the_same_number_is_not_the_owner():
    assert not is_alive_here(f"{os.uname().nodename}_{os.getpid()}_-1.0")


@pytest.mark.parametrize("owner", ["gpu_node_7:12", "gpu_node_7_12_3.5"])
def test_an_owner_on_another_machine_lives_while_it_touches_its_file(tmp_path, owner):
    (file := tmp_path / "log").touch()
    assert host_of(owner) == "gpu_node_7"
    assert is_alive(owner, file)
    os.utime(file, (0, 0))
    assert not is_alive(owner, file)
