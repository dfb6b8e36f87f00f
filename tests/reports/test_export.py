"""Exports of sessions that really ran, read by a Markdown parser and by Chromium."""

import json
import os
import re
import shutil
import socketserver
import stat
import threading
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from support.folders import FIXTURES
from support.rig import need, wait_for
from support.server import call_delta, calls, delta, refuses, says, stream, usage

from quire.core.errors import UsageError
from quire.core.messages import AssistantMessage, Text, Usage
from quire.core.model import ModelInfo
from quire.ledger.entries import Evicted, MessageEntry, ModelSet
from quire.ledger.reader import LedgerReader
from quire.ledger.writer import Ledger
from quire.reports.export import export_session, render_session
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say

GIF = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
"""One black pixel."""


def export(rig, destination=None):
    return export_session(LedgerReader(rig.ledger), Paths.from_environment(), destination)


def page(rig):
    return BeautifulSoup(export(rig).read_text(), "html.parser")


def markdown(rig):
    return export(rig, rig.root / "session.md").read_text()


def viewed(text):
    """Render Markdown as a viewer would that allows everything."""
    viewer = MarkdownIt("commonmark").enable("table")
    viewer.validateLink = lambda _: True
    return viewer.render(text)


def texts(soup, selector):
    return [element.get_text().strip() for element in soup.select(selector)]


def edit(path, old, new):
    return {"path": path, "edits": [{"oldText": old, "newText": new}]}


async def test_the_page_tells_the_session(rig):
    rig.put({"solver.py": "import math\ntol = 1e-3  # relative\n"})
    counts = usage(2000, 50, prompt_tokens_details={"cached_tokens": 1100})
    reply = "It is **tighter**:\n\n```python\nimport math\n```\n[Why](https://example.org/why)"
    rig.serve(
        calls("edit", **edit("solver.py", "1e-3", "1e-6")),
        calls("read", path="gone.py"),
        stream(delta(reasoning="Nearly there."), delta(content=reply), counts),
        target={"pricing": {"input": 100, "output": 100}},
    )
    await rig.run(text="Tighten the tolerance.")

    soup = page(rig)
    facts = dict(zip(texts(soup, "dt"), texts(soup, "dd"), strict=True))
    assert texts(soup, "header h1") == texts(soup, ".user p") == ["Tighten the tolerance."]
    assert (facts["Project"], facts["Model"]) == (str(rig.project), "lab/m")
    assert (facts["Tokens"], facts["Cache rate"]) == ("2,200 in, 70 out", "50%")
    assert facts["Cost"] == "$0.2270"
    assert texts(soup, ".call .target") == ["edit solver.py", "read gone.py"]
    assert texts(soup, ".outcome") == ["ok", "error"]
    assert [(row["class"], row.th.text, texts(row, "mark")) for row in soup.select(".diff tr")] == [
        (["same"], "1", []),
        (["removed"], "2", ["3"]),
        (["added"], "2", ["6"]),
    ]
    assert texts(soup, "details.thought:not([open]) p") == ["Nearly there."]
    assert texts(soup, ".prose strong, .prose .kn") == ["tighter", "import"]
    assert soup.select_one(".prose a")["href"] == "https://example.org/why"
    assert texts(soup, ".bar title")[2] == "Step 3: 2,000 tokens"
    assert "with unverified changes" in texts(soup, ".remark")[-1]

    text = markdown(rig)
    assert "-tol = 1e-3  # relative\n+tol = 1e-6  # relative\n```" in text
    assert "<strong>tighter</strong>" in viewed(text)


async def test_what_left_the_working_set_is_whole_and_marked_on_the_chart(rig):
    files = {f"m{n}.py": f"value_{n} = compute(scale=1.0e-3)\n" * 120 for n in range(30)}
    rig.put(files)
    reads = [call("read", path=name) for name in files]
    model = ScriptedModel(*reads, say("Done."), say("## Goal\nRead it all."), window=20_000)
    async with rig.open(model) as session:
        await session.run("Read it all.")
        await session.compact()

    soup, events = page(rig), rig.entries("contextEviction")
    items = [item for event in events for item in event["evicted"]]
    assert items
    assert texts(soup, ".evicted") == [f"evicted · {item['reason']}" for item in items]
    assert texts(soup, ".output") == [text.strip() for text in files.values()]
    assert len(soup.select(".bar.estimated")) == 31
    assert texts(soup, ".window title") == ["window 20,000"]
    for event, title in zip(events, texts(soup, ".mark.eviction title"), strict=True):
        assert f"{event['tokensBefore']:,} → {event['tokensAfter']:,} tokens" in title
        after = int(re.match(r"After step (\d+)", title)[1])
        assert f"{event['tokensAfter']:,} tokens" in texts(soup, ".bar title")[after]
    assert texts(soup, soup.select_one(".mark.summary")["href"] + " .prose h2") == ["Goal"]
    assert all(soup.find(id=link["href"][1:]) for link in soup.select("svg a"))
    assert markdown(rig).count("*evicted · ") == len(items)


