"""The `quire` command. Each subcommand's module is loaded only when it is used."""

import gc
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from quire.cli.completion import complete_session, complete_target
from quire.cli.gc_pause import pause_gc
from quire.cli.options import add_dir_option
from quire.cli.output import has_terminal, show_error
from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.version import VERSION

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_COMMANDS = {
    "run": "run",
    "agents": "agents",
    "worker": "agents",
    "fleet": "fleet",
    "jobs": "jobs",
    "diff": "undo",
    "undo": "undo",
    "redo": "undo",
    "commit": "commit",
    "compare": "compare",
    "receipt": "receipt",
    "evidence": "evidence",
    "trace": "trace",
    "session": "session",
    "context": "context",
    "memory": "memory",
    "eval": "evals",
    "components": "components",
    "evolve": "components",
    "skills": "skills",
    "mcp": "mcp",
    "extensions": "extensions",
    "share": "share",
    "import": "importing",
    "acp": "acp",
    "trust": "trust",
    "approvals": "trust",
    "configure": "configure",
    "targets": "targets",
    "models": "targets",
    "auth": "auth",
    "doctor": "doctor",
    "config": "config",
    "paths": "paths",
    "version": "main",
    "usage": "usage",
    "prune": "prune",
    "reset": "maintenance",
    "uninstall": "maintenance",
    "upgrade": "maintenance",
    "completion": "completion",
}
"""The module in `quire.cli` that defines each command."""
_SESSION_COMMANDS = ("run", "acp")
_WORKER_COMMANDS = ("fleet run", "context init", "context refresh", "context wiki")
_GLOBAL_FLAGS = {
    "api_key": (*_SESSION_COMMANDS, *_WORKER_COMMANDS, "targets", "targets check", "models"),
    "no_context_files": _SESSION_COMMANDS,
    "no_skills": _SESSION_COMMANDS,
    "skills": _SESSION_COMMANDS,
    "add_dirs": _SESSION_COMMANDS,
}
"""The flags that may go before a command, each with the commands that use it."""


class _LazyGroup(click.Group):
    """A group that imports a command's module only when the command is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        with pause_gc():
            module = import_module(f"quire.cli.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_", None) or getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the command, and refuse a flag before it that it would ignore."""
        name, command, rest = super().resolve_command(ctx, args)
        if not ctx.resilient_parsing and set(ctx.help_option_names).isdisjoint(rest):
            is_nested = isinstance(command, click.Group) and rest and rest[0] in command.commands
            _refuse_unused_flags(ctx, f"{name} {rest[0]}" if is_nested else str(name))
        return name, command, rest

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Offer the names alone, since their help would take loading every command."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in _COMMANDS if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)


def _refuse_unused_flags(ctx: click.Context, command: str) -> None:
    for option in ctx.command.params:
        users = _GLOBAL_FLAGS.get(name := option.name or "")
        if users and command not in users and ctx.params[name] not in (None, False, ()):
            raise UsageError(
                f"{option.opts[-1]} has no effect before `{command}`. "
                f"It can go before: {', '.join(users)}."
            )


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, "-v", "--version", message="quire %(version)s")
@click.option(
    "-c", "--continue", "newest", is_flag=True, help="Go on with the newest conversation here."
)
@click.option(
    "-r",
    "--resume",
    metavar="[ID]",
    is_flag=False,
    flag_value="",
    shell_complete=complete_session,
    help="Go on with this conversation, or pick one.",
)
@click.option(
    "--target",
    metavar="ID",
    shell_complete=complete_target,
    help="A target from the settings, or `embedded`.",
)
@click.option("--model", metavar="NAME", help="A model on the target.")
@click.option(
    "--thinking", metavar="LEVEL", help="How hard to reason, from off to max, or default."
)
@click.option("--autonomy", metavar="LEVEL", help="read-only, suggest, auto-edit or full-auto.")
@click.option("--api-key", metavar="KEY", help="Use this key for the target, for this run only.")
@click.option("-nc", "--no-context-files", is_flag=True, help="Read no handbook, rule or profile.")
@click.option("--no-skills", is_flag=True, help="Use no skill but those of --skill.")
@click.option("--skill", "skills", metavar="PATH", multiple=True, help="Also use this skill.")
@add_dir_option
@click.pass_context
def quire(ctx: click.Context, /, **flags: Any) -> None:
    """A coding agent for scientific and systems code, on your own models.

    With no command, it opens a conversation in this terminal.

    \b
    Examples:
      quire --continue
      quire run --target embedded "Create hello.py, which prints hello"
    """
    has_own_flags = any(
        value not in (None, False) for name, value in flags.items() if name not in _GLOBAL_FLAGS
    )
    if ctx.invoked_subcommand:
        if has_own_flags:
            raise UsageError(
                f"That flag does not go before `{ctx.invoked_subcommand}`. Move it after."
            )
    elif has_terminal():
        from quire.cli.interactive import run_interactive

        ctx.exit(run_interactive(flags))
    elif has_own_flags:
        raise UsageError('A conversation needs a terminal. In a script, use: quire run "task"')
    else:
        click.echo(ctx.get_help())


@click.command()
def version() -> None:
    """Print the version.

    \b
    Example:
      quire version
    """
    click.echo(f"quire {VERSION}")


def main() -> None:
    """Run the command line, and turn expected failures into a message and an exit status."""
    gc.set_threshold(5_000)  # any higher, and the cycles that child processes leave pile up
    # Where trio happens to be installed, httpx2 would spend 70 ms on loading it.
    sys.modules["trio"] = None  # type: ignore[assignment]
    try:
        sys.exit(quire.main(prog_name="quire", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort as abort:
        if isinstance(cause := abort.__cause__, EOFError):  # which click takes for a Ctrl-D
            show_error(
                f"A file ends too early ({cause}), as bytecode does that met a full disk. "
                "Reinstall Quire, and empty PYTHONPYCACHEPREFIX if you have set it."
            )
            sys.exit(1)
        sys.exit(128 + signal.SIGINT)
    except QuireError as error:
        show_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        show_error(
            f"{describe_error(error)}. `quire paths` shows the folders that Quire must write to."
        )
        sys.exit(1)
    finally:
        gc.freeze()  # or Python would search every object for cycles as it exits
