"""Patches in the `*** Begin Patch` format, however they are sent."""

import difflib
import json
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.rig import answering
from support.server import calls, says
from support.workers import asked_by_workers, report, serve_dispatcher

from quire import events
from quire.acp.translation import UpdateTranslator
from quire.context.access import tool_access
from quire.core.diffs import diff_rows
from quire.core.errors import ToolError
from quire.core.messages import ToolCall
from quire.core.patches import parse_patch
from quire.testing import ScriptedModel, call, say
from quire.workspace import patching
from quire.workspace.hunks import apply_hunks
from quire.workspace.textfile import TextFile


def patch(*parts):
    return "\n".join(["*** Begin Patch", *parts, "*** End Patch"])


def applied(before, hunks):
    (change,) = parse_patch(patch("*** Update File: f", hunks))
    file = TextFile(before)
    return file.encode(apply_hunks(file, change.hunks, margin=1).text)


def files_in(rig):
    every = (path for path in rig.project.rglob("*") if ".quire" not in path.parts)
    return {str(p.relative_to(rig.project)): p.is_file() and p.read_text() for p in every}


UPDATE = "*** Update File: a\n@@\n-one\n+it's $two"
SMALL = patch(UPDATE)
BEFORE = {"a": "one\n", "b": "bee\n", "c": "sea\n"}
LARGE = patch(
    UPDATE,
    "*** Add File: new/d\n+dee\n+",
    "*** Delete File: b",
    "*** Update File: c\n*** Move to: e\n-sea\n+see",
)
AFTER = {"a": "it's $two\n", "new": False, "new/d": "dee\n\n", "e": "see\n"}
TWINS = b"class A:\n  def f():\n    x\nclass B:\n  def f():\n    x\n"
SECOND = TWINS[:-2] + b"y\n"

HUNKS = {
    "several": (b"a\nb\na\nb\n", "@@\n-a\n+1\n b\n@@\n-a\n+2", b"1\nb\n2\nb\n"),
    "anchor": (TWINS, "@@ class B:\n-    x\n+    y", SECOND),
    "two anchors": (TWINS, "@@ class B\n@@   def f():\n-    x\n+    y", SECOND),
    "anchor repeated as a line": (
        TWINS,
        "@@ class B:\n class B:\n   def f():\n-    x\n+    y",
        SECOND,
    ),
    "one anchor for two hunks": (b"h\na\nb\n", "@@ h\n-a\n+1\n@@ h\n-b\n+2", b"h\n1\n2\n"),
    "line numbers": (TWINS, "@@ -6,1 +6,1 @@ class B:\n-    x\n+    y", SECOND),
    "end of file": (TWINS, "@@\n-    x\n+    y\n*** End of File", SECOND),
    "added below an anchor": (b"a\nb\n", "@@ a\n+1", b"a\n1\nb\n"),
    "added at the end": (b"a\nb", "@@\n+1", b"a\nb\n1"),
    "added to nothing": (b"", "+1", b"1\n"),
    "all removed": (b"a\n", "-a", b""),
    "shared kept lines": (b"a\nb\nc\n", "@@\n-a\n+1\n b\n@@\n b\n-c\n+3", b"1\nb\n3\n"),
    "out of order": (b"a\nb\n", "@@\n-b\n+2\n@@\n-a\n+1", b"1\n2\n"),
    "crlf and bom": (b"\xef\xbb\xbfa\r\nb\r\n", "-a\n+1\n+2\n b", b"\xef\xbb\xbf1\r\n2\r\nb\r\n"),
    "mixed ends": (b"a\r\nb\nc\r\n", " a\n-b\n+2\n c", b"a\r\n2\nc\r\n"),
    "crlf, no last end": (b"a\r\nb", " b\n+c", b"a\r\nb\r\nc"),
    "crlf in the patch": (b"a\n", "-a\r\n+b\r", b"b\n"),
    "latin-1": (b"! \xb5m\nn=1\n", " ! \ufffdm\n-n=1\n+n=2", b"! \xb5m\nn=2\n"),
    "kept lines keep their bytes": (
        "it’s  \nn\n".encode(),
        " it's\n-n\n+m",
        "it’s  \nm\n".encode(),
    ),
    "empty kept line": (b"a\n\nb\n", " a\n\n-b\n+2\n\n", b"a\n\n2\n"),
    "empty line past the end": (b"a\n", "-a\n+1\n ", b"1\n"),
    "spaces for tabs": (b"f\n\ta\n", "-    a\n+    b\n+    c", b"f\n\tb\n\tc\n"),
    "kept line without its blank": (b"f\n    a\n", "    a\n+    b", b"f\n    a\n    b\n"),
    "markers as content": (b"*** End Patch\n", " *** End Patch\n+@@", b"*** End Patch\n@@\n"),
}


