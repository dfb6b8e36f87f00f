"""`quire fleet`."""

import asyncio
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_error, show_errors, show_json
from quire.core.errors import UsageError
from quire.core.text import format_table


@click.group()
def fleet() -> None:
    """Run contracts of several steps, and see or stop the workers of all your Quires.

    \b
    Example:
      quire fleet run build-test --var task="Make test_poisson pass"
    """


@fleet.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the contracts, and say whether each can be run here.

    \b
    Example:
      quire fleet list
    """
    from quire.dispatch.recipes import Recipes
    from quire.session.toolset import tool_capabilities
    from quire.settings.layers import load_configuration
    from quire.workflows.contract import FOLDER, contract_files, read_contract
    from quire.workflows.prepared import PreparedWorkflow, ProjectSetupError

    paths = env.paths
    root = env.root
    rows = []
    settings = load_configuration(paths, root).settings
    recipes = Recipes(
        paths, root, tool_capabilities(show_error), show_error, settings.delegation.agents
    )
    for name, path in contract_files(root).items():
        try:
            contract = read_contract(path)
            PreparedWorkflow(paths, root, contract, recipes, settings)
            state = "valid"
            detail = ", ".join(contract.steps)
        except UsageError as error:
            state = "setup" if isinstance(error, ProjectSetupError) else "invalid"
            detail = str(error).removeprefix(f"{path}: ")
        source = "project" if path.parent == root / FOLDER else "builtin"
        rows.append({"name": name, "source": source, "state": state, "detail": detail})
    if as_json:
        return show_json({"fleets": rows})
    return show(
        format_table([["FLEET", "FROM", "STATE", "STEPS"], *([*row.values()] for row in rows)])
    )


@fleet.command()
@click.argument("name")
@click.option("--var", "variables", metavar="NAME=TEXT", multiple=True, help="Fill in {{NAME}}.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and start nothing.")
@click.option("--resume", is_flag=True, help="Go on with its last run, if that did not succeed.")
@click.option("--autonomy", metavar="LEVEL", help="What its agents may do without asking.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")
@click.pass_context
def run(ctx: click.Context, /, name: str, variables: tuple[str, ...], **flags: Any) -> None:
    """Run a contract without asking anything.

    The exit status is 0 if every step succeeded and every loop resolved, 1 if not, and 2 if the
    run could not start or go on.

    \b
    Examples:
      quire fleet run sdlc --var task="Add a Neumann boundary" --dry-run
      quire fleet run sdlc --resume
    """
    from quire.cli.fleet_run import run_fleet

    values: dict[str, str] = {}
    for key, equals, text in (each.partition("=") for each in variables):
        if not equals or key.strip() in values:
            raise UsageError(f"Give each variable once, as in --var {key.strip() or 'task'}=TEXT.")
        values[key.strip()] = text
    options = flags | {"api_key": ctx.find_root().params["api_key"]}
    ctx.exit(asyncio.run(run_fleet(name, values, options)))


@fleet.command()
@json_option
def status(as_json: bool) -> None:
    """Show the slots, the nodes and the workers that are running.

    \b
    Example:
      quire fleet status --json
    """
    from quire.dispatch.nodes import NodePool
    from quire.settings.layers import load_configuration
    from quire.workflows.status import fleet_status, status_rows

    paths = env.paths
    root = env.root
    configuration = load_configuration(paths, root)
    show_errors(configuration.warnings)
    found = fleet_status(paths, configuration.settings, NodePool(paths, root))
    return show_json(found) if as_json else show(format_table(status_rows(found)))


@fleet.command()
@json_option
def drain(as_json: bool) -> None:
    """Start no new worker for an hour. Those that are running go on.

    \b
    Example:
      quire fleet drain
    """
    _set_draining(True, as_json, "Nothing new starts for an hour, or until `quire fleet resume`.")


@fleet.command()
@json_option
def resume(as_json: bool) -> None:
    """End a drain. To go on with a run, use `quire fleet run NAME --resume`.

    \b
    Example:
      quire fleet resume
    """
    _set_draining(False, as_json, "Workers can start again.")


def _set_draining(draining: bool, as_json: bool, words: str) -> None:
    from quire.dispatch.slots import set_draining
    from quire.workflows.status import admission_state

    slot_table = set_draining(env.paths, draining=draining)
    return show_json({"admission": admission_state(slot_table)}) if as_json else show(words)
