"""Searching what has left the window, without decoding the whole ledger."""

import random
from contextlib import closing

import pytest

from quire.agent.journal import Journal
from quire.context.recall import find_evicted
from quire.core.messages import AssistantMessage, Text, ToolCall, ToolMessage
from quire.core.process import ignore
from quire.ledger.entries import MessageEntry, Summarised, ToolReturned
from quire.ledger.reader import parse_entry
from quire.ledger.store import SessionStore
from quire.ledger.writer import Ledger

WORDS = ("Straße", "STRASSE", "ΣΟΦΟΣ", "\u212aelvin", 'say"hi"', "a\\b", "x\x1by", "4711", "…", "é")


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr("quire.ledger.reader._STRETCH_BYTES", 16)
    with closing(Ledger(SessionStore(tmp_path).create(tmp_path / "project"))) as ledger:
        yield Journal(ledger, ignore)


def ask(journal, name, **arguments):
    call = ToolCall(f"c{len(journal.ledger.locations)}", name, arguments)
    return call, journal.record(MessageEntry(AssistantMessage((call,)))).id


def answer(journal, call, text):
    return journal.record(ToolReturned(ToolMessage((Text(text),), call.id, call.name), "ok")).id


def read(journal, path, text):
    return answer(journal, ask(journal, "read", path=path)[0], text)


def evict_all(journal):
    journal.record(Summarised("", "", None, "force", 0, 0))


def found(journal, query="", path="", limit=99):
    rows = find_evicted(journal.view, journal.ledger, path, query, limit)
    return [row if row.startswith("and ") else row.split()[0] for row in rows]


def test_each_result_with_all_the_words_is_found_however_json_spells_them(journal):
    rng = random.Random(1)
    texts = ["\n".join(rng.sample(WORDS, 3)) for _ in range(30)]
    held = {read(journal, "f", text): text.casefold() for text in texts}
    evict_all(journal)
    for query in (*WORDS, "kelvin", *(" ".join(rng.sample(WORDS, 2)) for _ in range(30))):
        words = query.casefold().split()
        expected = {ref for ref, text in held.items() if all(word in text for word in words)}
        assert set(found(journal, query.upper())) == expected, query


def test_a_result_that_is_found_by_its_call_shows_its_first_words(journal):
    answer(journal, ask(journal, "bash", command="cc -Wshadow")[0], "\n47 warnings\n")
    evict_all(journal)
    [row] = find_evicted(journal.view, journal.ledger, "", "Wshadow", 9)
    assert row.endswith(": 47 warnings")


def test_the_phrase_ranks_above_one_line_and_that_above_several_and_newer_first(journal):
    texts = ("red fox", "fox red", "red\nfox", "RED FOX", "red")
    phrase, line, apart, newer, _ = (read(journal, "f", text) for text in texts)
    evict_all(journal)
    read(journal, "f", "red fox")
    assert found(journal, "red fox") == [newer, phrase, line, apart]
    assert found(journal, "red fox", limit=1) == [newer, "and 3 more"]


def test_of_many_matches_the_newest_are_listed_and_older_steps_are_not_decoded(
    journal, monkeypatch
):
    refs = [read(journal, "f", "red fox") for _ in range(200)]
    evict_all(journal)
    decoded = []
    monkeypatch.setattr(
        "quire.ledger.reader.parse_entry", lambda line: decoded.append(line) or parse_entry(line)
    )
    for query in ("fox", "red fox", "fox red"):
        assert found(journal, query, limit=2) == [refs[-1], refs[-2], "and at least 58 more"]
    assert found(journal, path="f", limit=1) == [refs[-1], "and at least 59 more"]
    assert not any(ref.encode() in line for line in decoded for ref in refs[:100])


@pytest.mark.parametrize("word", WORDS)
def test_an_old_phrase_ranks_above_any_number_of_newer_matches(journal, word):
    phrase = read(journal, "f", f"red {word}")
    newest = [read(journal, "f", f"{word} red") for _ in range(70)][-1]
    evict_all(journal)
    assert found(journal, f"RED {word}", limit=2) == [phrase, newest, "and at least 59 more"]


def test_words_may_be_in_the_call_or_in_its_layout_and_a_path_may_be_implied(journal):
    result = read(journal, "src/solver.f90", "residual")
    call, reply = ask(journal, "edit", path="b.c", edits=[{"new": "tolerance"}])
    edited = answer(journal, call, "Done.")
    evict_all(journal)
    assert found(journal, "solver residual") == [result]
    assert found(journal, "you called edits[0].new") == [reply]
    assert found(journal, path="solver.f90") == found(journal, path="src") == [result]
    assert found(journal, path=".") == [edited, reply, result]


def test_only_this_branch_is_searched_though_a_result_is_far_from_its_call(journal):
    call, reply = ask(journal, "read", path="first.c")
    answer(journal, call, "abandoned")
    read(journal, "second.c", "abandoned")
    evict_all(journal)
    journal.branch_from(reply)
    result = answer(journal, call, "kept")
    evict_all(journal)
    assert found(journal, "abandoned") == []
    assert found(journal, "first kept") == found(journal, path="first.c") == [result]


def test_damaged_lines_hide_nothing_beside_them(journal):
    first = read(journal, "a", "needle")
    with journal.ledger.path.open("ab") as file:
        file.write(b'\0\0{"kind":"message","needle \xff')
    second = read(journal, "b", "needle")
    evict_all(journal)
    assert found(journal, "needle") == [second, first]
