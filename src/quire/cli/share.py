"""`quire share`."""

from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.options import (
    EXISTING_FILE,
    OUTPUT_FILE,
    combine_options,
    scope_option,
    trust_advice,
)
from quire.cli.output import json_option, show, show_error, show_json
from quire.core.errors import QuireError, UsageError
from quire.core.text import format_count, format_list, format_size, format_table
from quire.extensions.archives import (
    ArchivedFile,
    ArchiveKind,
    encode_archive,
    read_archive,
    read_preferences,
)
from quire.extensions.packages import Scope
from quire.settings.layers import flatten

_KINDS: dict[str, ArchiveKind] = {
    "context": "project-context",
    "prompts": "prompt",
    "skills": "skill",
    "settings": "settings",
    "extensions": "extension",
}
_archive_argument = click.argument("file", type=EXISTING_FILE)
_kind_options = combine_options(
    *(click.option(f"--{name}", is_flag=True, help=f"Choose the {name}.") for name in _KINDS)
)


@click.group()
def share() -> None:
    """Pass a handbook, templates, skills, extensions and preferences on, in one file.

    \b
    Example:
      quire share export --out lab.json
    """


@share.command()
@click.option("--out", required=True, type=OUTPUT_FILE)
@scope_option("project")
@click.option("--both", is_flag=True, help="Yours and the project's.")
@_kind_options
@click.option("--all", hidden=True, is_flag=True, expose_value=False)
@click.option("--force", is_flag=True, help="Replace a file that is there.")
def export(out: Path, scope: Scope, both: bool, force: bool, **chosen: bool) -> None:
    """Write an archive, by default of every kind. A file that may hold a key is left out.

    \b
    Example:
      quire share export --user --skills --out skills.json
    """
    from quire.admin.sharing import collect_shareable

    if out.exists() and not force:
        raise UsageError(f"{out} is there already. --force replaces it.")
    kinds = [kind for name, kind in _KINDS.items() if chosen[name] or not any(chosen.values())]
    scopes: list[Scope] = ["user", "project"] if both else [scope]
    files, held = collect_shareable(env.paths, env.root, scopes, kinds)
    for each in held:
        show_error(f"Left out the {each.type} file {each.relative_path}, which may hold a key.")
    if not files:
        raise UsageError("There is nothing to share. --user takes your own files.")
    out.write_bytes(encode_archive(files))
    show(f"Wrote {format_count(len(files), 'file')} to {out}.")


@share.command()
@_archive_argument
@json_option
def inspect(file: Path, as_json: bool) -> None:
    """Check an archive, and list what it holds.

    \b
    Example:
      quire share inspect lab.json
    """
    archive = read_archive(file)
    if as_json:
        return show_json(
            {"manifest": archive.manifest, "files": list(map(_file_json, archive.files))}
        )
    rows = [[f.type, f.scope, f.relative_path, _describe_content(f)] for f in archive.files]
    return show(format_table(rows) or "It is empty.")


@share.command("import")
@_archive_argument
@scope_option("project")
@click.option("--dry-run", is_flag=True, help="Only show what would be written.")
@click.option("--force", is_flag=True, help="Replace what differs.")
@json_option
def import_(file: Path, scope: Scope, dry_run: bool, force: bool, as_json: bool) -> None:
    """Take in an archive. If one file would be replaced, none is written.

    Files go to the project unless you give --user, since what is in your config folder is trusted.

    \b
    Example:
      quire share import lab.json --dry-run
    """
    from quire.admin.sharing import plan_archive_import, write_incoming

    incoming = plan_archive_import(env.paths, env.root, read_archive(file), scope)
    conflicts = [str(each.path) for each in incoming if each.state == "conflict"]
    will_write = not dry_run and (force or not conflicts)
    for each in incoming:
        if will_write and each.state != "same":
            write_incoming(each)
    if as_json:
        files = [
            _file_json(each.file) | {"path": str(each.path), "state": each.state}
            for each in incoming
        ]
        show_json({"written": will_write, "files": files})
    else:
        last = f"It is imported.{trust_advice(scope)}" if will_write else "Nothing was written."
        rows = [[each.state, str(each.path), _describe_content(each.file)] for each in incoming]
        show(f"{format_table(rows)}\n{last}".strip())
    if not (will_write or dry_run):
        raise QuireError(f"It would replace {format_list(conflicts, 3)}. --force does that.")


def _describe_content(file: ArchivedFile) -> str:
    """Return a file's size or, since settings are few, all of its settings."""
    if file.type != "settings":
        return format_size(len(file.data))
    return ", ".join(f"{key}: {value}" for key, value in flatten(read_preferences(file)))


def _file_json(file: ArchivedFile) -> dict[str, Any]:
    own = {"type": file.type, "scope": file.scope, "relativePath": file.relative_path}
    return own | {"sha256": file.sha256, "size": len(file.data)}
