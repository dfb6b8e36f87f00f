"""Eviction, recall and summaries in live sessions."""

import asyncio
import json
import os
import re
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import PNG, Rig, assert_paired, clean_environment
from support.server import call_delta, calls, delta, says, stream, usage

from quire import ToolError, events
from quire.context.tokens import message_tokens, prompt_tokens
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Text, Thinking, ToolCall
from quire.ledger.entries import Evicted, MessageEntry, Recalled, Summarised
from quire.ledger.reader import LedgerReader
from quire.ledger.writer import Ledger
from quire.storage import spilling
from quire.testing import ScriptedModel, call, say

WINDOW = 20_000
MARKER = re.compile(r"\[evicted ref=(\w+) ")


def source(name, lines=100):
    return "".join(f"value_{name}_{n:03} = compute({n}, scale=1.0e-3)\n" for n in range(lines))


def reads(rig, count, prefix="m"):
    files = {f"{prefix}{n}.py": source(f"{prefix}{n}") for n in range(count)}
    rig.put(files)
    return [call("read", path=name) for name in files]


def chatter(count):
    """Steps whose replies are long, so that only folding or a summary can shrink them."""
    return [say(f"Step {n}. " + "so " * 1300) + call("read", path=f"gone{n}") for n in range(count)]


def without_folding(rig):
    rig.configure(context={"workingSet": {"policy": "structural-v1"}})


def refs(request):
    return [found[1] for m in request.messages if (found := MARKER.match(m.text))]


def size(request):
    return prompt_tokens(request.prompt) + sum(map(message_tokens, request.messages))


class Summarising(ScriptedModel):
    """Answers summary requests apart from its script."""

    def __init__(self, *script, summary=None, window=WINDOW, **options):
        super().__init__(*script, window=window, **options)
        self.summary, self.summaries = summary, []

    async def reply(self, request, emit):
        if request.may_call:
            return await super().reply(request, emit)
        self.summaries.append((len(self.requests), request))
        return self.summary or AssistantMessage((Text(f"SUMMARY-{len(self.summaries)}"),))


async def test_a_long_turn_stays_in_the_window_and_the_ledger_keeps_everything(rig):
    model = Summarising(*reads(rig, 60), say("Done."))
    assert (await rig.run(model)).text == "Done."
    assert max(map(size, model.requests)) < 0.8 * WINDOW
    assert not model.summaries
    assert all(f"value_m{n}_099" in rig.ledger.read_text() for n in range(60))
    first = rig.entries("contextEviction")[0]
    assert first["tokensAfter"] == next(size(r) for r in model.requests if refs(r))
    assert rig.notices.startswith(
        f"[context engine] working set: {len(first['evicted'])} items evicted by adaptive-v1; "
        f"~{first['tokensBefore']} -> ~{first['tokensAfter']} tokens"
    )


@pytest.mark.parametrize("batch", [3, 10_000], ids=["on disk", "in memory"])
async def test_the_first_steps_of_a_long_turn_are_remembered_at_its_end(rig, monkeypatch, batch):
    monkeypatch.setattr(spilling, "BATCH", batch)
    without_folding(rig)
    writes = [call("write", path=f"w{n}", content="new\n") for n in range(5)]
    edit = call("edit", path="m0.py", edits=[{"oldText": "value_m0_000", "newText": "first"}])
    search = call("context", scope="recall", path="m0.py", query="value_m0_007")
    script = [*writes, *reads(rig, 30), *chatter(24), search, edit, say("Done.")]
    async with rig.open(model := Summarising(*script)) as session:
        outcome = await session.run("Go.")
        results = rig.seen(events.ToolEnded)
        assert session.recall(results[5].entry) == source("m0")
        live = session.services.journal.view
    (found,) = results[-2].message.text.splitlines()[1:]
    assert found.startswith(f"{results[5].entry} (read m0.py; ")
    assert outcome.changed == ("m0.py", "w0", "w1", "w2", "w3", "w4")
    assert len(model.summaries) > 1
    view = WorkingSet(str(rig.project))
    for entry in LedgerReader(rig.ledger).branch():
        view.advance(entry)
        if isinstance(entry, Summarised):
            shown = {unit.ref for unit in view.units}
            gone = [f"{r} ({a.call})" for r, a in view.absent.items() if a.call and r not in shown]
            *rows, more = entry.checkpoint.split("recallable-refs>")[1].splitlines()[1:-1]
            assert (rows, more) == (gone[-len(rows) :], f"and {len(gone) - len(rows)} more")
    assert (live.absent, live.file_hashes) == (view.absent, view.file_hashes)


