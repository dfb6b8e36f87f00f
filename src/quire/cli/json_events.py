"""`--json`: the session's events as JSON lines, in Clio Coder's shapes."""

import time
from typing import Any, assert_never

from quire.agent.session import Session
from quire.cli.output import show_json
from quire.core import events
from quire.core.messages import AssistantMessage, Block, Text, Thinking, ToolCall, Usage
from quire.core.records import now
from quire.core.version import VERSION
from quire.core.work import WorkerRun
from quire.ledger.entries import FORMAT_VERSION
from quire.reports.usage.findings import usage_fields

Json = dict[str, Any]

_TERMINAL_TYPES = frozenset({"session", "notice", "agent_end"})


class JsonEvents:
    """A listener that prints events as JSON lines.

    In this stream a `turn` is one model step, and `agent` is what Quire calls a turn. With
    `terminal`, only the opening lines, notices and closing lines are printed.
    """

    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self._held_lines: list[Json] | None = []  # held back so that `session` is the first line
        self._started_at = now()
        self._message_count = 0
        self._in_step = False
        self._streaming = False
        self._blocks: list[str] = []
        self._reply: Json | None = None

    def start(self, session: Session) -> None:
        """Print the `session` line, and then the lines that were held back for it."""
        held_lines = self._held_lines or []
        self._held_lines = None
        self._emit(
            "session",
            version=FORMAT_VERSION,
            id=session.id,
            timestamp=self._started_at,
            cwd=str(session.project),
            target=session.model.target,
            model=session.model.name,
            quireVersion=VERSION,
        )
        for line in held_lines:
            show_json(line)
        if self._terminal:
            show_json({"type": "turn_start", "startedAt": self._started_at})

    def close(self, outcome: events.Outcome, exit_code: int) -> None:
        self._end_reply("aborted")
        self._end_step()
        usage = usage_fields(outcome.usage)
        is_measured = usage["totalTokens"] > 0 and not outcome.usage.estimated
        usage |= {"apiCalls": outcome.requests, "measured": is_measured}
        error = {} if exit_code == 0 else {"error": outcome.reason or outcome.status}
        self._emit(
            "agent_end",
            messageCount=self._message_count,
            usage=usage,
            runId=outcome.run_id,
            status=outcome.status,
            changed=outcome.changed,
            verification=outcome.verification,
            **error,
        )
        if self._terminal:
            times = {"startedAt": self._started_at, "endedAt": now()}
            show_json({"type": "turn_end", **times, "exitCode": exit_code, **error})

    def __call__(self, event: events.Event) -> None:  # noqa: C901 (one case for each event)
        match event:
            case events.TurnStarted():
                self._emit("agent_start")
                self._start_step()
            case events.StepStarted():
                self._start_step()
            case events.TextDelta():
                self._emit_delta("text_delta", event.text)
            case events.ThinkingDelta():
                self._emit_delta("thinking_delta", event.text)
            case events.Retracted():
                self._end_reply("retracted")
            case events.MessageAdded(message=AssistantMessage() as reply):
                self._on_reply(reply)
            case events.MessageAdded():
                self._start_step()
                self._emit_message(event.message.content, role="user")
            case events.ToolStarted():
                self._emit(
                    "tool_execution_start", **_call_fields(event.call), args=event.call.arguments
                )
            case events.ToolOutput():
                partial = {"content": [Text(event.text)]}
                self._emit(
                    "tool_execution_update", **_call_fields(event.call), partialResult=partial
                )
            case events.ToolEnded():
                self._on_tool_ended(event)
            case events.Notice():
                self._emit("notice", **notice_fields(event))
            case events.JobChanged():
                self._emit("job", id=event.id, command=event.command, state=event.state)
            case events.WorkerChanged():
                self._emit("worker", **worker_fields(event.run))
            case events.ResultRecalled(ref=ref, trigger=trigger, tokens=tokens):
                self._emit("context_recalled", ref=ref, trigger=trigger, tokens=tokens)
            case (
                events.ApprovalRequested()
                | events.QuestionsAsked()
                | events.Progress()
                | events.ResultsEvicted()
                | events.TurnEnded()
            ):
                pass
            case _:
                assert_never(event)

    def _start_step(self) -> None:
        if self._reply:
            self._end_step()
        if not self._in_step:
            self._in_step = True
            self._emit("turn_start")

    def _end_step(self) -> None:
        if self._in_step:
            self._emit("turn_end", message=self._reply or _assistant_message([], "aborted"))
        self._in_step = False
        self._reply = None

    def _start_reply(self) -> None:
        if not self._streaming:
            self._streaming = True
            self._blocks = []
            self._emit("message_start", message=_assistant_message([], "pending"))

    def _end_reply(self, stop: str) -> None:
        """Close a reply that was begun and will not be kept."""
        if self._streaming:
            self._streaming = False
            self._emit("message_end", message=_assistant_message([], stop))

    def _emit_delta(self, kind: str, text: str) -> None:
        self._start_reply()
        if kind not in self._blocks:
            self._blocks.append(kind)
        self._emit(kind, contentIndex=self._blocks.index(kind), delta=text)

    def _on_reply(self, reply: AssistantMessage) -> None:
        self._start_reply()
        self._reply = _assistant_message(
            list(map(_without_streamed_text, reply.content)), reply.stop
        )
        self._reply |= {"model": reply.model, "usage": usage_fields(reply.usage or Usage())}
        self._streaming = False
        self._message_count += 1
        self._emit("message_end", message=self._reply)

    def _on_tool_ended(self, event: events.ToolEnded) -> None:
        content = event.message.content
        about = _call_fields(event.call) | {"isError": event.message.is_error}
        result = {"content": content, "details": event.details}
        ending = {"outcome": event.outcome, "durationMs": event.duration_ms}
        self._emit("tool_execution_end", **about, result=result, **ending)
        self._emit_message(content, role="toolResult", **about)

    def _emit_message(self, content: tuple[Block, ...], **fields: Any) -> None:
        self._message_count += 1
        message = {**fields, "content": content, "timestamp": _epoch_ms()}
        self._emit("message_start", message=message)
        self._emit("message_end", message=message)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._held_lines is not None:
            self._held_lines.append({"type": kind, **fields})
        elif not self._terminal or kind in _TERMINAL_TYPES:
            show_json({"type": kind, **fields})


def notice_fields(notice: events.Notice) -> Json:
    return {"level": notice.level, "surface": "transcript", "text": notice.text}


def worker_fields(run: WorkerRun) -> Json:
    request = run.commission
    about = {"runId": run.id, "agent": request.agent, "assignmentId": request.assignment}
    about |= {"route": run.route, "state": run.state, "node": run.node}
    ending = {"answer": run.answer, "settlement": run.settlement} if run.settlement else {}
    return {**about, "attempt": request.attempt, "usage": usage_fields(run.usage), **ending}


def _assistant_message(content: list[Any], stop: str) -> Json:
    return {"role": "assistant", "content": content, "stopReason": stop, "timestamp": _epoch_ms()}


def _without_streamed_text(block: Block) -> Any:
    """Replace text or reasoning by its length, since it has already gone out as deltas."""
    match block:
        case Text():
            return {"type": "text", "streamed": True, "textLength": len(block.text)}
        case Thinking():
            return {"type": "thinking", "streamed": True, "thinkingLength": len(block.text)}
        case _:
            return block


def _call_fields(call: ToolCall) -> Json:
    return {"toolCallId": call.id, "toolName": call.name}


def _epoch_ms() -> int:
    return int(time.time() * 1000)
