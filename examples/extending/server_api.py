"""The API of Acme, an imaginary model server, as an example of a module in `quire.models.servers`.

Save it as `src/quire/models/servers/acme.py`, and add a row to `src/quire/models/runtimes.py`:

    Runtime("acme", "Acme", "127.0.0.1:7700", server="acme"),
"""

from quire.models.catalog import ServedModel
from quire.models.json_fields import dig, first_size, index_rows
from quire.models.server_api import ServerApi, ServerConnection


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    """Read `{"engines": [{"name": "coder", "context": 24000, "running": true}]}`."""
    engines = dig(await connection.request_json("/acme/engines"), "engines")
    if not isinstance(engines, list):
        raise connection.wrong_server_error()
    return [
        ServedModel(name, window=first_size(row.get("context")), loaded=row.get("running") is True)
        for name, row in index_rows(engines, "name").items()
    ]


async def unload(connection: ServerConnection, model: ServedModel) -> None:
    await connection.post_command("/acme/stop", {"name": model.name})


# Only `list_models` is required. With `probes`, `quire configure` recognises a running server.
API = ServerApi(list_models, unload, probes=(("/acme/engines", "engines"),))
