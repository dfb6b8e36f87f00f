"""`quire paths`."""

import click
from msgspec.structs import asdict

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json
from quire.core.text import format_table


@click.command()
@json_option
def paths(as_json: bool) -> None:
    """Show where Quire keeps its files.

    QUIRE_HOME moves all four folders. QUIRE_CONFIG_DIR, QUIRE_DATA_DIR, QUIRE_STATE_DIR and
    QUIRE_CACHE_DIR move one each.

    \b
    Example:
      QUIRE_HOME=/scratch/quire quire paths
    """
    roots = {name: str(path) for name, path in asdict(env.paths).items()}
    if as_json:
        show_json(roots)
    else:
        show(format_table([[name, path] for name, path in roots.items()]))
