"""Changing the targets in the user's settings, and the roles that name them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from quire.core.errors import UsageError
from quire.core.text import did_you_mean
from quire.settings.editing import SettingsDraft

ROLES = {"orchestrator": "orchestrator", "background": "background", "fleet": "workers.default"}


def find_target(draft: SettingsDraft, name: str) -> SettingsDraft:
    """Return a target's mapping, or raise a `UsageError` that names the others."""
    entries = entries_in(draft)
    if name not in entries:
        advice = did_you_mean(name, entries) if entries else "`quire configure` adds one."
        raise UsageError(f"Your settings have no target `{name}`. {advice}")
    return entries[name]


def require_target(draft: SettingsDraft, name: str, implied: Collection[str]) -> None:
    """Raise unless a target is in the file, or is one that needs no entry."""
    if name not in implied:
        find_target(draft, name)


def entries_in(draft: SettingsDraft) -> dict[str, SettingsDraft]:
    listed = (SettingsDraft(each) for each in draft.get("targets") or () if isinstance(each, dict))
    return {str(each.get("id")): each for each in listed}


def put_target(draft: SettingsDraft, name: str, values: Mapping[str, Any]) -> None:
    """Add a target, or change the given keys of one. The first becomes the orchestrator's."""
    if name not in (entries := entries_in(draft)):
        if not draft.get("targets"):
            draft.set("targets", [])
        draft.get("targets").append({"id": validate_name(name)})
    for key, value in values.items():
        find_target(draft, name).set(key, value)
    if values.get("defaultModel") and draft.get("orchestrator.target") == name:
        draft.set("orchestrator.model", None)  # which would hide the new default
    if not draft.get("orchestrator.target") and len(entries) <= 1:
        draft.set("orchestrator.target", next(iter(entries), name))


def assign_role(draft: SettingsDraft, role: str, target: str, model: str | None) -> None:
    """Give a role a target. Without a model, a changed role takes the target's default."""
    section = draft.section(ROLES[role])
    if model or section.get("target") != target:
        section.set("target", target)
        section.set("model", model)


def rename(draft: SettingsDraft, old: str, new: str) -> None:
    if new in entries_in(draft):
        raise UsageError(f"There is a target `{new}` already. Choose another name.")
    find_target(draft, old).set("id", validate_name(new))
    for role in roles_in(draft).values():
        if role.get("target") == old:
            role.set("target", new)


def remove(draft: SettingsDraft, name: str) -> list[str]:
    """Remove a target, and return the roles that are left without one."""
    values = find_target(draft, name).values
    draft.get("targets").remove(values)
    orphans = {key: role for key, role in roles_in(draft).items() if role.get("target") == name}
    for role in orphans.values():
        role.set("target", None)
        role.set("model", None)
    return list(orphans)


def roles_in(draft: SettingsDraft) -> dict[str, SettingsDraft]:
    roles = {role: draft.get(key) for role, key in ROLES.items()}
    profiles = draft.get("workers.profiles") or {}
    roles |= {f"profile {name}": role for name, role in profiles.items()}
    return {name: SettingsDraft(role) for name, role in roles.items() if isinstance(role, dict)}


def validate_name(name: str) -> str:
    """Return a name if it is valid for a target, or raise `UsageError`."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(
            f"`{name}` cannot be a name. Use up to 64 letters, digits, `.`, `-` and `_`."
        )
    return name
