"""`quire components` and `quire evolve`."""

from pathlib import Path

import click
import msgspec

from quire.cli.environment import env
from quire.cli.options import EXISTING_FILE, OUTPUT_FILE
from quire.cli.output import json_option, show, show_errors, show_json
from quire.core.records import now, to_json
from quire.core.text import format_count, format_table
from quire.evals import manifests
from quire.evals.components import (
    FORMAT_VERSION,
    ComponentSnapshot,
    changes_between,
    list_components,
    read_snapshot,
)
from quire.workspace.git import head_commit


@click.group()
def components() -> None:
    """Show the hashes of the prompts, tools, recipes and rules that every eval records.

    \b
    Example:
      quire components list
    """


@components.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List Quire's own components, yours and this project's.

    \b
    Example:
      quire components list --json
    """
    found = _take_snapshot()
    rows = [[each.content_hash[:12], each.id] for each in found.components]
    return show_json(found) if as_json else show(format_table(rows))


@components.command()
@click.option("--out", required=True, type=OUTPUT_FILE)
def snapshot(out: Path) -> None:
    """Save that list, to compare with later.

    \b
    Example:
      quire components snapshot --out before.json
    """
    found = _take_snapshot()
    out.write_bytes(to_json(found) + b"\n")
    show(f"Wrote {format_count(len(found.components), 'component')} to {out}.")


@components.command()
@click.option(
    "--from", "before", required=True, type=EXISTING_FILE, help="A snapshot, or an eval's result."
)
@click.option("--to", "after", type=EXISTING_FILE, help="Another; by default, things as they are.")
@json_option
def diff(before: Path, after: Path | None, as_json: bool) -> None:
    """Say which components were added, removed or changed.

    \b
    Example:
      quire components diff --from before.json
    """
    newer = read_snapshot(after) if after else _take_snapshot().components
    changes = changes_between(read_snapshot(before), newer)
    return show_json(changes) if as_json else show("\n".join(changes.lines) or "Nothing changed.")


@click.group()
def evolve() -> None:
    """Keep a record of why the agent was changed.

    \b
    Example:
      quire evolve manifest init > change.json
    """


@evolve.group()
def manifest() -> None:
    """Write down a change's cause, its predicted effects and its evidence, before making it.

    \b
    Example:
      quire evolve manifest validate change.json
    """


@manifest.command()
def init() -> None:
    """Print a manifest to fill in.

    \b
    Example:
      quire evolve manifest init > change.json
    """
    show(msgspec.json.format(to_json(manifests.blank_manifest(head_commit(env.root)))).decode())


@manifest.command()
@click.argument("file", type=EXISTING_FILE)
def validate(file: Path) -> None:
    """Check a manifest. The status is 1 if something is missing from it.

    \b
    Example:
      quire evolve manifest validate change.json
    """
    show(f"valid manifest: {_read_valid_manifest(file).iteration_id}")


@manifest.command()
@click.argument("file", type=EXISTING_FILE)
def summarize(file: Path) -> None:
    """Show a valid manifest's changes, a line each.

    \b
    Example:
      quire evolve manifest summarize change.json
    """
    found = _read_valid_manifest(file)
    show(f"{found.iteration_id} on {found.base_git_sha[:12] or 'no commit'}")
    show(format_table(manifests.summary_rows(found)))


def _take_snapshot() -> ComponentSnapshot:
    return ComponentSnapshot(FORMAT_VERSION, now(), list_components(env.paths, env.root))


def _read_valid_manifest(file: Path) -> manifests.ChangeManifest:
    """Read a manifest. If it has faults, print them and exit with 1."""
    found = manifests.read_manifest(file)
    known = {each.id for each in _take_snapshot().components}
    if faults := list(manifests.manifest_faults(found, env.paths, known)):
        show_errors(faults)
        env.exit(1)
    return found
