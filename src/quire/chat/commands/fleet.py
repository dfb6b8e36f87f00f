"""/fleet."""

import asyncio
from collections.abc import Mapping

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.screen import PickerRow, Table
from quire.core.text import did_you_mean
from quire.core.work import LOCAL
from quire.settings.editing import SettingsDraft, edit_settings

_UNPINNED = "any"


@command("fleet [pin [profile [node]]]", anytime=True)
async def fleet(chat: ChatController, argument: str) -> None:
    """Show the nodes, profiles, slots and workers, or pin a profile to a node."""
    from quire.workflows.status import fleet_status, status_rows

    action, *names = argument.split() or [""]
    if action.lower() not in ("", "pin") or len(names) > 2:
        raise UsageError("Give /fleet by itself, or /fleet pin [PROFILE [NODE]].")
    await _reload_settings(chat)
    if action:
        await _pin(chat, *names)
        return
    context = chat.dispatcher.context
    status = await asyncio.to_thread(fleet_status, context.paths, chat.settings, context.pool)
    chat.screen.show(Table("Fleet", status_rows(status)))
    if status["profiles"]:
        chat.notify("/fleet pin changes a profile's node.")


async def _pin(chat: ChatController, profile: str = "", node: str = "") -> None:
    """Save the node of a profile in the user's settings."""
    settings = chat.settings
    file = chat.services.paths.settings
    pins = {name: each.node or _UNPINNED for name, each in settings.workers.profiles.items()}
    if not pins:
        raise UsageError("There are no profiles. `quire targets profile set` makes one.")
    if not (name := await _choose(chat, "profile", profile, pins)):
        return
    key = f"workers.profiles.{name}.node"
    if (origin := chat.services.config.configuration.origins.get(key, str(file))) != str(file):
        raise UsageError(f"`{key}` comes from {origin}. Change it there.")
    declared = {each.id: each.host or each.transport_name for each in settings.fleet.nodes}
    places = {_UNPINNED: "no pin", LOCAL: "this machine"} | declared
    if not (place := await _choose(chat, "node", node, places)):
        return
    pin = place if place in (LOCAL, *declared) else None
    with edit_settings(file) as draft:
        profiles = draft.section("workers.profiles").values
        SettingsDraft(profiles.setdefault(name, {})).set("node", pin)
    await _reload_settings(chat)
    outcome = f"is pinned to {pin}" if pin else "has no pin"
    chat.notify(f"The profile {name} {outcome}{', from the next turn' if chat.is_busy else ''}.")


async def _choose(
    chat: ChatController, what: str, given: str, notes: Mapping[str, str]
) -> str | None:
    """Return the name that was given, in any letter case, or else have the user pick one."""
    if not given:
        rows = [PickerRow(name, name, note) for name, note in notes.items()]
        return await chat.screen.pick(f"Which {what}?", rows)
    for name in (name for name in (given, *notes) if name in notes):
        if name.lower() == given.lower():
            return name
    raise UsageError(f"There is no {what} `{given}`. {did_you_mean(given, notes)}")


async def _reload_settings(chat: ChatController) -> None:
    if not chat.is_busy:
        await chat.session.configure({})
