import json
from base64 import b64encode, encodebytes
from pathlib import Path

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rig import PNG

from quire.core.messages import Image
from quire.testing import call
from quire.workspace.textfile import TextFile

READ = call("read", path="n.ipynb")
LINK = "![](attachment:image.png)"


def code(name, source, *outputs):
    fields = {"cell_type": "code", "execution_count": 3 if outputs else None, "id": name}
    lines = source.splitlines(keepends=True)
    return fields | {"metadata": {"tags": [name]}, "outputs": list(outputs), "source": lines}


def printed(text):
    return {"name": "stdout", "output_type": "stream", "text": [text]}


def notebook(*cells, minor=5):
    metadata = {"title": "Wärme"}
    return {"cells": list(cells), "metadata": metadata, "nbformat": 4, "nbformat_minor": minor}


def edit(old, new, **options):
    return call("edit", path="n.ipynb", edits=[{"oldText": old, "newText": new}], **options)


def write(content):
    return call("write", path="n.ipynb", content=content)


def valid(rig):
    content = json.loads(rig.bytes("n.ipynb"))
    assert list(nbformat.validator.iter_validate(content)) == []
    return content


FIRST = code("a", 'dt = 0.1 # µs\nprint("dt", dt)', printed("dt 0.1\n"))
SECOND = code("b", "n = 1 / 2\nn\n", printed("0.5\n"), printed("done\n"))
STYLES = {
    "jupyter": lambda x: json.dumps(x, indent=1, ensure_ascii=False) + "\n",
    "escaped": lambda x: json.dumps(x, indent=2),
    "tabs": lambda x: json.dumps(x, indent="\t"),
    "windows": lambda x: "\ufeff" + json.dumps(x, indent=1).replace("\n", "\r\n"),
    "one line": json.dumps,
    "tight": lambda x: json.dumps(x, separators=(",", ":")),
    "own escapes": lambda x: json.dumps(x, indent=1).replace("/", r"\/").replace("00b5", "00B5"),
}


@pytest.fixture
def heat(rig):
    rig.put({"n.ipynb": STYLES["jupyter"](notebook(FIRST, SECOND))})


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
async def test_only_the_edited_cell_changes(rig, style):
    rig.put({"n.ipynb": style(notebook(FIRST, SECOND))})
    _, ended = await rig.play(READ, edit('print("dt", dt)', 'dx = 2\nprint("é")'))
    assert "Cleared 1 output. The outputs of other cells are from before" in ended.message.text
    changed = code("a", 'dt = 0.1 # µs\ndx = 2\nprint("é")')
    assert rig.text("n.ipynb") == style(notebook(changed, SECOND))


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
async def test_a_cell_added_above_an_output_does_not_take_it(rig, style):
    rig.put({"n.ipynb": style(notebook(FIRST, SECOND))})
    await rig.play(edit('"dt", dt)', '"dt", dt)\n\n# %% cell 2 [markdown]\n# Size\nof it'))
    added = {"cell_type": "markdown", "id": valid(rig)["cells"][1]["id"], "metadata": {}}
    added["source"] = ["# Size\n", "of it"]
    assert rig.text("n.ipynb") == style(notebook(FIRST, added, SECOND))


@pytest.mark.parametrize(
    ("change", "cells"),
    [
        (edit("# %% cell 2 [code]\nn = 1 / 2\nn\n", ""), [FIRST]),
        (edit("# output:\ndone\n", ""), [FIRST, SECOND | {"outputs": [printed("0.5\n")]}]),
        (edit("0.1", "0.2"), [code("a", 'dt = 0.2 # µs\nprint("dt", dt)'), SECOND]),
        (edit("2", "4", replace_all=True), [FIRST, code("b", "n = 1 / 4\nn\n")]),
        (
            write('# %% [code]\nn = 1 / 2\nn\n# %% [code]\ndt = 0.1 # µs\nprint("dt")'),
            [SECOND, code("a", 'dt = 0.1 # µs\nprint("dt")')],
        ),
        (write(json.dumps({"cells": [SECOND | {"outputs": [], "metadata": {}}]})), [SECOND]),
        (
            call(
                "apply_patch",
                patch="*** Begin Patch\n*** Update File: n.ipynb\n-n\n+m\n*** End Patch",
            ),
            [FIRST, code("b", "n = 1 / 2\nm\n")],
        ),
    ],
    ids=["delete", "clear", "also in output", "also in heading", "move", "json", "patch"],
)
async def test_changes(rig, heat, change, cells):
    await rig.play(READ, change)
    assert valid(rig) == notebook(*cells)


