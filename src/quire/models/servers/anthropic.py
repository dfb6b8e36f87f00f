"""Anthropic's list of models."""

from quire.models.served import ServedModel
from quire.models.servers.connection import ServerConnection
from quire.models.servers.openai import described, listing


async def models(connection: ServerConnection) -> list[ServedModel]:
    return [described(row) for row in await listing(connection, "/v1/models", limit="1000")]
