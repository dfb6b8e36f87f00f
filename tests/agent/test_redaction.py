"""No secret passes the gate, and no marker is saved in its place. All of these are made up."""

import json
import sys
from types import SimpleNamespace

import pytest
from support import mcp_lab

from quire import events
from quire.chat.input_syntax import run_shell_line
from quire.core.process import ignore
from quire.ledger.reader import LedgerReader
from quire.reports.export import export_session
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say

VALUE = "q4Tz8Lm2Vx7Rb1Nc5Hd9Wk3P"
HIDDEN = "[key hidden]"
CONF = f'API_TOKEN = "{VALUE}"\nTRIES = 1\n'
SHOWN = CONF.replace(VALUE, HIDDEN)
READ = call("read", path="conf.py")


def assert_kept(rig):
    assert VALUE[8:] not in repr(rig.events)
    stored = (path for path in (rig.root / "home").rglob("*") if path.is_file())
    assert [path for path in stored if VALUE.encode() in path.read_bytes()] == []


def edit(old, new, path="conf.py"):
    return call("edit", path=path, edits=[{"oldText": old, "newText": new}])


def patch(*lines):
    return call("apply_patch", patch="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))


async def test_a_value_is_known_before_any_command_and_when_its_file_appears(rig):
    rig.put({"notes.txt": f"use {VALUE} on localhost\n"})
    read = call("read", path="notes.txt")
    async with rig.open(ScriptedModel(read, say("Ok."), read, say("Ok."))) as session:
        await session.run("Read.")
        rig.put({"deploy/prod.env": f"LAB={VALUE}\nHOST=localhost\n"})
        await session.run("Again.")
    before, after = (each.message.text for each in rig.seen(events.ToolEnded))
    assert (VALUE in before, after) == (True, f"use {HIDDEN} on localhost\n")


async def test_a_page_from_the_middle_of_a_key_is_hidden(rig):
    lines = ["-----BEGIN PRIVATE KEY-----", VALUE * 2, VALUE * 3, "-----END PRIVATE KEY-----"]
    rig.put({"deploy.txt": "\n".join(lines)})
    assert (await rig.use("read", path="deploy.txt", offset=3, limit=1)).startswith(HIDDEN)


@pytest.mark.system
async def test_output_logs_jobs_and_the_index_hold_no_secret(rig):
    rig.put(
        {
            ".env": f"LAB={VALUE}\n",
            "conf.py": CONF,
            "bare.txt": VALUE,
            "Makefile": "test:\n\t@cat bare.txt; exit 1\n",
        }
    )
    ended = await rig.play(
        call("bash", command="cat bare.txt", background=True),
        call("bash", command="seq 20000; cat bare.txt; seq 20000"),
        call("bash", command="cat bare.txt; printf '%4079s' x; sleep 0.5"),
        call("verify", check="test"),
        call("jobs", action="wait"),
        call("code_nav", mode="outline", query="conf.py"),
    )
    assert [each.outcome for each in ended] == ["ok", "ok", "ok", "error", "ok", "ok"]
    assert f"Its last output:\\n{HIDDEN}" in rig.ledger.read_text()
    assert_kept(rig)


@pytest.mark.system
async def test_attachments_and_the_users_commands_are_redacted(rig):
    rig.put({".env": f"LAB={VALUE}\nPORT=8000\n"})
    screen = SimpleNamespace(show=ignore, show_running=ignore)
    async with rig.open(model := ScriptedModel(say("Ok."))) as session:
        await run_shell_line(session, screen, f"!cut -d= -f2 .env # {VALUE}")
        await session.run("Look.", [".env"])
    assert f"LAB={HIDDEN}\nPORT=8000" in "".join(each.text for each in model.requests[0].messages)
    assert_kept(rig)


async def test_what_the_user_typed_is_in_no_export_receipt_or_audit_log(rig):
    rig.put({".env": f"LAB={VALUE}\n"})
    await rig.run(ScriptedModel(call("grep", pattern=VALUE), say("Ok.")), f"Find {VALUE}.")
    paths = Paths.from_environment()
    exported = export_session(LedgerReader(rig.ledger), paths).read_text()
    (audit,) = paths.audit.iterdir()
    assert VALUE not in exported + audit.read_text() + json.dumps(rig.receipts)


@pytest.mark.system
async def test_an_mcp_tool_shows_no_secret_of_its_own_and_is_given_no_hidden_file(rig):
    lab = {"command": sys.executable, "args": [mcp_lab.__file__], "env": {"LAB_TOKEN": VALUE}}
    rig.put({".env": "A=1\n"})
    own, named = await rig.play(
        call("mcp", name="lab/variable", arguments={"name": "LAB_TOKEN"}),
        call("mcp", name="lab/variable", arguments={"name": ".env"}),
        mcp_servers={"lab": lab},
    )
    assert (own.message.text, named.outcome) == (HIDDEN, "blocked")


@pytest.mark.parametrize(
    "change",
    [
        edit("TRIES = 1", "TRIES = 2"),
        edit(SHOWN, SHOWN.replace("= 1", "= 2")),
        call("write", path="conf.py", content=SHOWN.replace("= 1", "= 2")),
        patch("*** Update File: conf.py", f' API_TOKEN = "{HIDDEN}"', "-TRIES = 1", "+TRIES = 2"),
    ],
)
async def test_a_change_beside_a_hidden_value_keeps_it(rig, change):
    rig.put({"conf.py": CONF})
    read, changed = await rig.play(READ, change)
    assert (read.message.text, changed.outcome) == (SHOWN, "ok")
    assert rig.text("conf.py") == CONF.replace("= 1", "= 2")
    assert VALUE not in rig.ledger.read_text()


@pytest.mark.parametrize(
    "change",
    [
        call("write", path="conf.py", content="TRIES = 2\n"),
        call("write", path="conf.py", content=f'RENAMED = "{HIDDEN}"\n'),
        call("write", path="copy.py", content=SHOWN),
        edit("TRIES = 1", f'OTHER = "{HIDDEN}"'),
        patch("*** Add File: conf.py", "+TRIES = 2"),
        patch("*** Delete File: conf.py", "*** Add File: copy.py", f'+API_TOKEN = "{HIDDEN}"'),
        call("bash", command=f"echo '{SHOWN}' > conf.py"),
    ],
)
async def test_a_change_that_would_lose_a_hidden_value_is_refused(rig, change):
    rig.put({"conf.py": CONF})
    _, refused = await rig.play(READ, change)
    assert (refused.outcome, HIDDEN in refused.message.text) == ("error", True)
    assert rig.text("conf.py") == CONF
    assert not (rig.project / "copy.py").exists()


async def test_a_hidden_value_can_be_taken_out_on_purpose(rig):
    rig.put({"conf.py": CONF})
    await rig.play(READ, edit(f'"{HIDDEN}"', "read_token()"))
    assert rig.text("conf.py") == "API_TOKEN = read_token()\nTRIES = 1\n"


async def test_a_resumed_session_does_not_save_the_marker_in_a_new_file(rig):
    rig.put({"conf.py": CONF})
    await rig.play(READ)
    moved, prose = await rig.play(
        call("write", path="moved.py", content=SHOWN),
        call("write", path="notes.md", content=f"Secrets show as {HIDDEN}.\n"),
        resume=True,
    )
    assert "that you were not shown" in moved.message.text
    assert not (rig.project / "moved.py").exists()
    assert prose.outcome == "ok"


async def test_the_marker_is_ordinary_text_in_a_file_without_secrets(rig):
    rig.put({"conf.py": CONF, "a.md": f"It shows {HIDDEN}.\n"})
    await rig.play(READ, edit(f"shows {HIDDEN}.", f"prints {HIDDEN} or {HIDDEN}.", "a.md"))
    assert rig.text("a.md") == f"It prints {HIDDEN} or {HIDDEN}.\n"
