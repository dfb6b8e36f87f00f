"""A new server API needs one module and one row: the example that the manual quotes."""

import shutil
import sys

import pytest
from support.folders import TESTS
from support.hosts import Host, listing

from quire.models import servers
from quire.models.runtimes import RUNTIMES, Runtime
from quire.models.server_api import ServerApi, load_api
from quire.settings.paths import Paths

EXAMPLE = TESTS.parent / "examples/extending/server_api.py"


@pytest.fixture
def acme(rig, tmp_path, monkeypatch):
    """Add the example's module and its row, and start a server on which `chat` is loaded."""
    folder = tmp_path / "servers"
    folder.mkdir()
    shutil.copy(EXAMPLE, folder / "acme.py")
    monkeypatch.setattr(servers, "__path__", [*servers.__path__, str(folder)])
    row = Runtime("acme", "Acme", "127.0.0.1:7700", server="acme")
    monkeypatch.setitem(RUNTIMES.by_id, row.id, row)
    engines = {
        "coder": {"name": "coder", "context": 24_000, "running": False},
        "chat": {"name": "chat", "context": 9_000, "running": True},
    }

    def stop(body):
        engines[body["name"]]["running"] = False
        return {}

    pages = {
        "GET /v1/models": listing({"id": "coder"}, {"id": "chat"}),
        "GET /acme/engines": lambda _: {"engines": list(engines.values())},
        "POST /acme/stop": stop,
    }
    yield Host(rig, pages)
    sys.modules.pop("quire.models.servers.acme", None)
    vars(servers).pop("acme", None)


async def test_a_session_uses_the_window_that_the_module_reports(rig, acme):
    # The target names no model, so the start waits for the server's list of one.
    acme.pages["GET /acme/engines"] = {"engines": [{"name": "coder", "context": 24_000}]}
    rig.configure(targets=[{"id": "lab", "runtime": "acme", "url": acme.address}])
    async with rig.open() as session:
        model = session.model
    assert (model.name, model.window, model.window_origin) == ("coder", 24_000, "discovered")


async def test_a_managed_target_unloads_through_the_module(rig, acme):
    target = {"id": "lab", "runtime": "acme", "url": acme.address, "defaultModel": "coder"}
    rig.configure(targets=[target | {"residency": "manage", "maxLoaded": 1}])
    async with rig.open():
        assert "POST /acme/stop" in acme.asked


async def test_discovery_recognises_the_server(acme):
    paths = Paths.from_environment()
    ((target, served),) = await servers.discover(paths, addresses=[acme.address], seconds=60)
    assert (target.runtime, [model.window for model in served]) == ("acme", [24_000, 9_000])


def test_every_row_names_a_module_with_an_api():
    assert all(isinstance(load_api(row), ServerApi) for row in RUNTIMES.values() if row.server)
