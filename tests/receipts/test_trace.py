"""The SQLite trace, its commands and its pages."""

import http.client
import json
import shutil
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
from selenium.webdriver.common.by import By
from support.browser import serving_trace
from support.rig import need, wait_for
from support.server import calls, delta, says, stream, usage

from quire.receipts.activity import MAX_STEPS_IN_MEMORY
from quire.receipts.trace import TABLES
from quire.testing import call

pytestmark = pytest.mark.system

HOSTILE = '<script>document.title="owned"</script>\x1b[2J'


def sql(rig, query, *more):
    return json.loads(rig.quire("trace", "sql", query, *more).stdout)


def everything(rig):
    with closing(sqlite3.connect(rig.home / "state/trace.sqlite")) as database:
        return {t: database.execute(f"SELECT * FROM {t}").fetchall() for t in TABLES}


@pytest.fixture
def run(rig):
    rig.put({"Makefile": "test:\n\tsleep 0.2\n"})
    cached = usage(1000, 10, prompt_tokens_details={"cached_tokens": 900})
    pricing = {"input": 1000, "output": 0, "cacheRead": 0}
    last = stream(delta(content="Passed."), cached)
    rig.serve(calls("bash", command="make test"), last, target={"pricing": pricing})
    rig.quire("run", HOSTILE)
    return rig.receipts[0]["runId"]


def test_a_run_is_mirrored_and_a_rebuilt_trace_is_the_same(rig, run):
    need("make")
    mirrored = everything(rig)
    assert all(mirrored.values())
    (row,) = json.loads(rig.quire("trace", "runs", "--json").stdout)
    assert (row["run_id"], row["status"], row["total_tokens"]) == (run, "success", 1120)
    assert row["total_cost_usd"] == pytest.approx(0.2)
    (rig.home / "state/trace.sqlite").unlink()
    assert "tool_call      bash ok: make test" in rig.quire("trace", "tail", run[:4]).stdout
    assert everything(rig) == mirrored
    assert "1,120" in rig.quire("trace", "phases", run).stdout
    assert "make test" in rig.quire("trace", "procs", run).stdout
    assert "\x1b" not in rig.quire("trace", "runs").stdout


async def test_every_step_of_a_long_run_is_counted_and_traced_in_order(rig):
    names = [f"m{n}" for n in range(MAX_STEPS_IN_MEMORY + 1)]
    rig.put(dict.fromkeys(names[1:], "x"))
    await rig.play(*(call("read", path=name) for name in names))
    (receipt,) = rig.receipts
    (stat,) = receipt["tools"]
    assert (receipt["requests"], stat["ok"], stat["errors"]) == (
        MAX_STEPS_IN_MEMORY + 2,
        MAX_STEPS_IN_MEMORY,
        1,
    )
    query = "select label from events where type = 'tool_call' order by seq"
    assert [row["label"] for row in sql(rig, query)] == names


async def test_a_run_too_long_to_add_itself_is_added_by_the_next_reader(rig, monkeypatch):
    monkeypatch.setattr("quire.receipts.sealing.MAX_TRACED_STEPS", 5)
    names = [f"m{n}" for n in range(4)]
    rig.put(dict.fromkeys(names, "x"))
    await rig.play(*(call("read", path=name) for name in names))
    assert rig.receipts[0]["tools"][0]["ok"] == 4
    assert not (rig.home / "state/trace.sqlite").exists()
    query = "select label from events where type = 'tool_call' order by seq"
    assert [row["label"] for row in sql(rig, query)] == names


@pytest.mark.parametrize("damage", ["garbage", "cut short", "table gone", "a folder", "locked"])
async def test_trouble_with_the_database_fails_no_run(rig, run, damage):
    path = rig.home / "state/trace.sqlite"
    with closing(sqlite3.connect(path)) as database:
        if damage == "a folder":
            path.unlink()
            path.mkdir()
        elif damage in ("garbage", "cut short"):
            path.write_bytes(b"x" * 999 if damage == "garbage" else path.read_bytes()[:5000])
        else:
            database.execute("BEGIN EXCLUSIVE" if damage == "locked" else "DROP TABLE events")
        await rig.use("ls")
    assert not rig.notices
    if damage == "a folder":
        assert str(path) in rig.quire("trace", "runs", expect=1).stderr
        path.rmdir()
    done = rig.quire("trace", "sql", "select total_cost_usd as cost from runs order by started_at")
    assert [row["cost"] for row in json.loads(done.stdout)] == [pytest.approx(0.2), None]
    assert (f"{path} was damaged" in done.stderr) == (damage not in ("locked", "a folder"))


