"""`quire usage report`, and the shapes of commands."""

import re
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import json_lines
from support.server import calls, delta, says, stream, usage

from quire.core.messages import Usage
from quire.ledger.entries import Summarised
from quire.ledger.writer import Ledger
from quire.reports.usage.shapes import shape_of

PRICED = {"pricing": {"input": 1000, "output": 2000, "cacheRead": 100}}


def report(rig, *flags):
    return json_lines(rig.quire("usage", "report", "--json", *flags).stdout)


def fact(lines, name):
    (found,) = (line for line in lines if line.get("fact") == name)
    return found


@pytest.mark.system
def test_missing_stores_are_not_zeros(rig):
    lines = report(rig)
    assert [line["fact"] for line in lines] == ["session-store-missing", "audit-store-missing"]
    assert lines[0].items() >= {"schema": "experimental", "windowDays": 30, "kind": "fact"}.items()
    assert lines[0]["from"] < lines[0]["to"]
    assert "unknown: no session is stored" in rig.quire("usage", "report").stdout
    assert not (rig.home / "state").exists()


@pytest.mark.system
def test_cost_is_known_unknown_or_partial(rig):
    cached = stream(
        delta(content="Ok."), usage(100, 10, prompt_tokens_details={"cached_tokens": 60})
    )
    rig.serve(cached, target=PRICED)
    rig.quire("run", "Go.")
    whole = {"input": 40, "cacheRead": 60, "output": 10, "costUsd": 0.066, "costPartial": False}
    assert fact(report(rig), "tokens").items() >= whole.items()

    rig.serve(says("Ok."), stream(delta(content="Ok.")))
    rig.quire("run", "--continue", "--model", "free", "Again.")
    rig.quire("run", "--continue", "--model", "silent", "Again.")
    lines = report(rig)
    assert {m["model"]: (m["totalTokens"], m["costUsd"]) for m in lines if "model" in m} == {
        "lab/m": (110, 0.066),
        "lab/free": (110, None),
        "lab/silent": (None, None),
    }
    assert fact(lines, "tokens")["costPartial"]
    text = rig.quire("usage", "report").stdout
    assert re.search(r"lab/free .* unknown\n", text)
    assert re.search(r"total .* at least \$0.0660 \(2 requests unpriced\)", text)


@pytest.mark.system
def test_forks_count_once_and_summaries_and_abandoned_branches_count(rig):
    rig.serve(says("One."), says("Two."), says("Three."))
    rig.quire("run", "Go.")
    original, last = rig.ledger, rig.entries("turnEnd")[0]["id"]
    rig.quire("run", "--continue", "--model", "other", "More.")
    with closing(Ledger(original)) as ledger:
        ledger.branch_from(last)
        ledger.append(Summarised("s", "c", None, "force", 9, 1, usage=Usage(7, 1, cache_write=5)))
    rig.quire("session", "fork")
    rig.quire("run", "--session", rig.quire("session", "fork").stdout.strip(), "--model", "m", "On")
    lines = report(rig)
    assert fact(lines, "sessions").items() >= {"value": 2, "turns": 3}.items()
    assert fact(lines, "tokens").items() >= {"input": 307, "cacheWrite": 5}.items()
    assert {m["model"]: m["apiCalls"] for m in lines if "model" in m} == {
        "lab/m": 3,
        "lab/other": 1,
    }
    assert not [line for line in lines if line["kind"] == "opportunity"]


@pytest.mark.system
def test_only_entries_within_the_days_count(rig):
    rig.serve(calls("ls"), says("Old."), says("New."))
    rig.quire("run", "Go.")
    then = f"{datetime.now(UTC) - timedelta(days=10):%Y-%m-%d}"
    for path in [rig.ledger, *rig.home.glob("state/audit/*")]:
        path.write_text(re.sub(r"\d{4}-\d\d-\d\d(?=T)", then, path.read_text()))
    rig.quire("run", "--continue", "More.")
    for days, requests, audited in (("7", 1, 0), ("30", 3, 1)):
        lines = report(rig, "--days", days)
        assert fact(lines, "tokens")["apiCalls"] == requests
        assert fact(lines, "audit-tool-calls")["value"] == audited


@pytest.mark.system
def test_repo_narrows_sessions_and_audited_calls(rig):
    rig.serve(*[calls("ls"), says("Ok.")] * 3)
    for folder in (rig.project, rig.project / "sub", rig.root / "project2"):
        folder.mkdir(exist_ok=True)
        rig.quire("run", "Go.", cwd=folder)
    for flags, count in (([], 3), (["--repo", "."], 2), (["--repo", "sub"], 1)):
        lines = report(rig, *flags)
        assert fact(lines, "sessions")["value"] == fact(lines, "audit-tool-calls")["value"] == count
    assert "does not exist" in rig.quire("usage", "report", "--repo", "gone", expect=2).stderr


@pytest.mark.system
def test_habits_become_opportunities_without_their_arguments(rig):
    turn = calls("bash", command="./solve --key hunter2"), calls("bash", command="ls"), says("Ok.")
    rig.serve(*turn * 3, autonomy="suggest")
    for task in ("Solve  it.", "Solve it.", "Something else."):
        rig.quire("run", task)
    lines = report(rig)
    assert [
        (o["opportunity"], len(o["evidence"]["sessions"])) for o in lines if "evidence" in o
    ] == [
        ("workflow-distiller", 3),
        ("recipe", 2),
    ]
    assert fact(lines, "top-tool").items() >= {"tool": "bash", "count": 6}.items()
    audited = fact(lines, "audit-tool-calls")
    assert audited["value"] == 6
    assert audited["asked"] == audited["denied"] == fact(lines, "top-tool")["blocked"] >= 3
    text = rig.quire("usage", "report").stdout
    assert "`solve` came up in 3 sessions" in text
    assert "hunter2" not in text + str(lines)


@pytest.mark.system
def test_damage_is_skipped_with_a_warning(rig):
    rig.serve(says("One."), calls("ls"), says("Two."))
    rig.quire("run", "Go.")
    broken = rig.ledger
    rig.quire("run", "Go.")
    broken.write_bytes(b"\xff")
    for path in rig.home.glob("state/**/*.jsonl"):
        path.write_bytes(path.read_bytes() + b'{"torn\xff')
    done = rig.quire("usage", "report", "--json")
    assert f"Skipped a file. {broken}" in done.stderr
    assert done.stderr.count("1 damaged line") == 2
    assert fact(json_lines(done.stdout), "tokens")["apiCalls"] == 2


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        ("cd build && cmake --build . && ctest -R x | tail -5", "cmake --build && ctest | tail"),
        ("KEY=x /opt/bin/python3 -m pytest t.py; git status -s", "python3 -m pytest; git status"),
        ("timeout 60 make test > log", "timeout make test"),
        ("srun -p private ./solver", "srun"),
        ("make private", "make"),
        ("echo 'open", None),
        ("$PROGRAM x", None),
    ],
)
def test_shapes(command, shape):
    assert getattr(shape_of(command), "text", None) == shape


@given(
    st.sampled_from(["git", "make", "python -m", "sudo -u", "ssh", "env", "bash -c", "uv run"]),
    st.lists(st.sampled_from(["secret", "-secret", "a=secret", "'a; secret'", "> secret", "-x"])),
)
def test_no_argument_reaches_a_shape(program, arguments):
    assert "secret" not in str(shape_of(" ".join([program, *arguments])))
