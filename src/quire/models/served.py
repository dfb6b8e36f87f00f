"""What a server says of one model."""

from quire.core.records import Record
from quire.settings.schema import Pricing


class ServedModel(Record, frozen=True):
    """None means that the server did not say. Sizes are in tokens.

    Whether it calls tools is left to the target's `capabilities.tools`. Servers judge that by a
    label or a template, and a model that they pass over may still write calls as text.
    """

    name: str
    window: int | None = None
    """What one request can really use now."""
    trained_window: int | None = None
    loaded: bool | None = None
    vision: bool | None = None
    expected_window: int | None = None
    """For a model that is not loaded: what its command line asks for, or what it last had."""
    max_output: int | None = None
    pricing: Pricing | None = None
    aliases: tuple[str, ...] = ()
    any_name: bool = False
    """Its server answers with this model whatever name is asked for."""
    owner: str | None = None
    parameters: int | None = None
    pinned: bool = False
    capacity: int | None = None
    """How many models its server keeps loaded at once."""
    instances: tuple[str, ...] = ()
    """The ids of its loaded copies, where the server unloads by those."""

    def answers_to(self, name: str) -> bool:
        return self.any_name or name == self.name or name in self.aliases
