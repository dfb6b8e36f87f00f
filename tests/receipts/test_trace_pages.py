"""What the trace's pages show in a browser, and what its commands say of the same runs."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from selenium.webdriver.common.by import By
from support.browser import colour_of, overflow, serving_trace, texts, window
from support.rig import forge, need, wait_for
from support.server import calls, delta, refuses, says, stream
from support.workers import makes, serve_dispatcher, waits_for, worker_receipts

from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

ERROR = "solver.c:3:5: error: expected ';' before 'return'"
FAILING = f'test:\n\t@echo compiling; echo "{ERROR}"; seq 30; exit 1\n'
PYTEST = f"{sys.executable} -m pytest -q"
LONG_TASK = "task" + "0123456789" * 20 + "end"
LONG_COMMAND = "true;:" + "abcdefghij" * 30 + ";:>last"


@pytest.fixture
def visit(rig, browser):
    """A function that opens the list, or a run's page."""
    with serving_trace(rig) as (url, _), window(browser, 1280):
        yield lambda run="": browser.get(url + run)
        browser.get("about:blank")


async def ask(rig, task, *replies):
    return (await rig.run(ScriptedModel(*replies, *[say("Done.")] * 3), task)).run_id


async def fail_make_test(rig):
    need("make")
    rig.put({"Makefile": FAILING})
    write = call("write", path="solver.c", content="int f;\n")
    return await ask(rig, "Speed up the solver.", write, call("bash", command="make test"))


async def dispatch_two(rig):
    scripts = {"Write the mesh": makes("mesh"), "Write the flux": [refuses(400, "no such model")]}
    main = [calls("dispatch", tasks=list(scripts))]
    serve_dispatcher(rig, main, scripts)
    return (await rig.run(text="Split the work.")).run_id


@contextmanager
def long_command(rig):
    rig.serve(calls("bash", command="true\ntrue"), waits_for("go"), says("Over."))
    with rig.start("run", "--autonomy", "full-auto", "Wait for it.") as process:
        try:
            yield
        finally:
            rig.put({"go": ""})
            process.communicate()


async def test_a_failed_check_is_red_with_its_status_and_first_error(rig, browser, visit):
    run = await fail_make_test(rig)
    visit()
    assert (colour_of(browser, "check failed"), colour_of(browser, "completed")) == ("red", "grey")
    visit(run)
    assert texts(browser, "dd")[:2] == ["completed", "check failed"]
    for words in ("check failed", "Exit status 2"):
        assert colour_of(browser, words, "#steps") == "red"
    (alert,) = texts(browser, ".alert")
    assert alert.startswith("Check failed: make test\nExit status 2")
    assert texts(browser, "pre.error") == [ERROR] * 2
    assert "completed  check failed" in rig.quire("trace", "runs").stdout
    tail = rig.quire("trace", "tail", run).stdout.partition("check error: make test")[2]
    assert "Exit status 2" in tail
    assert ERROR in tail


async def test_a_check_without_facts_shows_the_error_of_its_own_call(rig, browser, visit):
    run = await fail_make_test(rig)
    copy = shutil.copy(rig.home / "state/trace.sqlite", rig.root / "copy.db")
    with closing(sqlite3.connect(copy)) as database, database:
        database.execute("UPDATE events SET error = NULL, summary = NULL WHERE type = 'check'")
    with serving_trace(rig, "--db", copy) as (url, _):
        browser.get(url + run)
        assert texts(browser, "pre.error") == [ERROR] * 2


async def test_a_failure_that_was_mended_leaves_the_run_green(rig, browser, visit):
    need("make")
    rig.put({"Makefile": "test:\n\ttest -e solver.c\n"})
    test = {"command": "make test"}
    write = call("write", path="solver.c", content="")
    visit(await ask(rig, "Mend it.", call("bash", **test), write, call("bash", **test)))
    shown = ("completed", "checked", "check failed", "check passed")
    assert [colour_of(browser, words) for words in shown] == ["green", "green", "red", "green"]
    assert not texts(browser, ".alert")


TWO_TESTS = {
    "pytest.ini": "[pytest]\n",
    "test_a.py": "def test_sound():\n    pass\n\ndef test_broken():\n    assert 1 + 1 == 3\n",
}


async def test_a_pass_of_some_tests_does_not_look_like_the_suites(rig, browser, visit):
    rig.commit(TWO_TESTS)
    write = call("write", path="a.py", content="")
    visit(await ask(rig, "Add a.", write, call("bash", command=f"{PYTEST} -k sound")))
    shown = ("checked in part", "check passed in part", "Not the whole suite, as it was given")
    assert [colour_of(browser, words) for words in shown] == ["amber"] * 3
    assert colour_of(browser, "completed") == "grey"
    assert "1 passed, 1 deselected" in texts(browser, "#steps")[0]
    assert "checked in part" in rig.quire("trace", "runs").stdout