async def test_what_has_left_goes_to_disk_in_a_new_a_resumed_and_a_rewound_session(
    rig, monkeypatch
):
    def oldest_are_on_disk(session):
        """What is read from the disk is a new copy each time."""
        journal = session.services.journal
        kept = journal.view.absent, journal.view.file_hashes, journal.ledger.locations
        return [each[key := next(iter(each))] is not each[key] for each in kept]

    monkeypatch.setattr(spilling, "BATCH", 3)
    async with rig.open(Summarising(*reads(rig, 20), say("Done."))) as session:
        await session.run("Go.")
        assert all(oldest_are_on_disk(session))
        end = session.services.journal.ledger.leaf
    script = [*reads(rig, 20, "n"), say("Done."), *reads(rig, 20, "o"), say("Done.")]
    async with rig.open(Summarising(*script), resume=session.id) as session:
        await session.run("Go on.")
        assert all(oldest_are_on_disk(session))
        session.branch(end)
        await session.run("Go another way.")
        assert all(oldest_are_on_disk(session))


@pytest.mark.parametrize(
    ("settings", "evicts", "summarises"),
    [
        ({"context": {"workingSet": {"enabled": False}}}, False, True),
        ({"context": {"workingSet": {"policy": "structural-v1"}}}, False, True),
        ({"compaction": {"auto": False}}, False, False),
        ({"compaction": {"threshold": 0.5}}, True, False),
    ],
)
async def test_settings(rig, settings, evicts, summarises):
    rig.configure(**settings)
    model = Summarising(*reads(rig, 16), say("Done."))
    await rig.run(model)
    assert (bool(rig.entries("contextEviction")), bool(model.summaries)) == (evicts, summarises)


class TestRecall:
    async def test_it_gives_the_same_bytes_at_the_tail_and_leaves_the_marker(self, rig):
        rig.put({"big": source("big", 2000), "p.png": PNG})
        script = [call("read", path="big"), call("read", path="p.png"), *reads(rig, 14)]
        again = [lambda r, n=n: call("context", scope="recall", ref=refs(r)[n]) for n in (0, 1)]
        model = Summarising(*script, *again, say("Done."), vision=True)
        await rig.run(model)
        *_, before, text, picture = model.requests
        assert text.messages[-1].content == model.requests[1].messages[-1].content
        assert picture.messages[-1].content == model.requests[2].messages[-1].content
        assert picture.messages[: len(before.messages)] == before.messages
        record = rig.entries("contextRecall")[0]
        assert (record["trigger"], record["toolCallId"]) == ("tool", text.messages[-1].tool_call_id)

    async def test_its_three_failures(self, rig):
        model = Summarising(*reads(rig, 16), say("Done."))
        async with rig.open(model) as session:
            await session.run("Go.")
            evicted, kept = refs(model.requests[-1])[0], rig.seen(events.ToolEnded)[-1].entry
            assert session.recall(evicted) == source("m0")
            for ref, told in [
                ("", "invalid_ref"),
                (f" {evicted}", f"invalid_ref.*nearest ref is {evicted}"),
                (evicted[:-1], f"not_on_active_path.*nearest ref is {evicted}"),
                (kept, r"(?s)not_evicted.*\(read m\d+.py\)\nand \d+ more"),
            ]:
                with pytest.raises(ToolError, match=told):
                    session.recall(ref)
            session.branch(rig.seen(events.MessageAdded)[0].entry)
            with pytest.raises(ToolError, match="not_on_active_path"):
                session.recall(evicted)
        assert [entry["trigger"] for entry in rig.entries("contextRecall")] == ["operator"]

    @pytest.mark.system
    @pytest.mark.parametrize(
        ("how", "found"),
        [
            ({"path": "m3.py"}, ["read m3.py"]),
            ({"path": "lib"}, ["bash cat lib/x.f90"]),
            ({"query": "VALUE_m2_057 compute"}, ["read m2.py"]),
            ({"query": "value_m2_057", "path": "m3.py"}, []),
        ],
    )
    async def test_what_has_left_is_found_by_path_or_text(self, rig, how, found):
        rig.put({"lib/x.f90": source("x")})
        await rig.play(call("bash", command="cat lib/x.f90"), *reads(rig, 16), window=WINDOW)
        (ended,) = await rig.play(
            call("context", scope="recall", **how), resume=True, window=WINDOW
        )
        assert re.findall(r"^\w{8} \((.*?);", ended.message.text, re.MULTILINE) == found
        assert ended.outcome == ("ok" if found else "error")

    @pytest.mark.system
    async def test_a_command_is_found_by_a_path_in_its_own_folder(self, rig):
        rig.put({"lib/x.f90": source("x")})
        shown = call("bash", command="cat x.f90", options={"cwd": "lib"})
        search = call("context", scope="recall", path="lib/x.f90")
        *_, ended = await rig.play(shown, *reads(rig, 16), search, window=WINDOW)
        assert "(bash cat x.f90;" in ended.message.text


