import asyncio
import gzip
import json
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agent_logs import CAT, LOGS, write
from support.history import History

from quire.context.tokens import PER_MESSAGE, prompt_tokens
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, Text
from quire.core.model import Prompt
from quire.evals.replay.simulation import replay
from quire.evals.replay.synthetic import CORPORA, synthetic_traces
from quire.ledger.entries import MessageEntry
from quire.ledger.logs import UnreadableLogError, files, log_files, read_log
from quire.ledger.trajectory import Trajectory
from quire.settings.schema import Settings
from quire.testing import call

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@pytest.mark.parametrize(
    "saved", [{}, {"start": "\ufeff", "end": "\r\n\r\n"}], ids=["clean", "windows"]
)
@pytest.mark.parametrize("agent", LOGS)
def test_each_agents_log_is_read(tmp_path, agent, saved):
    trace = read_log(write(tmp_path / "log", LOGS[agent], **saved))
    view = WorkingSet(trace.root, trace.entries)
    *_, task, _, result, answer = view.units
    assert (view.turn, view.step, task.message.text, answer.message.text) == (1, 2, "Task", "Done")
    assert (result.outcome, result.access.paths) == ("error", ["/p/x.c"])
    assert result.message.text.endswith("BODY")
    assert not trace.warnings


def test_a_compressed_rollout_is_found_and_read_once(tmp_path, monkeypatch):
    plain = write(tmp_path / "rollout.jsonl", LOGS["codex"])
    entries = [each.message for each in read_log(plain).entries]
    packed = tmp_path / "rollout.jsonl.zst"
    frames = map(zstd.compress, plain.read_bytes().splitlines(keepends=True))
    packed.write_bytes(b"".join(frames))
    assert log_files([tmp_path]) == [plain]
    plain.unlink()
    assert log_files([tmp_path]) == [packed]
    assert [each.message for each in read_log(packed).entries] == entries
    packed.write_bytes(zstd.compress(bytes(100_000)))
    monkeypatch.setattr(files, "MAX_LOG_BYTES", 1000)
    with pytest.raises(UnreadableLogError, match="is over"):
        read_log(packed)


@pytest.mark.system
def test_nothing_is_passed_over_in_silence(rig):
    (rig.project / "empty").mkdir()
    cut = zstd.compress(b"{}\n" * 99)[:-3]
    rig.put({"logs/cut.jsonl.zst": cut, "logs/other.jsonl.gz": gzip.compress(b"{}")})
    write(rig.project / "logs/torn.jsonl", LOGS["codex"], end="\n{torn\n")
    strange = [
        {"role": "assistant", "content": "", "calls": [CAT]},
        {"role": "tool", "tool_call_id": "a", "content": "BODY"},
    ]
    write(rig.project / "logs/strange.json", [{"messages": strange}])
    told = rig.quire("context", "replay", "logs", "empty", "--policies", "none").stderr
    assert "Skipped: empty is a folder with no" in told
    assert "Skipped: logs/cut.jsonl.zst is damaged" in told
    assert "Skipped: logs/other.jsonl.gz is compressed" in told
    assert f"logs/torn.jsonl: {len(LOGS['codex'])} damaged lines" in told
    assert "logs/strange.json: no call was found for 1 result." in told


def test_a_log_with_no_tool_results_is_said_to_tell_little(tmp_path):
    talk = [{"role": "user", "content": "Task"}, {"role": "assistant", "content": "Done"}]
    path = write(tmp_path / "talk.json", [{"messages": talk}])
    assert f"{path}: it yields no tool results" in "".join(read_log(path).warnings)


JUNK = st.sampled_from([None, 1, "x", [], [1], {}, {"type": "text"}, "\ud800"])


@given(st.sampled_from(sorted(LOGS)), st.data())
def test_a_log_with_any_value_replaced_is_replayed_or_named(tmp_path_factory, agent, data):
    def damaged(value):
        if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 5)) == 0:
            return data.draw(JUNK)
        key = data.draw(
            st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
        )
        copy = value.copy()
        copy[key] = damaged(value[key])
        return copy

    records = list(LOGS[agent])
    at = data.draw(st.integers(0, len(records) - 1))
    records[at] = damaged(records[at])
    path = write(tmp_path_factory.getbasetemp() / "damaged", records)
    try:
        (row,) = replay([read_log(path)], [2000], ["adaptive-v1"], Settings(), 0)
    except UnreadableLogError as error:
        row = str(error)
    assert str(path) in row if isinstance(row, str) else row.traces == 1


def rows(history, budget, *policies):
    history.add(MessageEntry(AssistantMessage((Text("Done."),))))
    return replay([Trajectory("t", "/p", history.entries)], [budget], policies, Settings(), 0)


