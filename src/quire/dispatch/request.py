"""What is asked of workers, as a model or a user puts it."""

from typing import Annotated, Literal

from msgspec import Meta

from quire.core.model import ThinkingLevel
from quire.core.records import Record
from quire.settings.schema import Positive

MAX_TASKS = 64

ToolProfile = Literal["minimal-local", "science-local", "full-agent"]
Mode = Literal["parallel", "sequential", "pipeline", "compete", "singular", "auto"]
"""`singular` insists on one task. `auto` runs one task alone, and several in parallel."""
Briefing = Annotated[str, Meta(max_length=12_000)]
Persona = Annotated[str, Meta(max_length=8_000)]


class WorkerTask(Record, frozen=True, rename=None):
    """One task, with the agent, model and node that it asks for."""

    task: str = ""
    agent: str | None = None
    briefing: Briefing | None = None
    persona: Persona | None = None
    tool_profile: ToolProfile | None = None
    target: str | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    profile: str | None = None
    runtime: str | None = None
    requires: tuple[str, ...] | None = None
    timeout_ms: Positive | None = None
    node: str | None = None


class ReviewerOptions(Record, frozen=True, rename=None):
    """The agent and route that review or judge. `reviewer` is another name for `agent`."""

    agent: str | None = None
    reviewer: str | None = None
    target: str | None = None
    model: str | None = None
    node: str | None = None
    max_cycles: Annotated[int, Meta(ge=1, le=4)] = 2


class DispatchRequest(Record, frozen=True):
    """The tasks of one dispatch, and how they are to be run together."""

    worker_tasks: tuple[WorkerTask, ...]
    mode: Mode = "parallel"
    review: ReviewerOptions | None = None
    judge: ReviewerOptions = ReviewerOptions()
    candidates: int = 2
    setup: str = ""
    detach: bool = False
    failover: bool = False
    max_cost_usd: float | None = None
