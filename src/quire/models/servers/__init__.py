"""Asking a server about its models. Nothing here costs a completion or loads a model."""

from quire.models.served import ServedModel
from quire.models.servers.cache import remembered
from quire.models.servers.discovery import discover
from quire.models.servers.surveys import survey, unload

__all__ = ["ServedModel", "discover", "remembered", "survey", "unload"]
