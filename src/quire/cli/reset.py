"""`quire reset` and `quire uninstall`."""

import shlex
from collections.abc import Collection
from typing import get_args

import click

from quire.admin.upkeep import belongings
from quire.admin.upkeep.belongings import LocationContents, Part
from quire.cli.environment import env
from quire.cli.output import has_terminal, show
from quire.core.errors import QuireError, UsageError
from quire.core.text import listed, size_label, table

_dry_run = click.option("--dry-run", is_flag=True, help="List it, and remove nothing.")
_yes = click.option(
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
@_dry_run
@_yes
def reset(everything: bool, dry_run: bool, yes: bool, **chosen: bool) -> None:
    """Remove what Quire has stored, for all projects.

    It lists what it will remove, and asks. Other files in the same folders stay.

    \b
    Example:
      quire reset --cache --dry-run
    """
    parts = [part for part in get_args(Part) if everything or chosen[part]]
    _clear(parts or ["state"], dry_run, yes)


@click.command()
@click.option("--remove-binary", is_flag=True, help="Remove the package too, with its installer.")
@_dry_run
@_yes
def uninstall(remove_binary: bool, dry_run: bool, yes: bool) -> None:
    """Remove all that Quire has stored, as `quire reset --all` does.

    That includes keys, receipts, and your own skills, prompts and hooks. It lists what it will
    remove, and asks. The .quire folders of your projects stay.

    \b
    Example:
      quire uninstall --remove-binary --dry-run
    """
    import asyncio

    from quire.admin.upkeep.installation import installation
    from quire.admin.upkeep.installers import ManualStepError, output_of, removal_command

    command = advice = None
    if not remove_binary:
        advice = "The program stays. `quire uninstall --remove-binary` removes that too."
    else:
        try:
            command = removal_command(installation())
        except ManualStepError as error:
            advice = str(error)
    also = f"The program, with: {shlex.join(command)}" if command else None
    _clear(get_args(Part), dry_run, yes, also)
    if not dry_run:
        belongings.remove_empty_roots(env.paths)
        if command:
            asyncio.run(output_of(command))
            show("Removed the program.")
        elif remove_binary:
            raise ManualStepError(advice)
    if advice:
        show(advice)


def _clear(parts: Collection[Part], dry_run: bool, yes: bool, also: str | None = None) -> None:
    """List, ask and remove. `also` is something more for the user to agree to."""
    paths = env.paths
    found = belongings.survey(paths, parts)
    going = [each for each in found if each.items]
    if going:
        show(table([["PART", "SIZE", "WHAT", "WHERE"], *map(_row, going)]))
    else:
        show(f"Quire has stored nothing for: {', '.join(parts)}.")
    if also:
        show(also)
    if others := [str(path) for each in found for path in each.others]:
        show(f"Left alone, as links or not Quire's: {listed(others, 5)}")
    if "config" in parts and "auth" not in parts and paths.credentials.exists():
        show("The keys stay. Add --auth to remove them too.")
    if dry_run:
        return show("This was a dry run. Nothing was removed.")
    if not (going or also):
        return None
    belongings.require_no_open_session(paths)
    if not yes:
        _confirm()
        belongings.require_no_open_session(paths)  # one may have opened while the question stood
    belongings.remove(found)
    return show(f"Removed {size_label(sum(each.size for each in going))}.") if going else None


def _row(found: LocationContents) -> list[str]:
    shelf = found.shelf
    what = shelf.holds + (" (only the link)" if shelf.path.is_symlink() else "")
    return [shelf.part, size_label(found.size), what, str(shelf.path)]


def _confirm() -> None:
    if not has_terminal():
        raise UsageError("Nothing was removed, as there is no terminal to ask at. Add --yes.")
    if not click.confirm("Remove this for good?"):
        raise QuireError("Nothing was removed.")
