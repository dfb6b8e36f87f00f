"""Slots that several processes share."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, nullcontext
from datetime import timedelta
from itertools import accumulate

import pytest
from support.rig import wait_for

from quire.core.errors import QuireError
from quire.dispatch.slots import (
    Reservation,
    SlotClaim,
    edit_slot_table,
    read_slot_table,
    set_draining,
    utc_now,
)
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Settings
from quire.storage import saving
from quire.storage.owners import this_process

RACER = """
import asyncio, sys
from quire.dispatch.slots import Reservation
from quire.settings.paths import Paths
from quire.settings.schema import Settings

async def race(width, rounds):
    for _ in range(rounds):
        async with Reservation(Paths.from_environment(), Settings(), "agent", width).held():
            print(width, flush=True)
            await asyncio.sleep(float(sys.argv[3]))
            print(-width, flush=True)

asyncio.run(race(int(sys.argv[1]), int(sys.argv[2])))
"""


@pytest.fixture
def paths(rig):
    return Paths.from_environment()


def racer(*arguments, **options):
    return subprocess.Popen([sys.executable, "-c", RACER, *map(str, arguments)], **options)


def reserve(paths, width, origin="agent", wait=60_000):
    return Reservation(paths, Settings(fleet=Fleet(queue_timeout_ms=wait)), origin, width)


def test_eight_processes_never_hold_more_than_four_slots(rig):
    with (log := rig.root / "log").open("a") as out, ExitStack() as stack:
        racers = [stack.enter_context(racer(1 + n % 2, 6, 0.05, stdout=out)) for n in range(8)]
    held = list(accumulate(map(int, log.read_text().split())))
    assert [each.returncode for each in racers] == [0] * 8
    assert len(held) == 96
    assert max(held) <= 4


async def test_a_killed_owners_slots_are_free_at_once(paths):
    with racer(4, 1, 60, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with pytest.raises(QuireError, match="1 slot of 4 did not come free"):
            async with reserve(paths, 1, wait=0).held():
                pass
        owner.kill()
    async with reserve(paths, 4, wait=0).held():
        assert len(read_slot_table(paths).holds) == 1
    assert not read_slot_table(paths).holds


@pytest.mark.parametrize(("silent", "kept"), [(25, True), (35, False)])
def test_an_owner_on_another_host_lives_by_its_heartbeats(paths, silent, kept):
    with edit_slot_table(paths) as book:
        book.holds["a"] = SlotClaim(
            "a", "far_1_1.0", "user", 4, utc_now() - timedelta(seconds=silent)
        )
    assert bool(read_slot_table(paths).holds) == kept


@pytest.mark.parametrize("is_granted", [True, False])
def test_a_suspended_process_keeps_its_slots_and_loses_its_turn(paths, is_granted):
    with edit_slot_table(paths) as book:
        long_ago = utc_now() - timedelta(seconds=35)
        book.holds["a"] = SlotClaim("a", this_process(), "user", 4, long_ago, is_granted)
    assert bool(read_slot_table(paths).holds) == is_granted


async def test_a_hold_is_renewed_and_written_again_if_it_had_lapsed(paths, monkeypatch):
    monkeypatch.setattr("quire.dispatch.slots.LEASE_SECONDS", 0.06)
    async with reserve(paths, 2).held():
        (before,) = read_slot_table(paths).granted
        with edit_slot_table(paths) as book:
            book.holds.clear()
        while not (granted := read_slot_table(paths).granted):
            await asyncio.sleep(0.01)
        assert granted[0].heartbeat_at > before.heartbeat_at


async def test_a_plan_waits_for_all_its_slots_and_a_person_goes_first(paths):
    order = []

    async def use(name, width, origin):
        async with reserve(paths, width, origin).held():
            order.append(name)

    first = reserve(paths, 3)
    async with asyncio.TaskGroup() as group, first.held():
        for asked in (("wide", 4, "agent"), ("narrow", 1, "agent"), ("user", 2, "user")):
            group.create_task(use(*asked))
        while len(read_slot_table(paths).queue) < 3:
            await asyncio.sleep(0.01)
        await first.narrow(2)
        while not order:
            await asyncio.sleep(0.01)
    assert order == ["user", "wide", "narrow"]


@pytest.mark.parametrize(("width", "fits"), [(1, True), (2, False)])
async def test_a_plan_need_not_wait_for_one_whose_slots_it_leaves_free(paths, width, fits):
    with edit_slot_table(paths) as book:
        book.holds["a"] = SlotClaim("a", "far_1_1.0", "user", 3, utc_now() + timedelta(hours=1))
    with nullcontext() if fits else pytest.raises(QuireError, match="did not come free"):
        async with reserve(paths, width, wait=0).held():
            assert [claim.slots for claim in read_slot_table(paths).granted] == [width]


async def test_a_dead_owners_workers_are_no_load_on_a_node(paths):
    dead = f"{this_process()}9"
    with edit_slot_table(paths) as book:
        book.holds["a"] = SlotClaim("a", dead, "user", 1, utc_now(), True, {"w": "node"})
    slots = reserve(paths, 1)
    async with slots.held(), slots.lease("w", lambda load: f"{load['node']} at work") as placed:
        assert placed == "0 at work"


async def test_waiting_workers_fill_a_node_in_order_and_are_not_all_retried(paths, monkeypatch):
    monkeypatch.setattr("quire.dispatch.slot_editor._RETRY_ALL_SECONDS", 999)
    slots, full, started, loads = reserve(paths, 4), asyncio.Barrier(4), [], []

    def place(load):
        loads.append(load["a"])
        return "a" if load["a"] < 4 else None

    async def work(number):
        async with slots.lease(str(number), place):
            started.append(number)
            assert read_slot_table(paths).load["a"] <= 4
            await full.wait()

    async with slots.held():
        await asyncio.gather(*map(work, range(100)))
        wait_for(lambda: not read_slot_table(paths).load)
    assert started == list(range(100))
    assert len(loads) < 1_000


async def test_a_full_node_holds_up_no_other_and_a_cancelled_wait_takes_nothing(paths, monkeypatch):
    monkeypatch.setattr("quire.dispatch.slot_editor._RETRY_ALL_SECONDS", 999)
    slots, refused = reserve(paths, 4), set()

    def lease(name, node):
        return slots.lease(name, lambda load: refused.add(name) if load[node] else node)

    async def use(name, node):
        async with lease(name, node):
            return read_slot_table(paths).load

    async with slots.held():
        async with lease("a1", "a"):
            async with lease("b1", "b"):
                asked = ("a2", "a"), ("a3", "a"), ("b2", "b")
                dropped, on_a, on_b = (asyncio.create_task(use(*each)) for each in asked)
                while len(refused) < 3:
                    await asyncio.sleep(0.01)
            assert await on_b == {"a": 1, "b": 1}
            dropped.cancel()
        assert await on_a == {"a": 1}
        wait_for(lambda: not read_slot_table(paths).load)


@pytest.mark.parametrize("said", ["damaged", "fleet resume"])
async def test_those_who_wait_are_told_of_a_damaged_table_or_a_drain(paths, said):
    async with reserve(paths, 4).held():
        entering = (AsyncExitStack().enter_async_context(reserve(paths, 1).held()) for _ in "ab")
        waiting = asyncio.gather(*entering, return_exceptions=True)
        while len(read_slot_table(paths).queue) < 2:
            await asyncio.sleep(0.01)
        if said == "damaged":
            with saving.file_lock(paths.admission):
                paths.admission.write_text("{")
        else:
            set_draining(paths, draining=True)
        assert [said in str(error) for error in await waiting] == [True, True]


async def test_the_queue_is_bounded(paths, monkeypatch):
    monkeypatch.setattr("quire.dispatch.slots.MAX_QUEUED", 1)
    with edit_slot_table(paths) as book:
        book.holds["a"] = SlotClaim("a", "far_1_1.0", "user", 4, utc_now())
    with pytest.raises(QuireError, match="already wait"):
        await AsyncExitStack().enter_async_context(reserve(paths, 1).held())
    assert list(read_slot_table(paths).holds) == ["a"]


async def test_a_drain_refuses_each_new_start_and_lapses(paths):
    slots = reserve(paths, 2)
    async with slots.held(), slots.lease("one", lambda _: "a"):
        set_draining(paths, draining=True)
        for start in (slots.lease("two", lambda _: "a"), reserve(paths, 1).held()):
            with pytest.raises(QuireError, match="fleet resume"):
                await AsyncExitStack().enter_async_context(start)
        assert read_slot_table(paths).load == {"a": 1}
    book = json.loads(paths.admission.read_text())
    book["draining"]["expiresAt"] = book["draining"]["requestedAt"]
    paths.admission.write_text(json.dumps(book))
    assert read_slot_table(paths).draining is None


@pytest.mark.parametrize(("text", "said"), [("{", "damaged"), ('{"version": 9}', "newer")])
async def test_a_book_that_cannot_be_read_refuses_work(paths, text, said):
    paths.state.mkdir()
    paths.admission.write_text(text)
    with pytest.raises(QuireError, match=said):
        await AsyncExitStack().enter_async_context(reserve(paths, 1).held())
    assert paths.admission.read_text() == text


def test_a_lock_that_a_crash_left_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_ABANDONED_SECONDS", 0.05)
    (lock := tmp_path / "file.lock").symlink_to("gone")
    with saving.file_lock(tmp_path / "file"):
        assert str(lock.readlink()) != "gone"
    assert not list(tmp_path.glob("file*"))
