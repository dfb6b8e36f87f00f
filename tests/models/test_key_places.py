"""A stored key stays with the address that it was given for."""

import json

import pytest
from support.server import says

from quire.settings.credentials import load_keys
from quire.settings.paths import Paths

pytestmark = pytest.mark.system

ELSEWHERE = "http://127.0.0.1:9"


@pytest.fixture
def stored(rig):
    rig.configure(
        targets=[
            {"id": "anthropic", "runtime": "anthropic"},
            {"id": "gw", "runtime": "vllm", "url": ELSEWHERE},
            {"id": "user", "runtime": "vllm", "url": ELSEWHERE, "auth": {"apiKeyRef": "gw"}},
        ]
    )
    rig.quire("auth", "login", "anthropic", "--api-key", "cloud-key")
    rig.quire("auth", "login", "gw", "--api-key", "gateway-key")
    return lambda: dict(load_keys(Paths.from_environment()))


def test_a_proxy_does_not_take_the_key_of_the_cloud_it_is_named_after(rig, stored):
    rig.configure(targets=[{"id": "anthropic", "runtime": "anthropic", "url": ELSEWHERE}])
    for command in (["configure", "--id"], ["auth", "login"]):
        told = rig.quire(*command, "anthropic", "--api-key", "proxy-key", expect=2).stderr
        assert "another id" in told
    rig.quire("targets", "rename", "anthropic", "proxy")
    rig.quire("auth", "status", "proxy", expect=1)
    assert stored() == {"anthropic": "cloud-key", "gw": "gateway-key"}


def test_renaming_and_removing_leave_the_keys_of_clouds_alone(rig, stored):
    assert "another name" in rig.quire("targets", "rename", "gw", "openai", expect=2).stderr
    rig.quire("targets", "remove", "anthropic")
    rig.quire("targets", "rename", "gw", "lab")
    assert stored() == {"anthropic": "cloud-key", "lab": "gateway-key"}
    assert "stored as `lab`" in rig.quire("auth", "status", "user").stdout


def test_configure_stores_a_key_where_the_target_looks_for_it(rig, stored):
    rig.quire("configure", "--id", "user", "--api-key", "newer-key")
    assert stored() == {"anthropic": "cloud-key", "gw": "newer-key"}


@pytest.mark.parametrize(
    "flags",
    [["--api-key-env", "gsk_Ab12Cd34"], ["--api-key", "gsk_Ab12é"], ["--agent-profile", "a b"]],
)
def test_a_slip_in_the_flags_saves_and_shows_nothing(rig, flags):
    told = rig.quire("configure", "--runtime", "vllm", "--url", ELSEWHERE, *flags, expect=2)
    assert "gsk_" not in told.stderr
    assert not any(rig.settings_file.parent.iterdir())


def test_a_cloud_address_without_its_version_still_gets_its_key(rig, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    rig.configure(targets=[{"id": "o", "runtime": "openai", "url": "https://api.openai.com/"}])
    assert "$OPENAI_API_KEY" in rig.quire("auth", "status", "o").stdout


def test_a_key_for_one_command_goes_to_one_target(rig, stored):
    assert "--target" in rig.quire("--api-key", "once", "targets", "--probe", expect=2).stderr
    shown = rig.quire("--api-key", "once", "targets", "--target", "gw", "--json").stdout
    assert json.loads(shown)["targets"][0]["key"] == "--api-key"


async def test_a_key_for_one_session_returns_with_its_target_and_goes_to_no_other(rig):
    other, lab = rig.serve(says("b")), rig.serve(says("a"))
    common = {"runtime": "openai-compat", "defaultModel": "m"}
    rig.configure(
        targets=[common | {"id": "a", "url": lab.url}, common | {"id": "b", "url": other.url}]
    )
    async with rig.open(target="a", api_key="only-for-a") as session:
        for name in "ba":
            await session.configure({"orchestrator.target": name})
            await session.run("Go.")
    assert "Authorization" not in other.last.headers
    assert lab.last.headers["Authorization"] == "Bearer only-for-a"