class TestAChangeSinceARecalledMessage:
    async def recalled(self, rig, first, change, *, is_reply=False):
        """Return what the model gets for the first step, once `change` has run."""
        rig.put({"f": source("f")})

        def recall(_):
            change(rig.project / "f")
            kind, at = (events.MessageAdded, 1) if is_reply else (events.ToolEnded, 0)
            return call("context", scope="recall", ref=rig.seen(kind)[at].entry)

        *_, ended = await rig.play(*first, *reads(rig, 40), recall, window=WINDOW)
        return ended.message.text

    @pytest.mark.system
    @pytest.mark.parametrize("first", [call("read", path="f"), call("bash", command="cat f")])
    @pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("new")])
    async def test_it_is_told_above_the_same_bytes(self, rig, first, change):
        warning, _, body = (await self.recalled(rig, [first], change)).partition("\n")
        assert warning == "[f has changed since this was recorded. Read again before you edit.]"
        assert body.strip() == source("f").strip()
        ref = rig.seen(events.ToolEnded)[0].entry
        assert "f has changed" in rig.quire("context", "recall", ref).stderr

    async def test_a_file_that_was_only_touched_is_not_told(self, rig):
        assert await self.recalled(rig, [call("read", path="f")], Path.touch) == source("f")

    @pytest.mark.parametrize(("change", "is_told"), [("touch", False), ("unlink", True)])
    async def test_it_is_told_of_what_the_model_wrote(self, rig, change, is_told):
        write = call("write", path="g", content=source("g"))
        text = await self.recalled(
            rig, [write], lambda _: getattr(rig.project / "g", change)(), is_reply=True
        )
        assert text.endswith(f"You called write.\n--- path: g\n--- content:\n{source('g')}")
        assert text.startswith("[g has changed") == is_told


