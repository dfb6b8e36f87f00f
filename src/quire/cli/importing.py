"""`quire import`."""

from pathlib import Path

import click
from msgspec import to_builtins

from quire.cli.environment import env
from quire.cli.output import confirm, json_option, show, show_json
from quire.core.text import format_count, format_table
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
    from quire.admin.imports import plan_clio_import

    plan = plan_clio_import(env.paths, env.root)
    items = [item for item, _ in plan]
    to_copy = [(item, copy) for item, copy in plan if item.fate == "copy"]
    if not as_json:
        show(format_table([[each.fate, str(each.source), each.note] for each in items]))
    count = format_count(len(to_copy), "item")
    will_copy = (
        bool(to_copy) and not dry_run and (yes or (not as_json and confirm("", f"Copy {count}?")))
    )
    for _, copy in to_copy if will_copy else ():
        copy()
    if as_json:
        show_json({"copied": will_copy, "items": to_builtins(items, enc_hook=str)})
    elif not will_copy:
        show("Nothing was copied." + (" --yes copies without asking." if to_copy else ""))
    else:
        is_in_project = any(
            (i.target or Path()).is_relative_to(env.root / PROJECT_FOLDER) for i, _ in to_copy
        )
        trust = (
            f" Read the files in {PROJECT_FOLDER}, then run `quire trust`." if is_in_project else ""
        )
        show(f"Copied {count}.{trust} `quire doctor` checks the result.")