@pytest.mark.parametrize("case", HUNKS)
def test_a_hunk_changes_only_its_lines(case):
    before, hunks, after = HUNKS[case]
    assert applied(before, hunks) == after


@seed(1)
@settings(max_examples=60)
@given(st.data(), st.integers(1, 25), st.sampled_from(["\n", "\r\n"]))
def test_the_diff_of_two_texts_makes_one_into_the_other(data, length, end):
    old = [f"line {n}" for n in range(length)]
    added = st.lists(st.text("+-@* a", max_size=4), max_size=2)
    new = [each for line in old for each in data.draw(st.just([line]) | added)]
    if hunks := list(difflib.unified_diff(old, new, lineterm=""))[2:]:
        before, after = ("".join(line + end for line in lines).encode() for lines in (old, new))
        assert applied(before, "\n".join(hunks)) == after


PIECES = [*LARGE.split("\n"), "*** End of File", "@@ a", "@@ b", " a", " ", "", "-a", "-b", "x"]


@seed(1)
@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.text("ab \r\n", max_size=8))
def test_any_patch_is_applied_or_explained(lines, text):
    try:
        for change in parse_patch(patch("*** Update File: f", *lines)):
            apply_hunks(TextFile(text.encode()), change.hunks, margin=1)
    except ToolError as error:
        told = str(error)
    else:
        told = "Applied."
    assert told.strip()


@pytest.mark.system
async def test_a_patch_adds_updates_moves_and_deletes_and_can_be_undone(rig):
    rig.put(BEFORE)
    (rig.project / "c").chmod(0o750)
    (ended,) = await rig.play(call("apply_patch", input=LARGE))
    assert files_in(rig) == AFTER
    assert (rig.project / "e").stat().st_mode & 0o777 == 0o750
    told = ["Edited a at line 1.", "Created new/d.", "Deleted b.", "Moved c to e."]
    assert ended.message.text.split("\n")[:4] == told
    assert ended.call.summary == "apply_patch a new/d b c e"
    headings = [row.text for row in diff_rows(ended.details["diff"]) if row.kind == "file"]
    assert headings == ["a", "new/d", "b", "e"]
    assert sorted(rig.seen(events.TurnEnded)[0].outcome.changed) == ["a", "b", "c", "e", "new/d"]
    rig.quire("undo")
    assert files_in(rig).items() >= BEFORE.items()
    assert not (rig.project / "e").exists()


DOCUMENT = f"<<'EOF'\n{SMALL}\nEOF\n"
IN_SUB = SMALL.replace("File: a", "File: sub/a")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("apply_patch", {key: IN_SUB}) for key in ("input", "patch", "patchText", "diff")),
        ("repo_browser.apply_patch", {"patch": IN_SUB, "path": "sub/a"}),
        ("functions.applyPatch", {"command": ["apply_patch", IN_SUB]}),
        ("edit", {"patch": IN_SUB}),
        ("shell", {"command": ["apply_patch", SMALL], "workdir": "sub", "timeout": 1000}),
        ("shell", {"command": ["apply_patch", DOCUMENT], "workdir": "sub"}),
        ("container.exec", {"cmd": ["bash", "-lc", f"cd sub && apply_patch {DOCUMENT}"]}),
        ("bash", {"command": f"cd 'sub' && applypatch <<PATCH\n{SMALL}\nPATCH"}),
        ("bash", {"command": f"apply_patch {DOCUMENT}", "options": {"cwd": "sub"}}),
        ("bash", {"command": f"cat <<'EOF' | apply_patch\n{IN_SUB}\nEOF"}),
        ("python", {"input": f'%%bash\napply_patch <<"EOF"\n{IN_SUB}\nEOF'}),
    ],
)
async def test_a_patch_is_an_edit_however_it_is_sent(rig, name, arguments):
    rig.put({"sub/a": "one\n"})
    (ended,) = await rig.play(call(name, **arguments), autonomy="auto-edit")
    assert (ended.call.name, rig.text("sub/a")) == ("apply_patch", "it's $two\n")


