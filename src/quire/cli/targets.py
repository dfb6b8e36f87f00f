"""`quire targets` and `quire models`."""

import asyncio
from typing import Any

import click

from quire.admin.targets import (
    ModelRow,
    TargetRow,
    assign_roles,
    convert_target,
    describe_targets,
    find_runtime,
    remove_target,
    rename_target,
)
from quire.cli.completion import complete_target
from quire.cli.configure import add_target, target_options
from quire.cli.environment import env
from quire.cli.output import json_option, show, show_errors, show_json, show_table
from quire.cli.profiles import fleet, profile
from quire.core.errors import UsageError
from quire.core.text import format_table
from quire.models.route import ModelChoice, choose_target

_NO_TARGETS = "There are no targets yet. `quire configure` sets one up."
_target_option = click.option(
    "--target", "only", metavar="ID", shell_complete=complete_target, help="Only this one."
)


@click.group(invoke_without_command=True, commands=[fleet, profile])
@click.option("--probe", is_flag=True, help="Ask each server. The exit status is 1 on a fault.")
@_target_option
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
    rows = _describe_chosen(only, probe=probe)
    if as_json:
        show_json({"targets": rows})
    else:
        cells = [
            [r.id, r.runtime, r.url or "", r.default_model or "", ", ".join(r.roles), r.status]
            for r in rows
        ]
        show_table(["ID", "RUNTIME", "URL", "MODEL", "ROLES", "STATE"], cells, empty=_NO_TARGETS)
    env.exit(_show_faults(rows) if probe else 0)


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
    routes = {"orchestrator": (name, model)}
    if more["background_model"]:
        routes["background"] = name, more["background_model"]
    if fleet_target:
        routes["fleet"] = fleet_target, more["fleet_model"]
    assign_roles(env.paths, routes)
    show(f"Now using `{name}`.")


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
def remove(name: str) -> None:
    """Remove a target, and its stored key. The key stays if it is shared or a cloud runtime's.

    \b
    Example:
      quire targets remove laptop
    """
    orphans = remove_target(env.paths, name)
    note = f" These now have no target: {', '.join(orphans)}." if orphans else ""
    show(f"Removed `{name}`.{note}{_note_on_job(name)}")


@targets.command()
@click.argument("old")
@click.argument("new")
def rename(old: str, new: str) -> None:
    """Rename a target, wherever your settings and keys name it.

    \b
    Example:
      quire targets rename server lab
    """
    rename_target(env.paths, old, new)
    show(f"`{old}` is now `{new}`.{_note_on_job(old)}")


def _note_on_job(name: str) -> str:
    note = f" If its job still runs, `quire targets stop {name}` ends it."
    return note if _was_launched(name) else ""


def _was_launched(name: str) -> bool:
    from quire.dispatch.serving.launches import LaunchFile

    return LaunchFile(env.paths, name).path.exists()


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
def stop(name: str) -> None:
    """End the job that serves a target, whether it is queued or running.

    \b
    Example:
      quire targets stop big
    """
    from quire.dispatch.serving.job import stop_job

    paths = env.paths
    if not _was_launched(name) and not choose_target(env.load_settings(), ModelChoice(name)).serve:
        raise UsageError(f"Target `{name}` has no `serve`, so Quire does not run its server.")
    job = env.run_with_processes(lambda runner: stop_job(paths, name, runner))
    show(f"Stopped {job}." if job else f"`{name}` is not running.")


@targets.command()
@click.argument("name", metavar="ID", shell_complete=complete_target)
@click.option("--runtime", required=True, metavar="NAME", help="`quire configure --list` has them.")
def convert(name: str, runtime: str) -> None:
    """Speak to a target's server as another runtime, at the same address.

    \b
    Example:
      quire targets convert laptop --runtime ollama-native
    """
    convert_target(env.paths, name, runtime)
    show(f"`{name}` is now {find_runtime(runtime).id}.")


@targets.command()
@click.argument("name", metavar="[ID]", required=False, shell_complete=complete_target)
@click.option("--model", metavar="NAME", help="With this model.")
@json_option
def check(name: str | None, model: str | None, as_json: bool) -> None:
    """Play a short real session against a target, and say what works.

    It takes about eight requests, and starts the job of a served target. The exit status is 1 if
    a step fails.

    \b
    Example:
      quire targets check lab
    """
    from quire.admin.target_check import check_target

    target = choose_target(env.load_settings(), ModelChoice(name))
    with env.show_progress() as progress:
        report = asyncio.run(
            check_target(target, model, env.api_key, progress.set_status, progress)
        )
    if as_json:
        show_json(report)
    else:
        show(f"{report.target}/{report.model}, with {report.window:,} tokens\n")
        show("\n".join([format_table(report.rows), "", *report.notes]))
    env.exit(not report.passed)


@click.command()
@click.argument("search", nargs=-1)
@_target_option
@click.option("--offline", is_flag=True, help="Ask no server, and use what they last said.")
@json_option
def models(search: tuple[str, ...], only: str | None, offline: bool, as_json: bool) -> None:
    """List the models of your targets, with their windows and prices.

    \b
    Example:
      quire models coder --target lab
    """
    described = _describe_chosen(only, probe=not offline, offline=offline)
    every = (row for target in described for row in target.models)
    rows = [r for r in every if all(w.lower() in f"{r.target}/{r.model}".lower() for w in search)]
    if as_json:
        show_json({"models": rows})
    else:
        heading = ["TARGET", "MODEL", "WINDOW", "FROM", "$ IN/OUT", ""]
        show_table(
            heading, map(_model_row, rows), empty="No model fits." if described else _NO_TARGETS
        )
    _show_faults(described)
    env.exit(any(target.reachable is False for target in described))


def _describe_chosen(only: str | None, *, probe: bool, offline: bool = False) -> list[TargetRow]:
    configuration = env.load_configuration()
    settings = configuration.settings
    chosen = [choose_target(settings, ModelChoice(only))] if only else settings.targets
    return asyncio.run(
        describe_targets(
            configuration, chosen, env.paths, probe=probe, offline=offline, api_key=env.api_key
        )
    )


def _show_faults(rows: list[TargetRow]) -> bool:
    """Print the targets' faults, and tell whether there were any."""
    faults = [row.fault for row in rows if row.fault]
    show_errors(faults)
    return bool(faults)


def _model_row(row: ModelRow) -> list[str]:
    window = [f"{row.window:,}", row.window_origin or ""]
    price = "unknown" if row.input_price is None else f"{row.input_price:g}/{row.output_price:g}"
    return [row.target, row.model, *window, price, "loaded" if row.loaded else ""]
