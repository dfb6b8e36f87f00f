"""What a comparison is asked to do, in the options that `quire compare` and `verify` share."""

import math
import re
from collections.abc import Sequence
from typing import Any

import click

from quire.core.errors import UsageError
from quire.core.records import Record

USAGE = "[--base REF] [--build CMD] [--output GLOB]... -- CMD"
PARSING = {"allow_interspersed_args": False}
"""Click's settings, under which the options after the command's name are that command's."""


class ComparisonRequest(Record, frozen=True):
    """The options of a comparison, as they were given."""

    command: tuple[str, ...] = ()
    base: str = "HEAD"
    build: str | None = None
    outputs: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    relative: float | None = None
    absolute: float | None = None
    budget: float | None = None


def _check_amount(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("Give a finite number that is not negative.")
    return value


def _check_patterns(_context: click.Context, _option: click.Parameter, patterns: Any) -> Any:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise click.BadParameter(f"`{pattern}` is no regular expression: {error}.") from None
    return patterns


def _amount_option(name: str, metavar: str, text: str) -> click.Option:
    return click.Option([name], type=float, metavar=metavar, callback=_check_amount, help=text)


def request_parameters() -> list[click.Parameter]:
    """Return a parameter for each field of a `ComparisonRequest`."""
    return [
        click.Option(["--base"], default="HEAD", metavar="REF", help="The commit to compare with."),
        click.Option(
            ["--build"], metavar="CMD", help="How to build, if not as discovered. '' for no build."
        ),
        click.Option(
            ["--output", "outputs"],
            multiple=True,
            metavar="GLOB",
            help="Files to compare, or - for what the command prints.",
        ),
        click.Option(
            ["--ignore"],
            multiple=True,
            metavar="REGEX",
            callback=_check_patterns,
            help="Lines to leave out of text that validation.yaml does not name.",
        ),
        _amount_option("--relative", "ERROR", "The tolerance where validation.yaml has none."),
        _amount_option("--absolute", "ERROR", "The same, as an absolute error."),
        _amount_option("--budget", "SECONDS", "The time for the runs, without the builds."),
        click.Argument(["command"], nargs=-1, metavar="-- CMD"),
    ]


def parse_request(words: Sequence[str]) -> ComparisonRequest:
    """Read the words that would follow `quire compare`, or raise `UsageError`."""
    parser = click.Command("compare", PARSING, params=request_parameters(), add_help_option=False)
    try:
        return ComparisonRequest(**parser.make_context("compare", list(words)).params)
    except click.ClickException as error:
        raise UsageError(f"{error.format_message()} The arguments are: {USAGE}") from None
