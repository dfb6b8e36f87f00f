"""What a runner's standard output shows: a fold over Quire's JSON lines. Others are ignored."""

from collections import Counter
from contextlib import suppress
from typing import Any

from msgspec import convert

from quire.core.messages import AssistantMessage, Message, ToolMessage, Usage
from quire.evals.metrics import Metrics, under

Json = dict[str, Any]

_CHAOS_LINES = ("quire_soak_chaos", "clio_soak_chaos")
_LEAST_SNAPSHOT = 24
"""Shorter text may well begin the next delta by chance."""


class EventStream:
    """A segment is the output of one `quire run`. `announced` counts messages by `key_of`."""

    def __init__(self) -> None:
        self.announced = Counter[str]()
        self.chaos: Json = {}
        self.fleet: Json = {}
        self.index: Json = {}
        self._ended: list[Usage] = []
        self._replies: list[Usage] = []
        self._workers: dict[str, Usage] = {}
        self._counts = Counter[str]()
        self._text = self.failure = ""

    def __call__(self, line: Json) -> None:
        with suppress(LookupError, TypeError, AttributeError, ValueError):  # another program's JSON
            self._take(line)

    @property
    def metrics(self) -> Metrics:
        """Tokens count as measured only if every reply had its figures."""
        counts, spent = self._counts, [*self._ended, *self._replies, *self._workers.values()]
        used = sum(spent, Usage())
        is_whole = counts["session"] == counts["agent_end"] and not counts["uncounted"]
        found = under("tokens", measured=is_whole and bool(_total(used)))
        if found["tokens.measured"]:
            found |= under("tokens", input=used.input, output=used.output, total=_total(used))
            found |= under("tokens", cacheRead=used.cache_read, cacheWrite=used.cache_write)
            found |= under("cost", usd=used.cost_usd)
        if counts["session"] or self._workers:
            found |= under(
                "stream",
                messageUpdateCount=counts["message_update"],
                cumulativeSnapshots=counts["message_update"] + counts["snapshot"],
                usageDoubleCounted=bool(counts["excess"]),
                segmentUsageMatchesMessages=not (counts["excess"] or counts["shortfall"]),
            )
        return found | under("chaos", **self.chaos)

    def _take(self, line: Json) -> None:
        self._counts[kind := str(line.get("type"))] += 1
        match kind:
            case "session":  # the run before may have been killed
                self._ended, self._replies = [*self._ended, *self._replies], []
            case "text_delta":
                repeats = self._text[_LEAST_SNAPSHOT:] and line["delta"].startswith(self._text)
                self._counts["snapshot"] += bool(repeats)
                self._text = line["delta"] if repeats else self._text + line["delta"]
            case "message_end":
                self._message(line["message"])
            case "agent_end":
                self._end(_usage(line["usage"]), line["usage"]["apiCalls"])
                self.failure = str(line.get("error", ""))
            case "turn_end":  # its reply may have been cut off before the counts came
                self._counts["uncounted"] += line["message"]["stopReason"] == "aborted"
            case "worker":
                self._workers[line["runId"]] = _usage(line["usage"])
                self.failure = str(line["settlement"]["detail"] or "")
                self._counts["uncounted"] += line["state"] in ("canceled", "timed_out", "stalled")
            case _ if kind in _CHAOS_LINES:
                self.chaos = line
            case _ if "planHash" in line:
                self.fleet = line
            case _ if "unparsed" in line:
                self.index = line

    def _message(self, message: Json) -> None:
        role, self._text = message["role"], ""
        if role == "assistant" and "usage" not in message:  # it was withdrawn
            return
        calls = (block["id"] for block in message["content"] if block["type"] == "toolCall")
        self.announced[" ".join([role, message.get("toolCallId", ""), *calls]).strip()] += 1
        if role == "assistant" and message["stopReason"] != "aborted":
            self._replies.append(usage := _usage(message["usage"]))
            self._counts["uncounted"] += not _total(usage)

    def _end(self, usage: Usage, requests: int) -> None:
        """A summary's request is in the total, though it is no message."""
        excess = _total(usage) - sum(map(_total, self._replies))
        self._counts["excess"] += excess > 0 and requests <= len(self._replies)
        self._counts["shortfall"] += excess < 0
        self._ended, self._replies = [*self._ended, usage], []


def key_of(message: Message) -> str:
    """Return what a message in a ledger has in common with its line in the stream."""
    if isinstance(message, AssistantMessage):
        return " ".join(["assistant", "", *(call.id for call in message.calls)]).strip()
    return f"toolResult {message.tool_call_id}" if isinstance(message, ToolMessage) else "user"


def _usage(given: Json) -> Usage:
    return convert(given, Usage)


def _total(usage: Usage) -> int:
    return usage.prompt + usage.output