@pytest.mark.system
async def test_checks_failures_and_only_the_active_branch_are_shown(rig):
    need("make")
    rig.put({"Makefile": "test:\n\ttrue\n"})
    rig.serve(calls("bash", command="make test"), says("Ok."), says("Lost."), refuses(400, "No."))
    async with rig.open() as session:
        await session.run("Test it.")
        kept = rig.entries("turnEnd")[0]["id"]
        await session.run("A dead end.")
        session.branch(kept)
        await session.run("Once more.")

    soup = page(rig)
    assert texts(soup, ".user p") == ["Test it.", "Once more."]
    assert texts(soup, ".good") == ["Check passed: make test"]
    assert texts(soup, ".bad")[0].startswith("Turn failed: ")


async def test_damage_is_noted_and_the_rest_is_shown(rig):
    rig.put({"plot.gif": GIF, "a.txt": "alpha\n"})
    await rig.play(call("read", path="a.txt"), call("read", path="plot.gif"), vision=True)
    assert page(rig).img["src"] == f"data:image/gif;base64,{b64encode(GIF).decode()}"

    shutil.rmtree(rig.home / "state/blobs")
    lines = rig.ledger.read_text().splitlines()
    first_call = next(at for at, line in enumerate(lines) if '"type":"toolCall"' in line)
    lines[first_call] = lines[first_call][:30]
    novel = {"kind": "novel", "id": "n", "parent": json.loads(lines[-1])["id"], "at": "soon"}
    rig.ledger.write_text("\n".join([*lines, json.dumps(novel)]))

    soup = page(rig)
    damaged, missing, unknown = texts(soup, ".doubtful")
    assert damaged.startswith("Skipped 1 damaged line")
    assert missing.endswith(".gif is missing or damaged.")
    assert unknown == "This version of Quire cannot read entry n."
    assert texts(soup, ".output")[0] == "alpha"
    assert "> Done." in markdown(rig)


def test_every_prefix_of_a_stored_ledger_can_be_exported(rig):
    lines = (FIXTURES / "ledger-v1.jsonl").read_text().splitlines(True)
    path = rig.root / "prefix.jsonl"
    paths = Paths.from_environment()
    for count in range(1, len(lines) + 1):
        path.write_text("".join(lines[:count]))
        ledger = LedgerReader(path)
        called = sum(line.count(b'"type":"toolCall"') for line in ledger.lines(ledger.lineage()))
        assert render_session(ledger, paths, "html").count('<details class="call">') == called
        assert render_session(ledger, paths, "md").count("\n**`") == called


@pytest.mark.system
async def test_the_default_place_is_private_and_disturbs_neither_git_nor_trust(rig):
    rig.commit({".quire/settings.yaml": "autonomy: read-only\n"})
    rig.quire("trust")
    await rig.play()
    path = rig.project / f".quire/exports/{rig.ledger.parent.name}.html"
    assert rig.quire("session", "export").stdout == f"{path}\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert rig.git("status", "--porcelain") == ""
    assert rig.quire("trust", "--show").stdout.endswith(" is trusted.\n")


@pytest.mark.system
async def test_the_command_takes_a_place_and_a_format(rig):
    await rig.play()
    name = rig.ledger.parent.name

    def written(*args):
        path = Path(rig.quire("session", "export", *args).stdout.strip())
        return str(path.relative_to(rig.project)), "<!doctype html>" in path.read_text()

    assert written(name[:4], "--out", "new/NOTES.MD") == ("new/NOTES.MD", False)
    assert written("--out", "new") == (f"new/{name}.html", True)
    assert written("--format", "md") == (f".quire/exports/{name}.md", False)
    assert rig.quire("session", "export", "--out", "-", "--format", "md").stdout == markdown(rig)
    assert "no folder" in rig.quire("session", "export", "--out", "none/", expect=2).stderr
    assert "Example" in rig.quire("session", "export", "--help").stdout


