"""One step of the background model, which keeps a session's memory while the turn goes on."""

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
from quire.memory import reflection
from quire.models.connect import connect
from quire.models.route import ModelChoice
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Settings
from quire.storage.json_lines import append_line

FORMAT_VERSION = 1

_ROOM_TO_THINK = 2_048  # tokens

Outcome = Literal["silent", "injected", "gated", "timeout", "malformed", "dropped"]


async def reflect(
    paths: Paths, settings: Settings, journal: Journal, runner: Runner, is_stuck: bool
) -> str | None:
    """Return a reminder for the agent. Unless that `is_stuck`, one must cite an entry."""
    outcome: Outcome = "dropped"
    reminder = ""
    try:
        async with asyncio.timeout(settings.memory.intervention.timeout_ms / 1000):
            reply = await _asked(paths, settings, journal, runner)
        bank, outcome = journal.view.bank, "malformed"
        with suppress(ValueError, RecursionError):
            bank, reminder = reflection.digested(bank, reply.text)
            is_allowed = is_stuck or reflection.is_grounded(reminder, bank)
            outcome = "silent" if not reminder else "injected" if is_allowed else "gated"
        journal.record(replace(bank, usage=reply.usage))
    except TimeoutError:
        outcome = "timeout"
    except QuireError as error:
        journal.emit(Notice("warning", f"The background model kept no memory: {error}"))
    finally:
        _log(paths, journal.ledger.header.id, outcome)
    return reminder if outcome == "injected" else None


async def _asked(
    paths: Paths, settings: Settings, journal: Journal, runner: Runner
) -> AssistantMessage:
    view, limits, role = journal.view, settings.memory.intervention, settings.background
    task = next((unit.message.text for unit in reversed(view.units) if unit.from_user), "")
    steps = [
        f"{clip_line(unit.call.summary, 300)}\n{clip_line(unit.message.text, 800)}"
        for unit in view.units
        if unit.call and unit.outcome and unit.step > view.step - limits.window_steps
    ]
    asking = reflection.question(
        view.bank, clip_line(task, 1_500), steps[-3 * limits.window_steps :]
    )
    request = Request(
        Prompt(reflection.SYSTEM, ()),
        [UserMessage((Text(asking),))],
        limits.max_tokens + (0 if role.thinking_level == "off" else _ROOM_TO_THINK),
        paths.blobs,
    )
    own = replace(settings, orchestrator=role)
    choice = ModelChoice(role.target or (view.model.target if view.model else None), role.model)
    async with connect(own, choice, paths, runner, ignore) as model:
        return await reply_with_retries(model, request, Retry(enabled=False), lambda _: None)


def _log(paths: Paths, session: str, outcome: Outcome) -> None:
    """No text of the session's is logged."""
    path = paths.memory_steps
    line = {"version": FORMAT_VERSION, "at": now(), "session": session, "outcome": outcome}
    with suppress(OSError):
        append_line(path, to_json(line))
        if path.stat().st_size > MB:
            path.replace(f"{path}.1")
