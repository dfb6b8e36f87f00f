"""Choosing the models that a server must unload, to make room for another."""

import os
from collections.abc import Iterator, Sequence

from quire.core.errors import ModelError, UsageError
from quire.models.catalog import LLAMA_SWAP
from quire.models.route import default_model, server_name
from quire.models.servers import ServedModel, can_unload
from quire.settings.schema import Settings, Target


def is_managed(target: Target) -> bool:
    """Return whether the settings let Quire unload this target's models, and its server can."""
    forced = os.environ.get("QUIRE_RESIDENCY", "").strip().lower()
    if forced not in ("", "observe", "off", "manage"):
        raise UsageError(
            f"QUIRE_RESIDENCY is `{forced}`. Set it to manage, observe or off, or unset it."
        )
    lifecycle = (target.lifecycle or "").lower()
    implied = forced == "manage" or lifecycle in ("clio-managed", "quire-managed")
    is_asked = target.residency == "manage" if target.residency else implied
    return is_asked and can_unload(target) and forced not in ("observe", "off")


def models_to_unload(
    settings: Settings, target: Target, served: Sequence[ServedModel], name: str
) -> list[ServedModel]:
    """Return the fewest models that must go for `name` to load, or decline before any has gone."""
    wanted = next((model for model in served if model.matches_name(name)), None)
    if wanted is None or wanted.loaded:  # a slip in the name must not cost a loaded model
        return []
    # llama-swap does not publish its groups. Without any, it holds one model.
    allowed = target.max_loaded or (1 if wanted.owner == LLAMA_SWAP else None)
    limit = min(filter(None, (allowed, wanted.capacity)), default=None)
    loaded = [model for model in served if model.loaded]
    if limit is None or len(loaded) < limit:
        return []
    protected = list(_protected_models(settings, target))
    kept = {model.name: why for model in loaded if (why := _reason_to_keep(model, protected))}
    if len(kept) >= limit:
        staying = ", ".join(f"`{model}` is {why}" for model, why in kept.items())
        raise ModelError(
            f"will-not-fit: `{name}` needs a place on `{target.id}`, which holds {limit} at a "
            f"time, and {staying}. Nothing was unloaded. Release one or raise the limit, or "
            f"choose a loaded model from `quire models --target {target.id}`."
        )
    return [model for model in loaded if model.name not in kept][: len(loaded) + 1 - limit]


def _reason_to_keep(model: ServedModel, protected: Sequence[tuple[str, str]]) -> str | None:
    if model.pinned:
        return "pinned by the server"
    return next((why for name, why in protected if model.matches_name(name)), None)


def _protected_models(settings: Settings, target: Target) -> Iterator[tuple[str, str]]:
    """Yield each model that must stay loaded, and why. Several targets may share the server."""
    server = server_name(target)
    on_server = {t.id: t for t in (target, *settings.targets) if server_name(t) == server}
    yield from ((name, "pinned") for each in on_server.values() for name in each.pinned)
    roles = {
        "orchestrator": settings.orchestrator,
        "background": settings.background,
        "workers.default": settings.workers.default,
        **{f"workers.profiles.{key}": role for key, role in settings.workers.profiles.items()},
    }
    for key, role in roles.items():
        name = role.model if role.target is None else None
        if role.target and (role_target := on_server.get(role.target)):
            name = role.model or default_model(role_target)
        if name:
            yield name, f"named by {key}"
