"""What a CMake preset makes of a call of `ctest` or `cmake --build`."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.project.checks import read_start
from quire.project.evidence.runners import RunnerCall

_FILES = ("CMakePresets.json", "CMakeUserPresets.json")
_NARROWING = ("filter", "overwriteConfigurationFile", "nativeToolOptions")


def with_preset(call: RunnerCall, start: Path) -> RunnerCall:
    """Give a call its preset's folder and variables. One that may narrow it joins its words."""
    if not call.preset:
        return call
    narrowed = replace(call, rest=("--preset", call.preset, *call.rest), builds_all=False)
    try:
        preset = _read(start, call.kind, call.preset)
        configure = _read(start, "configure", preset["configurePreset"])
        folder = _expand(configure["binaryDir"], start, configure["name"])
        variables = configure["environment"] | preset["environment"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return narrowed
    if "$" in folder or call.folder.strip("./"):
        return narrowed
    is_whole = (
        not any(preset.get(key) for key in _NARROWING)
        and preset.get("targets", "all") in ("all", ["all"], [])
        and "showOnly" not in str(preset.get("execution"))
    )
    given = {name: value for name, value in variables.items() if isinstance(value, str)}
    return replace(call if is_whole else narrowed, folder=folder, variables=call.variables | given)


def _read(source: Path, kind: str, name: str) -> dict[str, Any]:
    """Return a preset with all that it inherits. Files that these two include are not read."""
    files = (json.loads(read_start(source / each) or "{}") for each in _FILES)
    presets = {each["name"]: each for file in files for each in file.get(f"{kind}Presets", ())}

    def inherit(preset: dict[str, Any]) -> dict[str, Any]:
        parents = preset.get("inherits", [])
        names = [parents] if isinstance(parents, str) else parents
        merged: dict[str, Any] = {"environment": {}}
        for each in (*(inherit(presets[parent]) for parent in reversed(names)), preset):
            variables = merged["environment"] | each.get("environment", {})
            filters = merged.get("filter") or each.get("filter")  # CMake merges their parts
            merged |= each | {"environment": variables, "filter": filters}
        return merged

    return inherit(presets[name])


def _expand(text: str, source: Path, name: str) -> str:
    macros = {
        "sourceDir": source,
        "sourceParentDir": source.parent,
        "sourceDirName": source.name,
        "presetName": name,
    }
    for macro, value in macros.items():
        text = text.replace(f"${{{macro}}}", str(value))
    return text