class TestWorkingFromAnEvictedFile:
    async def test_a_change_that_has_folded_does_not_permit_an_overwrite(self, rig):
        write = call("write", path="g", content=source("g"))
        again = call("write", path="g", content="x")
        *_, ended = await rig.play(write, *reads(rig, 40), again, window=WINDOW)
        assert "Line 1 of g is not in your view" in ended.message.text

    async def test_a_missed_edit_returns_the_current_passage(self, rig):
        miss = call(
            "edit", path="m0.py", edits=[{"oldText": "value_m0_050 = f(50)", "newText": ""}]
        )
        *_, ended = await rig.play(*reads(rig, 16), miss, window=WINDOW)
        assert "was evicted" in ended.message.text
        assert "".join(source("m0").splitlines(True)[36:65]) in ended.message.text

    async def test_an_overwrite_needs_the_whole_file_shown(self, rig):
        write = call("write", path="m0.py", content="x\n")
        start, rest = call("read", path="m0.py", limit=60), call("read", path="m0.py", offset=61)
        ended = await rig.play(
            *reads(rig, 16), write, start, write, rest, write, write, window=WINDOW
        )
        assert "Line 1 of m0.py is not in your view" in ended[-6].message.text
        assert "offset=61" in ended[-4].message.text
        assert [e.outcome for e in ended[-2:]] == ["ok", "ok"]

    async def test_a_copied_marker_is_never_written(self, rig):
        def copy(request):
            marker = next(m.text for m in request.messages if MARKER.match(m.text))
            return call("write", path="new", content=marker)

        quoted = call("write", path="doc", content="[evicted ref=example reason=age_horizon]")
        *_, copied, other = await rig.play(*reads(rig, 16), copy, quoted, window=WINDOW)
        assert "eviction marker" in copied.message.text
        assert (other.outcome, (rig.project / "new").exists()) == ("ok", False)


class TestSummaries:
    @pytest.fixture(autouse=True)
    def _only_summaries_shrink_replies(self, rig):
        without_folding(rig)

    async def test_the_request_extends_the_cached_prefix(self, rig):
        model = Summarising(*chatter(16), say("Done."))
        assert (await rig.run(model)).text == "Done."
        ((at, request),) = model.summaries
        cached = model.requests[at - 1]
        assert request.prompt == cached.prompt
        assert request.messages[: len(cached.messages)] == cached.messages
        assert size(request) + request.max_tokens <= WINDOW
        assert "SUMMARY" not in "".join(event.text for event in rig.seen(events.TextDelta))

    async def test_the_users_words_the_newest_result_and_the_rules_survive(self, rig):
        model = Summarising(say("Ok."), *reads(rig, 1), *chatter(45), say("Done."))
        async with rig.open(model, autonomy="read-only") as session:
            await session.run("FIRST goal.")
            await session.run("SECOND goal.")
        at, _ = model.summaries[-1]
        first, second, checkpoint, *rest = model.requests[at].messages
        assert len(model.summaries) > 1
        assert (first.text, second.text) == ("FIRST goal.", "SECOND goal.")
        assert re.findall(r"SUMMARY-\d", checkpoint.text) == [f"SUMMARY-{len(model.summaries)}"]
        assert "Autonomy is read-only" in checkpoint.text
        assert checkpoint.text.endswith("<read-files>\nm0.py\n</read-files>")
        assert re.search(
            r"<recallable-refs>\n(\w{8} \(read \w+\)\n){8}and \d+ more\n", checkpoint.text
        )
        assert rest[-1] == rig.seen(events.ToolEnded)[at - 2].message

    async def test_the_default_carries_the_file_in_hand_and_the_timeline(self, rig):
        rig.configure(context={"workingSet": {"policy": "adaptive-v1"}})
        other, working = reads(rig, 2)
        edit = call("edit", path="m1.py", edits=[{"oldText": "value_m1_005", "newText": "v"}])
        model = Summarising(other, *chatter(44), working, edit, *chatter(3), say("Ok."), say("Ok."))
        async with rig.open(model) as session:
            await session.run("Go.")
            assert not model.summaries
            await session.compact()
            await session.run("Go on.")
            texts = [message.text for message in model.requests[-1].messages]
            assert source("m1") in texts
            assert re.search(r"(?s)<timeline>.* changed m1.py\n.*</timeline>", texts[1])
            assert texts[1].endswith(
                "m0.py\n</read-files>\n\n<modified-files>\nm1.py\n</modified-files>"
            )
            assert session.recall(rig.seen(events.MessageAdded)[2].entry).startswith("Step 0.")

    @pytest.mark.parametrize(
        "reply",
        [
            AssistantMessage(()),
            AssistantMessage((Thinking("Hm."),)),
            AssistantMessage((Text("## Go"),), "length"),
            AssistantMessage(
                (Text("Hm."), ToolCall("c", "write", {"path": "f", "content": ""})), "toolUse"
            ),
        ],
        ids=["empty", "only reasoning", "cut off", "a call"],
    )
    async def test_a_bad_one_keeps_the_history_for_as_long_as_that_fits(self, rig, reply):
        model = Summarising(*chatter(30), say("Done."), summary=reply)
        assert (await rig.run(model, "GOAL")).text == "Done."
        at, _ = model.summaries[0]
        assert model.requests[at].messages[1].text.startswith("Step 0.")
        assert "The history is kept" in rig.notices
        assert max(map(size, model.requests)) < WINDOW
        assert model.requests[-1].messages[0].text == "GOAL"
        assert len(model.summaries) < 12
        assert not (rig.project / "f").exists()

    async def test_one_can_be_asked_for(self, rig):
        model = Summarising(*chatter(4), say("Ok."), *chatter(4), say("Ok."), say("Ok."))
        async with rig.open(model) as session:
            assert (await session.compact()).requests == 0
            await session.run("Go.")
            assert (await session.compact()).requests == 1
            await session.run("Go.")
            os.environ["QUIRE_FORCE_COMPACT"] = "1"
            await session.run("Go.")
        assert [entry["trigger"] for entry in rig.entries("compactionSummary")] == ["force"] * 2


