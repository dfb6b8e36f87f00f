"""A trial's events in Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from quire.core.events import MessageAdded, ToolEnded, TurnEnded, WorkerChanged
from quire.core.messages import AssistantMessage, Thinking, Usage, UserMessage
from quire.core.version import VERSION
from quire.evals.harbor.trial import LoggedEvent


def to_atif(log: bytes, model: str | None) -> dict[str, Any] | None:
    """Return the trajectory in a log of events, or None if it has no message."""
    steps: list[dict[str, Any]] = []
    callers: dict[str, dict[str, Any]] = {}
    workers: dict[str, Usage] = {}
    total = Usage()
    ending: dict[str, Any] = {"status": "killed"}
    for event in _read(log):
        match event:
            case MessageAdded(message=UserMessage() as said):
                source = "system" if said.origin == "quire" else "user"
                steps.append({"source": source, "message": said.text})
            case MessageAdded(message=AssistantMessage() as reply):
                steps.append(_agent_step(reply))
                callers |= {call.id: steps[-1] for call in reply.calls}
                total += reply.usage or Usage()
            case ToolEnded() if step := callers.get(event.call.id):
                result = {"source_call_id": event.call.id, "content": event.message.text}
                step.setdefault("observation", {"results": []})["results"].append(result)
            case WorkerChanged(run=run):
                workers[run.id] = run.usage
            case TurnEnded(outcome=outcome):
                total, workers = outcome.usage, {}  # the trial logs the whole session's
                ending = {"status": outcome.status, "verification": outcome.verification}
    if not steps:
        return None
    total = sum(workers.values(), total)
    totals = {f"total_{name}": value for name, value in _metrics(total).items()}
    return {
        "agent": {"name": "quire", "version": VERSION, "model_name": model},
        "steps": [{"step_id": n, **step} for n, step in enumerate(steps, 1)],
        "final_metrics": totals | {"total_steps": len(steps)},
        "extra": ending | {"estimated": total.estimated},
    }


def _read(log: bytes) -> Iterator[LoggedEvent]:
    decoder = msgspec.json.Decoder(LoggedEvent)
    for line in log.splitlines():
        with suppress(msgspec.DecodeError):  # a kill may cut the last line
            yield decoder.decode(line)


def _agent_step(reply: AssistantMessage) -> dict[str, Any]:
    thinking = "\n\n".join(block.text for block in reply.content if isinstance(block, Thinking))
    calls = [
        {"tool_call_id": call.id, "function_name": call.name, "arguments": call.arguments}
        for call in reply.calls
    ]
    return {
        "source": "agent",
        "message": reply.text,
        "reasoning_content": thinking or None,
        "tool_calls": calls or None,
        "metrics": reply.usage and _metrics(reply.usage),
    }


def _metrics(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "cached_tokens": usage.cache_read,
        "cost_usd": usage.cost_usd,
    }
