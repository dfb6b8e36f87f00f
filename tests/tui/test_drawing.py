"""The parts of the terminal that need none."""

import io
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from support.folders import FIXTURES

from quire import events
from quire.chat import commands as package
from quire.chat import registry
from quire.chat.input_syntax import find_mentions
from quire.core import discovery
from quire.core.screen import Patch, StackedBar, StyledText, Table
from quire.settings.editing import save_setting
from quire.settings.paths import Paths
from quire.tui.composer import InputHistory
from quire.tui.markdown import MarkdownStream
from quire.tui.panels import LiveActivity
from quire.tui.rendering import render_view
from quire.tui.terminal import FramedOutput

PIECES = [
    "\n",
    "\n\n",
    "```",
    "```c\n",
    "- ",
    "1. ",
    "# ",
    "|",
    "|-|\n",
    "  ",
    "> ",
    "**",
    "`",
    "w",
    "温",
    "\x1b[2J",
    "&#27;",
    "\r",
]
MARKDOWN = st.lists(st.sampled_from(PIECES)).map("".join)


def plain(lines):
    return [re.sub(r"\x1b\[[\d;]*m", "", line) for line in lines]


def streamed(chunks, width=40):
    prose, lines = MarkdownStream(), []
    for chunk in chunks:
        prose.feed(chunk)
        lines += prose.settled(width)
        prose.preview(width, 5)
    prose.end()
    return [*lines, *prose.settled(width)]


@given(MARKDOWN, st.sets(st.integers(0, 60)))
def test_markdown_reads_the_same_however_it_arrives_and_stays_text(text, cuts):
    chunks = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    lines = plain(streamed(chunks))
    assert lines == plain(streamed([text]))
    assert all(line.isprintable() and cell_len(line) <= 40 for line in lines)


def test_a_long_answer_is_printed_as_it_comes_and_whole():
    for form in ("{}\n", "- {}\n", "| {} |\n"):
        for start in ("", "```python\n", "| h |\n|-|\n"):
            prose = MarkdownStream()
            prose.feed(start + "".join(form.format(f"w{n}") for n in range(300)))
            early = list(prose.settled(60))
            prose.end()
            assert len(early) >= 230
            shown = re.findall(r"w\d+", "\n".join([*early, *prose.settled(60)]))
            assert shown == [f"w{n}" for n in range(300)]


def test_a_string_of_several_lines_keeps_its_colour():
    lines = streamed(["```python\n", '"""a\n', "\n", "def b\n", '"""\n', "def c\n"])
    assert "\x1b[32mdef b" in lines[2]
    assert "\x1b[35mdef" in lines[4]


def test_code_in_lists_and_indented_code_stay_code():
    text = "1. ```sh\n   a *b*\n   ```\n1. **c**\n\nd\n\n    e*f*g\n\n    # h\n\n[i]: j\n"
    assert " ".join(plain(streamed([text]))).split() == [
        "1",
        "a",
        "*b*",
        "2",
        "c",
        "d",
        "e*f*g",
        "#",
        "h",
        "[i]:",
        "j",
    ]
    numbers = re.findall(r"\d+", " ".join(plain(streamed(["1. a\n" * 50]))))
    assert numbers == [str(n + 1) for n in range(50)]


def test_lists_keep_their_numbers_and_tables_their_cells():
    text = "9. a\n10. b\n\n    more\n\n| x | y |\n|-|-|\n| longlonglongcell | anotherlongcell |\n"
    lines = plain(streamed([text], 30))
    assert [line.split() for line in lines[:4]] == [["9", "a"], ["10", "b"], ["more"], []]
    assert "…" not in "".join(lines)


@given(MARKDOWN, st.integers(30, 200))
def test_every_view_fits_its_width(text, width):
    patch = Patch("@@ -1 +1 @@\n-a\n+" + text.replace("\n", "") * 9)
    for view in (
        StyledText(text * 9),
        Table(text, [(text, text * 9)]),
        StackedBar("t", [("a", 9)], 5),
        patch,
    ):
        assert all(
            line.isprintable() and cell_len(line) <= width
            for line in plain(render_view(view, width))
        )


def test_a_turn_that_is_silent_for_three_minutes_is_flagged():
    now = 0
    activity = LiveActivity(lambda: now)
    activity(events.TurnStarted())
    now = 179
    assert "Working · 2m 59s" in plain(activity.status_lines(80, "Esc", 180_000))[0]
    now = 180
    assert "Silent for 3m 00s" in plain(activity.status_lines(80, "Esc", 180_000))[0]
    activity(events.TextDelta("a"))
    assert "Writing" in plain(activity.status_lines(80, "Esc", 180_000))[0]


def test_a_new_module_brings_its_command_and_panel(tmp_path, monkeypatch):
    source = "from quire.chat.registry import *\n@command('greet')\nasync def greet(chat, _): ...\n"
    (folder := tmp_path / "quire/chat/commands").mkdir(parents=True)
    (folder / "greeting.py").write_text(source + "board = Panel(list)\n")
    monkeypatch.setattr(discovery, "_SOURCE", tmp_path)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    monkeypatch.setattr(registry, "_definitions", registry._definitions.__wrapped__)
    assert "greet" in registry.commands()
    assert registry.Panel(list) in registry.registered(registry.Panel)


def test_a_frame_is_sent_once_it_ends_even_in_an_error():
    output = FramedOutput(terminal := io.StringIO(), get_size=None)

    def draw():
        with output.frame():
            output.write("a")
            output.flush()
        assert not terminal.getvalue()
        output.write("b")
        raise LookupError

    with pytest.raises(LookupError), output.frame():
        draw()
    output.bell()
    assert terminal.getvalue() == "\x1b[?2026h\x1b[?25lab\x1b[?25h\x1b[?2026l\a"


def test_mentions(rig):
    rig.put({"a.c": "", "b c.PNG": "", "d.txt": ""})
    text = "See @a.c, me@d.txt, d.txt, @gone and b\\ c.PNG"
    assert find_mentions(text, rig.project) == [rig.project / "a.c", rig.project / "b c.PNG"]


def test_the_version_1_sample_of_history_opens_whole(tmp_path):
    path = Path(shutil.copy(FIXTURES / "history-v1.jsonl", tmp_path))
    InputHistory(path).add("/help")
    assert InputHistory(path).lines == ["Fix the\nsolver.", "/help"]


def test_saving_a_setting_keeps_the_rest_of_the_file(rig):
    rig.settings_file.write_bytes(
        b"\xef\xbb\xbf# mine\r\nRetry:\r\n  maxretries: 1 # few\r\nsandbox: [/a]\r\n"
    )
    save_setting(Paths.from_environment(), "retry.maxRetries", 2)
    save_setting(Paths.from_environment(), "sandbox.backend", "off")
    saved = "# mine Retry: maxretries: 2 # few sandbox: {writable: [/a], backend: off}"
    assert rig.settings_file.read_text("utf-8-sig").split() == saved.split()