STEPS = st.one_of(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 150)), min_size=1, max_size=3),
    st.integers(1, 1500),
    st.sampled_from(["turn", "branch", "reopen"]),
)


@settings(max_examples=30)
@given(
    st.lists(STEPS, min_size=15, max_size=40),
    st.sampled_from(["adaptive-v1", "structural-v1", "age-horizon"]),
)
def test_the_projection_is_what_was_sent_on_every_branch(steps, policy):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, clean_environment(root := Path(folder).resolve()), clear=True),
    ):
        rig = Rig(root)
        rig.configure(context={"workingSet": {"policy": policy, "protectLastTurns": 1}})
        sent = asyncio.run(converse(rig, steps))
        ledger = LedgerReader(rig.ledger)
        replies = [
            entry
            for entry in ledger.entries(ledger.locations)
            if isinstance(entry, MessageEntry) and isinstance(entry.message, AssistantMessage)
        ]
        for reply, request in zip(replies, sent, strict=True):
            branch = list(ledger.entries(ledger.lineage(reply.parent)))
            assert WorkingSet(str(rig.project), branch).messages == request.messages
            assert_paired(request.messages)
            assert size(request) <= 6_000
        twice = [e for entry in branch for e in [entry] * (1 + isinstance(entry, Evicted))]
        assert WorkingSet(str(rig.project), twice).messages == request.messages


