"""The API of Anthropic and of servers that imitate it."""

from quire.models.catalog import ServedModel
from quire.models.runtimes import Runtime
from quire.models.server_api import ServerApi, ServerConnection, bearer_auth
from quire.models.servers.openai import fetch_rows, parse_model


async def list_models(connection: ServerConnection) -> list[ServedModel]:
    return [parse_model(row) for row in await fetch_rows(connection, "/v1/models", limit="1000")]


def _auth_headers(runtime: Runtime, key: str | None) -> dict[str, str]:
    """Return Anthropic's headers. Some imitators read only a bearer token, so they get both."""
    headers = {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
    return headers if runtime.id == "anthropic" else headers | bearer_auth(runtime, key)


API = ServerApi(list_models, auth_headers=_auth_headers)
