"""`quire doctor`."""

import asyncio

import click

from quire.admin.doctor import DoctorFinding, diagnose, fix_installation
from quire.cli.environment import env
from quire.cli.output import confirm, json_option, show, show_error, show_json
from quire.core.errors import QuireError
from quire.core.text import format_table


@click.command()
@click.option("--fix", is_flag=True, help="First make missing folders, and make the keys private.")
@click.option(
    "--all-nodes", is_flag=True, help="Run a job even on a node that only serves a model."
)
@json_option
@click.pass_context
def doctor(ctx: click.Context, fix: bool, all_nodes: bool, as_json: bool) -> None:
    """Check the settings, targets, policy, sandbox and nodes, and say what is not enforced.

    The exit status is 1 if anything is an error.

    \b
    Example:
      quire doctor
    """
    fixed = fix_installation(env.paths) if fix else []
    findings = [DoctorFinding("fixed", "ok", text) for text in fixed]
    findings += asyncio.run(_findings(all_nodes))
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        show_json({"ok": healthy, "findings": findings})
    else:
        show(format_table([[each.level, each.subject, each.text] for each in findings]))
        for node in filter(None, (each.install_on for each in findings)):
            if confirm("", f"Install this Quire on {node} now?"):
                _install(ctx, node)
    ctx.exit(0 if healthy else 1)


def _install(ctx: click.Context, node: str) -> None:
    """Install on a node. If that fails, the next node is still offered."""
    from quire.cli.fleet import install

    try:
        ctx.invoke(install, node=node)
    except QuireError as error:
        show_error(str(error))


async def _findings(all_nodes: bool) -> list[DoctorFinding]:
    return [finding async for finding in diagnose(env.paths, env.root, all_nodes=all_nodes)]
