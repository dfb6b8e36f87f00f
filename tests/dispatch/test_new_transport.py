"""A new transport is one file: the example, dropped into a copy of the package."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.server import calls
from support.workers import report, serve_dispatcher, worker_receipts

import quire

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[2] / "examples/extending/transport.py"
BOX = {"id": "box", "transport": "prefix", "options": {"command": ["env", "BEHIND=prefix"]}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(Path(quire.__file__).parent, folder / "quire")
    shutil.copy(EXAMPLE, folder / "quire/dispatch/transports/prefix.py")
    return folder


@pytest.fixture(autouse=True)
def _use_the_copy(rig, site):
    os.environ["PYTHONPATH"] = str(site)


def serve(rig, node, main=(), scripts=()):
    server = serve_dispatcher(rig, main, scripts, fleet={"nodes": [node]})
    server.pages["/v1/models"] = {"data": [{"id": "m"}]}
    return server


def node_finding(rig, expect=0):
    findings = json.loads(rig.quire("doctor", "--json", expect=expect).stdout)["findings"]
    (finding,) = (each for each in findings if each["subject"] == "node")
    return finding["text"]


def test_doctor_checks_the_node_and_a_worker_and_a_check_run_on_it(rig):
    rig.commit({"Makefile": "test:\n\techo $$BEHIND > checked\n"})
    work = [calls("bash", command="echo $BEHIND > worked"), report("worked")]
    server = serve(rig, BOX, [calls("verify", check="test", node="box")], {"WORK": work})
    assert node_finding(rig).startswith(f"box: {os.uname().nodename}, ")

    rig.quire("run", "--agent", "coder", "--node", "box", "WORK")
    (receipt,) = worker_receipts(rig)
    assert rig.text("worked") == "prefix\n"
    assert receipt["worker"]["commission"]["node"] == {"id": "box", "kind": "prefix", "host": None}

    rig.quire("run", "Go.")
    assert server.last.results[0].startswith("test passed on box")
    assert rig.text("checked") == "prefix\n"
    (node,) = json.loads(rig.quire("fleet", "status", "--json").stdout)["nodes"]
    assert (node["kind"], node["state"]) == ("prefix", "online")
    assert node["lastSeenAt"] >= receipt["endedAt"]


def test_other_options_need_another_check(rig):
    serve(rig, BOX)
    node_finding(rig)
    serve(rig, BOX | {"options": {"command": ["no-such-prefix"]}})
    assert (
        "unchecked" in rig.quire("run", "--agent", "coder", "--node", "box", "X", expect=2).stderr
    )
    assert "no-such-prefix" in node_finding(rig)


@pytest.mark.parametrize(
    ("node", "said"),
    [
        (BOX | {"transport": "prefx"}, "There is no transport `prefx`."),
        (BOX | {"options": {"comand": ["nice"]}}, "`comand` is unknown. Did you mean `command`?"),
        (BOX | {"options": {}}, "missing required field `command`"),
        (BOX | {"transport": "local"}, "`command` is unknown"),
        ({"id": "box", "transport": "ssh"}, "needs a `host`"),
    ],
)
def test_a_node_that_is_declared_wrongly_is_an_error_and_work_stays_here(rig, node, said):
    serve(rig, node, scripts={"X": [report()]})
    assert said in node_finding(rig, expect=1)
    rig.quire("run", "--agent", "coder", "X")
    assert worker_receipts(rig)[0]["worker"]["commission"]["node"]["id"] == "local"


def test_a_pin_to_an_unknown_transport_lists_the_known_ones(rig):
    serve(rig, BOX | {"transport": "pbs"})
    said = rig.quire("run", "--agent", "coder", "--node", "box", "X", expect=2).stderr
    choices = said.partition("There is no transport `pbs`. Choose one of: ")[2]
    assert all(name in choices for name in ("local", "prefix", "slurm", "ssh"))
