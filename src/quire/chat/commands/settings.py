"""/settings."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import msgspec

from quire.chat.commands.plan import follow_autonomy
from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.records import to_json
from quire.core.schema import Schema, fit, schema_of
from quire.core.screen import PickerRow
from quire.settings.editing import save_setting
from quire.settings.report import SettingValue, effective_values
from quire.settings.schema import Settings

_ELSEWHERE = ("version", "targets.", "keybindings", "orchestrator.target", "orchestrator.model")


@command("settings [words]")
async def settings(chat: ChatController, query: str) -> None:
    """Change a setting, for this session or for good."""
    await chat.session.configure({})
    paths, configuration = chat.services.paths, chat.services.config.configuration
    schemas = dict(_typeable(schema_of(Settings)))
    values = [
        v
        for v in effective_values(configuration)
        if v.used and v.key in schemas and not v.key.startswith(_ELSEWHERE)
    ]
    choices = [PickerRow(v, v.key, _spelled(v.value), f"from {v.origin}") for v in values]
    if not (setting := await chat.screen.pick("Settings", choices, query)):
        return
    if (text := await _new_value(chat, setting, schemas[setting.key])) is None:
        return
    value = _parsed(text, schemas[setting.key])
    trial = copy(configuration)
    trial.origins = {}
    try:
        trial.override({setting.key: value}, "a trial")
    except UsageError as error:
        raise UsageError(f"`{text}` will not do, and nothing was changed. {error}") from None
    save = PickerRow("saved", "Save it", str(paths.settings))
    lasting = [PickerRow("session", "For this session"), save]
    if how := await chat.screen.pick(f"{setting.key}: {_spelled(value)}", lasting):
        if how == "saved":
            save_setting(paths, setting.key, value)
        await chat.session.configure({setting.key: value})
        told = "saved" if how == "saved" else "for this session"
        chat.notify(f"{setting.key} is {_spelled(value)}, {told}.")
        follow_autonomy(chat)


async def _new_value(chat: ChatController, setting: SettingValue, schema: Schema) -> str | None:
    present = _spelled(setting.value)
    booleans = ["true", "false"] if schema.get("type") == "boolean" else []
    if options := schema.get("enum") or booleans:
        choices = [PickerRow(str(each), each, current=each == present) for each in options]
        return await chat.screen.pick(setting.key, choices)
    hint = ", parted by commas" if schema.get("type") == "array" else ""
    return await chat.screen.enter(setting.key + hint, present)


def _typeable(section: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Yield the keys that hold a scalar or a list of strings, each with its schema."""
    for name, schema in section.get("properties", {}).items():
        if schema.get("type") == "object":
            yield from _typeable(schema, f"{prefix}{name}.")
        elif schema.get("type") != "array" or schema.get("items", {}).get("type") == "string":
            yield prefix + name, schema


def _parsed(text: str, schema: Schema) -> Any:
    if schema.get("type") == "array":
        return [item.strip() for item in text.split(",") if item.strip()]
    return fit(text.strip(), schema, convert=True)


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(value)
    return value if isinstance(value, str) else to_json(msgspec.to_builtins(value)).decode()
