"""Joining the pieces of streamed calls, under the labellings that servers have been seen to use."""

import json
from itertools import accumulate, count, pairwise, zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quire.models.chat.calls import CallDelta, Function, join_calls

TOOLS = ("read", "read_more", "write", "ls")
A, B = '{"path": "a"}', '{"path": "b"}'

VALUES = st.recursive(
    st.text('{}"\\ :,aé\n', max_size=6) | st.integers(0, 99),
    lambda inner: st.dictionaries(st.sampled_from("ab"), inner, max_size=2),
    max_leaves=3,
)
INDEXES = {
    "right": lambda call, piece: call,
    "from one": lambda call, piece: call + 1,
    "absent": lambda call, piece: None,
    "zero": lambda call, piece: 0,
    "counts pieces": lambda call, piece: 100 * call + piece,
}
IDS = {
    "first": lambda call, piece: None if piece else f"c{call}",
    "then empty": lambda call, piece: "" if piece else f"c{call}",
    "every": lambda call, piece: f"c{call}",
    "always new": lambda call, piece: f"c{call}-{piece}",
    "then another": lambda call, piece: f"c{call}-{bool(piece)}",
    "absent": lambda call, piece: None,
}
NAMES = {
    "first": lambda name: [name],
    "every": lambda name: [name] * 20,
    "then empty": lambda name: [name, *[""] * 20],
    "split": lambda name: [name[:1], name[1:]],
    "growing": lambda name: [name[:1], name],
}
TEXTS = {
    "added": lambda parts: parts,
    "cumulative": lambda parts: list(accumulate(parts)),
    "whole again": lambda parts: [*parts, "".join(parts)],
    "respaced": lambda parts: [*parts, json.dumps(json.loads("".join(parts)), indent=1)],
    "placeholder": lambda parts: ["{}", *parts],
}


def piece(name=None, text=None, **labels):
    return CallDelta(function=Function(name, text), **labels)


def joined(pieces):
    calls = join_calls(pieces, TOOLS)
    return calls and [(call.name, call.arguments) for call in calls]


@settings(max_examples=600)
@given(st.data())
def test_any_labelling_gives_the_calls_that_were_made(data):
    index, ids, names, texts = (
        data.draw(st.sampled_from(list(ways))) for ways in (INDEXES, IDS, NAMES, TEXTS)
    )
    if index == "counts pieces" and names == "every" and ids not in ("every", "first"):
        return  # each piece then looks like a call of its own
    if (index, ids, names, texts) == ("absent", "absent", "every", "placeholder"):
        return  # the same stream could be a call without arguments, and then another
    made, streams = [], []
    for call in range(data.draw(st.integers(1, 3))):
        name = data.draw(st.sampled_from(TOOLS))
        made.append((name, {"a": data.draw(VALUES), "n": call}))
        text = json.dumps(made[-1][1])
        cuts = sorted(data.draw(st.sets(st.integers(1, len(text) - 1), min_size=1, max_size=6)))
        parts = TEXTS[texts]([text[a:b] for a, b in pairwise([0, *cuts, None])])
        parts = ["", *parts]
        labelled = zip(count(), parts, [*NAMES[names](name), *[None] * 20], strict=False)
        streams.append(
            [
                piece(n, t, index=INDEXES[index](call, at), id=IDS[ids](call, at))
                for at, t, n in labelled
            ]
        )
    can_interleave = index in ("right", "from one") or ids == "every"
    if can_interleave and data.draw(st.booleans()):
        streams = zip_longest(*streams)
    assert joined([each for stream in streams for each in stream if each]) == made


@pytest.mark.parametrize(
    ("pieces", "made"),
    [
        (  # the second call's first piece has the first call's index
            [
                piece("read", A, index=0, id="x"),
                piece("read", index=0, id="y"),
                piece(None, B, index=1),
            ],
            [("read", A), ("read", B)],
        ),
        (
            [
                piece("read", A, index=0, id="x"),
                piece("read", index=1, id="y"),
                piece(None, B, index=0),
            ],
            [("read", A), ("read", B)],
        ),
        ([piece("ls", "", index=0), piece("read", A, index=0)], [("ls", "{}"), ("read", A)]),
        ([piece("ls", {}), piece("ls", {"path": "a"})], [("ls", "{}"), ("ls", A)]),
        ([piece("read", A, index=n, id=f"c{n}") for n in (0, 1)], [("read", A)] * 2),
        ([piece("read", A, index=0, id=f"c{n}") for n in (0, 1)], [("read", A)] * 2),
        ([piece("read", A, index=0, id="x")] * 2, [("read", A)]),
        ([piece("read", A, index=0), piece("read", "", index=0)], [("read", A)]),
        ([piece("read", A, index=0), piece("", "", index=1, id="")], [("read", A)]),
        ([piece(None, A, index=0, id="x"), piece("read", index=0)], [("read", A)]),
        ([piece("read", A[:5]), piece(None, A[5:9]), piece(None, A)], [("read", A)]),
        ([piece("nosuch", index=0), piece("read", A, index=1)], [("nosuch", "{}"), ("read", A)]),
        (
            [piece("write", '{"a": "x '), piece(None, "{}"), piece(None, ' y"}')],
            [("write", '{"a": "x {} y"}')],
        ),
    ],
)
def test_particular_streams(pieces, made):
    assert joined(pieces) == [(name, json.loads(text)) for name, text in made]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("write", '{"path": "a", "content": '), piece(None, "{}")],
        [piece("read", A), piece(None, B)],
        [piece("read", "{}"), piece(None, A[:5])],
        [piece("read", A[:-1], index=0, id="x"), piece("read", B, index=1, id="y")],
        [piece("read", A, index=0, id="x"), piece(None, B, index=1, id="y")],
        [piece("read", "[1]")],
    ],
)
def test_a_call_that_is_not_whole_is_never_guessed(pieces):
    assert joined(pieces) is None