async def converse(rig, steps):
    """Play the steps as turns, each in a newly opened session, and return the requests."""
    rig.put({f"f{n}": source(n, 150) for n in range(6)})
    sent, script = [], []
    for number, step in enumerate([*steps, "turn"]):
        if isinstance(step, list):
            script.append(sum((call("read", path=f"f{n}", limit=k) for n, k in step), say("")))
            script.append(call("read", path=f"new{number}"))
        elif isinstance(step, int):
            script.append(say("so " * step) + call("read", path=f"new{number}"))
        else:
            model = Summarising(*script, say("Done."), window=6_000)
            async with rig.open(model, resume=bool(sent)) as session:
                await session.run(f"Task {number}.")
                if step == "branch":
                    added = rig.seen(events.MessageAdded)
                    session.branch(added[len(added) // 2].entry)
            sent, script = sent + model.requests, []
    return sent


class TestOnTheWire:
    def counting(self, make, scale=1.0, cached=0):
        """Reply as a server would whose tokens are `scale` times the estimate."""

        def step(request):
            tokens = int(scale * len(json.dumps([request.body["tools"], request.messages])) / 4)
            details = {"cached_tokens": int(cached * tokens)}
            return stream(*make.parts[:1], usage(tokens, 9, prompt_tokens_details=details))

        return step

    async def test_the_servers_count_decides_and_is_not_trusted_after_an_eviction(self, rig):
        script = [calls("read", **step.calls[0][1]) for step in reads(rig, 24)]
        steps = [self.counting(step, scale=2) for step in (*script, says("Ok."))]
        rig.serve(*steps, target={"capabilities": {"contextWindow": 32_000}})
        assert (await rig.run()).text == "Ok."
        counted = [e["message"]["usage"]["input"] for e in rig.entries("message")[1:]]
        assert 20_000 < max(counted) < 0.82 * 32_000
        assert len(rig.entries("contextEviction")) in (2, 3)

    async def test_verdicts_say_why_a_request_was_cold(self, rig):
        script = [calls("read", **step.calls[0][1]) for step in reads(rig, 15)]
        steps = [
            lambda r, step=step: self.counting(
                step, cached=0 if "[evicted ref" in str(r.body) else 0.99
            )(r)
            for step in (*script, says("Ok."))
        ]
        rig.serve(*steps, target={"capabilities": {"contextWindow": WINDOW}})
        await rig.run()
        verdicts = [entry["promptCache"] for entry in rig.entries("message")[1:]]
        expected = {"backendVerdict": "cold", "expectedColdReasons": ["working_set_evict"]}
        at = verdicts.index(expected)
        assert verdicts[at - 1 : at + 2 : 2] == [
            {"backendVerdict": "hot"},
            {"backendVerdict": "cold"},
        ]

    async def test_evicted_reasoning_leaves_its_field_behind(self, rig):
        thought = stream(delta(reasoning_content="hm " * 19_000), call_delta("ls", "{}", id="x"))
        window = {"capabilities": {"contextWindow": WINDOW}}
        server = rig.serve(thought, says("One."), says("Two."), target=window)
        await rig.run()
        await rig.run(text="More. " * 1000, resume=True)
        assert server.last.messages[2]["reasoning_content"] == " "


async def test_the_context_tool_outlines_the_project_and_searches_the_manual(rig):
    rig.put({"src/a.c": "", "CMakeLists.txt": ""})
    assert (await rig.use("context", scope="workspace")).endswith("CMakeLists.txt\nsrc/")
    rig.git("init", "-b", "main")
    assert "?? CMakeLists.txt" in await rig.use("context", scope="workspace")
    found = await rig.use("context", scope="docs", query="loop guards", limit=1)
    assert found.startswith("[tools.md] ## Loop guards")


@pytest.mark.system
def test_the_working_set_command(rig):
    asyncio.run(rig.play(*reads(rig, 16), window=WINDOW))
    ref = rig.entries("contextEviction")[0]["evicted"][0]["ref"]
    before = rig.ledger.read_bytes()
    (lock := rig.ledger.with_name("writer")).symlink_to("another-node:1")
    assert rig.quire("context", "recall", ref).stdout == source("m0") + "\n"
    assert rig.ledger.read_bytes() == before
    lock.unlink()
    with closing(Ledger(rig.ledger)) as ledger:
        ledger.append(Recalled(ref, "operator", 1, None))
    assert "not_on_active_path" in rig.quire("context", "recall", "nothing", expect=1).stderr
    figures = json.loads(
        rig.quire("context", "working-set", "--session", rig.ledger, "--json").stdout
    )
    assert (figures["events"], figures["recalls"]) == (1, 1)
    assert figures["churn"] == round(1 / figures["evictedItems"], 3)
    assert figures["tokens"] == figures["fixedTokens"] + sum(i["tokens"] for i in figures["items"])
    rig.configure(context={"workingSet": {"policy": "age-horizon"}})
    text = rig.quire("context", "working-set").stdout
    assert "age-horizon (last event by adaptive-v1)" in text
    assert re.search(
        rf"{ref} +\d+ +age_horizon +read m0.py\n(.|\n)*m0.py +{ref} +read +1-end", text
    )
    assert "value_m0_099" in rig.quire("session", "show", "--full").stdout


async def test_a_long_specification_outlives_summaries_and_any_loss_is_announced(rig):
    without_folding(rig)
    first, second = "FIRST " * 3500, "SECOND " * 5000
    model = Summarising(say("Ok."), *chatter(20), say("Ok."), say("Ok."), *chatter(9), say("Ok."))
    async with rig.open(model) as session:
        await session.run(first)
        await session.run("Go on.")
        assert model.summaries
        assert model.requests[-1].messages[0].text == first
        assert "no longer fit" not in rig.notices
        await session.run(second)
        await session.run("Go on.")
    assert "of your earlier messages no longer fit" in rig.notices


@pytest.mark.system
@pytest.mark.parametrize("first", [call("read", path="f"), call("write", path="f", content="a\n")])
async def test_a_view_of_an_older_version_does_not_permit_an_overwrite(rig, first):
    rig.put({"f": ""})
    grow, peek = call("bash", command="seq 500 >> f"), call("read", path="f", limit=1)
    *_, ended = await rig.play(first, grow, peek, call("write", path="f", content="x"))
    assert "Line 2 of f is not in your view" in ended.message.text


async def test_a_search_of_what_has_left_puts_the_exact_phrase_first(rig):
    rig.put({f"f{n}": "".join(f"file {n} line {k}\n" for k in range(200)) for n in range(24)})
    search = call("context", scope="recall", query="file 2 line 77")
    *_, ended = await rig.play(
        *(call("read", path=f"f{n}") for n in range(24)), search, window=WINDOW
    )
    rows = ended.message.text.split("\n")
    assert rows[1].endswith("(read f2; age_horizon): file 2 line 77")
    assert re.fullmatch(r"and \d+ more", rows[-1])


def recalling(rig, index):
    """A step that recalls the result with this index among those of the session."""
    return lambda _: call("context", scope="recall", ref=rig.entries("toolResult")[index]["id"])


async def test_a_recall_of_a_recall_warns_as_the_first_would(rig):
    rig.put({"f": source("f")})
    change = call("edit", path="f", edits=[{"oldText": "f_050", "newText": "g"}])
    first = [call("read", path="f"), *reads(rig, 30), recalling(rig, 0)]
    ended = await rig.play(*first, change, *reads(rig, 30, "n"), recalling(rig, 31), window=WINDOW)
    assert ended[31].message.text == source("f")
    assert ended[32].message.text == "Edited f at line 51."  # the recall showed that line
    warning, body = ended[-1].message.text.split("\n", 1)
    assert (warning.startswith("[f has changed since"), body) == (True, source("f"))


@pytest.mark.parametrize(("line", "is_seen"), [("f_097", True), ("f_050", False)])
async def test_the_tail_of_a_file_counts_as_seen(rig, line, is_seen):
    rig.put({"f": source("f").replace("\n", "\r\n")})
    change = call("edit", path="f", edits=[{"oldText": line, "newText": "g"}])
    *_, ended = await rig.play(call("read", path="f", tail=10), change)
    assert ("You had not seen" not in ended.message.text) == is_seen


@pytest.mark.parametrize(("context", "is_seen"), [(2, True), (0, False)])
async def test_lines_that_grep_or_an_edit_showed_count_as_seen(rig, context, is_seen):
    rig.put({"f": source("f")})
    slip = call("edit", path="f", edits=[{"oldText": "f_050", "newText": "perv"}])
    mend = call("edit", path="f", edits=[{"oldText": "perv", "newText": "prev"}])
    _, first, second = await rig.play(call("grep", pattern="f_050", context=context), slip, mend)
    assert ("You had not seen" not in first.message.text) == is_seen
    assert second.message.text == "Edited f at line 51."


async def test_unread_lines_that_an_edit_moved_up_do_not_permit_an_overwrite(rig):
    rig.put({"f": source("f", 15)})
    shorten = call("edit", path="f", edits=[{"oldText": source("f", 8), "newText": ""}])
    write = call("write", path="f", content="x")
    *_, ended = await rig.play(call("read", path="f", limit=10), shorten, write)
    assert "Read it first" in ended.message.text
    assert "value_f_014" in rig.text("f")
