"""`quire extensions`."""

from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.options import scope_option, trust_advice
from quire.cli.output import complain, json_option, show, show_json
from quire.core.errors import UsageError
from quire.core.text import did_you_mean, table
from quire.extensions import packages
from quire.extensions.packages import Extension, ExtensionManifest, Scope
from quire.settings.trust import is_trusted

_folder = click.argument("path", type=click.Path(exists=True, file_okay=False, path_type=Path))


@click.group()
def extensions() -> None:
    """Install and switch extensions: folders of skills, prompt templates and hooks.

    \b
    Example:
      quire extensions install ../lab-tools
    """


@extensions.command()
@_folder
@json_option
def discover(path: Path, as_json: bool) -> None:
    """List the extensions in or under a folder, without installing any.

    \b
    Example:
      quire extensions discover ~/src
    """
    rows = []
    for folder in packages.extensions_under(path):
        try:
            rows.append(_row(packages.read_manifest(folder), folder, "valid"))
        except UsageError as error:
            complain(str(error))
    _print(rows, as_json)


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
    _print([_row(each.manifest, each.folder, _state(each)) for each in _installed(scope)], as_json)


@extensions.command()
@_folder
@scope_option("user")
@click.option("--force", is_flag=True, help="Replace one of that id.")
@json_option
def install(path: Path, scope: Scope, force: bool, as_json: bool) -> None:
    """Copy an extension in. Its hooks will run, so read them first.

    \b
    Example:
      quire extensions install ../lab-tools --project
    """
    home = packages.home_of(env.paths, env.root, scope)
    _report(packages.install(path, home, force=force), "installed", scope, as_json)


def _switch(name: str, about: str) -> None:
    @extensions.command(name, help=f"{about}\n\n\b\nExample:\n  quire extensions {name} lab-tools")
    @click.argument("wanted", metavar="ID")
    @scope_option(None)
    @json_option
    def command(wanted: str, scope: Scope | None, as_json: bool) -> None:
        every = {each.manifest.id: each for each in _installed(scope)}
        if not (found := every.get(wanted.lower())):
            raise UsageError(f"There is no extension `{wanted}`. {did_you_mean(wanted, every)}")
        if name == "remove":
            packages.remove(found)
        else:
            packages.set_enabled(found, enabled=name == "enable")
        _report(found.folder, f"{name}d", found.scope, as_json)


_switch("enable", "Use an extension again.")
_switch("disable", "Keep an extension, but use nothing of it.")
_switch("remove", "Delete Quire's copy of an extension.")


def _installed(scope: Scope | None) -> list[Extension]:
    every = packages.installed(env.paths, env.root, complain)
    return [each for each in every if scope in (None, each.scope)]


def _state(extension: Extension) -> str:
    is_usable = extension.scope == "user" or is_trusted(env.paths, env.root)
    return "disabled" if not extension.is_enabled else "enabled" if is_usable else "untrusted"


def _row(manifest: ExtensionManifest, folder: Path, state: str) -> dict[str, Any]:
    own = {"id": manifest.id, "version": str(manifest.version), "state": state}
    return own | {"path": str(folder), "description": manifest.description}


def _print(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return show_json({"extensions": rows})
    return show(table([list(row.values()) for row in rows]) if rows else "There are none.")


def _report(folder: Path, state: str, scope: Scope, as_json: bool) -> None:
    if as_json:
        return show_json({"path": str(folder), "state": state})
    return show(f"{folder} is {state}.{trust_advice(scope)}")
