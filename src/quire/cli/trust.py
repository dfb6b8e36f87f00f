"""`quire trust` and `quire approvals`."""

from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_error, show_errors, show_json
from quire.core.errors import UsageError
from quire.core.text import MB, format_count, format_size, format_table
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.trust import hash_project_folder, load_consent, update_consent

_SHOWN_BYTES = 1 * MB


@click.command()
@click.option("--show", "only_show", is_flag=True, help="Print the files, and trust nothing.")
@click.option("--revoke", is_flag=True, help="Stop trusting this project.")
def trust(only_show: bool, revoke: bool) -> None:
    """Let this project's .quire files loosen policy, add targets and run commands.

    It prints what it trusts, and does not ask. Trust ends when any of the files changes.
    Files with a fault that would stop work are not trusted.

    \b
    Example:
      quire trust --show
    """
    project = env.root
    folder = project / PROJECT_FOLDER
    if revoke:
        update_consent(env.paths, project, lambda consent: replace(consent, trusted={}))
        return show(f"{folder} is not trusted.")
    if not (files := hash_project_folder(project)):
        above = next((p for p in project.parents if (p / PROJECT_FOLDER).is_dir()), None)
        advice = f" To trust the one above it, run this in {above}." if above else ""
        raise UsageError(f"There is nothing to trust in {folder}.{advice}")
    before = load_consent(env.paths, project).trusted
    for name, digest in files.items():
        state = (
            "new" if name not in before else "unchanged" if before[name] == digest else "changed"
        )
        show(f"{PROJECT_FOLDER}/{name} ({state}, sha256 {digest[:12]})")
        if state != "unchanged" or only_show:
            show(_preview_file(folder / name))
    for name in before.keys() - files.keys():
        show(f"{PROJECT_FOLDER}/{name} (removed)")
    show_errors(faults := list(_stopping_faults(project)))
    if only_show:
        return show(f"{folder} is {'trusted' if before == files else 'not trusted'}.")
    if faults:
        raise UsageError("Nothing was trusted. Mend the files, then run `quire trust` again.")
    update_consent(env.paths, project, lambda consent: replace(consent, trusted=files))
    return show(
        f"Trusted {format_count(len(files), 'file')}. `quire trust --revoke` takes that back."
    )


@click.command()
@click.option("--forget", type=click.IntRange(min=1), metavar="N", help="Withdraw number N.")
@click.option("--clear", is_flag=True, help="Withdraw them all.")
@json_option
def approvals(forget: int | None, clear: bool, as_json: bool) -> None:
    """List what you have approved for always in this project.

    \b
    Example:
      quire approvals --forget 2
    """
    project = env.root
    grants = load_consent(env.paths, project).grants
    if forget and forget > len(grants):
        raise UsageError(f"There is no approval {forget}. `quire approvals` lists them.")
    if withdrawn := grants if clear else grants[forget - 1 : forget] if forget else ():
        update_consent(
            env.paths,
            project,
            lambda c: replace(c, grants=tuple(g for g in c.grants if g not in withdrawn)),
        )
    grants = tuple(grant for grant in grants if grant not in withdrawn)
    if as_json:
        return show_json({"approvals": grants})
    for grant in withdrawn:
        show(f"Withdrawn: {grant}")
    rows = [[str(number), str(grant)] for number, grant in enumerate(grants, start=1)]
    return show(format_table(rows) if rows else "Nothing is approved for always here.")


def _stopping_faults(project: Path) -> Iterator[str]:
    """Yield the faults that would stop work in a trusted project, and warn of lesser ones."""
    from quire.extensions.hooks import load_hooks
    from quire.extensions.mcp_config import load_servers
    from quire.extensions.resources import ResourceFolders
    from quire.settings.layers import project_settings_files, read_settings
    from quire.settings.safety_file import load_safety_files
    from quire.settings.schema import Settings

    for path in project_settings_files(project):
        try:
            read_settings(path)
        except UsageError as error:
            yield str(error)
    for file in load_safety_files(env.paths, project):
        if file.fault and file.path.parent == project / PROJECT_FOLDER:
            yield file.fault
    folders = ResourceFolders(env.paths, project, Settings(), show_error, as_if_trusted=True)
    load_servers(folders)
    try:
        load_hooks(folders)
    except UsageError as error:
        yield str(error)


def _preview_file(path: Path) -> str:
    data = path.read_bytes()
    if b"\0" in data or len(data) > _SHOWN_BYTES:
        return f"    ({format_size(len(data))}, not shown: read it yourself)"
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    return "\n".join(f"    {line}" for line in lines)