@pytest.mark.system
async def test_a_command_that_only_holds_a_patch_is_a_command(rig):
    await rig.bash(f"cat > saved {DOCUMENT}")
    assert rig.text("saved") == f"{SMALL}\n"


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>" + json.dumps({"name": "apply_patch", "arguments": {"input": SMALL}}),
        f"<function=apply_patch>\n<parameter=patch>\n{SMALL}\n</parameter>\n</function>",
        f"<|channel|>commentary to=repo_browser.apply_patch code<|message|>{SMALL}<|call|>",
        "<|channel|>analysis to=container.exec <|message|>"
        + json.dumps({"cmd": ["apply_patch", SMALL]}),
        f"apply_patch(input={SMALL!r})",
    ],
)
async def test_a_patch_may_be_a_call_written_as_text(rig, text):
    rig.put(BEFORE)
    rig.serve(says(text), says("Done."))
    await rig.run()
    assert rig.text("a") == "it's $two\n"


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("--- a\n+++ a\n-one\n+two", "The first line must be"),
        (SMALL.removesuffix("*** End Patch"), "The last line must be"),
        (f"apply_patch {DOCUMENT}make test", "in a call of its own"),
        (patch(), "names none"),
        (patch(UPDATE, "*** Add File: d\ndee"), "Line 7 of the patch, `dee`, is in a new file"),
        (patch(UPDATE, "*** Update File: b\nbee"), "must start with a blank"),
        (patch(UPDATE, "*** Update File: b\n bee"), "is followed by no change"),
        (patch(UPDATE, "*** Update File: b\n-been\n+x"), "passage is at lines 1-1:\nbee"),
        (patch(UPDATE, "*** Update File: b\n@@ wasp\n+x"), "the file has no line `wasp`"),
        (patch(UPDATE, "*** Update File: d\n-x"), "d: there is no such file"),
        (patch(UPDATE, "*** Delete File: d"), "d: there is no such file"),
        (patch(UPDATE, "*** Update File: b\n*** Move to: c"), "delete it first"),
        (patch(UPDATE, "*** Add File: b\n+x"), "b exists, and you have not read it"),
        (patch(UPDATE, "*** Add File: x/y\n+x", "*** Add File: b/z\n+x"), "File exists"),
    ],
)
async def test_a_bad_patch_changes_nothing_and_is_explained(rig, text, told):
    rig.put(BEFORE)
    answer = await rig.use("apply_patch", patch=text)
    assert told in answer
    assert "No file was changed" in answer
    assert files_in(rig) == BEFORE


def test_a_deletion_that_fails_puts_back_the_ones_before_it(tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "a").chmod(0o700)
    (tmp_path / "folder").mkdir()
    changes = [patching.FileChange(tmp_path / name, b"a", None) for name in ("a", "folder")]
    with pytest.raises(ToolError, match="No file was changed"):
        patching.save_all(changes)
    assert (tmp_path / "a").read_text() == "a"
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o700


async def test_deleting_a_link_never_deletes_its_target(rig):
    rig.put(BEFORE)
    (rig.project / "link").symlink_to("a")
    assert "is a link" in await rig.use("apply_patch", patch=patch("*** Delete File: link"))
    assert rig.text("link") == "one\n"


