"""`quire agents`, and the hidden `quire worker`."""

import sys

import click

from quire.cli.environment import env
from quire.cli.gc_pause import pause_gc
from quire.cli.output import is_pipe, json_option, show, show_error, show_json
from quire.core.errors import UsageError
from quire.core.text import format_table


@click.command()
@click.option("--all", "everything", is_flag=True, help="Include those that only the model starts.")
@json_option
def agents(everything: bool, as_json: bool) -> None:
    """List the agents that a worker can be.

    \b
    Example:
      quire agents
    """
    from quire.dispatch.recipes import Recipes
    from quire.session.toolset import tool_capabilities
    from quire.settings.layers import load_configuration

    paths = env.paths
    root = env.root
    delegates = load_configuration(paths, root).settings.delegation.agents
    recipes = Recipes(paths, root, tool_capabilities(show_error), show_error, delegates)
    listed = [each for each in recipes.all if everything or each.is_for_users]
    if as_json:
        return show_json({"agents": listed})
    rows = [[each.id, each.source, each.capability_class, each.description] for each in listed]
    return show(format_table([["AGENT", "FROM", "CLASS", "DESCRIPTION"], *rows]))


@click.command(hidden=True)
@click.pass_context
def worker(ctx: click.Context) -> None:
    """Serve an orchestrator over the standard streams. Quire starts this itself.

    \b
    Example:
      quire run --agent coder "Fix the build"
    """
    with pause_gc():
        import asyncio

        import quire.worker.agent  # noqa: F401  (while its task is still being planned)
        from quire.worker.main import serve

    if not is_pipe(sys.stdin):
        raise UsageError('Quire starts this itself. Use: quire run --agent coder "task"')
    ctx.exit(asyncio.run(serve()))
