"""`quire targets check`."""

import asyncio

import click

from quire.cli.completion import complete_target
from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json
from quire.core.text import table


@click.command()
@click.argument("name", metavar="[ID]", required=False, shell_complete=complete_target)
@click.option("--model", metavar="NAME", help="With this model.")
@json_option
@click.pass_context
def check(ctx: click.Context, name: str | None, model: str | None, as_json: bool) -> None:
    """Play a short real session against a target, and say what works.

    It takes about eight requests. The exit status is 1 if a step fails.

    \b
    Example:
      quire targets check lab
    """
    from quire.admin.target_check import check_target
    from quire.models.route import ModelChoice, choose_target

    target = choose_target(env.load_settings(), ModelChoice(name))
    with env.show_progress() as progress:
        report = asyncio.run(check_target(target, model, env.api_key, progress.redraw, progress))
    if as_json:
        show_json(report)
    else:
        show(f"{report.target}/{report.model}, with {report.window:,} tokens\n")
        show("\n".join([table(report.rows), "", *report.notes]))
    ctx.exit(not report.passed)
