"""Asking servers about their models, and the window that a session then uses."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.hosts import KINDS, Host, lemonade, listing, ollama, router, swap
from support.rig import PATIENCE
from support.server import says

from quire.core.errors import ModelError
from quire.core.records import to_json
from quire.models.route import ModelChoice, choose_target
from quire.models.runtimes import RUNTIMES
from quire.models.servers import ServedModel, discover, last_survey, survey
from quire.models.servers.openai import parse_model
from quire.settings.paths import Paths
from quire.settings.schema import Pricing, Settings, Target

KEY = "sk-not-a-real-key"


def ask(host, runtime, key=None, **options):
    return survey(Target("lab", runtime, host.address), Paths.from_environment(), key, **options)


async def opened(rig, host, runtime, **target):
    rig.configure(targets=[{"id": "lab", "runtime": runtime, "url": host.address, **target}])
    async with rig.open() as session:
        return session.model


@pytest.mark.parametrize(("runtime", "kind"), KINDS)
async def test_each_server_says_what_is_loaded_and_is_known_on_any_port(rig, runtime, kind):
    host = Host(rig, kind(["a"]))
    served = await ask(host, runtime)
    told = [(model.name, model.loaded, model.window) for model in served]
    assert told == [("a", True, 16_384), ("b", False, None), ("c", False, None)]
    paths, other = Paths.from_environment(), Host(rig, {})
    ((target, found),) = await discover(paths, addresses=[other.address, host.address], seconds=60)
    assert (target.runtime, found, last_survey(target, paths)) == (runtime, served, served)


async def test_llama_swap_is_asked_nothing_that_could_load_a_model(rig):
    loaded = ["a"]
    host = Host(rig, swap(loaded))
    await ask(host, "llamacpp")
    assert host.asked == ["GET /v1/models", "GET /running"]
    loaded.clear()
    assert (await ask(host, "llamacpp"))[0].expected_window == 16_384


async def test_anthropic_gets_its_own_headers_and_no_key_is_kept(rig):
    can = {"image_input": {"supported": True}}
    row = {"id": "m", "max_input_tokens": 200_000, "max_tokens": 64_000, "capabilities": can}
    wants = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
    host = Host(rig, {"GET /v1/models?limit=1000": listing(row)}, wants)
    assert await ask(host, "anthropic", KEY) == [
        ServedModel("m", 200_000, vision=True, max_output=64_000)
    ]
    (file,) = rig.home.glob("cache/servers/*")
    assert KEY not in file.read_text()


@pytest.mark.parametrize(
    ("prompt", "pricing"), [("0.000003", Pricing(3, 15)), ("-1", None), ("nan", None)]
)
def test_a_listed_price_is_per_token_and_may_be_unknown(prompt, pricing):
    row = {"id": "m", "pricing": {"prompt": prompt, "completion": "0.000015"}}
    assert parse_model(row).pricing == pricing


FIELDS = st.sampled_from(
    ["meta", "n_ctx", "max_model_len", "capabilities", "vision", "pricing", "prompt", "aliases"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
)


@given(st.dictionaries(FIELDS, JSON))
def test_fields_of_any_shape_give_a_window_or_none(row):
    model = parse_model(row | {"id": "m"})
    assert model.window is None or (type(model.window) is int and model.window > 0)
    assert to_json(model).startswith(b'{"name":"m"')


@pytest.mark.parametrize(
    ("page", "told"),
    [
        (401, "`quire auth login lab`"),
        (503, "still loading.*`quire targets --probe`"),
        ("<html>", "does not answer as a model server.*`quire targets --probe`"),
        (None, "Cannot reach `lab`.*`quire targets --probe`"),
    ],
)
async def test_a_failure_names_the_next_command(rig, page, told):
    host = Host(rig, {"GET /v1/models": page})
    if page is None:
        host.close()
    with pytest.raises(ModelError, match=told):
        await ask(host, "vllm", KEY)


@pytest.mark.parametrize("text", ["{", '{"version": 2, "models": []}'])
async def test_a_damaged_or_newer_cache_counts_as_none(rig, text):
    host = Host(rig, router([]))
    await ask(host, "llamacpp")
    (file,) = rig.home.glob("cache/servers/*")
    file.write_text(text)
    assert last_survey(Target("lab", "llamacpp", host.address), Paths.from_environment()) is None


async def test_a_start_uses_the_last_survey_while_the_next_is_made(rig):
    host = Host(rig, {"GET /v1/models": listing({"id": "m", "max_model_len": 50_000})})
    await ask(host, "vllm")
    started, later = threading.Event(), listing({"id": "m", "max_model_len": 70_000})
    host.pages["GET /v1/models"] = lambda _: started.wait() and later
    rig.configure(
        targets=[{"id": "lab", "runtime": "vllm", "url": host.address, "defaultModel": "m"}]
    )
    target, paths = Target("lab", "vllm", host.address), Paths.from_environment()
    async with rig.open() as session, asyncio.timeout(PATIENCE):
        assert (session.model.name, session.model.window) == ("m", 50_000)
        started.set()
        while last_survey(target, paths)[0].window != 70_000:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("runtime", "pages", "model", "configured", "used"),
    [
        ("llamacpp", router(["a"]), "a", 60_000, (16_384, "discovered")),
        ("llamacpp", router(["a"]), "a", 9_000, (9_000, "configured")),
        ("llamacpp", router(["a"]), "b", None, (20_000, "discovered")),
        ("ollama-native", ollama(["a"]), "a", None, (32_768, "runtime-default")),
        ("ollama-native", ollama(["a"]), "a", 100_000, (65_536, "discovered")),
        ("ollama-native", ollama([], trained=8_192), "a", None, (8_192, "discovered")),
    ],
)
async def test_the_window_and_its_origin(rig, runtime, pages, model, configured, used):
    host, can = Host(rig, pages), {"contextWindow": configured}
    await ask(host, runtime)
    info = await opened(rig, host, runtime, defaultModel=model, capabilities=can)
    assert (info.window, info.window_origin) == used


@pytest.mark.parametrize(("setting", "sees"), [(None, True), (False, False)])
async def test_vision_is_the_servers_word_unless_the_target_denies_it(rig, setting, sees):
    host, can = Host(rig, ollama([])), {"vision": setting}
    await ask(host, "ollama-native")
    info = await opened(rig, host, "ollama-native", defaultModel="a", capabilities=can)
    assert info.vision is sees


async def test_the_origin_is_recorded(rig):
    rig.serve(says("Ok."))
    await rig.run()
    assert '"windowOrigin":"runtime-default"' in rig.ledger.read_text()


async def test_ollama_is_one_runtime_with_two_names(rig):
    host = Host(rig, ollama([], trained=8_192))
    served = await ask(host, "ollama-native")
    assert last_survey(Target("lab", "Ollama", host.address), Paths.from_environment()) == served
    info = await opened(rig, host, "ollama", defaultModel="a")
    assert (info.runtime, info.window) == ("ollama-native", 8_192)
    assert RUNTIMES[choose_target(Settings(), ModelChoice("ollama")).runtime].wire == "ollama"
    assert [runtime.title for runtime in RUNTIMES.values()].count("Ollama") == 1


async def test_lemonade_offers_only_chat_models(rig):
    others = ["classification", "classifier", "audio-generation", "3d", "upscaling", "embedding"]
    listed = listing(*({"id": label, "labels": [label]} for label in [*others, "vision"]))
    host = Host(rig, lemonade([]) | {"GET /v1/models": listed})
    assert [model.name for model in await ask(host, "lemonade")] == ["vision"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"context_length": 4_096, "max_context_window": 40_960}, 4_096),
        ({"context_length": 40_960, "max_context_window": 40_960}, None),
        ({"context_length": 4_096}, 4_096),
        ({"recipe_options": {"ctx_size": 8_192}}, 8_192),
    ],
)
async def test_the_window_that_lemonade_will_load(rig, row, expected):
    host = Host(rig, lemonade([]) | {"GET /v1/models": listing({"id": "m", **row})})
    assert [model.expected_window for model in await ask(host, "lemonade")] == [expected]


async def test_a_survey_saved_with_a_field_that_is_gone_is_still_read(rig):
    host = Host(rig, router([]))
    await ask(host, "llamacpp")
    (file,) = rig.home.glob("cache/servers/*")
    file.write_text('{"version": 1, "models": [{"name": "m", "tools": false}]}')
    target = Target("lab", "llamacpp", host.address)
    assert last_survey(target, Paths.from_environment()) == [ServedModel("m")]
