"""The shared readers of text and JSON."""

import json
from pathlib import Path

import pytest

from quire.storage.documents import parse_document
from quire.storage.reading import decode_text, parse_json, read_text


def test_text_loses_its_byte_order_mark_and_survives_bad_bytes(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_bytes(b"\xef\xbb\xbfcaf\xe9\r\nmore")
    assert decode_text(path.read_bytes()) == "caf\ufffd\r\nmore"
    assert read_text(path, 5) == "caf\ufffd\n"


def test_json_may_start_with_a_byte_order_mark():
    assert parse_json(b"\xef\xbb\xbf[1]", list[int]) == [1]


@pytest.mark.parametrize("source", [b"", b"{}", b'["\xff"]', b"[" * 100_000], ids=len)
def test_every_fault_in_json_is_a_value_error(source):
    with pytest.raises(ValueError, match=r"."):
        parse_json(source, list)


def test_json_escapes_in_a_document_give_whole_characters():
    document = {"𝜇": ["𝜈 = 1 µm"]}
    assert parse_document(json.dumps(document).encode(), Path("a.json")) == document
