"""`quire acp`, as an editor that uses the official SDK sees it."""

import asyncio
import base64
import json
import subprocess
import sys

import pytest
from acp import RequestError, schema
from support import mcp_lab
from support.editor import editing, until
from support.rig import CAUTIOUS, PATIENCE, PNG, wait_for
from support.server import calls, delta, refuses, says, stream

pytestmark = pytest.mark.system

EDIT = {"path": "a.c", "edits": [{"oldText": "two", "newText": "2"}]}


async def test_a_turn_streams_thought_calls_a_diff_and_a_plan(rig):
    rig.put({"a.c": "one\ntwo\n"})
    rig.serve(
        calls("tasks", action="plan", tasks=["Mend"]),
        calls("edit", **EDIT),
        calls("tasks", action="done", id="t1", note="seen"),
        stream(delta(reasoning="Hm."), delta(content="Do"), delta(content="ne.")),
        target={"capabilities": {"contextWindow": 50_000}},
    )
    async with editing(rig) as editor:
        assert editor.about.agent_capabilities.load_session
        await editor.new()
        assert await editor.say("Go.") == "end_turn"
    assert (editor.text("agent_thought_chunk"), editor.text()[:5]) == ("Hm.", "Done.")
    assert "Not verified: 1 file changed" in editor.text()
    started, ended = editor.got("tool_call")[1], editor.got("tool_call_update")[1]
    assert (started.kind, started.locations[0].path) == ("edit", str(rig.project / "a.c"))
    assert (ended.tool_call_id, ended.status) == (started.tool_call_id, "completed")
    assert (ended.content[0].old_text, ended.content[0].new_text) == ("one\ntwo\n", "one\n2\n")
    assert [plan.entries[0].status for plan in editor.got("plan")] == ["pending", "completed"]
    assert (editor.process.returncode, len(rig.receipts)) == (0, 1)


async def test_modes_are_autonomy_and_the_editor_is_asked(rig):
    rig.put({"a.c": "one\ntwo\n"})
    touch = [calls("bash", command=f"touch {name}") for name in "xyz"]
    server = rig.serve(calls("edit", **EDIT), *touch[:2], says("Ok."), touch[2], says("No."))
    async with editing(rig, answers=["reject-once", "allow-session", "allow-session"]) as editor:
        modes = (await editor.new()).modes
        assert (modes.current_mode_id, len(modes.available_modes)) == ("auto-edit", 4)
        await editor.agent.set_session_mode(session_id=editor.session, mode_id="suggest")
        await editor.say("Go.")
        await editor.agent.set_session_mode(session_id=editor.session, mode_id="read-only")
        await editor.say("Again.")
        with pytest.raises(RequestError, match="Did you mean `suggest`"):
            await editor.agent.set_session_mode(session_id=editor.session, mode_id="sugest")
    call, options = editor.asked[0]
    assert call.tool_call_id == editor.got("tool_call")[0].tool_call_id
    assert call.content[0].new_text == "one\n2\n"
    assert [option.kind for option in options] == ["allow_once", "allow_always", "reject_once"]
    assert "The user refused" in server.requests[1].results[0]
    assert sorted(path.name for path in rig.project.iterdir()) == ["a.c", "x", "y"]
    assert rig.text("a.c") == "one\ntwo\n"


async def test_a_mode_that_is_set_in_a_turn_holds_at_once_and_afterwards(rig):
    wait = calls("bash", command="touch begun; until [ -e go ]; do sleep 0.02; done")
    write = calls("write", path="f", content="x")
    rig.serve(wait, write, says("Ok."), write, says("Ok."), autonomy="full-auto")
    async with editing(rig) as editor:
        await editor.new()
        turn = asyncio.create_task(editor.say("Go."))
        await until((rig.project / "begun").exists)
        await editor.agent.set_session_mode(session_id=editor.session, mode_id="read-only")
        rig.put({"go": ""})
        await turn
        await editor.say("Again.")
    assert not (rig.project / "f").exists()


async def test_an_unanswered_request_is_refused_in_time(rig):
    server = rig.serve(calls("bash", command="touch x"), says("Ok."), sandbox=CAUTIOUS)
    async with editing(rig, "--permission-timeout", "50") as editor:
        await editor.new()
        assert await editor.say("Go.") == "end_turn"
    assert "Nobody answered" in server.last.results[0]


@pytest.mark.parametrize("autonomy", ["full-auto", "suggest"])
async def test_a_cancel_ends_a_command_or_a_question_and_the_session_goes_on(rig, autonomy):
    rig.serve(calls("bash", command="sleep 999"), says("Back."), autonomy=autonomy)
    async with editing(rig) as editor:
        await editor.new()
        turn = asyncio.create_task(editor.say("Go."))
        await until(lambda: rig.sleepers() or editor.asked)
        with pytest.raises(RequestError, match="A prompt is running"):
            await editor.say("Too.")
        await editor.agent.cancel(session_id=editor.session)
        assert (await turn, rig.sleepers()) == ("cancelled", [])
        assert editor.got("tool_call_update")[-1].status == "failed"
        assert await editor.say("More.") == "end_turn"


