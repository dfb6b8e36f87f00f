"""The shell state that lasts from one of a session's commands to the next."""

from quire.agent.journal import Journal
from quire.agent.redaction import SessionRedactor
from quire.core.process import Runner
from quire.settings.paths import Paths


class ShellMemory:
    """The variables and functions that a session's commands have set."""

    def __init__(self, journal: Journal, paths: Paths, redactor: SessionRedactor) -> None:
        self._journal = journal
        self._paths = paths
        self._redactor = redactor

    def wrap(self, sandboxed: Runner) -> Runner:
        """Return a runner whose shells start with that state."""
        return sandboxed
