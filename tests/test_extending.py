"""The examples of docs/extending.md, each dropped into a copy of Quire as its one new file.

The server API and the transport are tried in `models` and `dispatch`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.folders import ROOT
from support.programs import need
from support.rig import json_lines
from support.server import call_delta, calls, says, stream
from support.tmux import Tmux
from support.workers import asked_by_workers, serve_dispatcher, settlements, tools_of

import quire

pytestmark = pytest.mark.system

EXAMPLES = ROOT / "examples/extending"
LOG = {"run.log": "residual = 1e-3\nresidual = 2.5e-2\n"}
RECIPE = "---\ndescription: Reads logs.\ntools: [read, worst_residual]\n{}---\nRead logs.\n"


@pytest.fixture
def site(rig):
    """A folder from which the command imports before it looks anywhere else."""
    os.environ["PYTHONPATH"] = str(folder := rig.root / "site")
    folder.mkdir()
    return folder


def drop_in(site, example, destination):
    shutil.copytree(Path(quire.__file__).parent, site / "quire")
    shutil.copy(EXAMPLES / example, site / "quire" / destination)


def install_as_package(site, source):
    (site / "labtools.py").write_text(source)
    (info := site / "labtools-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: labtools\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[quire.tools]\nresidual = labtools:worst_residual\n")


def reads(name):
    """A reply with no usage, so that Quire goes by its own count of tokens."""
    return stream(call_delta("read", json.dumps({"path": name}), index=0, id="c"))


def use_in_a_worker(rig):
    rig.put(LOG | {"../home/config/agents/logs.md": RECIPE.format("")})
    main = [calls("worst_residual", log="run.log"), calls("dispatch", task="LOGS", agent="logs")]
    script = [calls("worst_residual", log="run.log"), says("It is 0.025.")]
    server = serve_dispatcher(rig, main, {"LOGS": script})
    rig.quire("run", "Go.")
    return server


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_the_manual_quotes_each_example_whole(path):
    code = path.read_text().split('"""', 2)[2].strip()
    assert f"```python\n{code}\n```" in (ROOT / "docs/extending.md").read_text()


@pytest.mark.parametrize("is_packaged", [False, True], ids=["built-in", "packaged"])
def test_a_tool_reaches_the_model_and_a_worker(rig, site, is_packaged):
    if is_packaged:
        install_as_package(site, (EXAMPLES / "tool.py").read_text())
    else:
        drop_in(site, "tool.py", "tools/worst_residual.py")
    server = use_in_a_worker(rig)
    worker = asked_by_workers(server)[-1]
    assert (tools_of(worker), worker.results) == (["read", "worst_residual"], ["0.025"])
    assert server.last.results[0] == "0.025"
    assert settlements(rig)[0]["outcome"] == "succeeded"
    (recipe,) = (
        a for a in json.loads(rig.quire("agents", "--json").stdout)["agents"] if a["id"] == "logs"
    )
    assert recipe["capabilityClass"] == "read-only"


def test_a_tool_that_says_it_only_reads_cannot_write_in_a_worker(rig, site):
    source = (EXAMPLES / "tool.py").read_text().replace("Reads", "Writes")
    install_as_package(site, source)
    (result,) = asked_by_workers(use_in_a_worker(rig))[-1].results
    assert result.startswith("Denied")


def test_a_tool_with_no_capability_is_kept_from_a_lesser_class(rig, site):
    source = (EXAMPLES / "tool.py").read_text().replace(', capability="read-only"', "")
    install_as_package(site, source)
    rig.put({"../home/config/agents/logs.md": RECIPE.format("capabilityClass: read-only\n")})
    assert "read-only cannot have `worst_residual`" in rig.quire("agents").stderr


def test_a_policy_can_be_chosen_and_replayed(rig, site):
    drop_in(site, "policy.py", "context/policies/largest_first.py")
    sizes = {"a": 150, "b": 400, **dict.fromkeys("cdefghijklmnopqrstuvwxyz", 150)}
    rig.put({name: "x = compute(1234)\n" * lines for name, lines in sizes.items()})
    rig.serve(
        *(reads(name) for name in sizes),
        says("Done."),
        target={"capabilities": {"contextWindow": 16_000}},
        context={"workingSet": {"policy": "Largest-First"}},
    )
    rig.quire("run", "Go.")
    first = next(e for e in json_lines(rig.ledger.read_text()) if "policyId" in e)
    assert first["policyId"] == "largest-first"
    assert "path=b" in first["evicted"][0]["marker"]
    replayed = rig.quire("context", "replay", "--sessions", rig.ledger, "--budgets", "8k")
    assert "largest-first" in replayed.stdout


def test_an_unknown_policy_is_refused_with_the_choices(rig):
    rig.serve(context={"workingSet": {"policy": "newest"}})
    assert "adaptive-v1" in rig.quire("run", "Go.", expect=2).stderr


def test_a_slash_command_is_found(rig, site):
    drop_in(site, "slash_command.py", "chat/commands/where.py")
    rig.serve()
    terminal = Tmux(rig)
    terminal.send("/where")
    terminal.expect("Stored in")


@pytest.mark.parametrize(("autonomy", "said"), [("auto-edit", " 2 a"), ("suggest", "Denied")])
def test_a_tools_command_is_judged_and_confined_as_any_other(rig, site, autonomy, said):
    need("bwrap")
    drop_in(site, "command_tool.py", "tools/checksum.py")
    rig.put({"a": "x\n"})
    server = rig.serve(calls("checksum", path="a"), says("Ok."))
    rig.quire("run", "--autonomy", autonomy, "Go.")
    assert said in server.last.results[0]
    assert ("bubblewrap" in rig.ledger.read_text()) == (autonomy == "auto-edit")
