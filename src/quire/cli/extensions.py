"""`quire extensions`."""

from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.options import scope_option, trust_advice
from quire.cli.output import json_option, show, show_error, show_json
from quire.core.errors import UsageError
from quire.core.text import did_you_mean, format_table
from quire.extensions import packages
from quire.extensions.packages import Extension, ExtensionManifest, Scope
from quire.settings.trust import is_trusted

_folder_argument = click.argument(
    "path", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group()
def extensions() -> None:
    """Install and switch extensions: folders of skills, prompt templates and hooks.

    \b
    Example:
      quire extensions install ../lab-tools
    """


@extensions.command()
@_folder_argument
@json_option
def discover(path: Path, as_json: bool) -> None:
    """List the extensions in or under a folder, without installing any.

    \b
    Example:
      quire extensions discover ~/src
    """
    rows = []
    for folder in packages.find_extensions(path):
        try:
            rows.append(_extension_row(packages.read_manifest(folder), folder, "valid"))
        except UsageError as error:
            show_error(str(error))
    _show_extensions(rows, as_json)


@extensions.command("list")
@click.option("--all", hidden=True, is_flag=True, expose_value=False)
@scope_option(None)
@json_option
def list_(scope: Scope | None, as_json: bool) -> None:
    """List the installed extensions.

    \b
    Example:
      quire extensions list
    """
    _show_extensions(
        [
            _extension_row(each.manifest, each.folder, _state_label(each))
            for each in _list_installed(scope)
        ],
        as_json,
    )


@extensions.command()
@_folder_argument
@scope_option("user")
@click.option("--force", is_flag=True, help="Replace one of that id.")
@json_option
def install(path: Path, scope: Scope, force: bool, as_json: bool) -> None:
    """Copy an extension in. Its hooks will run, so read them first.

    \b
    Example:
      quire extensions install ../lab-tools --project
    """
    home = packages.scope_folder(env.paths, env.root, scope)
    _show_change(packages.install(path, home, force=force), "installed", scope, as_json)


def _add_state_command(name: str, about: str) -> None:
    """Add `enable`, `disable` or `remove` to the group."""

    @extensions.command(name, help=f"{about}\n\n\b\nExample:\n  quire extensions {name} lab-tools")
    @click.argument("wanted", metavar="ID")
    @scope_option(None)
    @json_option
    def command(wanted: str, scope: Scope | None, as_json: bool) -> None:
        every = {each.manifest.id: each for each in _list_installed(scope)}
        if not (found := every.get(wanted.lower())):
            raise UsageError(f"There is no extension `{wanted}`. {did_you_mean(wanted, every)}")
        if name == "remove":
            packages.remove(found)
        else:
            packages.set_enabled(found, enabled=name == "enable")
        _show_change(found.folder, f"{name}d", found.scope, as_json)


_add_state_command("enable", "Use an extension again.")
_add_state_command("disable", "Keep an extension, but use nothing of it.")
_add_state_command("remove", "Delete Quire's copy of an extension.")


def _list_installed(scope: Scope | None) -> list[Extension]:
    every = packages.list_installed(env.paths, env.root, show_error)
    return [each for each in every if scope in (None, each.scope)]


def _state_label(extension: Extension) -> str:
    is_usable = extension.scope == "user" or is_trusted(env.paths, env.root)
    return "disabled" if not extension.is_enabled else "enabled" if is_usable else "untrusted"


def _extension_row(manifest: ExtensionManifest, folder: Path, state: str) -> dict[str, Any]:
    own = {"id": manifest.id, "version": str(manifest.version), "state": state}
    return own | {"path": str(folder), "description": manifest.description}


def _show_extensions(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return show_json({"extensions": rows})
    return show(format_table([list(row.values()) for row in rows]) if rows else "There are none.")


def _show_change(folder: Path, state: str, scope: Scope, as_json: bool) -> None:
    if as_json:
        return show_json({"path": str(folder), "state": state})
    return show(f"{folder} is {state}.{trust_advice(scope)}")
