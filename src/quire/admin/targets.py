"""Listing, probing and editing of targets and worker profiles."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import did_you_mean, format_count, redact_userinfo
from quire.models.adapt.model import SavedAdaptations
from quire.models.connect import open_model
from quire.models.embedded.catalog import EMBEDDED_MODELS
from quire.models.http.exchange import api_root
from quire.models.keys import find_key, is_cloud_runtime, key_storage_name, require_key
from quire.models.route import (
    ModelChoice,
    check_headers,
    choose_model,
    default_address,
    resolve_route,
)
from quire.models.runtimes import EMBEDDED, IMPLICIT_TARGETS, RUNTIMES, Runtime
from quire.models.servers import ServedModel, last_survey, survey
from quire.settings import targets
from quire.settings.credentials import load_keys, update_keys
from quire.settings.editing import SettingsDraft, edit_settings
from quire.settings.layers import Configuration
from quire.settings.paths import Paths
from quire.settings.schema import Auth, Settings, Target

PROFILES = "workers.profiles"
BINDINGS = "workers.agentBindings"


class ModelRow(Record, frozen=True, omit_defaults=False):
    """A row of `quire models`. Prices are in US dollars for a million tokens."""

    target: str
    model: str
    window: int
    window_origin: str | None
    loaded: bool | None
    input_price: float | None
    output_price: float | None


class TargetRow(Record, frozen=True, omit_defaults=False):
    """One target, as `quire targets` lists it.

    `reachable` is None if it was not probed. `key` says where the key is, and never holds it.
    `job` is the state of a served target's job.
    """

    id: str
    runtime: str
    url: str | None
    default_model: str | None
    roles: list[str]
    key: str | None
    reachable: bool | None
    fault: str | None
    models: list[ModelRow]
    job: str | None = None

    @property
    def status(self) -> str:
        if self.fault:
            return "cannot be used" if self.reachable is not True else "lacks its model"
        return self.job or (
            f"answers, {format_count(len(self.models), 'model')}"
            if self.reachable
            else "not probed"
        )


def find_runtime(name: str) -> Runtime:
    if runtime := RUNTIMES.get(name.strip().lower()):
        return runtime
    raise UsageError(f"There is no runtime `{name}`. {did_you_mean(name, RUNTIMES)}")


async def describe_targets(
    configuration: Configuration,
    chosen: Sequence[Target],
    paths: Paths,
    *,
    probe: bool,
    offline: bool = False,
    api_key: str | None = None,
) -> list[TargetRow]:
    """Return a row for each target. Without `probe`, the servers' cached answers are used.

    A served target is never started. Unless `offline`, its scheduler is asked about its job.
    """
    if api_key is not None and chosen[1:]:
        raise UsageError("--api-key is for one target. Name it with --target.")
    settings = configuration.settings
    roles = targets.roles_in(SettingsDraft(configuration.given))

    async def describe_one(target: Target) -> TargetRow:
        target = _with_effective_model(settings, target)
        own_roles = [name for name, role in roles.items() if role.get("target") == target.id]
        rows: list[ModelRow] = []
        url = target.url
        source = reachable = fault = job = None
        try:
            runtime = find_runtime(target.runtime)
            key = find_key(target, paths, api_key)
            source = key.source if key else None
            url = url if target.serve else url or default_address(runtime)
            rows = model_rows(target, last_survey(target, paths) or [], paths)
            if target.serve:
                job = None if offline else await _describe_job(settings, target, paths)
            elif probe and runtime.server:
                reachable = False
                served = await survey(target, paths, require_key(target, paths, api_key))
                reachable = True
                rows = model_rows(target, served, paths)
                fault = _check_default_model(target, served)
            elif probe and runtime.is_cloud:  # it lists no models, but its client can be tested
                await _try_opening(settings, target, paths, api_key)
        except QuireError as error:
            fault = str(error)
        return TargetRow(
            id=target.id,
            runtime=target.runtime,
            url=url and redact_userinfo(url),
            default_model=target.default_model,
            roles=own_roles,
            key=source,
            reachable=reachable,
            fault=fault,
            models=rows,
            job=job,
        )

    return list(await asyncio.gather(*map(describe_one, chosen)))


async def _describe_job(settings: Settings, target: Target, paths: Paths) -> str:
    from quire.dispatch.serving.job import check_serve, describe_job
    from quire.settings.project_root import enter_project
    from quire.workspace.processes import Processes

    check_serve(settings, target)
    root = enter_project(paths.state, Path.cwd(), stores_data=False)
    async with aclosing(Processes(root)) as runner:
        return await describe_job(paths, target.id, runner)


def _with_effective_model(settings: Settings, target: Target) -> Target:
    """Return the target with the model that a run would use as its default."""
    others = [*filter(None, [target.default_model]), *target.wire_models]
    return replace(
        target, default_model=choose_model(settings, ModelChoice(), target), wire_models=others
    )


async def _try_opening(settings: Settings, target: Target, paths: Paths, key: str | None) -> None:
    route = resolve_route(settings, ModelChoice(api_key=key), target, paths)
    saved = SavedAdaptations(paths, target, route.info.name)
    async with open_model(route, saved, settings.retry, ignore):
        pass


def _check_default_model(target: Target, served: Sequence[ServedModel]) -> str | None:
    """Return a message if the server does not list the target's default model."""
    wanted = target.default_model
    if not (wanted and served) or any(each.matches_name(wanted) for each in served):
        return None
    advice = f"Try `quire models --target {target.id}`."
    return f"Target `{target.id}` does not list the model `{wanted}`. {advice}"