@pytest.mark.parametrize(
    ("calls", "told"),
    [
        ([edit("done", "done\nm = 2")], "An output can be removed, but not written"),
        ([edit("2 [code]", "2 [python]")], "`python` is not a type of cell"),
        ([edit("# %% cell 1 [code]\n", "")], "is in no cell"),
        ([edit("# %% cell 2", "x # %% cell 2")], "An output can be removed"),
        ([edit("n = 1", "  # %% cell 3 [code]\nn = 1")], "must have a line to itself"),
        ([READ, write("# %% [markdown]\nText\n\n# %%\nx = 1\n")], "needs the cell's type"),
        ([edit("n = 1", "# %% Load\nn = 1")], "needs the cell's type"),
        ([edit("n = 1", '# %% [code] tags=["a"]\nn = 1')], "needs the cell's type"),
        ([edit("cell 2", "cell 7")], "already read as"),
        ([edit('"cell_type": "code"', "")], "not as JSON"),
        ([write("# %% [code]\n")], "you have not read it"),
        ([call("read", path="n.ipynb", limit=3), write("# %% [code]\n")], "Line 4 of"),
        ([READ, write('{"cells": [')], "not the JSON of a notebook"),
    ],
)
async def test_refusals(rig, heat, calls, told):
    assert told in (await rig.play(*calls))[-1].message.text
    assert valid(rig) == notebook(FIRST, SECOND)


async def test_cleared_outputs_do_not_make_unread_lines_count_as_read(rig, heat):
    calls = call("read", path="n.ipynb", limit=11), edit("0.1", "0.2"), write("# %% [code]\n")
    assert [each.outcome for each in await rig.play(*calls)] == ["ok", "ok", "error"]


async def test_a_change_of_type_keeps_the_id(rig, heat):
    await rig.play(edit("1 [code]", "1 [Markdown]"))
    assert valid(rig)["cells"][0] == {key: FIRST[key] for key in ("id", "metadata", "source")} | {
        "cell_type": "markdown"
    }


@pytest.mark.parametrize(
    "content", ["# %% [code]\nx = 1\n", '{"cells": [{"cell_type": "code", "source": ["x = 1"]}]}']
)
async def test_a_new_notebook_is_valid(rig, content):
    await rig.play(write(content))
    assert [cell["source"] for cell in valid(rig)["cells"]] == [["x = 1"]]


async def test_an_older_format_gets_no_ids(rig):
    rig.put({"n.ipynb": json.dumps(notebook(minor=2))})
    await rig.play(READ, write("# %% [raw]\nx"))
    assert valid(rig)["cells"] == [{"cell_type": "raw", "metadata": {}, "source": ["x"]}]


async def test_a_secret_in_a_cell_is_neither_shown_nor_lost(rig):
    key = "ghp_" + "a1B2c3D4e5F6" * 3
    rig.put({"n.ipynb": json.dumps(notebook(code("a", f'token = "{key}"\nn = 1')))})
    kept = write('# %% [code]\ntoken = "[key hidden]"\nn = 2')
    ended = await rig.play(READ, write("# %% [code]\nn = 2"), kept)
    assert [each.outcome for each in ended] == ["ok", "error", "ok"]
    assert not any(key in each.message.text for each in ended)
    assert valid(rig) == notebook(code("a", f'token = "{key}"\nn = 2'))


async def test_the_plots_of_the_lines_read_go_to_a_model_that_can_see(rig):
    def plot(n):
        data = {"image/png": b64encode(PNG + bytes([n])).decode()}
        return code(f"c{n}", "plot()", {"output_type": "display_data", "data": data})

    async def shown(vision=True, **part):
        (ended,) = await rig.play(call("read", path="n.ipynb", **part), vision=vision)
        blobs = [each.blob for each in ended.message.content if isinstance(each, Image)]
        return [(rig.home / "state/blobs" / b).read_bytes()[-1] for b in blobs], ended.message.text

    rig.put({"n.ipynb": json.dumps(notebook(*map(plot, range(10))))})
    plots, text = await shown()
    assert (plots, text.endswith("offset=44]\n")) == (list(range(8)), True)
    assert (await shown(offset=44))[0] == [8, 9]
    assert (await shown(tail=1))[0] == [9]
    assert (await shown(vision=False))[0] == []


