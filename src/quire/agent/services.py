"""A session's present state, for front ends to draw."""

from quire.agent.gate import Gate
from quire.agent.journal import Journal
from quire.agent.turn_config import Setup
from quire.core.model import Prompt
from quire.core.records import Record
from quire.settings.schema import Settings
from quire.workspace.jobs import Jobs


class Insides(Record, frozen=True):
    """`window` is the model's, or a smaller one that the server has shown it to be."""

    setup: Setup
    journal: Journal
    gate: Gate
    jobs: Jobs
    window: int
    prompt: Prompt

    @property
    def settings(self) -> Settings:
        return self.setup.configuration.settings

    @property
    def steering(self) -> list[str]:
        """The user's words that wait for the model's next step."""
        return [message.text for message in self.gate.inbox.messages if message.origin == "steer"]