async def test_images_buffers_and_links_reach_the_model(rig):
    server = rig.serve(says("Ok."), target={"capabilities": {"vision": True}})
    buffer = schema.TextResourceContents(uri=(rig.project / "a b.c").as_uri(), text="UNSAVED")
    async with editing(rig) as editor:
        await editor.new()
        await editor.say(
            "Compare",
            schema.EmbeddedResourceContentBlock(resource=buffer),
            " with ",
            schema.ResourceContentBlock(name="b", uri=(rig.project / "b.c").as_uri()),
            schema.ImageContentBlock(data=base64.b64encode(PNG).decode(), mime_type="image/png"),
        )
    sent = json.dumps(server.last.messages[1])
    for part in ('a b.c\\">\\nUNSAVED', "Compare a b.c with b.c", "data:image/png"):
        assert part in sent


async def test_a_session_is_listed_and_loaded_after_a_crash(rig):
    script = says("First."), calls("bash", command="sleep 999"), says("Back.")
    server = rig.serve(*script, autonomy="full-auto")
    async with editing(rig) as first:
        await first.new()
        await first.say("One.")
        turn = asyncio.create_task(first.say("Two."))
        await until(rig.sleepers)
        first.process.kill()
        await asyncio.gather(turn, return_exceptions=True)
    async with editing(rig) as editor:
        (listed,) = (await editor.agent.list_sessions(cwd=str(rig.project))).sessions
        assert (listed.session_id, listed.title) == (first.session, "One.")
        assert not (await editor.agent.list_sessions(cwd=str(rig.root))).sessions
        editor.session = first.session
        await editor.agent.load_session(cwd=listed.cwd, session_id=first.session, mcp_servers=[])
        assert (editor.text("user_message_chunk"), editor.text()) == ("One.Two.", "First.")
        assert await editor.say("On.") == "end_turn"
    assert "interrupted" in server.last.results[0]
    assert editor.got("tool_call")[0].tool_call_id == editor.got("tool_call_update")[0].tool_call_id
    wait_for(lambda: not rig.sleepers())


async def test_the_editors_mcp_servers_are_used(rig):
    asks = calls("mcp", name="lab/variable", arguments={"name": "GIVEN"})
    server = rig.serve(asks, says("Ok."), autonomy="full-auto")
    env = [schema.EnvVariable(name="GIVEN", value="by ${the} editor")]
    lab = schema.McpServerStdio(
        name="lab", command=sys.executable, args=[mcp_lab.__file__], env=env
    )
    async with editing(rig) as editor:
        await editor.new([lab])
        await editor.say("Go.")
    assert server.last.results == ["by ${the} editor"]


async def test_commands_and_templates_are_offered_and_run(rig):
    rig.put({"../home/config/prompts/audit.md": "Audit $1."})
    server = rig.serve(calls("write", path="f", content="x"), says("Ok."), says("Ok."))
    async with editing(rig) as editor:
        await editor.new()
        await editor.say("/audit mesh")
        await editor.say("/diff")
        await editor.say("/undo")
        with pytest.raises(RequestError, match="only in the terminal"):
            await editor.say("/new")
    offered = {c.name for c in editor.got("available_commands_update")[0].available_commands}
    assert ({"audit", "undo"} <= offered, "quit" in offered) == (True, False)
    assert server.requests[0].messages[1]["content"].endswith("Audit mesh.")
    assert "```diff" in editor.text()
    assert not (rig.project / "f").exists()


async def test_a_question_with_options_is_put_to_the_editor(rig):
    question = {"question": "Which?", "options": [{"label": "LU"}, {"label": "QR"}]}
    server = rig.serve(calls("ask_user", questions=[question]), says("Ok."))
    async with editing(rig, answers=["1"]) as editor:
        await editor.new()
        await editor.say("Go.")
    assert "QR" in server.last.results[0]


async def test_failures_come_as_errors_that_say_why(rig):
    rig.serve(refuses(401, "bad key"))
    async with editing(rig) as editor:
        for cwd, why in (("project", "absolute"), ("/no/such", "not a folder")):
            with pytest.raises(RequestError, match=why):
                await editor.agent.new_session(cwd=cwd, mcp_servers=[])
        with pytest.raises(RequestError, match="no session `zz`"):
            await editor.agent.load_session(cwd=str(rig.project), session_id="zz", mcp_servers=[])
        await editor.new()
        with pytest.raises(RequestError, match="401"):
            await editor.say("Go.")
        with pytest.raises(RequestError, match="empty"):
            await editor.say(" ")


def test_closing_the_input_in_a_turn_leaves_nothing_running_and_a_receipt(rig):
    rig.serve(calls("bash", command="sleep 999"), autonomy="full-auto")

    def ask(method, **params):
        frame = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        print("junk", json.dumps(frame), sep="\n", file=agent.stdin, flush=True)

    with rig.start("acp", stdin=subprocess.PIPE) as agent:
        ask("session/new", cwd=str(rig.project), mcpServers=[])
        session = next(f for f in map(json.loads, agent.stdout) if "result" in f)["result"]
        ask("session/prompt", **session, prompt=[{"type": "text", "text": "Go."}])
        wait_for(rig.sleepers)
        assert "Traceback" not in agent.communicate(timeout=PATIENCE)[1]
    assert (agent.returncode, rig.sleepers(), len(rig.receipts)) == (0, [], 1)
    assert "An editor starts this" in rig.quire("acp", expect=2).stderr
