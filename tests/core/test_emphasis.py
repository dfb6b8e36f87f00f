"""Names, patterns and formulas keep their `*` and `_` wherever Markdown is rendered."""

import random
import re
from html import unescape

import pytest
from markdown_it import MarkdownIt

from quire.core.emphasis import escape_literal_marks
from quire.reports.export.safe_markdown import render_safe_html
from quire.tui.markdown import render_markdown

VIEWER = MarkdownIt("commonmark").enable("table")
LINE = (
    "pkg/__init__.py __init__ __main__.py obj.__dict__ __init__() __CUDA_ARCH__ _private "
    "a*b*c x**2+y**2 2*pi*r (a+b)*(c+d)*e a[i]*b[j]*c real*8 (*p)*(*q) (char*) "
    "**kwargs *args f(*args,**kwargs) *.f90 *.c (*.h,*.c) *.* test_*.py test_* *_test.go "
    "src/**/*.py **/*.c **/build/** src/* write(*,*) snake_case_name lib/_a_/b"
)
NAMES = LINE.split()
EMPHASES = {
    "**bold**": "<strong>bold</strong>",
    "*two words*": "<em>two words</em>",
    "_slanted_": "<em>slanted</em>",
    "__two words__": "<strong>two words</strong>",
    "***both***": "<em><strong>both</strong></em>",
    "**Note:**": "<strong>Note:</strong>",
    "(**so**),": "(<strong>so</strong>),",
    "*Done.*": "<em>Done.</em>",
    "**a**/**b**": "<strong>a</strong>/<strong>b</strong>",
    "**re**run": "<strong>re</strong>run",
    "**well**-known": "<strong>well</strong>-known",
    "**bold *and* more**": "<strong>bold <em>and</em> more</strong>",
    "**bold *end***": "<strong>bold <em>end</em></strong>",
    "**_both_**": "<strong><em>both</em></strong>",
    "**src/**": "<strong>src/</strong>",
    "**.gitignore**": "<strong>.gitignore</strong>",
    "**`a*b`**": "<strong><code>a*b</code></strong>",
    "**pkg/__init__.py**": "<strong>pkg/__init__.py</strong>",
    "**__init__**": "<strong>__init__</strong>",
    "**use **kwargs here**": "<strong>use **kwargs here</strong>",
    "**kwargs**": "<strong>kwargs</strong>",
    "**1) x**2 first**": "<strong>1) x**2 first</strong>",
    "很**重要**的": "很<strong>重要</strong>的",
    "`__init__ *a*`": "<code>__init__ *a*</code>",
    r"\*kept\*": "*kept*",
    "[__init__](https://x.org/__a__)": '<a href="https://x.org/__a__">__init__</a>',
    "<https://x.org/__a__>": '<a href="https://x.org/__a__">https://x.org/__a__</a>',
}


def test_names_stay_and_emphasis_works_in_any_company():
    rng = random.Random(1)
    expected = dict(zip(NAMES, NAMES, strict=True)) | EMPHASES
    for words in [
        *([each] for each in expected),
        *(rng.choices([*expected], k=4) for _ in range(1500)),
    ]:
        gap = rng.choice([" ", ", ", " and "])
        shown = unescape(render_safe_html(f"See {gap.join(words)} now"))
        assert shown == f"<p>See {gap.join(map(expected.get, words))} now</p>\n", words


@pytest.mark.parametrize("start", ["", "- ", "* ", "> * ", "1. ", "## "])
def test_the_terminal_keeps_names_in_any_block(start):
    (line,) = render_markdown([f"{start}**Mind** {LINE}"], 1000)
    assert f"Mind {LINE}" in re.sub(r"\x1b\[[\d;]*m", "", line)


def test_code_rules_and_tables_keep_their_meaning():
    text = "***\n\n    a*b*c\n\n```\n__a__\n```\n\n* *one*\n  * two\n\n"
    text += "| a` | `*b* _c` | *d* |\n|-|-|-|\n"
    assert VIEWER.render(escape_literal_marks(text)) == VIEWER.render(text)
    assert "<td>a*b*c</td>" in render_safe_html("| x |\n|---|\n| a*b*c |")


def test_escaping_only_adds_backslashes_and_none_of_them_shows():
    rng = random.Random(2)
    pieces = [
        "*",
        "**",
        "_",
        "__",
        "`",
        "a",
        "b.c",
        " ",
        " ",
        "\n",
        "\n\n",
        "> ",
        "- ",
        "|",
        "(",
        ")",
    ]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=14))
        escaped = escape_literal_marks(text)
        assert escaped.replace("\\", "") == text
        assert "\\" not in VIEWER.render(escaped), text
