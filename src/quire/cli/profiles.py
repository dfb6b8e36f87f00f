"""`quire targets profile` and `quire targets fleet`: the routes that workers are to take."""

from typing import Any, get_args

import click

from quire.admin import targets
from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json, show_table
from quire.core.model import ThinkingLevel
from quire.core.text import format_table
from quire.settings.editing import SettingsDraft


class _DefaultToSetGroup(click.Group):
    """A group that reads `profile NAME TARGET` as `profile set NAME TARGET`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_name = args[1:] and args[0] not in self.commands and not args[0].startswith("-")
        return super().parse_args(ctx, ["set", *args] if is_name else args)


@click.group(cls=_DefaultToSetGroup)
def profile() -> None:
    """Name routes for workers, and bind agents to them.

    \b
    Example:
      quire targets profile fast lab --model small
    """


@profile.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the profiles.

    \b
    Example:
      quire targets profile list
    """
    _show_routes("profiles", _read_mapping(targets.PROFILES), as_json)


@profile.command("set")
@click.argument("name")
@click.argument("target")
@click.option("--model", metavar="NAME")
@click.option("--thinking", type=click.Choice(get_args(ThinkingLevel), case_sensitive=False))
def set_(name: str, target: str, model: str | None, thinking: str | None) -> None:
    """Make or replace a profile.

    \b
    Example:
      quire targets profile set careful anthropic --thinking high
    """
    targets.set_profile(env.paths, name, target, model, thinking)
    show(f"Saved the profile `{name}`.")


@profile.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Unbind the agents that use it.")
def remove(name: str, force: bool) -> None:
    """Remove a profile.

    \b
    Example:
      quire targets profile remove fast
    """
    targets.remove_profile(env.paths, name, force=force)
    show(f"Removed the profile `{name}`.")


@profile.command()
@click.argument("old")
@click.argument("new")
def rename(old: str, new: str) -> None:
    """Rename a profile, in its bindings too.

    \b
    Example:
      quire targets profile rename fast cheap
    """
    targets.rename_profile(env.paths, old, new)
    show(f"The profile `{old}` is now `{new}`.")


@profile.command()
@click.argument("agent")
@click.argument("name", metavar="PROFILE")
def bind(agent: str, name: str) -> None:
    """Have an agent use a profile.

    \b
    Example:
      quire targets profile bind scout fast
    """
    targets.bind_agent(env.paths, agent, name)
    show(f"`{agent}` uses `{name}`.")


@profile.command()
@click.argument("agent")
def unbind(agent: str) -> None:
    """Have an agent use the workers' default again.

    \b
    Example:
      quire targets profile unbind scout
    """
    targets.unbind_agent(env.paths, agent)
    show(f"`{agent}` is unbound.")


@profile.command()
@json_option
def bindings(as_json: bool) -> None:
    """List which agent uses which profile.

    \b
    Example:
      quire targets profile bindings
    """
    bound = _read_mapping(targets.BINDINGS)
    if as_json:
        return show_json({"bindings": bound})
    return show(
        format_table([[agent, str(name)] for agent, name in bound.items()]) or "No agent is bound."
    )


@click.command()
@json_option
def fleet(as_json: bool) -> None:
    """Show the workers' default route and every profile.

    \b
    Example:
      quire targets fleet
    """
    _show_routes(
        "routes",
        {"(default)": _read_mapping("workers.default"), **_read_mapping(targets.PROFILES)},
        as_json,
    )


def _read_mapping(key: str) -> dict[str, Any]:
    found = SettingsDraft(env.load_configuration().given).get(key)
    return found if isinstance(found, dict) else {}


def _show_routes(label: str, routes: dict[str, Any], as_json: bool) -> None:
    keys = ("target", "model", "thinkingLevel")
    rows = [
        {"name": name, **{key: SettingsDraft(route).get(key) for key in keys}}
        for name, route in routes.items()
    ]
    if as_json:
        return show_json({label: rows})
    cells = [[str(value or "") for value in row.values()] for row in rows]
    return show_table(["NAME", "TARGET", "MODEL", "THINKING"], cells, empty="There are none.")
