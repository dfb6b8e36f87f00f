"""`quire auth`."""

import sys

import click

from quire.cli.completion import complete_target
from quire.cli.environment import env
from quire.cli.output import json_option, show, show_error, show_json
from quire.core.errors import UsageError
from quire.core.text import KB, format_table
from quire.models.keys import explain_missing_key, find_key, key_storage_name
from quire.models.route import ModelChoice, choose_target
from quire.models.runtimes import RUNTIMES
from quire.settings.credentials import load_keys, update_keys
from quire.settings.schema import Target

_MAX_KEY_LENGTH = 16 * KB

_target_argument = click.argument(
    "name", metavar="[TARGET]", required=False, shell_complete=complete_target
)


@click.group()
def auth() -> None:
    """Store keys, and see which is used. No key is ever shown.

    TARGET may also be a cloud runtime, and is by default the target in use.

    \b
    Example:
      quire auth login anthropic
    """


@auth.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Say where the key of each target and cloud runtime comes from.

    \b
    Example:
      quire auth list
    """
    paths = env.paths
    targets = {t.id: t for t in env.load_settings().targets}
    targets |= {
        r.id: Target(r.id, r.id) for r in RUNTIMES.values() if r.is_cloud and r.id not in targets
    }
    known = (target for target in targets.values() if target.runtime.lower() in RUNTIMES)
    sources = {target.id: (key := find_key(target, paths)) and key.source for target in known}
    sources |= {name: "stored, for no target" for name in load_keys(paths) if name not in sources}
    if as_json:
        return show_json({"keys": [{"target": name, "source": s} for name, s in sources.items()]})
    return show(
        format_table([["TARGET", "KEY"], *([name, s or "none"] for name, s in sources.items())])
    )


@auth.command()
@_target_argument
def status(name: str | None) -> None:
    """Say where a target's key comes from. The exit status is 1 if it has none.

    \b
    Example:
      quire auth status openai
    """
    target = _choose_target(name)
    key = find_key(target, env.paths)
    show(f"{target.id}: {key.source if key else explain_missing_key(target)}")
    env.exit(0 if key else 1)


@auth.command()
@_target_argument
@click.option(
    "--api-key", metavar="KEY", help="Other users can see this. Prefer to type or pipe it."
)
def login(name: str | None, api_key: str | None) -> None:
    """Store a key, in a file that only you can read.

    \b
    Example:
      pass show lab-key | quire auth login lab
    """
    paths = env.paths
    target = _choose_target(name)
    if api_key is None and sys.stdin.isatty():
        api_key = click.prompt(f"The key for {target.id}", hide_input=True, err=True)
    elif api_key is None:
        api_key = sys.stdin.buffer.readline(_MAX_KEY_LENGTH + 1).decode(
            "utf-8-sig", errors="replace"
        )
    key = str(api_key).strip()
    place = key_storage_name(target)
    if not (key and key.isascii() and key.isprintable() and len(key) <= _MAX_KEY_LENGTH):
        raise UsageError(
            "That is not a key: it is empty, too long, or not plain ASCII. Copy it again."
        )
    update_keys(paths, lambda keys: keys.update({place: key}))
    show(f"Stored the key for `{target.id}` in {paths.credentials}.")
    if (used := find_key(target, paths)) and used.value != key:
        show_error(f"{used.source} is set too, and comes first.")


@auth.command()
@_target_argument
def logout(name: str | None) -> None:
    """Remove a stored key.

    \b
    Example:
      quire auth logout lab
    """
    paths = env.paths
    if name is None or name not in load_keys(paths):
        name = (target := _choose_target(name)).auth.api_key_ref or target.id
    if name not in load_keys(paths):
        return show(f"No key is stored for `{name}`.")
    update_keys(paths, lambda keys: keys.pop(name, None))
    return show(f"Removed the key for `{name}`.")


def _choose_target(name: str | None) -> Target:
    return choose_target(env.load_settings(), ModelChoice(name))
