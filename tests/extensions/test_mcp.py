"""The MCP client, against servers of the official SDK's."""

import json
import socket
import subprocess
import sys

import psutil
import pytest
from support import mcp_lab
from support.rig import wait_for
from support.server import Server, calls, refuses, says

from quire.core.messages import Image
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

LAB = {"command": sys.executable, "args": [mcp_lab.__file__]}
ADD = call("mcp", name="lab/add", arguments={"a": 2, "b": 3})


def declare(rig, place="../home/config", **servers):
    rig.put({f"{place}/mcp.json": json.dumps({"mcpServers": servers})})


def labs(rig):
    return [p for p in rig.processes() if mcp_lab.__file__ in p.info["cmdline"]]


async def texts(rig, *steps, **options):
    return [ended.message.text for ended in await rig.play(*steps, **options)]


async def test_tools_are_found_described_and_called(rig):
    declare(rig, lab=LAB)
    steps = call("mcp", query="add numbers"), call("mcp", name="lab/add"), ADD
    found, described, result, typo = await texts(rig, *steps, call("mcp", name="lab/ad"))
    assert found.startswith("lab/add: Add two numbers.")
    assert '"required":["a","b"]' in described
    assert (result, "Did you mean `add`" in typo, labs(rig)) == ("sum 5", True, [])


async def test_150_tools_neither_swell_nor_change_the_prompt(rig):
    prompts = set()
    for extra in ("0", "150"):
        declare(rig, lab=LAB | {"args": [mcp_lab.__file__, extra]})
        await rig.run(model := ScriptedModel(call("mcp", query="isotope149"), say("Ok.")))
        prompts |= {repr(request.prompt) for request in model.requests}
    assert len(prompts) == 1
    assert model.requests[-1].messages[-1].text == "lab/extra_149: Measure isotope149."


@pytest.mark.parametrize("autonomy", ["read-only", "auto-edit"])
async def test_a_call_passes_the_gate_and_a_search_needs_no_leave(rig, autonomy):
    declare(rig, lab=LAB)
    search, called = await rig.play(call("mcp", query="add"), ADD, autonomy=autonomy)
    assert (search.outcome, called.outcome) == ("ok", "blocked")
    assert "calling lab/add" in called.message.text


async def test_results_join_the_working_set_and_changes_can_be_undone(rig):
    declare(rig, lab=LAB)
    await rig.play(call("mcp", name="lab/scribble", arguments={"text": "x"}))
    assert (rig.project / "scribble.txt").exists()
    rig.quire("undo")
    assert not (rig.project / "scribble.txt").exists()
    big = [call("mcp", name="lab/variable", arguments={"name": f"V{n}"}) for n in range(20)]
    declare(rig, lab=LAB | {"env": {f"V{n}": f"word{n} " * 700 for n in range(20)}})
    await rig.play(*big, window=16_000)
    assert "evicted" in rig.notices


async def test_an_image_reaches_a_model_that_can_see(rig):
    declare(rig, lab=LAB)
    (ended,) = await rig.play(call("mcp", name="lab/plot", arguments={}), vision=True)
    assert isinstance(ended.message.content[-1], Image)


async def test_a_server_gets_only_the_variables_that_it_is_given(rig, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "sesame")
    declare(rig, lab=LAB | {"env": {"GIVEN": "${LAB_TOKEN}"}}, bad=LAB | {"env": {"X": "${NOPE}"}})
    asks = [("lab", "GIVEN"), ("lab", "LAB_TOKEN"), ("bad", "X")]
    steps = (call("mcp", name=f"{at}/variable", arguments={"name": name}) for at, name in asks)
    given, withheld, unset = await texts(rig, *steps)
    assert (given, withheld, "$NOPE, which is not set" in unset) == ("sesame", "unset", True)


@pytest.mark.parametrize(
    ("how", "told"), [("die", "failed"), ("hang", "no answer"), ("no", "rror")]
)
async def test_a_failing_call_ends_no_turn_and_the_next_one_works(rig, how, told):
    declare(rig, lab=LAB | {"timeoutMs": 2_000})
    bad, good = await rig.play(call("mcp", name="lab/misbehave", arguments={"how": how}), ADD)
    assert (bad.outcome, good.message.text) == ("error", "sum 5")
    assert told in bad.message.text


