"""The results of one step share its output budget by need."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire import Cancel, events
from quire.agent.truncation import fair_share
from quire.testing import ScriptedModel, call

WINDOW = 20_000
CALL, STEP = 12_000, 24_000
BIG = "".join(f"line {n:05} of the file\n" for n in range(1, 3001))
CALLS = {
    "R": call("read", path="big"),
    "C": call("bash", command="cat big"),
    "l": call("ls"),
    "t": call("bash", command="true"),
}


async def step(rig, calls):
    """Return what the model is told of each call, in the order of the calls."""
    rig.put({"big": BIG})
    ended = await rig.play(sum(calls[1:], calls[0]), window=WINDOW)
    told = {each.call.id: each.message.text for each in ended}
    return [told[started.call.id] for started in rig.seen(events.ToolStarted)]


@pytest.mark.system
@pytest.mark.parametrize("order", ["Rltl", "tllR", "Cttt", "RCtl", "CtCt", "CCC", "RtRCl"])
async def test_large_results_share_evenly_what_the_small_ones_leave(rig, order):
    told = await step(rig, [CALLS[letter] for letter in order])
    large = [len(text) for letter, text in zip(order, told, strict=True) if letter.isupper()]
    share = min(CALL, STEP / len(large))
    assert all(abs(size - share) < 400 for size in large), large


@pytest.mark.system
async def test_a_page_that_is_cut_to_its_share_says_where_to_go_on(rig):
    page, tail = call("read", path="big", offset=11), call("read", path="big", tail=2000)
    first, second, _ = await step(rig, [page, tail, CALLS["C"]])
    last, following = re.search(
        r"line (\d+) of the file\n\[read: .*offset=(\d+)]\Z", first
    ).groups()
    assert first.startswith("line 00011")
    assert int(following) == int(last) + 1
    assert re.search(r"line 03000 of the file\n\[read: [^|]*]\Z", second)


@pytest.mark.system
async def test_a_result_that_waits_for_its_share_survives_a_cancel(rig):
    rig.put({"big": BIG})
    model = ScriptedModel(
        CALLS["C"] + call("bash", command="sleep 999") + CALLS["l"], window=WINDOW
    )
    async with rig.open(model) as session:
        async for event in session.stream("Go."):
            if isinstance(event, events.ToolStarted) and "sleep" in event.call.subject:
                session.send(Cancel())
    first, *others = rig.seen(events.ToolEnded)
    assert "line 03000" in first.message.text
    assert [each.outcome for each in others] == ["interrupted"] * 2


@given(st.integers(0, 500), st.lists(st.integers(0, 200), min_size=1, max_size=8))
def test_shares_fit_the_total_and_waste_none_of_it(total, needs):
    share = fair_share(total, needs)
    given_out = sum(min(need, share) for need in needs)
    assert given_out <= total
    assert given_out == sum(needs) or total - given_out < len(needs)
