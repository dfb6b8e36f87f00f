"""`quire completion`, and the values that Tab offers. Each completer loads only what it needs."""

from contextlib import suppress

import click

from quire.cli.output import show
from quire.core.errors import QuireError


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete in a shell.

    \b
    Examples:
      eval "$(quire completion bash)"    # in ~/.bashrc
      eval "$(quire completion zsh)"     # in ~/.zshrc, after compinit
      quire completion fish > ~/.config/fish/completions/quire.fish
    """
    from click.shell_completion import BashComplete, FishComplete, ZshComplete

    kind = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    show(kind(ctx.find_root().command, {}, "quire", "_QUIRE_COMPLETE").source().rstrip())


def complete_target(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    """Offer the configured targets, then the runtimes that can be named without settings."""
    from quire.cli.environment import env
    from quire.models.runtimes import IMPLICIT_TARGETS

    names = list(IMPLICIT_TARGETS)
    with suppress(QuireError, OSError):  # an error would land in the line being typed
        names[:0] = [target.id for target in env.load_settings().targets]
    return [name for name in dict.fromkeys(names) if name.startswith(start)]


def complete_session(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    """Offer this project's sessions, newest first, without opening any."""
    from quire.cli.environment import env

    with suppress(OSError):
        ledgers = env.sessions.ledgers(env.root)
        return [path.parent.name for path in ledgers if path.parent.name.startswith(start)]
    return []