def model_rows(target: Target, served: Sequence[ServedModel], paths: Paths) -> list[ModelRow]:
    """List a target's models, with the window and prices that a session would have."""
    if target.runtime.lower() == EMBEDDED:
        return [
            ModelRow(target.id, n, m.window, "catalog", None, None, None)
            for n, m in EMBEDDED_MODELS.items()
        ]
    loaded = {each.name: each.loaded for each in served}
    rows = []
    for name in dict.fromkeys(filter(None, (target.default_model, *target.wire_models, *loaded))):
        route = resolve_route(
            Settings(), ModelChoice(model=name, api_key=""), target, paths, served
        )
        rows.append(
            ModelRow(
                target=target.id,
                model=name,
                window=route.info.window,
                window_origin=route.info.window_origin,
                loaded=loaded.get(name),
                input_price=route.pricing.input if route.pricing else None,
                output_price=route.pricing.output if route.pricing else None,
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
    with edit_settings(paths.settings) as draft:
        old = targets.entries_in(draft).get(name)
        moved = old and any(old.get(k) != values.get(k, old.get(k)) for k in ("url", "runtime"))
        if moved and not force:
            raise UsageError(
                f"Target `{name}` exists with another url or runtime, and its key would go to the "
                "new one. Choose another --id, or add --force."
            )
        targets.put_target(draft, name, values)
        saved = targets.find_target(draft, name)
        if not saved.get("runtime"):
            raise UsageError("Give --runtime. `quire configure --list` shows the choices.")
        runtime = find_runtime(saved.get("runtime"))
        if url := saved.get("url"):
            api_root(url, name)
        elif runtime.id.endswith("-compat") and not saved.get("serve"):
            raise UsageError(f"The runtime {runtime.id} has no usual address. Give --url.")
        for role, model in roles.items():
            targets.assign_role(draft, role, name, model)
        if key:
            auth = Auth(api_key_ref=saved.get("auth.apiKeyRef"))
            target = Target(name, runtime.id, url, auth=auth)
            place = key_storage_name(target)
            check_headers(target, key.strip())
            update_keys(paths, lambda keys: keys.update({place: key.strip()}))


def assign_roles(paths: Paths, routes: Mapping[str, tuple[str, str | None]]) -> None:
    """Give each of these roles its target and, optionally, its model."""
    with edit_settings(paths.settings) as draft:
        for role, (target, model) in routes.items():
            targets.require_target(draft, target, IMPLICIT_TARGETS)
            targets.assign_role(draft, role, target, model)


def remove_target(paths: Paths, name: str) -> list[str]:
    """Remove a target, and return the roles and profiles that are left without one.

    Its stored key goes too, unless another target shares it or it is a cloud runtime's.
    """
    with edit_settings(paths.settings) as draft:
        orphans = targets.remove(draft, name)
        refs = [each.get("auth.apiKeyRef") for each in targets.entries_in(draft).values()]
    if name in load_keys(paths) and name not in refs and not is_cloud_runtime(name):
        update_keys(paths, lambda keys: keys.pop(name))
    return orphans


def rename_target(paths: Paths, old: str, new: str) -> None:
    """Rename a target in the settings and in the stored keys."""
    with edit_settings(paths.settings) as draft:
        targets.rename(draft, old, new)
        stored = load_keys(paths)
        moves_key = old in stored and not is_cloud_runtime(old)
        if moves_key and is_cloud_runtime(new):
            raise UsageError(f"Its key would become the runtime `{new}`'s. Choose another name.")
        if moves_key and new in stored:
            raise UsageError(f"A key is stored as `{new}`. Run `quire auth logout {new}` first.")
        for other in targets.entries_in(draft).values():
            if moves_key and other.get("auth.apiKeyRef") == old:
                other.set("auth.apiKeyRef", new)
    if moves_key:
        update_keys(paths, lambda keys: keys.update({new: keys.pop(old)}))


def convert_target(paths: Paths, name: str, runtime: str) -> None:
    """Change a target's runtime, and keep its address."""
    with edit_settings(paths.settings) as draft:
        old = targets.find_target(draft, name)
        usual = None if old.get("serve") else find_runtime(old.get("runtime")).url
        url = old.get("url") or usual
    save_target(paths, name, {"runtime": find_runtime(runtime).id, "url": url}, {}, force=True)


def set_profile(
    paths: Paths, name: str, target: str, model: str | None, thinking: str | None = None
) -> None:
    """Add or replace a worker profile."""
    route = {"target": target, "model": model, "thinkingLevel": thinking}
    with edit_settings(paths.settings) as draft:
        targets.require_target(draft, target, IMPLICIT_TARGETS)
        given = {key: value for key, value in route.items() if value}
        draft.section(PROFILES).values[targets.validate_name(name)] = given


def remove_profile(paths: Paths, name: str, *, force: bool) -> None:
    """Remove a profile. If agents are bound to it, `force` is needed, and unbinds them."""
    with edit_settings(paths.settings) as draft:
        del _require_entry(draft, PROFILES, name, "profile")[name]
        if (bound := _agents_bound_to(draft, name)) and not force:
            raise UsageError(f"`{name}` is bound to {', '.join(bound)}. Unbind it, or add --force.")
        for agent in bound:
            del draft.get(BINDINGS)[agent]


def rename_profile(paths: Paths, old: str, new: str) -> None:
    with edit_settings(paths.settings) as draft:
        if new in (profiles := _require_entry(draft, PROFILES, old, "profile")):
            raise UsageError(f"There is a profile `{new}` already. Choose another name.")
        profiles[targets.validate_name(new)] = profiles.pop(old)
        for agent in _agents_bound_to(draft, old):
            draft.get(BINDINGS)[agent] = new


def bind_agent(paths: Paths, agent: str, profile: str) -> None:
    with edit_settings(paths.settings) as draft:
        _require_entry(draft, PROFILES, profile, "profile")
        draft.section(BINDINGS).values[targets.validate_name(agent)] = profile


def unbind_agent(paths: Paths, agent: str) -> None:
    with edit_settings(paths.settings) as draft:
        del _require_entry(draft, BINDINGS, agent, "binding for")[agent]


def _require_entry(draft: SettingsDraft, key: str, name: str, what: str) -> dict[str, Any]:
    """Return the mapping at `key`, or raise `UsageError` if `name` is not in it."""
    mapping: dict[str, Any] = draft.get(key) or {}
    if name not in mapping:
        raise UsageError(f"There is no {what} `{name}`. {did_you_mean(name, mapping)}")
    return mapping


def _agents_bound_to(draft: SettingsDraft, name: str) -> list[str]:
    return [agent for agent, bound in (draft.get(BINDINGS) or {}).items() if bound == name]
