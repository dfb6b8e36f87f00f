"""`quire configure`."""

import asyncio
import os
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.options import combine_options
from quire.cli.output import has_terminal, show, show_error
from quire.core.errors import UsageError
from quire.core.text import format_table
from quire.models.runtimes import RUNTIMES

_SETTING_OF_FLAG = {
    "url": "url",
    "model": "defaultModel",
    "api_key_env": "auth.apiKeyEnvVar",
    "context_window": "capabilities.contextWindow",
    "max_tokens": "capabilities.maxTokens",
    "reasoning": "capabilities.reasoning",
    "vision": "capabilities.vision",
    "lifecycle": "lifecycle",
    "gateway": "gateway",
}
_FLAG_OF_ROLE = {
    "orchestrator": "set_orchestrator",
    "background": "set_background",
    "fleet": "set_fleet_default",
}
_TOKENS = click.IntRange(min=1)
target_options = combine_options(
    click.option("--id", "name", metavar="ID", help="The target's name; by default the runtime's."),
    click.option("--runtime", metavar="NAME", help="The kind of server. --list shows them."),
    click.option("--url", help="Its address, where that is not the usual one."),
    click.option("--model", metavar="NAME", help="Its default model."),
    click.option("--api-key-env", metavar="VARIABLE", help="The variable that holds its key."),
    click.option("--api-key", metavar="KEY", help="A key to store. `quire auth login` is safer."),
    click.option("--context-window", type=_TOKENS, metavar="N", help="The most tokens to use."),
    click.option("--max-tokens", type=_TOKENS, metavar="N", help="The model's output cap."),
    click.option("--reasoning", type=bool, metavar="BOOL", help="Whether the model can reason."),
    click.option("--vision", type=bool, metavar="BOOL", help="Whether it takes images."),
    click.option(
        "--lifecycle", type=click.Choice(["user-managed", "quire-managed", "clio-managed"])
    ),
    click.option("--gateway", is_flag=True, default=None, hidden=True),
    click.option("--set-orchestrator", is_flag=True, help="Use it for conversations and runs."),
    click.option("--set-background", is_flag=True, help="Use it for background work."),
    click.option("--set-fleet-default", is_flag=True, help="Use it for workers."),
    *(
        click.option(f"--{role}-model", metavar="NAME", help="The same, with this model.")
        for role in _FLAG_OF_ROLE
    ),
    click.option("--agent-profile", metavar="NAME", help="Also make a worker profile on it."),
    click.option("--agent-profile-model", metavar="NAME", help="That profile's model."),
    click.option("--force", is_flag=True, help="Let an existing target change its url or runtime."),
)


@click.command()
@click.option("--list", "listing", is_flag=True, help="List the runtimes.")
@click.option("--all", hidden=True, is_flag=True, expose_value=False)
@click.option("--interop", is_flag=True, help="Look for other agents to delegate to.")
@target_options
def configure(listing: bool, interop: bool, **flags: Any) -> None:
    """Set up a target: by questions, or all by flags.

    With no flags, it offers the local servers and key variables that it finds, and the embedded
    model. Comments in the settings file are kept.

    \b
    Examples:
      quire configure
      quire configure --id lab --runtime vllm --url gpu-node:8000 --set-orchestrator
    """
    if listing:
        rows = [[r.id, r.title, r.url or "", ", ".join(r.key_variables)] for r in RUNTIMES.values()]
        show(format_table([["RUNTIME", "SERVER", "USUAL ADDRESS", "KEY"], *rows]))
    elif interop:
        _offer_delegates()
    elif any(value not in (None, False) for value in flags.values()):
        add_target(flags)
    elif has_terminal():
        from quire.cli.interactive import run_setup

        env.exit(run_setup())
    else:
        raise UsageError(
            "The questions need a terminal. Give flags instead: see `quire configure --help`."
        )


def add_target(flags: dict[str, Any]) -> None:
    """Save the target that the flags describe, and then probe it to warn of a mistake."""
    from quire.admin.targets import describe_targets, find_runtime, save_target, set_profile
    from quire.settings.targets import validate_name

    paths = env.paths
    runtime = {"runtime": find_runtime(flags["runtime"]).id} if flags["runtime"] else {}
    if not (name := flags["name"] or runtime.get("runtime")):
        raise UsageError("Give --runtime for a new target, or --id for one that exists.")
    if (variable := flags["api_key_env"]) and not _is_variable_name(variable):
        raise UsageError(
            "--api-key-env takes the name of a variable, not its value. Leave out the `$`, and "
            "if the name is not in capitals, set the variable first."
        )
    if flags["agent_profile"]:
        validate_name(flags["agent_profile"])
    values = runtime | {
        key: flags[flag] for flag, key in _SETTING_OF_FLAG.items() if flags[flag] is not None
    }
    roles = {
        r: flags[f"{r}_model"]
        for r, flag in _FLAG_OF_ROLE.items()
        if flags[flag] or flags[f"{r}_model"]
    }
    save_target(paths, name, values, roles, flags["api_key"], force=flags["force"])
    if flags["agent_profile"]:
        set_profile(paths, flags["agent_profile"], name, flags["agent_profile_model"])
    show(f"Saved the target `{name}` in {paths.settings}.")
    configuration = env.load_configuration()
    saved = [target for target in configuration.settings.targets if target.id == name]
    for row in asyncio.run(describe_targets(configuration, saved, paths, probe=True)):
        if row.fault:
            show_error(row.fault)
        elif not row.default_model and len(row.models) != 1:
            show_error(f"Choose its model with --model. `quire models --target {name}` lists them.")
        else:
            show(f"`quire targets check {name}` tries it with a short real session.")


def _offer_delegates() -> None:
    """List this machine's other agents and, only at a terminal, offer each as a delegate."""
    from quire.extensions.interop import detect_agents, record_decision

    found = env.run_with_processes(lambda runner: detect_agents(env.paths, env.root, runner))
    show(
        format_table([[each.kind, each.state, each.version] for each in found]) or "None was found."
    )
    for agent in found:
        if agent.is_undecided and has_terminal():
            record_decision(env.paths, agent, accepted=click.confirm(agent.question))


def _is_variable_name(word: str) -> bool:
    """Tell a variable's name from a key. Some keys would pass as names, but none is in capitals."""
    return word in os.environ or (word.isidentifier() and word.isupper())
