"""`quire config`."""

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json
from quire.core.records import to_json
from quire.core.text import format_table
from quire.settings.report import effective_values


@click.command()
@click.argument("action", type=click.Choice(["inspect"]), required=False, expose_value=False)
@json_option
def config(as_json: bool) -> None:
    """Show the settings in force here, and where each comes from.

    \b
    Example:
      quire config --json
    """
    configuration = env.load_configuration(show_warnings=not as_json)
    values = effective_values(configuration)
    if as_json:
        return show_json({"settings": values, "warnings": configuration.warnings})
    rows = [
        [v.key, to_json(v.value).decode(), v.origin + ("" if v.used else " (no effect)")]
        for v in values
    ]
    return show(format_table(rows))
