"""The background model, which keeps a session's memory while the turn goes on."""

import asyncio
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from quire.agent.journal import Journal
from quire.agent.retries import reply_with_retries
from quire.core.errors import QuireError
from quire.core.events import Notice
from quire.core.messages import AssistantMessage, Text, UserMessage
from quire.core.model import Prompt, Request
from quire.core.process import Runner, ignore
from quire.core.records import now, to_json
from quire.core.text import MB, clip_line
from quire.memory.reflection import _SYSTEM, _build_question, _has_citation, apply_reply
from quire.models.connect import connect
from quire.models.route import ModelChoice
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Settings
from quire.storage.json_lines import append_line

FORMAT_VERSION = 1

_THINKING_TOKENS = 2_048  # tokens

StepOutcome = Literal["silent", "injected", "gated", "timeout", "malformed", "dropped"]


async def reflect(
    paths: Paths, settings: Settings, journal: Journal, runner: Runner, is_stuck: bool
) -> str | None:
    """Have the background model update the memory, and return its reminder for the agent.

    Unless the agent `is_stuck`, a reminder is passed on only if it cites an entry of the memory.
    """
    outcome: StepOutcome = "dropped"
    reminder = ""
    try:
        async with asyncio.timeout(settings.memory.intervention.timeout_ms / 1000):
            reply = await _ask_model(paths, settings, journal, runner)
        memory = journal.view.bank
        outcome = "malformed"
        with suppress(ValueError, RecursionError):
            memory, reminder = apply_reply(memory, reply.text)
            is_allowed = is_stuck or _has_citation(reminder, memory)
            outcome = "silent" if not reminder else "injected" if is_allowed else "gated"
        journal.record(replace(memory, usage=reply.usage))
    except TimeoutError:
        outcome = "timeout"
    except QuireError as error:
        journal.emit(Notice("warning", f"The background model kept no memory: {error}"))
    finally:
        _log_outcome(paths, journal.ledger.header.id, outcome)
    return reminder if outcome == "injected" else None


async def _ask_model(
    paths: Paths, settings: Settings, journal: Journal, runner: Runner
) -> AssistantMessage:
    view = journal.view
    limits = settings.memory.intervention
    role = settings.background
    task = next((unit.message.text for unit in reversed(view.units) if unit.from_user), "")
    steps = [
        f"{clip_line(unit.call.summary, 300)}\n{clip_line(unit.message.text, 800)}"
        for unit in view.units
        if unit.call and unit.outcome and unit.step > view.step - limits.window_steps
    ]
    text = _build_question(view.bank, clip_line(task, 1_500), steps[-3 * limits.window_steps :])
    request = Request(
        Prompt(_SYSTEM, ()),
        [UserMessage((Text(text),))],
        limits.max_tokens + (0 if role.thinking_level == "off" else _THINKING_TOKENS),
        paths.blobs,
    )
    background_settings = replace(settings, orchestrator=role)
    choice = ModelChoice(role.target or (view.model.target if view.model else None), role.model)
    async with connect(background_settings, choice, paths, runner, ignore) as model:
        return await reply_with_retries(model, request, Retry(enabled=False), lambda _: None)


def _log_outcome(paths: Paths, session: str, outcome: StepOutcome) -> None:
    """Log the outcome of a step. No text of the session is logged."""
    path = paths.memory_steps
    line = {"version": FORMAT_VERSION, "at": now(), "session": session, "outcome": outcome}
    with suppress(OSError):
        append_line(path, to_json(line))
        if path.stat().st_size > MB:
            path.replace(f"{path}.1")
