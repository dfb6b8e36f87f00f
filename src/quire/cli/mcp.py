"""`quire mcp`."""

import re
from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.options import scope_option, trust_advice
from quire.cli.output import json_option, show, show_json
from quire.core.errors import UsageError
from quire.core.text import did_you_mean, format_count, format_table
from quire.extensions.mcp_config import FILE, NAME, edit_servers, load_servers
from quire.extensions.packages import Scope, scope_folder


@click.group()
def mcp() -> None:
    """Declare MCP servers, whose tools the model can then find and call.

    \b
    Example:
      quire mcp add papers -- uvx arxiv-mcp-server
    """


@mcp.command()
@click.argument("name")
@click.argument("words", metavar="URL | -- COMMAND...", nargs=-1, required=True)
@scope_option("user")
@click.option("--transport", type=click.Choice(["stdio", "http"]), hidden=True, expose_value=False)
@click.option("--env", "-e", multiple=True, metavar="NAME=VALUE", help="For the command.")
@click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="For the URL.")
@click.option("--force", is_flag=True, help="Replace a server of that name.")
def add(name: str, words: tuple[str, ...], scope: Scope, force: bool, **pairs: Any) -> None:
    """Add a server. In a value, ${NAME} is read from the environment when the server starts.

    \b
    Example:
      quire mcp add lab https://mcp.example.org/mcp --header 'Authorization: Bearer ${LAB_TOKEN}'
    """
    if not NAME.fullmatch(name):
        raise UsageError("A server's name is up to 64 letters, digits, dots and hyphens.")
    is_url = bool(re.match(r"(?i)https?://", words[0]))
    if pairs["env" if is_url else "header"] or (is_url and words[1:]):
        raise UsageError("A URL takes only --header, and a command only --env and its arguments.")
    server = (
        {"type": "http", "url": words[0], "headers": _parse_pairs(pairs["header"], ":")}
        if is_url
        else {"command": words[0], "args": words[1:], "env": _parse_pairs(pairs["env"], "=")}
    )

    def add_server(servers: dict[str, Any]) -> None:
        if name in servers and not force:
            raise UsageError(f"There is a server `{name}` already. --force replaces it.")
        servers[name] = {key: value for key, value in server.items() if value}

    path = _servers_file(scope)
    edit_servers(path, add_server)
    show(f"Added {name} to {path}.{trust_advice(scope)} `quire mcp list --probe` tries it.")


@mcp.command("list")
@click.option("--probe", is_flag=True, help="Start each, and count its tools.")
@json_option
def list_(probe: bool, as_json: bool) -> None:
    """List the servers that a session here would have. No value of a variable is shown.

    \b
    Example:
      quire mcp list --probe
    """
    import asyncio

    from quire.extensions.mcp_servers import probe_servers

    declared = load_servers(env.resource_folders())
    found = asyncio.run(probe_servers(declared, env.root)) if probe else {}
    rows: list[dict[str, Any]] = []
    for name, server in declared.items():
        rows.append(
            {"name": name, "runs": server.url or " ".join([server.command or "", *server.args])}
        )
        if (result := found.get(name)) is not None:
            rows[-1] |= (
                {"error": result}
                if isinstance(result, str)
                else {"tools": [t.name for t in result]}
            )
    if as_json:
        show_json({"servers": rows})
    else:
        show(
            format_table(list(map(_server_row, rows)))
            if rows
            else "There are none. See `quire mcp add -h`."
        )
    env.exit(any("error" in row for row in rows))


@mcp.command()
@click.argument("name")
@scope_option("user")
def remove(name: str, scope: Scope) -> None:
    """Take a server out.

    \b
    Example:
      quire mcp remove papers
    """

    def remove_server(servers: dict[str, Any]) -> None:
        if servers.pop(name, None) is None:
            raise UsageError(f"{path} has no server `{name}`. {did_you_mean(name, servers)}")

    path = _servers_file(scope)
    edit_servers(path, remove_server)
    show(f"Removed {name} from {path}.{trust_advice(scope)}")


def _servers_file(scope: Scope) -> Path:
    return scope_folder(env.paths, env.root, scope) / FILE


def _parse_pairs(given: tuple[str, ...], separator: str) -> dict[str, str]:
    if not all(separator in each[1:] for each in given):
        raise UsageError(f"Give each as NAME{separator}VALUE.")
    return {
        key.strip(): value.strip() for key, value in (each.split(separator, 1) for each in given)
    }


def _server_row(row: dict[str, Any]) -> list[str]:
    state = format_count(len(row["tools"]), "tool") if "tools" in row else row.get("error", "")
    return [row["name"], row["runs"], state]