async def test_a_call_that_succeeds_may_hold_several_checks_and_a_failure(rig, browser, visit):
    rig.commit(TWO_TESTS)
    command = f"{PYTEST} -k sound && {PYTEST} | tail -1"
    visit(await ask(rig, "Look.", call("bash", command=command)))
    assert texts(browser, "#steps .name")[2:5] == ["bash", "check passed in part", "check failed"]
    (alert,) = texts(browser, ".alert")
    for words in ("Exit status 1", "1 failed, 1 passed", "assert (1 + 1) == 3"):
        assert words in alert


def test_an_estimated_cost_is_called_one(rig, browser, visit):
    pricing = {"input": 1000, "output": 1000}
    rig.serve(stream(delta(content="No usage follows.")), target={"pricing": pricing})
    rig.quire("run", "Say something.")
    run = rig.receipts[0]["runId"]
    for page in ("", run):
        visit(page)
        assert texts(browser, "main")[0].count(" (estimated)") == 2
    for command in (["runs"], ["phases", run]):
        assert " (estimated)" in rig.quire("trace", *command).stdout


async def test_workers_are_shown_under_their_parent(rig, browser, visit):
    parent = await dispatch_two(rig)
    flux, *retries, mesh = sorted(worker_receipts(rig), key=lambda receipt: receipt["task"])
    visit()
    assert texts(browser, "#runs .text") == ["Split the work.\n2 workers, 1 failed"]
    assert colour_of(browser, "1 failed") == "red"
    visit(parent)
    names = sorted(texts(browser, "#workers .name"))
    assert names == [*["coder failed"] * (1 + len(retries)), "coder succeeded"]
    assert "Retry 1" in texts(browser, "#workers")[0]
    assert colour_of(browser, "failed", "#workers") == "red"
    assert colour_of(browser, "no such model", "#workers") == "red"
    assert texts(browser, f"[data-key='{mesh['runId']}'] [data-unit=tokens]") == ["220"]
    assert all(time.endswith("s") for time in texts(browser, "#workers .time"))
    assert all(texts(browser, "#steps .text"))
    browser.find_element(By.LINK_TEXT, "Write the flux").click()
    assert browser.current_url.endswith(flux["runId"])
    assert "no such model" in texts(browser, ".alert")[0]
    browser.find_element(By.PARTIAL_LINK_TEXT, "Split the work.").click()
    assert browser.current_url.endswith(parent)
    assert f"coder {flux['runId']} failed: " in rig.quire("trace", "tail", parent).stdout
    assert rig.quire("trace", "runs").stdout.count(parent) == 3 + len(retries)


@pytest.mark.parametrize("is_rebuilt", [False, True])
async def test_altered_runs_are_marked_until_they_are_put_back(rig, browser, visit, is_rebuilt):
    by_ledger = await ask(rig, "First task.")
    ledger = rig.ledger
    by_receipt = await ask(rig, "Second task.")
    await ask(rig, "Third task.")
    receipt = rig.receipt_file(by_receipt)
    sound = {path: path.read_bytes() for path in (ledger, receipt)}

    def outcomes():
        return texts(browser, "#runs td:nth-child(3)")

    visit()
    assert outcomes() == ["completed"] * 3
    ledger.write_bytes(sound[ledger].replace(b"Done.", b"Fine."))
    forge(receipt, b"Second task.", b"Forged task.")
    if is_rebuilt:
        (rig.home / "state/trace.sqlite").unlink()
    wait_for(lambda: sorted(outcomes()) == ["completed", "not verified", "not verified"])
    assert colour_of(browser, "not verified") == "red"
    assert "Forged" not in browser.page_source
    listed = rig.quire("trace", "runs")
    assert listed.stdout.count("not verified") == 2
    for run, cause in ((by_ledger, "has been changed since"), (by_receipt, "no signature in it")):
        visit(run)
        assert colour_of(browser, "This run is not verified") == "red"
        assert cause in texts(browser, ".alert")[0]
        assert run in listed.stderr
        assert cause in rig.quire("trace", "tail", run).stderr
    for path, content in sound.items():
        path.write_bytes(content)
    visit()
    assert outcomes() == ["completed"] * 3
    visit(by_ledger)
    assert texts(browser, "#steps .text")[-1] == "Done."


