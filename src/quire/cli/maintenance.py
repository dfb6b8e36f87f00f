"""`quire reset`, `quire uninstall` and `quire upgrade`."""

import asyncio
import shlex
from collections.abc import Collection
from typing import Literal, get_args

import click

from quire.admin.stored_data import (
    Category,
    LocationContents,
    find_stored_data,
    remove_empty_roots,
    remove_stored_data,
    require_no_open_job,
    require_no_open_session,
)
from quire.cli.environment import env
from quire.cli.output import has_terminal, show
from quire.core.errors import QuireError, UsageError
from quire.core.text import format_list, format_size, format_table

_dry_run_option = click.option("--dry-run", is_flag=True, help="List it, and remove nothing.")
_yes_option = click.option(
    "-y", "--yes", "--force", "yes", is_flag=True, help="Do not ask. Needed without a terminal."
)


@click.command()
@click.option(
    "--state",
    is_flag=True,
    help="Sessions, receipts, snapshots, runs of fleets and the audit log (the default).",
)
@click.option("--data", is_flag=True, help="Evidence bundles, lessons and the results of evals.")
@click.option("--cache", is_flag=True, help="Downloaded models and other caches.")
@click.option("--auth", is_flag=True, help="Stored API keys, and the key that signs your receipts.")
@click.option(
    "--config",
    is_flag=True,
    help="Settings, safety rules, trust, approvals, trusted signers, MCP servers, hooks, skills, "
    "prompts, extensions, recipes, the model catalog, and your handbook and profile.",
)
@click.option("--all", "everything", is_flag=True, help="All of these.")
@_dry_run_option
@_yes_option
def reset(everything: bool, dry_run: bool, yes: bool, **chosen: bool) -> None:
    """Remove what Quire has stored, for all projects.

    It lists what it will remove, and asks. Other files in the same folders stay.

    \b
    Example:
      quire reset --cache --dry-run
    """
    categories = [category for category in get_args(Category) if everything or chosen[category]]
    _confirm_and_remove(categories or ["state"], dry_run, yes)


@click.command()
@click.option("--remove-binary", is_flag=True, help="Remove the package too, with its installer.")
@_dry_run_option
@_yes_option
def uninstall(remove_binary: bool, dry_run: bool, yes: bool) -> None:
    """Remove all that Quire has stored, as `quire reset --all` does.

    That includes keys, receipts, and your own skills, prompts and hooks. It lists what it will
    remove, and asks. The .quire folders of your projects stay.

    \b
    Example:
      quire uninstall --remove-binary --dry-run
    """
    import asyncio

    from quire.admin.installation import (
        ManualStepError,
        find_installation,
        removal_command,
        run_command,
    )

    command = advice = None
    if not remove_binary:
        advice = "The program stays. `quire uninstall --remove-binary` removes that too."
    else:
        try:
            command = removal_command(find_installation())
        except ManualStepError as error:
            advice = str(error)
    extra_step = f"The program, with: {shlex.join(command)}" if command else None
    _confirm_and_remove(get_args(Category), dry_run, yes, extra_step)
    if not dry_run:
        remove_empty_roots(env.paths)
        if command:
            asyncio.run(run_command(command))
            show("Removed the program.")
        elif remove_binary:
            raise ManualStepError(advice)
    if advice:
        show(advice)


def _confirm_and_remove(
    categories: Collection[Category], dry_run: bool, yes: bool, extra_step: str | None = None
) -> None:
    """List what is stored, ask, and remove it. The question also covers `extra_step`."""
    paths = env.paths
    found = find_stored_data(paths, categories)
    to_remove = [each for each in found if each.items]
    if to_remove:
        show(format_table([["PART", "SIZE", "WHAT", "WHERE"], *map(_location_row, to_remove)]))
    else:
        show(f"Quire has stored nothing for: {', '.join(categories)}.")
    if extra_step:
        show(extra_step)
    if others := [str(path) for each in found for path in each.others]:
        show(f"Left alone, as links or not Quire's: {format_list(others, 5)}")
    if "config" in categories and "auth" not in categories and paths.credentials.exists():
        show("The keys stay. Add --auth to remove them too.")
    if dry_run:
        return show("This was a dry run. Nothing was removed.")
    if not (to_remove or extra_step):
        return None
    require_no_open_session(paths)
    if "state" in categories:
        require_no_open_job(paths)
    if not yes:
        _require_confirmation()
        require_no_open_session(paths)  # one may have opened while the question stood
    remove_stored_data(env.paths, found)
    return (
        show(f"Removed {format_size(sum(each.size for each in to_remove))}.") if to_remove else None
    )


def _location_row(found: LocationContents) -> list[str]:
    location = found.location
    what = location.description + (" (only the link)" if location.path.is_symlink() else "")
    return [location.category, format_size(found.size), what, str(location.path)]


def _require_confirmation() -> None:
    if not has_terminal():
        raise UsageError("Nothing was removed, as there is no terminal to ask at. Add --yes.")
    if not click.confirm("Remove this for good?"):
        raise QuireError("Nothing was removed.")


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
    from quire.admin.installation import ManualStepError, find_installation, run_command
    from quire.admin.upgrade import plan_upgrade

    before = find_installation()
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
            asyncio.run(run_command(command))
    if not dry_run:
        show(f"Quire was {before.label}, and is now {find_installation().label}.")
    return show("No migrations exist yet, so settings and sessions stay as they are.")
