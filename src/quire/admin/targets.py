"""Looking at targets, and saving one."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import counted, did_you_mean, without_userinfo
from quire.models.adapt.saved import SavedAdaptations
from quire.models.embedded.catalog import CATALOG
from quire.models.http.url import api_root
from quire.models.keys import find_key, key_place, required_key
from quire.models.ports import default_address
from quire.models.route import ModelChoice, choose_model, route_to, sendable
from quire.models.runtimes import EMBEDDED, RUNTIMES, Runtime
from quire.models.servers import ServedModel, remembered, survey
from quire.models.wires import open_model
from quire.settings import targets
from quire.settings.credentials import amend_keys
from quire.settings.editing import SettingsDraft, editing
from quire.settings.layers import Configuration
from quire.settings.paths import Paths
from quire.settings.schema import Auth, Settings, Target


class ModelRow(Record, frozen=True, omit_defaults=False):
    """Prices are in US dollars for a million tokens."""

    target: str
    model: str
    window: int
    window_origin: str | None
    loaded: bool | None
    input_price: float | None
    output_price: float | None


class TargetRow(Record, frozen=True, omit_defaults=False):
    """`reachable` is None for a target that was not probed. `key` says only where it is."""

    id: str
    runtime: str
    url: str | None
    default_model: str | None
    roles: list[str]
    key: str | None
    reachable: bool | None
    fault: str | None
    models: list[ModelRow]

    @property
    def status(self) -> str:
        if self.fault:
            return "cannot be used" if self.reachable is not True else "lacks its model"
        return f"answers, {counted(len(self.models), 'model')}" if self.reachable else "not probed"


def runtime_named(name: str) -> Runtime:
    if runtime := RUNTIMES.get(name.strip().lower()):
        return runtime
    raise UsageError(f"There is no runtime `{name}`. {did_you_mean(name, RUNTIMES)}")


async def describe(
    configuration: Configuration,
    chosen: Sequence[Target],
    paths: Paths,
    *,
    probe: bool,
    api_key: str | None = None,
) -> list[TargetRow]:
    """Without `probe`, no server is asked, and what they last said is used."""
    if api_key is not None and chosen[1:]:
        raise UsageError("--api-key is for one target. Name it with --target.")
    roles = targets.roles_in(SettingsDraft(configuration.given))

    async def row(target: Target) -> TargetRow:
        target = _as_used(configuration.settings, target)
        own = [name for name, role in roles.items() if role.get("target") == target.id]
        rows, source, url, reachable, fault = list[ModelRow](), None, target.url, None, None
        try:
            runtime, key = runtime_named(target.runtime), find_key(target, paths, api_key)
            source, url = key.source if key else None, url or default_address(runtime)
            rows = model_rows(target, remembered(target, paths) or [], paths)
            if probe and runtime.server:
                reachable = False
                served = await survey(target, paths, required_key(target, paths, api_key))
                reachable = True
                rows, fault = model_rows(target, served, paths), missing_model(target, served)
            elif probe and runtime.is_cloud:  # it lists no models, but its client may lack a part
                await _try_opening(configuration.settings, target, paths, api_key)
        except QuireError as error:
            fault = str(error)
        address = url and without_userinfo(url)
        return TargetRow(
            target.id,
            target.runtime,
            address,
            target.default_model,
            own,
            source,
            reachable,
            fault,
            rows,
        )

    return list(await asyncio.gather(*map(row, chosen)))


def _as_used(settings: Settings, target: Target) -> Target:
    """Make the model that a run would use the target's default."""
    others = [*filter(None, [target.default_model]), *target.wire_models]
    return replace(
        target, default_model=choose_model(settings, ModelChoice(), target), wire_models=others
    )


async def _try_opening(settings: Settings, target: Target, paths: Paths, key: str | None) -> None:
    route = route_to(settings, ModelChoice(api_key=key), target, paths)
    saved = SavedAdaptations(paths, target, route.info.name)
    async with open_model(route, saved, settings.retry, ignore):
        pass


def missing_model(target: Target, served: Sequence[ServedModel]) -> str | None:
    wanted = target.default_model
    if not (wanted and served) or any(each.answers_to(wanted) for each in served):
        return None
    advice = f"Try `quire models --target {target.id}`."
    return f"Target `{target.id}` does not list the model `{wanted}`. {advice}"


def model_rows(target: Target, served: Sequence[ServedModel], paths: Paths) -> list[ModelRow]:
    """Give each model the figures that a session with it would have."""
    if target.runtime.lower() == EMBEDDED:
        return [
            ModelRow(target.id, n, m.window, "catalog", None, None, None)
            for n, m in CATALOG.items()
        ]
    loaded = {each.name: each.loaded for each in served}
    rows = []
    for name in dict.fromkeys(filter(None, (target.default_model, *target.wire_models, *loaded))):
        route = route_to(Settings(), ModelChoice(model=name, api_key=""), target, paths, served)
        prices = (route.pricing.input, route.pricing.output) if route.pricing else (None, None)
        rows.append(
            ModelRow(
                target.id,
                name,
                route.info.window,
                route.info.window_origin,
                loaded.get(name),
                *prices,
            )
        )
    return rows


def save_target(
    paths: Paths,
    name: str,
    values: Mapping[str, Any],
    roles: Mapping[str, str | None],
    key: str | None = None,
    *,
    force: bool = False,
) -> None:
    """Add or change a target. `roles` gives the model, if any, of each role that is to use it."""
    with editing(paths.settings) as draft:
        old = targets.entries_in(draft).get(name)
        moved = old and any(old.get(k) != values.get(k, old.get(k)) for k in ("url", "runtime"))
        if moved and not force:
            raise UsageError(
                f"Target `{name}` exists with another url or runtime, and its key would go to the "
                "new one. Choose another --id, or add --force."
            )
        targets.put_target(draft, name, values)
        saved = targets.entry(draft, name)
        if not saved.get("runtime"):
            raise UsageError("Give --runtime. `quire configure --list` shows the choices.")
        runtime = runtime_named(saved.get("runtime"))
        if url := saved.get("url"):
            api_root(url, name)
        elif runtime.id.endswith("-compat"):
            raise UsageError(f"The runtime {runtime.id} has no usual address. Give --url.")
        for role, model in roles.items():
            targets.assign(draft, role, name, model)
        if key:
            auth = Auth(api_key_ref=saved.get("auth.apiKeyRef"))
            target = Target(name, runtime.id, url, auth=auth)
            place = key_place(target)
            sendable(target, key.strip())
            amend_keys(paths, lambda keys: keys.update({place: key.strip()}))