PIECES = ["a", "\n", "\r\n", "\\", "n", '"', "é", "\u2028", " ", "# output:", "# %% cell 1 [code]"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), st.booleans())
def test_any_cells_survive_being_shown_and_edited(texts, as_string):
    cells = [code(f"c{n}", text, printed(output)) for n, (text, output) in enumerate(texts)]
    for cell, (text, _) in zip(cells, texts, strict=True):
        cell["source"] = f"top\n{text}" if as_string else ["top\n", text]
    path = Path("n.ipynb")
    file = TextFile.of(path, json.dumps(notebook(*cells)).encode())
    assert file.with_text(path, file.text).data == file.data
    first, *rest = json.loads(file.with_text(path, file.text.replace("top", "new", 1)).data)[
        "cells"
    ]
    source = "".join(first["source"])
    assert (source.replace("\r", ""), rest) == (f"new\n{texts[0][0]}".replace("\r", ""), cells[1:])


async def test_a_cell_may_keep_the_percent_line_that_it_had(rig):
    rig.put({"n.ipynb": json.dumps(notebook(code("a", "# %%\nx = 1")))})
    await rig.play(edit("x = 1", "# %%time\nx = 2"))
    assert valid(rig) == notebook(code("a", "# %%\n# %%time\nx = 2"))


def pictured(name, words):
    fields = {"cell_type": "markdown", "id": name, "metadata": {}}
    image = {"image.png": {"image/png": b64encode(PNG + name.encode()).decode()}}
    return fields | {"attachments": image, "source": [f"{words}\n", LINK]}


@pytest.mark.parametrize(
    "change",
    [
        edit("# %% cell 2 [markdown]\n", ""),
        edit(
            "The mesh is fine near each wall\n",
            "The mesh is fine near each wall\n# %% [markdown]\n",
        ),
        write(f"# %% [markdown]\nQuite other words now stand here\n{LINK}\n"),
    ],
    ids=["merge", "split", "rewrite"],
)
async def test_a_link_is_not_parted_from_its_attached_image(rig, change):
    before = notebook(pictured("a", "The mesh is fine near each wall"), pictured("b", "Flow"))
    rig.put({"n.ipynb": json.dumps(before)})
    _, ended = await rig.play(READ, change)
    assert "`attachment:image.png` is stored in cell" in ended.message.text
    assert valid(rig) == before


async def test_a_cell_keeps_its_attached_image_through_an_edit(rig):
    rig.put({"n.ipynb": json.dumps(notebook(pictured("a", "Mesh"), pictured("b", "Flow")))})
    await rig.play(edit("Flow", "Speed"))
    assert valid(rig) == notebook(pictured("a", "Mesh"), pictured("b", "Speed"))


async def test_a_cell_added_below_an_output_that_ends_in_blanks_leaves_it(rig):
    table = code("a", "df", printed("   x\n0  1.5  \n"))
    rig.put({"n.ipynb": json.dumps(notebook(table))})
    await rig.play(edit("0  1.5", "0  1.5\n\n# %% [code]\nplot(df)"))
    assert valid(rig)["cells"][0] == table


async def test_a_diff_for_the_model_leaves_out_the_bytes_of_plots(rig):
    data = {"image/png": encodebytes(PNG * 100).decode(), "text/plain": ["<Figure>"]}
    plot = {"data": data, "metadata": {}, "output_type": "display_data"}
    rig.commit({"n.ipynb": STYLES["jupyter"](notebook(code("a", "plot(u)", plot)))})
    _, ended = await rig.play(edit("plot(u)", "plot(v)"), call("git", op="diff"))
    length = len(json.dumps(data["image/png"])) - 2
    assert f'"image/png": "[… {length} characters cut …]",\n' in ended.message.text
    assert '+    "plot(v)"' in ended.message.text


async def test_grep_says_that_a_notebook_has_other_line_numbers(rig, heat):
    rig.put({"a.py": "dx = 1\n"})
    of_cells, of_code = await rig.play(call("grep", pattern="dt ="), call("grep", pattern="dx ="))
    assert "numbered as JSON here, but as cells by read" in of_cells.message.text
    assert of_code.message.text == "a.py:1: dx = 1"


async def test_new_numbers_are_reported_when_one_cell_is_added_and_one_deleted(rig):
    rig.put({"n.ipynb": json.dumps(notebook(code("a", "x = 1"), code("b", "y = 2")))})
    swap = edit("x = 1\n\n# %% cell 2 [code]\ny = 2", "y = 2\n\n# %% [code]\nz = 3")
    _, moved, changed = await rig.play(READ, swap, edit("z = 3", "z = 4"))
    assert "It now has 2 cells, numbered afresh." in moved.message.text
    assert "afresh" not in changed.message.text
