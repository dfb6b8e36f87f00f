"""The services of one session, which the loop, the gate, tools and front ends all draw on."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from quire.agent.authorizer import Authorizer
from quire.agent.config import TurnConfig
from quire.agent.guards import LoopGuard
from quire.agent.inbox import Inbox
from quire.agent.journal import Broadcast, Journal
from quire.agent.plugin import Plugin
from quire.agent.prompt import AUTONOMY_NEWS
from quire.agent.receipt_writer import ReceiptWriter
from quire.agent.tool_environment import ToolEnvironment
from quire.agent.verification import VerificationTracker
from quire.agent.window import ContextWindow
from quire.core.effects import Autonomy
from quire.core.model import Prompt
from quire.core.tool import Tool
from quire.ledger.entries import AutonomySet, ToolReturned
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.jobs import Jobs

if TYPE_CHECKING:
    from quire.agent.fetch_sources import FetchSources
    from quire.core.fetch_scope import FetchScope

_P = TypeVar("_P", bound=Plugin)


class SessionServices:
    """The parts of a session, a user's or a worker's. They are not part of the public API."""

    # `Session` sets these before the first turn, and again when the model or settings change.
    config: TurnConfig
    tools: Mapping[str, Tool]
    """Every tool that may be called, whether or not the prompt offers it."""
    callable_tools: dict[str, Tool]
    """The tools and their companions, by name."""
    prompt: Prompt
    window: ContextWindow

    guard: LoopGuard
    """The guard of the running turn, which each turn replaces."""
    load_skill: Callable[[str, str], str]
    """Given a skill's name and the path of one of its files, or none, returns the text."""

    def __init__(
        self,
        paths: Paths,
        journal: Journal,
        tool_env: ToolEnvironment,
        events: Broadcast,
        *,
        attended: bool,
    ) -> None:
        self.paths = paths
        self.root = tool_env.root
        self.start = tool_env.root
        """The folder that the user started in, to which the paths that they give are relative."""
        self.journal = journal
        self.tool_env = tool_env
        self.events = events
        self.inbox = Inbox(events, attended=attended)
        self.authorizer = Authorizer(journal, self.inbox, tool_env, paths.audit)
        self.verification = VerificationTracker(tool_env, journal)
        tool_env.tell_model = self.inbox.post
        earlier = _job_ids(journal) if journal.view.turn else ()
        self.jobs = Jobs(self.verification, self.inbox.post, events, self.redact_afresh, earlier)
        self.plugins: list[Plugin] = []
        self.receipt_writer: ReceiptWriter | None = None
        """A worker has none, since its orchestrator signs for it."""
        self._inherited_fetch_scope: FetchScope | None = None
        self.imposed_autonomy: Autonomy | None = None
        """A level that was set during a turn, and overrides the settings."""

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def autonomy(self) -> Autonomy:
        return self.imposed_autonomy or self.settings.autonomy

    def impose_autonomy(self, level: Autonomy) -> None:
        """Change the autonomy during a turn, from its next call on, and tell the model."""
        self.imposed_autonomy = level
        self.journal.record(AutonomySet(level))
        self.inbox.post(AUTONOMY_NEWS[level])
        self.journal.on_limits_changed()

    def set_tools(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        companions = {each.name: each for tool in tools.values() for each in tool.companions}
        self.callable_tools = {**companions, **tools}
        self.reading_tools = {name for name, tool in tools.items() if tool.kind == "read"}
        vars(self).pop("parameter_names", None)

    @cached_property
    def parameter_names(self) -> dict[str, list[str]]:
        """The parameters of each tool that may be called."""
        return {name: tool.parameter_names for name, tool in self.callable_tools.items()}

    def fetch_scope(self) -> "FetchScope":
        """Return what may be fetched unasked: by the ledger, the settings and the grants."""
        granted = (grant.subject for grant in self.tool_env.grants if grant.kind == "host")
        return self._fetch_sources.scope().with_hosts((*self.settings.sandbox.hosts, *granted))

    def inherit_fetch_scope(self, scope: "FetchScope") -> None:
        """Set what a worker's orchestrator lets it fetch."""
        self._inherited_fetch_scope = scope
        vars(self).pop("_fetch_sources", None)

    @cached_property
    def _fetch_sources(self) -> "FetchSources":
        from quire.agent.fetch_sources import FetchSources

        return FetchSources(self.journal, self._inherited_fetch_scope)

    def redact_afresh(self, text: str) -> str:
        """Redact text from outside the gate, after a look for new secret files."""
        self.tool_env.redactor.refresh()
        return self.tool_env.redact(text)

    def find_plugin(self, kind: type[_P]) -> _P | None:
        return next((plugin for plugin in self.plugins if isinstance(plugin, kind)), None)

    def plugin(self, kind: type[_P]) -> _P:
        """Return the plugin of a type that this session is known to have."""
        plugin = self.find_plugin(kind)
        assert plugin, kind
        return plugin


def _job_ids(journal: Journal) -> Iterator[str]:
    """Yield the id of each job in the ledger, which is read only when the first is asked for."""
    for entry in journal.ledger.every_entry():
        name = str(entry.details.get("job")) if isinstance(entry, ToolReturned) else ""
        if re.fullmatch(r"j\d+", name):
            yield name
