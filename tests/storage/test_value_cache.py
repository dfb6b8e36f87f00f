"""The cache of values, which must never give other data than computing them would."""

import stat
from functools import partial

import pytest

from quire.storage.documents import parse_document, read_mapping
from quire.storage.value_cache import cached_value


def test_a_value_is_computed_again_only_when_its_source_changes(tmp_path):
    def parse(source):
        parsed.append(source)
        return parse_document(source, tmp_path)

    parsed = []
    sources = [b"a: [1, 2.0, on]", b"a: [1, 2.0, on]", b"a: 2", b"a: 2"]
    found = [cached_value(tmp_path / "kept", "s", each, partial(parse, each)) for each in sources]
    assert repr(found) == repr([{"a": [1, 2.0, "on"]}] * 2 + [{"a": 2}] * 2)
    assert parsed == sources[::2]
    (kept,) = (tmp_path / "kept").iterdir()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600


@pytest.mark.parametrize("value", ["2026-01-02", ".inf", "!!binary aGk=", "!!set {a}", "1" * 30])
def test_what_json_cannot_hold_comes_back_the_same(tmp_path, value):
    (path := tmp_path / "s").write_text(f"a: {value}")
    first, second = (read_mapping(path, newest=1, cache=tmp_path / "kept") for _ in range(2))
    assert first == second == read_mapping(path, newest=1)


def test_a_cache_that_is_damaged_or_cannot_be_written_is_passed_over(tmp_path):
    (path := tmp_path / "s").write_text("a: 1.5")
    read_mapping(path, newest=1, cache=tmp_path / "kept")
    next((tmp_path / "kept").iterdir()).write_text("")
    for cache in (tmp_path / "kept", path / "no folder"):
        assert read_mapping(path, newest=1, cache=cache) == {"a": 1.5}
