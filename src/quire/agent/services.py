"""A session's present state, for front ends to draw."""

from quire.agent.gate import Gate
from quire.agent.journal import Journal
from quire.agent.turn_config import TurnConfig
from quire.core.model import Prompt
from quire.core.records import Record
from quire.settings.schema import Settings
from quire.workspace.jobs import Jobs


class SessionServices(Record, frozen=True):
    """A session's parts and present state, for front ends.

    `window` is the model's, or a smaller one that the server has shown it to be.
    """

    setup: TurnConfig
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
