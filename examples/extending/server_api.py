"""The API of Acme, an imaginary model server, as an example of a module in `quire.models.servers`.

Save it as `src/quire/models/servers/acme.py`, and add a row to `src/quire/models/runtimes.py`:

    Runtime("acme", "Acme", "127.0.0.1:7700", server="acme"),
"""

from quire.models.catalog import ServedModel
from quire.models.server_api import ServerApi, ServerConnection, at, flag, rows, size


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    """Read `{"engines": [{"name": "coder", "context": 24000, "running": true}]}`."""
    engines = at(await connection.ask("/acme/engines"), "engines")
    if not isinstance(engines, list):
        raise connection.stranger()
    return [
        ServedModel(name, window=size(row.get("context")), loaded=flag(row.get("running")))
        for name, row in rows(engines, "name").items()
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.order("/acme/stop", {"name": model.name})


# Only `list_models` is required. With `probes`, `quire configure` recognises a running server.
API = ServerApi(list_models, unload, probes=(("/acme/engines", "engines"),))