async def test_a_file_may_be_deleted_and_added_again(rig):
    rig.put({"README.md": "old\r\n"})
    await rig.use(
        "apply_patch", patch=patch("*** Delete File: README.md", "*** Add File: README.md\n+new")
    )
    assert rig.text("README.md") == "new\r\n"


@pytest.mark.parametrize(
    "part",
    [
        "*** Delete File: README.md",
        "*** Update File: README.md\n*** Move to: x",
        "*** Update File: b\n*** Move to: ../outside",
        "*** Add File: .env\n+x",
    ],
)
async def test_policy_judges_every_file_of_a_patch(rig, part):
    rig.put(files := BEFORE | {"README.md": "x\n"})
    (ended,) = await rig.play(call("apply_patch", input=patch(UPDATE, part)))
    assert ended.outcome == "blocked"
    assert files_in(rig) == files


async def test_the_user_is_shown_the_diff_before_any_file_changes(rig):
    rig.put(BEFORE)
    model = ScriptedModel(call("apply_patch", input=LARGE), say("Ok."))
    async with rig.open(model, autonomy="suggest", attended=True) as session:
        answering(session, allow=False)
        await session.run("Go.")
    (asked,) = rig.seen(events.ApprovalRequested)
    added = [row.text for row in diff_rows(asked.diff) if row.kind == "added"]
    assert added == ["it's $two", "dee", "", "see"]
    assert files_in(rig) == BEFORE


@pytest.mark.system
@pytest.mark.parametrize(
    ("tool", "path"), [("edit", "a"), ("edit", "b"), ("write", "new/d"), ("apply_patch", "e")]
)
async def test_a_hook_sees_each_file_as_an_edit_or_a_write(rig, tool, path):
    script = f"""! grep -q '"path":"{path}"' || exit 2"""
    hook = {"id": "h", "on": "before_tool", "kind": "command", "tools": [tool], "timeoutMs": 60_000}
    hooks = json.dumps([hook | {"argv": ["sh", "-c", script]}])
    rig.put(BEFORE | {"../home/config/hooks.yaml": hooks})
    assert "[hook h]" in await rig.use("apply_patch", input=LARGE)
    assert files_in(rig) == BEFORE


def test_an_editor_is_told_which_file_each_hunk_is_in():
    made = ToolCall("id", "apply_patch", {"patch": LARGE})
    hunks = "diff --git a/a b/a\n@@ -1 +1 @@\n-one\n+two\ndiff --git a/c b/e\n@@ -1 +1 @@\n-x\n+y"
    changes = UpdateTranslator(Path("/p")).diff_contents(made, hunks)
    assert [(each.path, each.new_text) for each in changes] == [("/p/a", "two\n"), ("/p/e", "y\n")]


async def test_the_model_knows_what_it_has_patched(rig):
    rig.put(BEFORE)
    writes = (call("write", path=path, content="x") for path in ("a", "new/d", "e"))
    ended = await rig.play(call("read", path="a"), call("apply_patch", input=LARGE), *writes)
    assert [each.outcome for each in ended[2:]] == ["ok", "ok", "error"]
    assert "+see" in ended[1].message.text
    assert "+it's" not in ended[1].message.text
    access = tool_access(ToolCall("id", "apply_patch", {"patch": LARGE, "cwd": "s"}), {}, "/p")
    assert access.writes == tuple(f"/p/s/{name}" for name in ("a", "new/d", "b", "c", "e"))


@pytest.mark.system
@pytest.mark.parametrize(("agent", "text"), [("coder", "it's $two\n"), ("scout", "one\n")])
async def test_only_a_worker_that_may_edit_may_patch(rig, agent, text):
    rig.commit(BEFORE)
    script = [calls("apply_patch", input=SMALL), *[report("a")] * 9]
    server = serve_dispatcher(
        rig, [calls("dispatch", agent=agent, task="Mend it.")], {"Mend it.": script}
    )
    await rig.run()
    told = asked_by_workers(server)[1].results[0]
    assert rig.text("a") == text
    assert ("There is no tool `apply_patch`" in told) == (agent == "scout")