async def test_long_text_with_no_space_shows_its_start_and_opens(rig, browser, visit):
    run = await ask(rig, LONG_TASK, call("bash", command=LONG_COMMAND))
    visit()
    assert texts(browser, "#runs a")[0].startswith(LONG_TASK[:100])
    visit(run)
    for whole in (LONG_TASK, LONG_COMMAND):
        assert whole[:100] in texts(browser, "#steps")[0]
        assert whole not in texts(browser, "main")[0]
    for summary in browser.find_elements(By.TAG_NAME, "summary"):
        summary.click()
    assert texts(browser, "#task pre") == [LONG_TASK]
    assert {LONG_TASK, LONG_COMMAND} <= set(texts(browser, "#steps pre"))
    assert overflow(browser) == 0
    assert f"bash ok: {LONG_COMMAND[:100]}" in rig.quire("trace", "tail", run).stdout


async def test_every_page_fits_a_narrow_window(rig, browser, visit):
    long = await ask(rig, LONG_TASK, call("bash", command=f"{LONG_COMMAND};{LONG_TASK}"))
    pages = ("", long, await dispatch_two(rig), await fail_make_test(rig))
    for width in (320, 390, 800, 1020):
        with window(browser, width):
            for page in pages:
                visit(page)
                browser.execute_script(
                    "document.querySelectorAll('details').forEach(d => d.open = true)"
                )
                assert overflow(browser) == 0, (width, page)
                narrowest = (
                    "Math.min(...[...document.querySelectorAll('.text')].map(e => e.clientWidth))"
                )
                assert browser.execute_script(f"return {narrowest}") > 250, (width, page)


def test_the_list_waits_for_runs_and_a_running_command_has_a_clock(rig, browser, visit):
    def assert_moving(selector):
        before = texts(browser, selector)
        wait_for(lambda: texts(browser, selector) != before)

    visit()
    assert "Waiting for the first run" in texts(browser, "main")[0]
    with long_command(rig):
        wait_for(lambda: "until [ -e go ]" in texts(browser, "main")[0])
        assert_moving("#runs .time")
        browser.find_element(By.LINK_TEXT, "Wait for it.").click()
        assert texts(browser, "#steps .name")[-1] == "bash running"
        assert texts(browser, "#steps .text")[-1].startswith("until [ -e go ]")
        assert_moving("#steps tr:last-child .time")
        run = browser.current_url.rpartition("/")[2]
        assert "until [ -e go ]" in rig.quire("trace", "procs", run).stdout
    wait_for(lambda: texts(browser, "dd")[::6] == ["completed", "verified"])
    assert texts(browser, "#steps .name")[-2:] == ["bash", "reply"]


SELECT = "getSelection().selectAllChildren(arguments[0]); arguments[0].scrollIntoView()"
PLACE = "return [getSelection().toString(), Math.round(arguments[0].getBoundingClientRect().top)]"


async def test_new_runs_leave_the_reader_where_they_were(rig, browser, visit):
    for number in range(12):
        await ask(rig, f"Task {number}.")
    with window(browser, 390, 300):
        visit()
        link = browser.find_element(By.LINK_TEXT, "Task 7.")
        browser.execute_script(SELECT, link)
        await ask(rig, "A new task.")
        wait_for(lambda: texts(browser, "#runs a")[0] == "A new task.")
        assert browser.execute_script(PLACE, link) == ["Task 7.", pytest.approx(0, abs=1)]


def test_new_steps_leave_details_open_and_text_selected(rig, browser, visit):
    with long_command(rig), window(browser, 390, 200):
        visit()
        wait_for(lambda: "until [ -e go ]" in texts(browser, "main")[0])
        browser.find_element(By.LINK_TEXT, "Wait for it.").click()
        browser.find_element(By.CSS_SELECTOR, "#steps summary").click()
        opened = browser.find_element(By.CSS_SELECTOR, "details[open] pre")
        browser.execute_script(SELECT, opened)
        before = opened.text
        rig.put({"go": ""})
        wait_for(lambda: texts(browser, "dd")[0] == "completed")
        assert opened.is_displayed()
        selected, top = browser.execute_script(PLACE, opened)
        assert (selected.strip(), top) == (before, pytest.approx(0, abs=1))


def test_a_page_says_when_its_server_has_gone(rig, browser):
    with serving_trace(rig) as (url, _):
        browser.get(url)
    wait_for(lambda: "not being updated" in texts(browser, "#stale")[0])


async def test_a_trace_of_the_first_version_opens_and_quires_own_is_rebuilt(rig, browser):
    run = await ask(rig, "An old task.")
    own = rig.home / "state/trace.sqlite"
    own.unlink()
    with closing(sqlite3.connect(own)) as database:
        database.executescript((Path(__file__).parents[1] / "fixtures/trace-v1.sql").read_text())
    with serving_trace(rig, "--db", own) as (url, _):
        browser.get(url)
        browser.find_element(By.LINK_TEXT, "Run the tests.").click()
        assert colour_of(browser, "check failed", "#steps") == "red"
    (row,) = json.loads(rig.quire("trace", "runs", "--json").stdout)
    assert (row["run_id"], row["integrity"]) == (run, "verified")