def test_the_measures_on_a_trace_worked_by_hand():
    h = History()
    h.user()
    h.call("read", "     1→first line\n     2→  second line\n" + "x" * 8000, path="a")
    for n in range(4):
        h.call("bash", command=f"./run {n}", tokens=1900)
    h.call("read", "in view", path="b")
    h.edit("a", edits=[{"oldText": "first line\n  second line"}, {"oldText": "never shown"}])
    h.call("bash", "", command="apply_patch <<'P'\n*** Update File: b\n@@\n-in view\n+new\nP")
    (roomy,) = rows(h, 100_000, "adaptive-v1")
    assert (roomy.prefill_ratio, roomy.edits, roomy.grounded_edits, roomy.events) == (1, 2, 1, 0)
    none, oracle = rows(h, 10_000, "none", "oracle")
    assert (none.summaries, none.grounded_edits, none.retention) == (1, 0.5, 0.5)
    assert (oracle.summaries, oracle.grounded_edits, oracle.eviction_precision) == (0, 1, 1)
    assert 1 < oracle.prefill_ratio < 1.3


def test_recall_counts_the_smallest_lost_view_once_until_room_is_next_made():
    def fill_the_window():
        for n in range(5):
            h.call("bash", command=f"./run {n}", tokens=1900)

    h = History()
    h.user()
    h.call("read", "first\nsecond\nthird\n".ljust(4 * 700, "x"), path="a")
    h.call("read", "first\nsecond\nthird\n".ljust(4 * 200, "x"), path="a", limit=4)
    h.call("read", path="b", tokens=30)
    h.call("read", path="never-changed", tokens=400)
    fill_the_window()
    h.edit("a", edits=[{"oldText": "first"}])  # 200
    h.edit("a", edits=[{"oldText": "second"}])  # fetched already
    h.call("bash", "", command="sed -i s/x/y/ b")  # 30
    fill_the_window()
    h.edit("a", edits=[{"oldText": "third"}])  # 200 again
    (roomy,), (tight,) = rows(h, 100_000, "none"), rows(h, 10_000, "none")
    assert roomy.recall_tokens == 0
    assert tight.recall_tokens == 200 + 30 + 200 + 3 * PER_MESSAGE


@pytest.mark.parametrize("corpus", CORPORA)
def test_the_default_policy_needs_fewer_summaries_on_every_corpus(corpus):
    policies = ["adaptive-v1", "structural-v1"]
    ours, theirs = replay(synthetic_traces(corpus, 0), [32_000], policies, Settings(), 0)
    assert ours.summaries < theirs.summaries / 2
    assert ours.requests_over_budget == 0


def test_a_replay_makes_the_same_evictions_as_the_live_session(rig):
    rig.put({f"f{n}": f"line {n} of the solver\n" * 200 for n in range(60)})
    asyncio.run(rig.play(*(call("read", path=f"f{n}") for n in range(60)), window=16_000))
    (recorded,) = rig.entries("prompt")
    fixed = prompt_tokens(msgspec.convert(recorded["prompt"], Prompt))  # a replay has none
    (row,) = replay([read_log(rig.ledger)], [16_000 - fixed], ["adaptive-v1"], Settings(), 0)
    assert row.events == len(rig.entries("contextEviction")) > 2


@pytest.mark.system
def test_the_command(rig):
    logs = rig.project / "logs"
    logs.mkdir()
    for agent, records in LOGS.items():
        write(logs / f"{agent}.jsonl", records)
    rig.put({"logs/broken.json": b"\xff{", "logs/notes.txt": "Not a log."})
    args = (
        "context",
        "replay",
        "--sessions",
        logs / "pi.jsonl",
        logs,
        "gone.jsonl",
        "--synthetic",
        "Debug",
    )
    options = (
        "--budgets",
        "32k",
        "--policies",
        "random, oracle",
        "--json",
        "out.json",
        "--md",
        "out.md",
    )
    done = rig.quire(*args, *options)
    report = json.loads(rig.text("out.json"))
    assert [(row["budget"], row["policy"], row["traces"]) for row in report["rows"]] == [
        *((32_000, "random", 12), (32_000, "oracle", 12))
    ]
    assert "Skipped: gone.jsonl: No such file" in done.stderr
    assert f"Skipped: {logs}/broken.json" in done.stderr
    assert f"{report['rows'][0]['prefillRatio']:.3f}" in done.stdout
    assert rig.text("out.md").startswith("| Budget | Policy | Summaries |")
    assert rig.quire(*args, *options).stdout == done.stdout
    assert rig.quire(*args, *options, "--seed", "1").stdout != done.stdout


@pytest.mark.system
@pytest.mark.parametrize(
    ("args", "told"),
    [
        ([], "nothing to replay"),
        (["--synthetic", "--policies", "adaptive"], "Did you mean `adaptive-v1`?"),
        (["--synthetic", "--budgets", "32,000"], "cannot use `32`"),
        (["--synthetic", "--json", "no/out.json"], "folder does not exist"),
        (["--sessions", "."], "No session could be read"),
    ],
)
def test_mistakes(rig, args, told):
    assert told in rig.quire("context", "replay", *args, expect=2).stderr


@pytest.mark.system
@pytest.mark.parametrize("flag", ["--json", "--md"])
def test_a_log_is_not_overwritten_by_the_report(rig, flag):
    rig.put({"a.jsonl": '{"type":"session"}\n', "b.jsonl": ""})
    told = rig.quire("context", "replay", flag, "a.jsonl", "b.jsonl", expect=2).stderr
    assert "a.jsonl is not an earlier report" in told
    assert rig.text("a.jsonl") == '{"type":"session"}\n'
