"""`quire upgrade`."""

import asyncio
import shlex
from typing import Literal

import click

from quire.cli.environment import env
from quire.cli.output import show


@click.command()
@click.option(
    "--channel",
    type=click.Choice(["latest", "beta", "dev"]),
    default="latest",
    help="From git: the newest release tag (the default), pre-releases too, or the default branch.",
)
@click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
@click.option(
    "--skip-migrations", is_flag=True, expose_value=False, help="No effect: there are none yet."
)
def upgrade(channel: Literal["latest", "beta", "dev"], dry_run: bool) -> None:
    """Install a newer Quire from where this one came.

    That is a git repository or a folder, never a package index. The extras are kept.

    \b
    Example:
      quire upgrade --channel=beta --dry-run
    """
    from quire.admin.upkeep.belongings import require_no_open_session
    from quire.admin.upkeep.installation import installation
    from quire.admin.upkeep.installers import ManualStepError, output_of
    from quire.admin.upkeep.upgrading import plan_upgrade

    before = installation()
    show(f"This is Quire {before.label}.")
    try:
        plan = asyncio.run(plan_upgrade(before, channel))
    except ManualStepError as error:
        if not dry_run:
            raise
        return show(str(error))
    show(plan.offer)
    if not plan.commands:
        return show("There is nothing newer on this channel.")
    if not dry_run:
        # A running Quire loads modules as it needs them, and would mix the two versions.
        require_no_open_session(env.paths)
    for command in plan.commands:
        show(f"{'Would run' if dry_run else 'Running'}: {shlex.join(command)}")
        if not dry_run:
            asyncio.run(output_of(command))
    if not dry_run:
        show(f"Quire was {before.label}, and is now {installation().label}.")
    return show("No migrations exist yet, so settings and sessions stay as they are.")