async def test_only_an_earlier_export_is_overwritten(rig):
    await rig.play()
    earlier = export(rig)
    earlier.write_text(earlier.read_text() + "stale")
    earlier.chmod(0o644)
    assert not export(rig).read_text().endswith("stale")
    assert stat.S_IMODE(earlier.stat().st_mode) == 0o600

    rig.put({"README.md": "Mine."})
    os.mkfifo(rig.project / "pipe")
    earlier.unlink()
    earlier.symlink_to(rig.root / "elsewhere")
    for destination in (rig.project / "README.md", rig.project / "pipe", None):
        with pytest.raises(UsageError, match="not an earlier export"):
            export(rig, destination)
    with pytest.raises(UsageError, match=r"Cannot write .*: Not a directory"):
        export(rig, rig.project / "README.md/page.html")
    assert rig.text("README.md") == "Mine."
    assert not (rig.root / "elsewhere").exists()

    shutil.rmtree(rig.project)
    with pytest.raises(UsageError, match="is not here"):
        export(rig)


@pytest.mark.parametrize(
    "reply",
    [
        "<b>bold</b>",
        "![plot](https://example.org/plot.png)",
        "[run](javascript:void(0))",
        "[name]: https://example.org",
        "left &#x202e; right",
        "| a | b |\n|---|---|\n| `x|<b>y</b>` |",
        "> " * 30 + "<b>deep</b>",
    ],
)
async def test_a_reply_that_a_viewer_could_act_on_is_fenced_in_markdown(rig, reply):
    await rig.run(ScriptedModel(say(reply)))
    assert f"```markdown\n{reply}\n```" in markdown(rig)
    soup = page(rig)
    assert not soup.select(".prose :is(b, img, a[href^=j])")
    assert "\u202e" not in soup.text
    assert ("deep" in soup.text) == ("deep" in reply)


async def test_a_fence_that_a_reply_leaves_open_swallows_nothing(rig):
    await rig.run(ScriptedModel(say("Use `vector<int>`:\n```cpp\nint") + call("ls"), say("Done.")))
    soup = BeautifulSoup(viewed(markdown(rig)), "html.parser")
    assert texts(soup, "blockquote code") == ["vector<int>", "int"]
    assert texts(soup, "blockquote")[-1] == "Done."


@pytest.fixture
def observer():
    """A listener on loopback that counts every connection as `visits`."""

    class Visit(socketserver.BaseRequestHandler):
        def handle(self):
            server.visits += 1

    with socketserver.TCPServer(("127.0.0.1", 0), Visit) as server:
        server.visits, server.url = 0, f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def attack(url):
    """Markup that shows if it runs or loads, after what would end each place it might be in."""
    return (
        f"\"'></title></style></code></pre></svg>--><img src={url}/img onerror=window.ran=1>"
        f"<script>window.ran=1</script><iframe src={url}/frame></iframe>"
        f"<style>@import'{url}/css';</style>{{{{7*7}}}}\x1b[2J\u202e"
    )


async def run_hostile_session(rig, url):
    """Return the text in each field, as it should be shown, by the selector of its place."""

    def bad(field):
        return f"{field}{attack(url)}"

    breakout = f"\n```\n````\n~~~\n\r# Out\n![x]({url}/md) [x](javascript:window.ran=1)\n"
    name = "file\"'><img src=x onerror=window.ran=1>`\u202e.txt"
    rig.put({name: bad("output") + breakout, "long.txt": "enough to be summarised\n" * 1500})
    language = f'"><img/src={url}/fence>'
    reply = f"{bad('reply')}\n\n![x]({url}/md) [x](javascript:window.ran=1) <javascript:x>\n\n"
    reply += f"```{language}\n{bad('code')}\n```\n```html\n{bad('highlighted')}\n```"
    unknown = call_delta(bad("tool"), json.dumps({bad("key"): bad("value")}), index=0, id="c")
    rig.serve(
        calls("read", path=name),
        calls("write", path="new.txt", content=bad("diff") + breakout),
        stream(
            delta(reasoning=bad("thinking") + breakout),
            delta(content=reply),
            unknown,
            finish="tool_calls",
        ),
        calls("read", path="long.txt"),
        calls("ls"),
        refuses(400, bad("failure")),
        says(bad("summary")),
        target={"defaultModel": bad("model")},
    )
    async with rig.open() as session:
        await session.run(bad("task") + breakout)
        await session.compact()
    fields = {
        ".user": ["task"],
        "dd": ["model"],
        ".prose": ["reply", "code", "highlighted", "summary"],
        ".thought": ["thinking"],
        ".target": ["tool"],
        ".arguments": ["key", "value"],
        ".output": ["output"],
        ".diff": ["diff"],
    }
    shown = {place: list(map(bad, names)) for place, names in fields.items()}
    shown[".target"].append(name)
    shown[".bad"] = [bad("failure")[:100]]
    spelled = str.maketrans({"\x1b": r"\x1b", "\u202e": r"\u202e"})
    return {place: [text.translate(spelled) for text in each] for place, each in shown.items()}


