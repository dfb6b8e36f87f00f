"""A handbook's `@file` imports."""

import os
import re

import pytest

from quire.testing import ScriptedModel, call, say


async def system_text(rig, window=100_000):
    await rig.run(model := ScriptedModel(say("Ok."), window=window))
    return model.requests[0].prompt.system


async def imported(rig):
    return re.findall(r"# Imported: (.*)", await system_text(rig))


@pytest.mark.parametrize(
    ("text", "is_followed"),
    [
        ("@a_b_.md", True),
        ("\ufeff# T\r\n\r\nSee @./a_b_.md.\r\n", True),
        ("- one\n    - units (@a_b_.md#lengths)", True),
        ("> **@a_b_.md**", True),
        ("`@a_b_.md` and ``x ` @a_b_.md``", False),
        ("```\n@a_b_.md\n```", False),
        ("- x\n\n  ~~~~\n  ~~~\n  @a_b_.md\n  ~~~~", False),
        ("Code:\n\n    @a_b_.md", False),
        ("<!-- @a_b_.md -->\nmail me@a_b_.md, or ask @alice", False),
    ],
)
async def test_what_counts_as_an_import(rig, text, is_followed):
    rig.put({"CLAUDE.md": text, "a_b_.md": "IN PARSECS"})
    assert ("IN PARSECS" in await system_text(rig)) == is_followed
    assert rig.notices == ""


async def test_imports_are_relative_come_once_and_go_four_deep(rig):
    rig.put({f"d/{n}.md": f"@{n + 1}.md @1.md @../AGENTS.md" for n in range(1, 6)})
    rig.put({"AGENTS.md": r"@d/1.md @gone.md @my\ notes @.claude/r.md", "my notes": "x"})
    rig.put({".claude/r.md": "x"})
    assert await imported(rig) == [
        "d/1.md",
        "my notes",
        ".claude/r.md",
        "d/2.md",
        "d/3.md",
        "d/4.md",
    ]
    assert "gone.md, which is left out: there is no such file" in rig.notices
    assert "5.md, which is left out: imports go only 4 deep" in rig.notices


async def test_no_secret_hidden_file_or_outside_file_is_imported(rig):
    names = [
        "../out.md",
        ".env",
        "secrets.yaml",
        ".notes.md",
        ".git/x.md",
        ".tool/config",
        "private/a.md",
    ]
    rig.put(dict.fromkeys(names, "NOT FOR THE MODEL") | {"data.bin": b"NOT FOR THE MODEL\0"})
    links = {"a.md": "../out.md", "b.md": ".env", "c.md": "c.md", "up": ".."}
    for name, target in links.items():
        (rig.project / name).symlink_to(target)
    os.mkfifo(rig.project / "pipe.md")
    os.environ["DEPLOY_TOKEN"] = "made-up-0815-token"
    more = ["up/out.md", rig.root / "out.md", "data.bin", "pipe.md", "ok.md"]
    rig.put({"AGENTS.md": " ".join(f"@{name}" for name in (*names, *links, *more))})
    rig.put({".quire/safety.yaml": "zeroAccessPaths: [private]", "ok.md": "Use made-up-0815-token"})
    text = await system_text(rig)
    assert re.findall(r"# Imported: (.*)", text) == ["ok.md"]
    assert "NOT FOR THE MODEL" not in text
    assert "made-up-0815-token" not in text


async def test_imports_share_their_handbooks_room(rig):
    rig.put({f"{n}.md": "Some words.\n" * 500 for n in range(40)})
    rig.put({"AGENTS.md": " ".join(f"@{n}.md" for n in range(40)) + "\nOWN WORDS"})
    text = await system_text(rig, 8_000)
    assert len(text) < 4_800
    assert re.search(r"(?s)OWN WORDS.*goes on.*# Imported: 7.md", text)


async def test_a_subfolders_imports_and_a_changed_import_come_as_notes(rig):
    rig.put({"AGENTS.md": "@u.md", "u.md": "METRES", "s/AGENTS.md": "@../u.md @v.md"})
    rig.put({"s/v.md": "VOLTS"})
    async with rig.open(model := ScriptedModel(call("ls", path="s"), say("A."), say("B."))) as chat:
        await chat.run("Go.")
        rig.put({"u.md": "PARSECS"})
        await chat.run("Again.")
    note = model.requests[1].messages[-1].text
    assert ("VOLTS" in note, "METRES" in note) == (True, False)
    assert "-METRES\n+PARSECS" in model.requests[2].messages[-1].text
