"""What a person sees on the exported page of a session that really ran, in Chromium."""

import os
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from support.browser import colour_of, overflow, window
from support.rig import need
from support.server import calls, delta, refuses, says, stream, usage
from support.undo import in_fallback
from support.workers import makes, serve_dispatcher

from quire.ledger.reader import LedgerReader
from quire.reports.export import export_session
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

SOLVER = "import math\ntol = 1e-3\nsteps = 10\n"


@pytest.fixture(autouse=True)
def phone(browser):
    with window(browser, 390):
        yield


class Page:
    """A session's export, open in a window 390 px wide, and its Markdown."""

    def __init__(self, browser, ledger):
        paths = Paths.from_environment()
        self.browser = browser
        self.markdown = export_session(LedgerReader(ledger), paths, form="md").read_text()
        self.path = export_session(LedgerReader(ledger), paths)
        browser.get(self.path.as_uri())
        assert overflow(browser) == 0

    def find(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        return [element.text for element in self.find(selector)]

    def hue(self, words):
        return colour_of(self.browser, words)

    def diffs(self):
        """Return each diff's heading, with its removed and added lines."""
        return [
            [
                each.text
                for each in diff.find_elements("css selector", "caption, .removed td, .added td")
            ]
            for diff in self.find(".diff")
        ]

    def box(self, element):
        return self.browser.execute_script("return arguments[0].getBoundingClientRect()", element)


def reply(tokens):
    return stream(delta(content="Done."), usage(tokens, 10))


def bash(command):
    return call("bash", command=command)


async def test_a_window_far_above_the_bars_has_no_line_and_its_use_is_stated(rig, browser):
    rig.serve(reply(2_000), target={"capabilities": {"contextWindow": 1_000_000}})
    await rig.run()
    page = Page(browser, rig.ledger)
    assert page.find(".window") == []
    assert page.texts(".use") == [
        "Step 1 used up to 0.2% of a window of 1,000,000 tokens, which is above the chart."
    ]
    assert "2k" in page.texts("svg text")


@pytest.mark.parametrize(("first", "lines"), [(1_000_000, [32_000]), (64_000, [64_000, 32_000])])
async def test_a_window_that_changes_is_drawn_to_scale_for_its_own_steps(
    rig, browser, first, lines
):
    session = False
    for size in (first, 32_000):
        rig.serve(reply(16_000), target={"capabilities": {"contextWindow": size}})
        async with rig.open(resume=session) as opened:
            await opened.run("Go on.")
        session = rig.ledger.parent.name
    page = Page(browser, rig.ledger)
    before, after = map(page.box, page.find(".bar rect"))
    heights = [after["bottom"] - page.box(line)["top"] for line in page.find(".window")]
    assert [16_000 * each / after["height"] for each in heights] == pytest.approx(lines, rel=0.03)
    assert before["right"] < page.box(page.find(".change")[0])["left"] + 1 < after["left"] + 1
    assert f"of a window of {first:,} tokens" in page.texts(".use")[0]
    assert page.texts(".use")[1] == "Step 2 used up to 50.0% of a window of 32,000 tokens."


async def test_a_cost_that_no_server_counted_is_called_an_estimate(rig, browser):
    rig.serve(stream(delta(content="Done.")), target={"pricing": {"input": 100, "output": 100}})
    await rig.run()
    page = Page(browser, rig.ledger)
    facts = dict(zip(page.texts("dt"), page.texts("dd"), strict=True))
    assert re.fullmatch(r"\$0\.\d+ \(estimated\)", facts["Cost"])
    assert facts["Tokens"].endswith("(estimated)")
    assert len(page.find(".bar.estimated")) == 1


@pytest.mark.parametrize(
    ("task", "title"),
    [
        ("Follow my notes.", "Follow my notes."),
        ("# Speed up `lu_solve`\n\n- Keep **the answer**.", "Speed up lu_solve"),
        ("Fix **this** [bug](https://x.org):\n1. in `a.c`\n> now", "Fix this bug: in a.c now"),
    ],
)
def test_the_title_is_the_task_in_plain_words(rig, browser, task, title):
    rig.put({"notes.md": "# Notes\nUse a finer mesh.\n"})
    rig.serve(says("Done."))
    rig.quire("run", "@notes.md", task)
    page = Page(browser, rig.ledger)
    assert page.texts("header h1") == [browser.title] == [title]
    assert page.texts(".user p") == [task]
    page.find(".attached summary")[0].click()
    assert page.texts(".attached") == ["Attached notes.md\n# Notes\nUse a finer mesh."]
    assert f"\n# {title}\n" in page.markdown
    assert "<file" not in page.markdown + rig.quire("session", "list").stdout


async def test_a_task_and_a_command_with_no_space_can_be_read_whole(rig, browser):
    task = "t" * 199 + "!"
    command = "c" * 199 + "=1"
    await rig.run(ScriptedModel(bash(command), say("r" * 200)), text=task)
    page = Page(browser, rig.ledger)
    assert page.texts("h1")[0].startswith("t" * 100)
    assert page.texts(".user p") == [task]
    (target,) = page.find(".call .target")
    assert target.text.startswith("bash cccc")
    assert target.size["width"] > 150
    target.click()
    assert page.texts(".arguments") == [f"command: {command}"]
    assert overflow(browser) == 0
    assert command in page.markdown


async def test_a_failed_worker_is_red_with_its_reason(rig, browser):
    tasks = [{"agent": "coder", "task": task} for task in ("Make one.", "Make two.")]
    scripts = {"Make one.": makes("one.txt"), "Make two.": [refuses(400, "No such model.")]}
    serve_dispatcher(rig, [calls("dispatch", tasks=tasks)], scripts)
    async with rig.open() as session:
        await session.run("Share the work.")
    page = Page(browser, session.ledger_path)
    failures = page.texts(".remark.bad")
    last = r"The worker coder \(“Make two.”, run \w+, attempt 3\) failed: .*No such model\."
    assert len(failures) == 3
    assert re.fullmatch(last, failures[-1])
    assert page.hue(") failed: ") == "red"
    assert page.hue(") succeeded.") == "green"
    assert re.search(r"\*\*✗\*\* `+ ?The worker coder .* failed: .*No such model", page.markdown)

    shutil.rmtree(rig.home / "state/receipts")
    remarks = Page(browser, session.ledger_path).texts(".remark")
    assert sum("its receipt cannot be read" in each for each in remarks) == 4


async def test_each_command_shows_only_what_it_changed(rig, browser):
    rig.commit({"solver.py": SOLVER, "old.txt": "gone\n"})
    await rig.play(
        bash("sed -i s/1e-3/1e-6/ solver.py"),
        call("edit", path="solver.py", edits=[{"oldText": "10", "newText": "20"}]),
        bash("ls"),
        bash("sed -i s/1e-6/1e-9/ solver.py; rm old.txt; mkdir doc; echo new > doc/new.txt"),
        bash("mv solver.py doc/lu.py"),
    )
    rig.put({"solver.py": "the user's later work\n"})
    page = Page(browser, rig.ledger)
    assert page.diffs() == [
        ["changed solver.py", "tol = 1e-3", "tol = 1e-6"],
        ["steps = 10", "steps = 20"],
        ["created doc/new.txt", "new"],
        ["deleted old.txt", "gone"],
        ["changed solver.py", "tol = 1e-6", "tol = 1e-9"],
        ["renamed solver.py to doc/lu.py"],
    ]
    assert page.texts(".changes") == []
    assert "-tol = 1e-6\n+tol = 1e-9\n" in page.markdown


@in_fallback
async def test_snapshots_give_the_same_diffs(rig, browser):
    await test_each_command_shows_only_what_it_changed(rig, browser)


async def test_build_output_is_counted_and_a_large_change_is_cut(rig, browser):
    need("gcc")
    rig.commit({"a.c": "int main(void) { return 0; }\n", ".gitignore": "*.log\n"})
    await rig.play(
        bash("mkdir build; gcc -c a.c; gcc a.c -o build/a; echo flags > build/flags.make"),
        bash("seq 20000 > long.txt; echo ignored > run.log; printf 'a\\0b' > raw.bin"),
        bash("for n in $(seq 100 199); do echo $n > f$n.txt; done"),
    )
    page = Page(browser, rig.ledger)
    built, others, many = page.texts(".changes")
    assert built == "Build output: 3 files"
    assert others.split("\n") == ["created   raw.bin (3B)", "created   run.log (8B)"]
    assert many.endswith("and 50 more")
    assert len(page.find(".diff")) == 21
    (left_out,) = re.findall(r"Not shown: (\d+) more lines", page.texts(".gap")[0])
    assert len(page.find(".added")) - 20 + int(left_out) == 20_000


async def test_no_secret_reaches_a_diff(rig, browser):
    token = "ghp_" + "Zx81kQ7mPw" * 3 + "a1B2c3"
    rig.configure(sandbox={"backend": "off"})
    (rig.home / "config/safety.yaml").write_text("zeroAccessPaths: ['**/patients.csv']\n")
    rig.put(
        {
            ".env": "DB_PASSWORD=first-Xk29vLq81\n",
            "patients.csv": "a name that is private\n",
            "job.sh": f"echo 'DB_PASSWORD=later-Jw73nBc52' > .env\necho {token} > notes.txt\n"
            "mv patients.csv moved.csv\necho was first-Xk29vLq81 >> notes.txt\n",
        }
    )
    await rig.play(bash("sh job.sh"))
    (rig.project / ".env").unlink()
    page = Page(browser, rig.ledger)
    assert [diff[0] for diff in page.diffs()] == ["created notes.txt"]
    assert (
        "Not shown, as it may hold secrets: .env, moved.csv, patients.csv"
        in page.texts(".changes")[0]
    )
    for secret in (token, "first-Xk29vLq81", "later-Jw73nBc52", "a name that is private"):
        assert secret not in page.path.read_text() + page.markdown


async def test_pruned_copies_are_said_to_be_gone(rig, browser):
    rig.commit({"solver.py": SOLVER})
    await rig.play(bash("echo 'tol = 0' > solver.py"))
    (store,) = rig.home.glob("state/snapshots/*")
    for kept in (*store.glob("saved/*"), *store.glob("objects/??")):
        shutil.rmtree(kept)
    notes = Page(browser, rig.ledger).texts(".changes")
    assert notes[0].endswith("undo's copy was pruned or never kept: solver.py")

    for log in store.glob("turns/*"):
        os.utime(log, (0, 0))
    rig.quire("prune", "--older-than", "1d", "--yes")
    page = Page(browser, rig.ledger)
    note = "is not shown: undo's copies have been pruned. The turn changed solver.py."
    assert page.texts(".doubtful")[0].endswith(note)
    assert note in page.markdown


async def test_names_in_a_reply_are_intact_beside_real_emphasis(rig, browser):
    names = "pkg/__init__.py, __main__.py, a*b*c, **kwargs, *.f90 and *.c"
    await rig.run(ScriptedModel(say(f"I **did** change {names} *today*.")), text=f"See {names}")
    page = Page(browser, rig.ledger)
    assert page.texts("header h1") == [f"See {names}"]
    viewed = rig.root / "viewed.html"
    viewed.write_text(MarkdownIt().render(page.markdown))
    for path, place in ((page.path, ".prose"), (viewed, "blockquote")):
        browser.get(path.as_uri())
        assert page.texts(place) == [f"I did change {names} today."]
        assert page.texts(f"{place} :is(strong, em)") == ["did", "today"]
