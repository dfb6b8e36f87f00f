"""`quire targets` and `quire models`."""

import asyncio
from typing import Any

import click

from quire.admin.targets import ModelRow, TargetRow, describe, runtime_named, save_target
from quire.cli.completion import complete_target
from quire.cli.configure import add_target, target_options
from quire.cli.environment import env
from quire.cli.output import complain, json_option, show, show_json
from quire.cli.profiles import fleet, profile
from quire.cli.target_check import check
from quire.core.errors import UsageError
from quire.core.text import table
from quire.models.keys import names_a_cloud
from quire.models.route import ModelChoice, choose_target
from quire.models.runtimes import IMPLIED
from quire.settings import targets as in_file
from quire.settings.credentials import amend_keys, stored_keys
from quire.settings.editing import editing

_only = click.option(
    "--target", "only", metavar="ID", shell_complete=complete_target, help="Only this one."
)


@click.group(invoke_without_command=True, commands=[check, fleet, profile])
@click.option("--probe", is_flag=True, help="Ask each server. The exit status is 1 on a fault.")
@_only
@json_option
@click.pass_context
def targets(ctx: click.Context, probe: bool, only: str | None, as_json: bool) -> None:
    """List, probe and change the places where your models are served.

    \b
    Examples:
      quire targets --probe
      quire targets use lab
    """
    if ctx.invoked_subcommand:
        return
    rows = _described(only, probe=probe)
    if as_json:
        show_json({"targets": rows})
    elif rows:
        cells = [
            [r.id, r.runtime, r.url or "", r.default_model or "", ", ".join(r.roles), r.status]
            for r in rows
        ]
        show(table([["ID", "RUNTIME", "URL", "MODEL", "ROLES", "STATE"], *cells]))
    else:
        show("There are no targets yet. `quire configure` sets one up.")
    ctx.exit(_complain(rows) if probe else 0)


@targets.command()
@target_options
def add(**flags: Any) -> None:
    """Add a target, or change one. The flags are those of `quire configure`.

    \b
    Example:
      quire targets add --id laptop --runtime ollama-native --model qwen3-coder
    """
    add_target(flags)


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
@click.option("--model", "--orchestrator-model", "model", metavar="NAME", help="With this model.")
@click.option("--background-model", metavar="NAME", help="Use it for background work too.")
@click.option("--fleet-target", metavar="ID", help="The target for workers.")
@click.option("--fleet-model", metavar="NAME", help="The model for workers.")
def use(name: str, model: str | None, **more: str | None) -> None:
    """Make a target the one that conversations and runs use.

    \b
    Example:
      quire targets use lab --model qwen3-coder-30b
    """
    fleet_target = more["fleet_target"] or (name if more["fleet_model"] else None)
    with editing(env.paths.settings) as draft:
        for role, target, chosen in (
            ("orchestrator", name, model),
            ("background", more["background_model"] and name, more["background_model"]),
            ("fleet", fleet_target, more["fleet_model"]),
        ):
            if target:
                in_file.require(draft, target, IMPLIED)
                in_file.assign(draft, role, target, chosen)
    show(f"Now using `{name}`.")


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
def remove(name: str) -> None:
    """Remove a target, and its stored key. The key stays if it is shared or a cloud runtime's.

    \b
    Example:
      quire targets remove laptop
    """
    paths = env.paths
    with editing(paths.settings) as draft:
        orphans = in_file.remove(draft, name)
        refs = [each.get("auth.apiKeyRef") for each in in_file.entries_in(draft).values()]
    if name in stored_keys(paths) and name not in refs and not names_a_cloud(name):
        amend_keys(paths, lambda keys: keys.pop(name))
    show(
        f"Removed `{name}`."
        + (f" These now have no target: {', '.join(orphans)}." if orphans else "")
    )


@targets.command()
@click.argument("old")
@click.argument("new")
def rename(old: str, new: str) -> None:
    """Rename a target, wherever your settings and keys name it.

    \b
    Example:
      quire targets rename server lab
    """
    paths = env.paths
    with editing(paths.settings) as draft:
        in_file.rename(draft, old, new)
        stored = stored_keys(paths)
        moves = old in stored and not names_a_cloud(old)
        if moves and names_a_cloud(new):
            raise UsageError(f"Its key would become the runtime `{new}`'s. Choose another name.")
        if moves and new in stored:
            raise UsageError(f"A key is stored as `{new}`. Run `quire auth logout {new}` first.")
        for other in in_file.entries_in(draft).values():
            if moves and other.get("auth.apiKeyRef") == old:
                other.set("auth.apiKeyRef", new)
    if moves:
        amend_keys(paths, lambda keys: keys.update({new: keys.pop(old)}))
    show(f"`{old}` is now `{new}`.")


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
@click.option("--runtime", required=True, metavar="NAME", help="`quire configure --list` has them.")
def convert(name: str, runtime: str) -> None:
    """Speak to a target's server as another runtime, at the same address.

    \b
    Example:
      quire targets convert laptop --runtime ollama-native
    """
    paths = env.paths
    with editing(paths.settings) as draft:
        old = in_file.entry(draft, name)
        url = old.get("url") or runtime_named(old.get("runtime")).url
    save_target(paths, name, {"runtime": runtime_named(runtime).id, "url": url}, {}, force=True)
    show(f"`{name}` is now {runtime_named(runtime).id}.")


@click.command()
@click.argument("search", nargs=-1)
@_only
@click.option("--offline", is_flag=True, help="Ask no server, and use what they last said.")
@json_option
@click.pass_context
def models(
    ctx: click.Context, search: tuple[str, ...], only: str | None, offline: bool, as_json: bool
) -> None:
    """List the models of your targets, with their windows and prices.

    \b
    Example:
      quire models coder --target lab
    """
    described = _described(only, probe=not offline)
    every = (row for target in described for row in target.models)
    rows = [r for r in every if all(w.lower() in f"{r.target}/{r.model}".lower() for w in search)]
    if as_json:
        show_json({"models": rows})
    elif rows:
        show(table([["TARGET", "MODEL", "WINDOW", "FROM", "$ IN/OUT", ""], *map(_cells, rows)]))
    else:
        show(
            "No model fits."
            if described
            else "There are no targets yet. `quire configure` sets one up."
        )
    _complain(described)
    ctx.exit(any(target.reachable is False for target in described))


def _described(only: str | None, *, probe: bool) -> list[TargetRow]:
    configuration = env.load_configuration()
    settings = configuration.settings
    chosen = [choose_target(settings, ModelChoice(only))] if only else settings.targets
    return asyncio.run(describe(configuration, chosen, env.paths, probe=probe, api_key=env.api_key))


def _complain(rows: list[TargetRow]) -> int:
    faults = [row.fault for row in rows if row.fault]
    for fault in faults:
        complain(fault)
    return int(bool(faults))


def _cells(row: ModelRow) -> list[str]:
    window = [f"{row.window:,}", row.window_origin or ""]
    price = "unknown" if row.input_price is None else f"{row.input_price:g}/{row.output_price:g}"
    return [row.target, row.model, *window, price, "loaded" if row.loaded else ""]