def text_in(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent).join()"
    return browser.execute_script(script, selector)


def assert_inert(browser, observer):
    browser.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    browser.get_screenshot_as_png()  # so that all has been laid out and painted
    active = "script, img, iframe, body style, [onerror], a:not([href^='#'], [href^='http://'])"
    assert browser.find_elements("css selector", active) == []
    assert browser.execute_script("return window.ran") is None
    assert observer.visits == 0
    assert not re.search("[\x1b\u202e]", text_in(browser, "html"))


@pytest.mark.system
async def test_hostile_text_stays_text_in_chromium_even_without_the_policy(rig, browser, observer):
    expected = await run_hostile_session(rig, observer.url)
    path = export(rig)
    bare, found = re.subn('<meta http-equiv="Content-Security-Policy".*', "", path.read_text())
    assert found == 1
    path.write_text(bare)
    browser.get(path.as_uri())
    assert_inert(browser, observer)
    for place, fields in expected.items():
        for field in fields:
            assert field in text_in(browser, place), place

    # The same text does run and load if it gets through, so the silence above means something.
    path.write_text(bare.replace("<main>", "<main>" + attack(observer.url)))
    browser.get(path.as_uri())
    assert browser.execute_script("return window.ran") == 1
    wait_for(lambda: observer.visits)


@pytest.mark.system
async def test_the_policy_alone_stops_scripts_and_loads(rig, browser, observer):
    await rig.play()
    path = export(rig)
    markup = f"<script>window.ran=1</script><img src={observer.url}/img>"
    path.write_text(path.read_text().replace("<main>", "<main>" + markup))
    browser.get(path.as_uri())
    assert (browser.execute_script("return window.ran"), observer.visits) == (None, 0)


@pytest.mark.system
async def test_hostile_text_cannot_leave_its_fence_in_markdown(rig, browser, observer):
    expected = await run_hostile_session(rig, observer.url)
    path = rig.root / "viewed.html"
    path.write_text("<meta charset=utf-8>" + viewed(markdown(rig)))
    browser.get(path.as_uri())
    assert_inert(browser, observer)
    assert len(browser.find_elements("css selector", "h1, a")) == 1
    for place in expected.keys() - {".target"}:  # which is shortened
        for field in expected[place]:
            assert field in text_in(browser, "code"), place


@pytest.mark.system
@pytest.mark.parametrize("steps", [1, 5_000])
async def test_the_chart_fits_a_phone_in_light_and_dark(rig, browser, steps):
    rig.put({"plot.gif": GIF})
    async with rig.open(ScriptedModel(say("x" * 300), vision=True)) as session:
        await session.run("y" * 300, ["plot.gif"])
    with closing(Ledger(rig.ledger)) as ledger:
        for step in range(1, steps):
            size = 90_000 if step == 2_345 else 4_000 + 500 * (step % 10)
            ledger.append(MessageEntry(AssistantMessage((Text("On."),), usage=Usage(size))))
            if step % 10 == 9:
                ledger.append(Evicted("adaptive-v1", "pressure", (), size, 4_000, 0.8))
            if step == 4_000:
                ledger.append(ModelSet(ModelInfo("lab", "small", 32_000, 4_096)))
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.get(export(rig).as_uri())

    assert 1 < browser.execute_script("return document.querySelector('.bar').getBBox().width") < 30
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert browser.execute_script("return document.images[0].naturalWidth") == 1
    if steps == 1:
        assert "of a window of 128,000 tokens, which is above" in text_in(browser, ".use")
    else:
        assert "up to 90,000 tokens" in text_in(browser, ".bar")
        assert text_in(browser, ".window") == "window 128,000,window 32,000"
        assert len(browser.find_elements("css selector", ".mark")) <= 61

    def paper(scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    assert paper("dark") < 50 < 200 < paper("light")
