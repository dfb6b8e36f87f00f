"""Anthropic's list of models."""

from quire.models.served import Served
from quire.models.servers.connection import Connection
from quire.models.servers.openai import described, listing


async def models(connection: Connection) -> list[Served]:
    return [described(row) for row in await listing(connection, "/v1/models", limit="1000")]
