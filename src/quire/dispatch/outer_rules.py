"""The safety rules that hold for a node's copy of a project, and are in no file of it."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from quire.safety.paths import BUILT_IN, path_rules
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.safety_file import SafetyFile, SafetyFileRules

_SERVERS = "../../../../servers"
"""The folder of a `workdir` that has the keys of served models, as seen from a copy."""


def outer_rules(paths: Paths, project: Path, safety: Sequence[SafetyFile]) -> SafetyFileRules:
    """Return the rules of the user's file and of the folders above the project, as one file.

    The user's paths hold on the node as they are written, and all hold for the copy as they do for
    the project.
    """
    outer = [each for each in safety if each.path.parent != project / PROJECT_FOLDER]
    own = next((f.rules for f in outer if f.path.parent == paths.config), SafetyFileRules())
    listed = {key: list(entries) for key, entries in own.path_lists.items()}
    for rule in path_rules(project, Path.home().resolve(), paths, outer):
        if rule.origin != BUILT_IN and (entry := _within(project, rule.pattern)):
            listed[rule.key].append(entry)
    listed["zeroAccessPaths"].append(_SERVERS)
    every = [each.rules for each in outer]
    confirmed = (c for rules in every if rules is not own for c in rules.commands)
    return SafetyFileRules(
        disable_default_path_policy=any(each.disable_default_path_policy for each in every),
        damage_control="ask" if any(each.damage_control == "ask" for each in every) else "deny",
        zero_access_paths=listed["zeroAccessPaths"],
        read_only_paths=listed["readOnlyPaths"],
        no_write_paths=listed["noWritePaths"],
        no_delete_paths=listed["noDeletePaths"],
        deny=[command for each in every for command in each.deny],
        ask=[
            *(command for each in every for command in each.ask),
            *(each.command for each in confirmed if each.require_confirmation),
        ],
        allow=[command for each in every for command in each.allow],
        allow_outside=[command for each in every for command in each.allow_outside],
        commands=own.commands,
    )


def _within(root: Path, pattern: str) -> str | None:
    """Return the part of an absolute glob that applies inside a folder, as a relative entry."""
    parts = pattern.split("/")[1:]
    for name in root.parts[1:]:
        if not parts or parts[0] == "**":
            break
        if not fnmatchcase(name.casefold(), parts.pop(0).casefold()):
            return None
    return "/".join([".", *parts]).replace(glob.escape("["), "[")
