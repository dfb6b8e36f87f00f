"""/settings."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import msgspec

from quire.chat.commands.plan import end_plan_if_writable
from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import UsageError
from quire.core.records import to_json
from quire.core.schema import Schema, fit_to_schema, schema_of
from quire.core.screen import PickerRow
from quire.settings.editing import save_setting
from quire.settings.report import SettingValue, effective_values
from quire.settings.schema import Settings

_SET_ELSEWHERE = ("version", "targets.", "keybindings", "orchestrator.target", "orchestrator.model")


@command("settings [words]")
async def settings(chat: ChatController, query: str) -> None:
    """Change a setting, for this session or for good."""
    await chat.session.configure({})
    paths = chat.services.paths
    configuration = chat.services.config.configuration
    schemas = dict(_editable_keys(schema_of(Settings)))
    values = [
        v
        for v in effective_values(configuration)
        if v.used and v.key in schemas and not v.key.startswith(_SET_ELSEWHERE)
    ]
    choices = [PickerRow(v, v.key, _format_value(v.value), f"from {v.origin}") for v in values]
    if not (setting := await chat.screen.pick("Settings", choices, query)):
        return
    if (text := await _ask_value(chat, setting, schemas[setting.key])) is None:
        return
    value = _parse_value(text, schemas[setting.key])
    trial = copy(configuration)
    trial.origins = {}
    try:
        trial.override({setting.key: value}, "a trial")
    except UsageError as error:
        raise UsageError(f"`{text}` will not do, and nothing was changed. {error}") from None
    save = PickerRow("saved", "Save it", str(paths.settings))
    extents = [PickerRow("session", "For this session"), save]
    if how := await chat.screen.pick(f"{setting.key}: {_format_value(value)}", extents):
        if how == "saved":
            save_setting(paths, setting.key, value)
        await chat.session.configure({setting.key: value})
        extent = "saved" if how == "saved" else "for this session"
        chat.notify(f"{setting.key} is {_format_value(value)}, {extent}.")
        end_plan_if_writable(chat)


async def _ask_value(chat: ChatController, setting: SettingValue, schema: Schema) -> str | None:
    """Ask for a setting's new value, with a picker if it has few."""
    present = _format_value(setting.value)
    booleans = ["true", "false"] if schema.get("type") == "boolean" else []
    if options := schema.get("enum") or booleans:
        choices = [PickerRow(str(each), each, current=each == present) for each in options]
        return await chat.screen.pick(setting.key, choices)
    hint = ", parted by commas" if schema.get("type") == "array" else ""
    return await chat.screen.ask_text(setting.key + hint, present)


def _editable_keys(section: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Yield the keys that hold a scalar or a list of strings, each with its schema."""
    for name, schema in section.get("properties", {}).items():
        if schema.get("type") == "object":
            yield from _editable_keys(schema, f"{prefix}{name}.")
        elif schema.get("type") != "array" or schema.get("items", {}).get("type") == "string":
            yield prefix + name, schema


def _parse_value(text: str, schema: Schema) -> Any:
    if schema.get("type") == "array":
        return [item.strip() for item in text.split(",") if item.strip()]
    return fit_to_schema(text.strip(), schema, convert=True)


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(value)
    return value if isinstance(value, str) else to_json(msgspec.to_builtins(value)).decode()