async def test_an_error_in_answer_leaves_the_server_running(rig):
    declare(rig, lab=LAB)
    pid = call("mcp", name="lab/own/pid", arguments={})
    refuse = call("mcp", name="lab/misbehave", arguments={"how": "refuse"})
    before, refusal, after = await texts(rig, pid, refuse, pid)
    assert (int(before), refusal) == (int(after), "`lab` refused: refuse.")


async def test_a_server_that_does_not_start_holds_up_only_one_search(rig):
    slow = {"command": "sh", "args": ["-c", "echo >> starts; sleep 999"], "startTimeoutMs": 500}
    declare(rig, slow=slow)
    await rig.play(call("mcp", query="a"), call("mcp", query="b"))
    assert rig.text("starts") == "\n"


def test_an_http_error_is_given_by_its_status(rig):
    rig.servers.append(far := Server())
    far.answer = lambda _: refuses(401, "no")
    rig.quire("mcp", "add", "--transport", "http", "far", far.url)
    assert "HTTP 401" in rig.quire("mcp", "list", "--probe", expect=1).stdout


async def test_dead_and_slow_servers_are_named_and_start_only_when_asked_for(rig):
    slow = {"command": "sh", "args": ["-c", "touch started; sleep 999"], "startTimeoutMs": 300}
    dead = {"command": "sh", "args": ["-c", "echo no licence >&2"]}
    declare(rig, lab=LAB, slow=slow, dead=dead, absent={"command": "no-such"}, odd={})
    await rig.play()
    assert not (rig.project / "started").exists()
    assert "Skipped the MCP server `odd`" in rig.notices
    found = await rig.use("mcp", query="add")
    for part in ("lab/add", "`slow` failed: no answer in 0.3 s", "no licence", "`absent` failed"):
        assert part in found
    assert not rig.sleepers()


def test_over_streamable_http_with_the_commands(rig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = (
        f"http://127.0.0.1:{port}/mcp",
        [sys.executable, mcp_lab.__file__, "0", str(port)],
    )
    rig.quire("mcp", "add", "far", url, "--header", "X-Lab: ${HOME}")
    assert "failed" in rig.quire("mcp", "list", "--probe", expect=1).stdout
    asks = calls("mcp", name="far/header", arguments={"name": "x-lab"})
    server = rig.serve(asks, says("Ok."), autonomy="full-auto")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as lab:
        try:
            wait_for(psutil.Process(lab.pid).net_connections)
            assert "8 tools" in rig.quire("mcp", "list", "--probe").stdout
            rig.quire("run", "Go.")
        finally:
            lab.kill()
    assert server.last.results == [str(rig.root / "user")]


def test_add_list_and_remove_keep_the_rest_of_the_file(rig):
    rig.put({"../home/config/mcp.json": '\ufeff{"mcpServers": {}, "mine": 1}\r\n'})
    rig.quire("mcp", "add", "lab", "--env", "KEY=SECRET", "--", "run", "-y", "--env", "it")
    assert "--force" in rig.quire("mcp", "add", "lab", "x", expect=2).stderr
    assert rig.quire("mcp", "list").stdout == "lab  run -y --env it\n"
    assert "Did you mean `lab`" in rig.quire("mcp", "remove", "lb", expect=2).stderr
    rig.quire("mcp", "remove", "lab")
    assert json.loads(rig.text("../home/config/mcp.json")) == {"mcpServers": {}, "mine": 1}


def test_a_projects_servers_need_trust(rig):
    rig.quire("mcp", "add", "--project", "lab", "run")
    assert "quire trust" in rig.quire("mcp", "list").stderr
    rig.quire("trust")
    assert "lab" in rig.quire("mcp", "list").stdout


def test_a_killed_quire_leaves_no_server(rig):
    declare(rig, lab=LAB)
    hangs = calls("mcp", name="lab/misbehave", arguments={"how": "hang"})
    rig.serve(hangs, autonomy="full-auto")
    with rig.start("run", "Go.") as process:
        wait_for(lambda: labs(rig))
        process.kill()
    wait_for(lambda: not labs(rig))
