"""`quire targets profile` and `quire targets fleet`: the routes that workers are to take."""

from typing import Any, get_args

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json
from quire.core.errors import UsageError
from quire.core.model import ThinkingLevel
from quire.core.text import did_you_mean, table
from quire.models.runtimes import IMPLIED
from quire.settings import targets
from quire.settings.editing import SettingsDraft, editing

_PROFILES, _BINDINGS = "workers.profiles", "workers.agentBindings"


class _SetByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_name = args[1:] and args[0] not in self.commands and not args[0].startswith("-")
        return super().parse_args(ctx, ["set", *args] if is_name else args)


@click.group(cls=_SetByDefault)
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
    _show_routes("profiles", _given(_PROFILES), as_json)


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
    set_profile(name, target, model, thinking)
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
    with editing(env.paths.settings) as draft:
        del _holding(draft, _PROFILES, name, "profile")[name]
        if (bound := _bound_to(draft, name)) and not force:
            raise UsageError(f"`{name}` is bound to {', '.join(bound)}. Unbind it, or add --force.")
        for agent in bound:
            del draft.get(_BINDINGS)[agent]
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
    with editing(env.paths.settings) as draft:
        if new in (profiles := _holding(draft, _PROFILES, old, "profile")):
            raise UsageError(f"There is a profile `{new}` already. Choose another name.")
        profiles[targets.usable_name(new)] = profiles.pop(old)
        for agent in _bound_to(draft, old):
            draft.get(_BINDINGS)[agent] = new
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
    with editing(env.paths.settings) as draft:
        _holding(draft, _PROFILES, name, "profile")
        draft.section(_BINDINGS).values[targets.usable_name(agent)] = name
    show(f"`{agent}` uses `{name}`.")


@profile.command()
@click.argument("agent")
def unbind(agent: str) -> None:
    """Have an agent use the workers' default again.

    \b
    Example:
      quire targets profile unbind scout
    """
    with editing(env.paths.settings) as draft:
        del _holding(draft, _BINDINGS, agent, "binding for")[agent]
    show(f"`{agent}` is unbound.")


@profile.command()
@json_option
def bindings(as_json: bool) -> None:
    """List which agent uses which profile.

    \b
    Example:
      quire targets profile bindings
    """
    bound = _given(_BINDINGS)
    if as_json:
        return show_json({"bindings": bound})
    return show(
        table([[agent, str(name)] for agent, name in bound.items()]) or "No agent is bound."
    )


@click.command()
@json_option
def fleet(as_json: bool) -> None:
    """Show the workers' default route and every profile.

    \b
    Example:
      quire targets fleet
    """
    _show_routes("routes", {"(default)": _given("workers.default"), **_given(_PROFILES)}, as_json)


def set_profile(name: str, target: str, model: str | None, thinking: str | None) -> None:
    route = {"target": target, "model": model, "thinkingLevel": thinking}
    with editing(env.paths.settings) as draft:
        targets.require(draft, target, IMPLIED)
        draft.section(_PROFILES).values[targets.usable_name(name)] = {
            k: v for k, v in route.items() if v
        }


def _given(key: str) -> dict[str, Any]:
    found = SettingsDraft(env.load_configuration().given).get(key)
    return found if isinstance(found, dict) else {}


def _holding(draft: SettingsDraft, key: str, name: str, what: str) -> dict[str, Any]:
    mapping: dict[str, Any] = draft.get(key) or {}
    if name not in mapping:
        raise UsageError(f"There is no {what} `{name}`. {did_you_mean(name, mapping)}")
    return mapping


def _bound_to(draft: SettingsDraft, name: str) -> list[str]:
    return [agent for agent, bound in (draft.get(_BINDINGS) or {}).items() if bound == name]


def _show_routes(label: str, routes: dict[str, Any], as_json: bool) -> None:
    keys = ("target", "model", "thinkingLevel")
    rows = [
        {"name": name, **{key: SettingsDraft(route).get(key) for key in keys}}
        for name, route in routes.items()
    ]
    if as_json:
        return show_json({label: rows})
    cells = [[str(value or "") for value in row.values()] for row in rows]
    return show(
        table([["NAME", "TARGET", "MODEL", "THINKING"], *cells]) if rows else "There are none."
    )
