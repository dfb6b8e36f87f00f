"""Making room for a model on a server that holds only so many, where the settings allow it."""

import os
from collections.abc import Iterator, Sequence

from quire.core.errors import ModelError, UsageError
from quire.models.catalog import LLAMA_SWAP
from quire.models.route import server_of
from quire.models.servers import ServedModel, can_unload
from quire.settings.schema import Settings, Target


def is_managed(target: Target) -> bool:
    """Tell whether Quire may unload this target's models, and has a way to."""
    forced = os.environ.get("QUIRE_RESIDENCY", "").strip().lower()
    if forced not in ("", "observe", "off", "manage"):
        raise UsageError(
            f"QUIRE_RESIDENCY is `{forced}`. Set it to manage, observe or off, or unset it."
        )
    lifecycle = (target.lifecycle or "").lower()
    implied = forced == "manage" or lifecycle in ("clio-managed", "quire-managed")
    is_asked = target.residency == "manage" if target.residency else implied
    return is_asked and can_unload(target) and forced not in ("observe", "off")


def to_unload(
    settings: Settings, target: Target, served: Sequence[ServedModel], name: str
) -> list[ServedModel]:
    """Return the fewest models that must go for `name` to load, or decline before any has gone."""
    wanted = next((model for model in served if model.answers_to(name)), None)
    if wanted is None or wanted.loaded:  # a slip in the name must not cost a loaded model
        return []
    # llama-swap does not publish its groups. Without any, it holds one model.
    allowed = target.max_loaded or (1 if wanted.owner == LLAMA_SWAP else None)
    limit = min(filter(None, (allowed, wanted.capacity)), default=None)
    loaded = [model for model in served if model.loaded]
    if limit is None or len(loaded) < limit:
        return []
    claims = list(_claims(settings, target))
    kept = {model.name: why for model in loaded if (why := _why_kept(model, claims))}
    if len(kept) >= limit:
        staying = ", ".join(f"`{model}` is {why}" for model, why in kept.items())
        raise ModelError(
            f"will-not-fit: `{name}` needs a place on `{target.id}`, which holds {limit} at a "
            f"time, and {staying}. Nothing was unloaded. Release one or raise the limit, or "
            f"choose a loaded model from `quire models --target {target.id}`."
        )
    return [model for model in loaded if model.name not in kept][: len(loaded) + 1 - limit]


def _why_kept(model: ServedModel, claims: Sequence[tuple[str, str]]) -> str | None:
    if model.pinned:
        return "pinned by the server"
    return next((why for name, why in claims if model.answers_to(name)), None)


def _claims(settings: Settings, target: Target) -> Iterator[tuple[str, str]]:
    """Yield each name that must stay, with the reason. Several targets may share the server."""
    here = {t.id: t for t in (target, *settings.targets) if server_of(t) == server_of(target)}
    yield from ((name, "pinned") for each in here.values() for name in each.pinned)
    roles = {
        "orchestrator": settings.orchestrator,
        "background": settings.background,
        "workers.default": settings.workers.default,
        **{f"workers.profiles.{key}": role for key, role in settings.workers.profiles.items()},
    }
    for key, role in roles.items():
        name = role.model if role.target is None else None
        if role.target and (its := here.get(role.target)):
            name = role.model or its.default_model or next(iter(its.wire_models), None)
        if name:
            yield name, f"named by {key}"