def test_sql_can_only_read(rig, run):
    before, other = everything(rig), rig.root / "other.db"
    for query in (
        "delete from runs",
        "with a as (select 1) update runs set status = 'x'",
        "select 1; drop table runs",
        "create temp table t (a)",
        f"attach '{other}' as other",
        f"vacuum into '{other}'",
        "pragma journal_mode = wal",
        "select load_extension('x')",
        "update sqlite_master set sql = ''",
        "select nothing",
        " -- nothing",
    ):
        assert "SELECT or WITH" in rig.quire("trace", "sql", query, expect=2).stderr, query
    assert everything(rig) == before
    assert not other.exists()
    assert sql(rig, "select value from json_each('[7]')") == [{"value": 7}]
    counting = "with recursive n(a) as (select 1 union select 2 from n) select a, a from n"
    assert sql(rig, counting) == [{"a": 1, "a:1": 1}, {"a": 2, "a:1": 2}]


def test_a_missing_or_named_database(rig):
    done = rig.quire("trace", "runs", "--json")
    assert (done.stdout, "no trace yet" in done.stderr) == ("[]\n", True)
    assert "no file gone.db" in rig.quire("trace", "runs", "--db", "gone.db", expect=1).stderr
    rig.put({"odd.db": "x" * 999})
    assert "odd.db cannot be read" in rig.quire("trace", "runs", "--db", "odd.db", expect=1).stderr
    assert rig.text("odd.db") == "x" * 999


def test_a_run_leaves_the_trace_with_its_receipt_but_stays_in_a_copy(rig, run):
    copy = shutil.copy(rig.home / "state/trace.sqlite", rig.root / "a?b#c.db")
    rig.receipt_file(run).unlink()
    assert sql(rig, "select * from events") == []
    assert sql(rig, "select run_id from runs", "--db", copy) == [{"run_id": run}]


def test_tail_follows_a_run_to_its_end(rig):
    rig.serve(
        calls("bash", command="touch begun; until [ -e go ]; do sleep 0.02; done"), says("Over.")
    )
    with rig.start("run", "--autonomy", "full-auto", "Wait."):
        wait_for((rig.project / "begun").exists)
        (row,) = sql(rig, "select run_id, status, ended_at from runs")
        assert (row["status"], row["ended_at"]) == ("running", None)
        with rig.start("trace", "tail", row["run_id"], "--follow") as tail:
            before = [tail.stdout.readline() for _ in range(3)]
            assert "bash running: touch begun" in before[-1]
            rig.put({"go": ""})
            kinds = [line.split()[1] for line in (*before, *tail.stdout)]
    assert kinds == ["message", "model_request", "tool_call", "tool_call", "model_request"]


def test_the_pages_are_on_loopback_read_only_and_need_the_token(rig, run):
    with serving_trace(rig) as (url, process):
        address = urlsplit(url)

        def status(path, method="GET"):
            with closing(http.client.HTTPConnection(address.netloc)) as connection:
                connection.request(method, path)
                return connection.getresponse().status

        assert {c.laddr.ip for c in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
        assert [status(path) for path in ("/", f"/wrong/{run}", f"/{run}")] == [403] * 3
        assert [status(address.path + end) for end in ("", run, "?page=x", "../x")] == [
            200,
            200,
            200,
            404,
        ]
        assert status(address.path, "POST") == 501
        assert (
            "Leave out --port" in rig.quire("trace", "ui", "--port", address.port, expect=2).stderr
        )


def test_the_pages_in_a_browser(rig, run, browser):
    def texts(selector):
        return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]

    with serving_trace(rig) as (url, _):
        browser.get(url)
        assert texts("dd") == ["1", "1,120", "82%", "$0.20"]
        browser.find_element(By.PARTIAL_LINK_TEXT, "<script>").click()
        assert browser.title.startswith("<script>")
        assert not browser.find_elements(By.CSS_SELECTOR, "main script")
        assert texts(".name") == ["quire", "user", "reply", "bash", "check passed", "reply"]
        assert texts("tbody tr:last-child .figure")[1:] == ["1,010", "90%", "$0.10"]
        bars = [bar.rect for bar in browser.find_elements(By.CSS_SELECTOR, ".lane i")]
        assert [bar["x"] for bar in bars] == sorted(bar["x"] for bar in bars)
        assert bars[3]["width"] > bars[4]["width"] > 0


async def test_a_lost_ledger_and_a_lost_key_are_told_apart(rig):
    def integrity():
        return sql(rig, "select integrity, integrity_fault as fault from runs")[0]

    await rig.use("ls")
    assert integrity() == {"integrity": "verified", "fault": None}
    rig.ledger.unlink()
    assert integrity() == {"integrity": "no_ledger", "fault": None}
    assert sql(rig, "select name from events where type = 'tool_call'") == [{"name": "ls"}]
    for name in ("keys/signing.json", "signers.json"):
        (rig.home / "config" / name).unlink()
    assert "is not trusted" in integrity()["fault"]
