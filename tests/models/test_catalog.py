"""The catalog: overrides, published prices, and what stays unknown."""

import os
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

import pytest

from quire import UsageError
from quire.core.messages import Usage
from quire.models import catalog
from quire.models.catalog import CatalogEntry, look_up_model
from quire.models.costs import priced_usage
from quire.models.published_prices import find_model, pricing_at, read_providers
from quire.models.route import ModelChoice, resolve_route
from quire.models.runtimes import RUNTIMES
from quire.models.servers import ServedModel
from quire.settings.paths import Paths
from quire.settings.schema import Pricing, Settings, Target


def entry(runtime, model):
    return look_up_model(Paths.from_environment(), runtime, model)


def write(rig, text, folder="config/model-catalog.d"):
    (rig.home / folder).mkdir()
    (rig.home / folder / "lab.yaml").write_bytes(text.encode())


@pytest.mark.parametrize(
    ("runtime", "model"),
    [
        ("anthropic", "claude-haiku-4-5-20251001"),
        ("bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0"),
    ],
)
def test_a_cloud_model_has_prices_for_its_cache_too(rig, runtime, model):
    known = entry(runtime, model)
    assert known.pricing == Pricing(1, 5, 0.1, 1.25)
    assert (known.window, known.max_output, known.vision) == (200_000, 32_000, True)


@pytest.mark.parametrize(("runtime", "model"), [("vllm", "gpt-4o"), ("groq", "unheard-of")])
def test_unknown_stays_unknown(rig, runtime, model):
    assert entry(runtime, model) == CatalogEntry()


def test_later_overrides_win_fact_by_fact_and_price_nothing_local(rig):
    prices = "pricing: {input: 1, output: 2}"
    write(rig, f"\ufeffModels:\r\n- {{name: QWEN*, contextwindow: 9, vision: true, {prices}}}\r\n")
    write(rig, "models: [{name: '*', runtime: vllm, vision: false}]", "site")
    os.environ["QUIRE_MODEL_CATALOG_DIRS"] = f"{rig.home}/missing{os.pathsep}{rig.home}/site"
    local, cloud = entry("vllm", "Qwen3"), entry("groq", "Qwen3")
    assert (local.window, local.vision, local.pricing) == (9, False, None)
    assert (cloud.vision, cloud.pricing) == (True, Pricing(1, 2))


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ("contextWindw: 1", "contextWindow"),
        ("runtime: vlm", "vllm"),
        ("pricing: {input: 1}", "output"),
    ],
)
def test_a_slip_in_an_override_is_named(rig, fields, told):
    write(rig, f"models: [{{name: m, {fields}}}]")
    with pytest.raises(UsageError, match=f"lab.yaml.*{told}"):
        entry("vllm", "m")


def test_the_target_beats_the_server_which_beats_the_catalog(rig):
    def route(model, served=(), **given):
        choice, target = ModelChoice(model=model, api_key="k"), Target("t", "openai", **given)
        return resolve_route(Settings(), choice, target, Paths.from_environment(), served)

    said = [ServedModel("gpt-4o", max_output=999, pricing=Pricing(7, 7))]
    assert route("gpt-4o").info.window_origin == "catalog"
    assert route("gpt-4o", said).info.max_output == 999
    assert route("gpt-4o", said).pricing == Pricing(7, 7)
    assert route("gpt-4o", said, pricing=Pricing(1, 1)).pricing == Pricing(1, 1)
    assert (route("unheard-of").info.max_output, route("unheard-of").pricing) == (8_192, None)


@pytest.mark.parametrize("named", ["ollama", "ollama-native"])
def test_an_override_holds_under_either_name_of_its_runtime(rig, named):
    write(rig, f"models: [{{name: m, runtime: {named}, contextWindow: 9}}]")
    assert [entry(name, "m").window for name in ("ollama", "ollama-native", "vllm")] == [9, 9, None]


def route_to(runtime, model, **given):
    choice, target = ModelChoice(model=model, api_key="k"), Target("t", runtime, **given)
    return resolve_route(Settings(), choice, target, Paths.from_environment())


def cost(route, **counts):
    return priced_usage(Usage(**counts), route, None, 0, True).cost_usd


@pytest.fixture
def clock(monkeypatch):
    """A day in the past, whose prices are settled."""

    class Clock(datetime):
        present_hour = 20

        @classmethod
        def now(cls, tz):
            return datetime(2025, 7, 1, cls.present_hour, tzinfo=tz)

    monkeypatch.setattr(catalog, "datetime", Clock)
    return Clock


def test_a_long_prompt_is_charged_at_its_own_tier(rig, clock):
    route = route_to("google", "gemini-2.5-pro")
    assert cost(route, input=200_000, output=1_000) == pytest.approx(0.25 + 0.01)
    assert cost(route, input=300_000, output=1_000) == pytest.approx(0.75 + 0.015)
    assert cost(route, input=100_000, cache_read=200_000) == pytest.approx(0.25 + 0.05)
    own = route_to("google", "gemini-2.5-pro", pricing=Pricing(1, 1))
    assert cost(own, input=300_000) == pytest.approx(0.3)


def test_a_request_is_charged_at_the_rate_of_its_hour(rig, clock):
    route = route_to("deepseek", "deepseek-chat")
    assert cost(route, input=1_000_000) == pytest.approx(0.135)
    clock.present_hour = 8
    assert cost(route, input=1_000_000) == pytest.approx(0.27)


@pytest.mark.parametrize("runtime", [name for name, each in RUNTIMES.items() if each.is_cloud])
def test_the_price_list_reads_as_its_own_package_reads_it(runtime):
    from genai_prices import data

    def rate(prices, kind):
        price = getattr(prices, f"{kind}_mtok", None)
        return None if price is None else float(getattr(price, "base", price))

    providers = read_providers(Path(data.__file__))
    [seller] = (each for each in data.providers if each.id == runtime.replace("bedrock", "aws"))
    ids = [each.id.lower() for each in seller.models[:: 1 + len(seller.models) // 100]]
    dated = "gpt-4o-20240513", "gpt-5.2-20251211", "claude-haiku-4-5-20251001"
    for name in (*ids, *(f"us.{each}-v1:0" for each in ids), *dated):
        theirs = seller.find_model(name, all_providers=data.providers)
        ours = find_model(providers, runtime, name)
        assert (ours and ours["id"]) == (theirs and theirs.id)
        for year, hour in product((2024, 2040), (0, 2, 7, 20)) if ours else ():
            prices = theirs.get_prices(now := datetime(year, 6, 1, hour, tzinfo=UTC))
            rates = [rate(prices, k) for k in ("input", "output", "cache_read", "cache_write")]
            assert pricing_at(ours, now, 0) == (None if None in rates[:2] else Pricing(*rates))
