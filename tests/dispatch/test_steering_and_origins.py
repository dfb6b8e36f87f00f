"""What the model is told of workers, the modes of `dispatch`, and how runs are shown."""

import json
import os
from datetime import UTC, datetime

import pytest
from support.server import calls, refuses, says
from support.tmux import Tmux
from support.workers import serve_dispatcher, worker_receipts

from quire import events
from quire.dispatch.lazy import LazyDispatcher
from quire.dispatch.nodes import Preflight, store_preflight
from quire.dispatch.reports import run_heading
from quire.dispatch.request import WorkerTask
from quire.handbook.drafting import run_workers
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Node
from quire.testing import ScriptedModel, say

pytestmark = pytest.mark.system

PLAIN = {".quire/agents/tutor.md": "---\ndescription: Explains.\n---\nYou explain.\n"}
FINDINGS = {"findings": [{"claim": "It is x.", "path": "a", "line": 1}], "needsSplit": False}
SURVEY = [calls("read", path="a"), says(json.dumps(FINDINGS | {"proposedSubtasks": []}))]


async def test_the_prompt_names_the_scout_only_beside_dispatch_and_explains_shared_notes(rig):
    server = rig.serve(says("Ok."))
    await rig.run()
    await rig.run(alone := ScriptedModel(say("Ok."), window=100_000))
    assert "broad exploration, dispatch a scout" in server.last.messages[0]["content"]
    assert "scout" not in alone.requests[0].prompt.system.replace(str(rig.project), "")
    assert "[worker result] note is the user's steering" in alone.requests[0].prompt.system


@pytest.mark.parametrize(
    ("agent", "script", "notices"),
    [("scout", SURVEY, 0), ("scout", [refuses(400, "No.")], 1), ("tutor", [says("So.")], 1)],
)
async def test_only_a_scout_that_succeeds_cancels_the_advice(rig, agent, script, notices):
    rig.put(dict.fromkeys("abcdefghi", "x") | PLAIN)
    reads = [calls("read", path=name) for name in "abcdefghi"]
    main = [calls("dispatch", task="LOOK", agent=agent), *reads]
    server = serve_dispatcher(rig, main, {"LOOK": script}, workers={"maxRetries": 0})
    await rig.run()
    assert sum("wide survey" in text for text in server.last.results) == notices


async def test_the_modes_singular_and_auto(rig):
    rig.put(PLAIN)
    main = [
        calls("dispatch", agent="tutor", mode="singular", tasks=["SAY a", "SAY b"]),
        calls("dispatch", agent="tutor", mode="singular", task="SAY a"),
        calls("dispatch", agent="tutor", mode="auto", tasks=["SAY a", "SAY b"]),
    ]
    server = serve_dispatcher(rig, main, {"SAY": [says("So.")]})
    await rig.run()
    refused, one, two = server.last.results
    assert "singular takes one task" in refused
    assert one.startswith("dispatch (single) total=1 failed=0")
    assert two.startswith("dispatch (parallel) total=2 failed=0")


async def test_a_run_that_quire_starts_has_its_own_mark_and_the_list_of_runs_is_capped(rig):
    rig.put(PLAIN)
    serve_dispatcher(rig, (), {"SAY": [says("So.")]})
    async with rig.open() as session:
        dispatcher = session.services.plugin(LazyDispatcher)()
        await run_workers(dispatcher, [WorkerTask("SAY a", "tutor")])
        await dispatcher.start_for_user(WorkerTask("SAY b", "tutor")).task
    ended = [each.run for each in rig.seen(events.WorkerChanged) if each.run.settlement]
    assert list(dict.fromkeys(run_heading(run)[0] for run in ended)) == ["·", "◇"]
    assert [r["worker"]["commission"]["isInternal"] for r in worker_receipts(rig)] == [True, False]

    os.environ["QUIRE_MAX_DISPATCH_RUNS"] = "1"
    listed = rig.quire("receipt", "list", "--json")
    assert [run["task"] for run in json.loads(listed.stdout)["runs"]] == ["SAY b"]
    assert "--limit 2" in listed.stderr
    assert "last 1 run" in rig.quire("fleet", "status").stdout
    rig.quire("receipt", "verify", ended[0].id)


def test_slash_fleet_shows_profiles_and_pins_one(rig):
    workers = {"profiles": {"fast": {"target": "lab"}}, "agentBindings": {"scout": "fast"}}
    nodes = [{"id": "gpu", "slurm": {}}, {"id": "box", "host": "box.invalid"}]
    rig.serve(workers=workers, fleet={"nodes": nodes})
    paths = Paths.from_environment()
    paths.state.mkdir(parents=True, exist_ok=True)
    checked = Preflight(datetime(2026, 3, 4, 12, tzinfo=UTC), passed=True, text="")
    store_preflight(paths, rig.project, Node("box", "box.invalid"), checked)
    terminal = Tmux(rig, columns=120)
    terminal.send("/fleet")
    for text in ("never seen", "last seen 2026-03-04", "lab · any node", "agent scout"):
        terminal.expect(text)
    for words, told, pin in (("FAST gpu", "pinned to gpu", "gpu"), ("fast any", "no pin", None)):
        terminal.send(f"/fleet pin {words}")
        terminal.expect(told)
        assert load_configuration(paths, rig.project).settings.workers.profiles["fast"].node == pin
    terminal.send("/fleet pin fast gpv")
    terminal.expect("There is no node `gpv`")
    terminal.send("/fleet pin fast")
    terminal.expect("Which node?")
    terminal.send("box")
    terminal.expect("pinned to box")
