"""`quire fleet`."""

import asyncio
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_error, show_errors, show_json
from quire.core.errors import UsageError
from quire.core.text import format_table, one_line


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
    """Show the slots, the nodes, and the workers and batch jobs that are running.

    \b
    Example:
      quire fleet status --json
    """
    from quire.dispatch.batch_jobs.overview import JobOverview
    from quire.dispatch.nodes import NodePool
    from quire.settings.layers import load_configuration
    from quire.workflows.status import fleet_status, status_rows

    paths = env.paths
    root = env.root
    configuration = load_configuration(paths, root)
    show_errors(configuration.warnings)
    found = fleet_status(paths, configuration.settings, NodePool(paths, root))
    jobs = env.run_with_processes(
        lambda runner: JobOverview(paths, root, runner, show_error).unfinished()
    )
    if as_json:
        return show_json(found | {"batchJobs": jobs})
    *rows, totals = status_rows(found)
    for job in jobs:
        facts = one_line(job.state, 60), f"node {job.node}", one_line(job.command or "", 60)
        rows.append([f"job {job.id}", " · ".join(facts)])
    return show(format_table([*rows, totals]))


@fleet.command()
@click.argument("run_id", metavar="RUN")
@json_option
def cancel(run_id: str, as_json: bool) -> None:
    """Stop a worker, or a whole batch or contract's run, of any of your Quires.

    RUN is an id that `quire fleet status` shows, or the start of one. The command waits until the
    run has ended and has its receipt.

    \b
    Example:
      quire fleet cancel k3x9
    """
    from quire.workflows.cancelling import cancel_run

    settings = env.load_settings()
    done = env.run_with_processes(
        lambda runner: cancel_run(env.paths, env.root, settings, runner, run_id)
    )
    return show_json(done) if as_json else show(done.text)


@fleet.command()
@click.argument("node")
@click.option(
    "--wait",
    type=click.IntRange(1),
    default=30,
    metavar="SECONDS",
    help="How long a job may be queued before the login host stands in for the compute nodes.",
)
def install(node: str, wait: int) -> None:
    """Put this Quire on a node, which needs only Python: no network, no pip and no root.

    \b
    Example:
      quire fleet install hpc
    """
    from quire.admin.node_install.installer import NodeInstaller
    from quire.dispatch.nodes import find_node

    settings = env.load_settings(show_warnings=True)
    if (found := find_node(settings.fleet, node)) is None:
        raise UsageError("`local` is this machine. Name a node of fleet.nodes.")
    env.run_with_processes(
        lambda runner: NodeInstaller(env.paths, env.root, settings, found, runner, wait, show).run()
    )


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


@fleet.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--discard", is_flag=True, help="Drop the changes instead.")
@click.pass_context
def fetch(ctx: click.Context, run_id: str | None, discard: bool) -> None:
    """Merge the changes that an unfinished worker has left on a node, or list such runs.

    `quire undo` takes the merge back. The exit status is 1 if a file conflicts.

    \b
    Examples:
      quire fleet fetch
      quire fleet fetch k3v9x2m7q4ad
    """
    from quire.cli.fleet_fetch import fetch_or_list

    ctx.exit(asyncio.run(fetch_or_list(run_id, discard=discard)))


def _set_draining(draining: bool, as_json: bool, words: str) -> None:
    from quire.dispatch.slots import set_draining
    from quire.workflows.status import admission_state

    slot_table = set_draining(env.paths, draining=draining)
    return show_json({"admission": admission_state(slot_table)}) if as_json else show(words)
