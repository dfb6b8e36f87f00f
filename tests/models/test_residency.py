"""Which loaded models Quire may unload to make room, and which it never does."""

import os

import pytest
from support.hosts import KINDS, Host, router

from quire.core.errors import ModelError

MANAGE = {"residency": "manage"}


async def start(rig, host, target, **settings):
    lab = {"id": "lab", "runtime": "llamacpp", "url": host.address, "defaultModel": "c"}
    twin = lab | {"id": "twin", "url": f"http://{host.address}/v1", "defaultModel": "a"}
    rig.configure(targets=[lab | target, twin], orchestrator={"target": "lab"}, **settings)
    async with rig.open():
        pass


@pytest.mark.parametrize(("runtime", "kind"), KINDS)
async def test_manage_makes_room_on_each_server(rig, runtime, kind):
    loaded = ["a"]
    await start(rig, Host(rig, kind(loaded)), MANAGE | {"runtime": runtime, "maxLoaded": 1})
    assert loaded == []
    assert "Unloaded `a`" in rig.notices


@pytest.mark.parametrize(
    ("target", "variable", "left"),
    [
        ({}, "", "ab"),
        ({"lifecycle": "clio-managed"}, "", "b"),
        ({"lifecycle": "quire-managed", "residency": "observe"}, "", "ab"),
        ({}, "manage", "b"),
        ({"residency": "observe"}, "manage", "ab"),
        (MANAGE, "off", "ab"),
        (MANAGE, "Observe", "ab"),
        (MANAGE | {"defaultModel": "b"}, "", "ab"),
        (MANAGE | {"defaultModel": "misspelt"}, "", "ab"),
        (MANAGE | {"pinned": ["a"]}, "", "a"),
    ],
)
async def test_no_more_is_unloaded_than_is_needed_and_allowed(rig, target, variable, left):
    os.environ["QUIRE_RESIDENCY"] = variable
    loaded = ["a", "b"]
    await start(rig, Host(rig, router(loaded)), target)
    assert loaded == list(left)


@pytest.mark.parametrize(
    ("tag", "settings", "why"),
    [
        ("pinned:true", {}, "pinned by the server"),
        ("role:scout", {}, "pinned by the server"),
        ("", {"background": {"target": "lab", "model": "a"}}, "named by background"),
        ("", {"workers": {"default": {"target": "twin"}}}, "named by workers.default"),
        ("", {"workers": {"profiles": {"x": {"model": "a"}}}}, "named by workers.profiles.x"),
    ],
)
async def test_a_model_that_would_displace_a_kept_one_is_declined(rig, tag, settings, why):
    host = Host(rig, router(["a", "b"], most=1, tags={"a": [tag]}))
    with pytest.raises(ModelError, match=f"^will-not-fit.*`a` is {why}"):
        await start(rig, host, MANAGE, **settings)
    assert host.posts == []
