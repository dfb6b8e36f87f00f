"""`quire acp`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from quire.cli.options import session_options
from quire.cli.output import is_pipe
from quire.core.errors import UsageError


@click.command()
@click.option("--cwd", type=click.Path(exists=True, file_okay=False), help="Start in this folder.")
@click.option("--target", metavar="ID", help="A target from the settings, or `embedded`.")
@click.option("--model", metavar="NAME", help="A model on the target.")
@click.option(
    "--permission-timeout",
    type=click.IntRange(min=1),
    metavar="MS",
    help="Refuse a call that nobody has approved by then.",
)
@click.pass_context
def acp(
    ctx: click.Context, /, cwd: Path | None, permission_timeout: int | None, **overrides: Any
) -> None:
    """Serve an editor over the Agent Client Protocol. The editor starts this.

    \b
    Example:
      quire acp --target lab
    """
    import asyncio

    if not all(map(is_pipe, (sys.stdin, sys.stdout))):
        raise UsageError("An editor starts this, on two pipes. See docs/editors.md.")
    from quire.acp.server import AcpServer
    from quire.cli.headless import SignalHandler

    async def serve() -> int:
        signals = SignalHandler()
        options = session_options(ctx.find_root().params) | overrides
        try:
            await AcpServer(options, permission_timeout and permission_timeout / 1000).serve()
        except asyncio.CancelledError:
            return signals.exit_status(None)
        return 0

    os.chdir(cwd or ".")
    ctx.exit(asyncio.run(serve()))
