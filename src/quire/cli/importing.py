"""`quire import`."""

from pathlib import Path

import click
from msgspec import to_builtins

from quire.cli.environment import env
from quire.cli.output import agrees, json_option, show, show_json
from quire.core.text import counted, table
from quire.settings.paths import PROJECT_FOLDER


@click.group("import")
def import_() -> None:
    """Move in from another program. `quire share import` takes an archive.

    \b
    Example:
      quire import clio
    """


@import_.command()
@click.option("-y", "--yes", is_flag=True, help="Copy without asking.")
@click.option("--dry-run", is_flag=True, help="Only show what would be copied.")
@json_option
def clio(yes: bool, dry_run: bool, as_json: bool) -> None:
    """Show what Clio Coder has for you and this project, and copy it once you agree.

    The originals stay as they are, and so does every file that Quire already has.

    \b
    Example:
      quire import clio --yes
    """
    from quire.admin.importing.clio import planned

    moves = planned(env.paths, env.root)
    items, due = [item for item, _ in moves], [move for move in moves if move[0].fate == "copy"]
    if not as_json:
        show(table([[each.fate, str(each.source), each.note] for each in items]))
    asking = counted(len(due), "item")
    copies = bool(due) and not dry_run and (yes or (not as_json and agrees("", f"Copy {asking}?")))
    for _, copy in due if copies else ():
        copy()
    if as_json:
        show_json({"copied": copies, "items": to_builtins(items, enc_hook=str)})
    elif not copies:
        show("Nothing was copied." + (" --yes copies without asking." if due else ""))
    else:
        is_here = any(
            (i.target or Path()).is_relative_to(env.root / PROJECT_FOLDER) for i, _ in due
        )
        trust = f" Read the files in {PROJECT_FOLDER}, then run `quire trust`." if is_here else ""
        show(f"Copied {asking}.{trust} `quire doctor` checks the result.")
