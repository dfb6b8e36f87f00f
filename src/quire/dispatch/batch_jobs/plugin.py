"""The plugin that tells the model of the user's nodes, and holds a session's batch jobs."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from quire.agent.config import TurnConfig
from quire.agent.plugin import Plugin
from quire.agent.services import SessionServices
from quire.core.events import Event, Notice, TurnEnded
from quire.core.messages import ToolCall
from quire.core.text import format_count, format_list, one_line

if TYPE_CHECKING:
    from quire.dispatch.batch_jobs.following import BatchJobFollower
    from quire.dispatch.batch_jobs.records import BatchJobRecord

_FIRST_POLL_SECONDS = 20
_SBATCH = re.compile(r"(?m)(?:^|[;&|(`]|\bdo|\bthen)\s*sbatch\b")
_SBATCH_ADVICE = (
    "A job from sbatch has no sandbox, cannot be undone, and nobody is told when it ends. Better: "
    'bash with background=true and options={"node": NAME}, which submits the command for you.'
)


class BatchJobsPlugin(Plugin):
    """Takes up the batch jobs of a resumed session, and lets none be forgotten."""

    def __init__(self, services: SessionServices) -> None:
        self._services = services
        self._is_in_turn = False
        self._is_resuming = False
        self._has_advised = False
        services.events.listeners.append(self._listen)

    @cached_property
    def follower(self) -> "BatchJobFollower":
        from quire.dispatch.batch_jobs.following import BatchJobFollower

        return BatchJobFollower(self._services, lambda: self._is_in_turn)

    def take_up_jobs(self) -> None:
        """Follow this session's jobs, and tell the user of the project's others."""
        services = self._services
        if not any(services.paths.batch_jobs.glob("*/")):
            return
        from quire.dispatch.batch_jobs.records import BatchJobStore

        project = services.paths.id_of(services.root)
        others = []
        for record in BatchJobStore(services.paths).read_all(self._warn):
            if record.session == services.journal.ledger.header.id:
                self.follower.follow(record, at_once=True)
                self._is_resuming = True
            elif record.project == project and record.is_open:
                others.append(record)
        if others:
            sessions = format_list(list(dict.fromkeys(each.session for each in others)), 3)
            self._warn(
                f"This project has {_describe(others)} from before, still running or not yet "
                f"collected. See `quire jobs`, or resume the session: {sessions}."
            )

    def configure(self, config: TurnConfig) -> str:
        if not config.settings.fleet.nodes:
            return ""
        from quire.dispatch.batch_jobs.prompt import describe_nodes

        return describe_nodes(config.settings.fleet, self._services.tool_env.runner)

    async def begin_turn(self, task: str) -> Iterable[str]:
        self._is_in_turn = True
        if not self._is_resuming:
            return ()
        await self.follower.wait_for_first_poll(_FIRST_POLL_SECONDS)
        self._is_resuming = False
        running = [f"Job {job.summary}" for job in self.follower.jobs if not job.has_ended]
        return ["\n".join(running)] if running else ()

    def before_step(self) -> Iterable[str]:
        if self._has_jobs and not self._services.inbox.messages:
            self.follower.mark_reported()
        return ()

    def advise(self, call: ToolCall) -> str | None:
        if self._has_advised or not (call.name == "bash" and _SBATCH.search(call.subject)):
            return None
        self._has_advised = True
        if self._services.settings.fleet.nodes:
            return _SBATCH_ADVICE
        return f"{_SBATCH_ADVICE} The user must first declare the cluster in fleet.nodes."

    async def aclose(self) -> None:
        if not self._has_jobs:
            return
        await self.follower.aclose()
        if left := [job.record for job in self.follower.jobs if job.record.is_open]:
            self._warn(
                f"The cluster still has {_describe(left)}. Follow or cancel with `quire jobs`, "
                f"or go on with: quire --resume {left[0].session}"
            )

    @property
    def _has_jobs(self) -> bool:
        return "follower" in vars(self)

    def _listen(self, event: Event) -> None:
        if isinstance(event, TurnEnded):
            self._is_in_turn = False

    def _warn(self, text: str) -> None:
        self._services.events(Notice("warning", text))


def _describe(records: "list[BatchJobRecord]") -> str:
    each = [f"`{one_line(record.command, 40)}` on {record.node.id}" for record in records]
    return f"{format_count(len(records), 'batch job')} ({format_list(each, 3)})"
