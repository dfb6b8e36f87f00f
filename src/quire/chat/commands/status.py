"""/status, /cost and /jobs, and the footer's items for spending, jobs, sandbox and branch."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from quire.chat.commands.context import count_tokens
from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, Panel, command, gauge
from quire.core.errors import QuireError
from quire.core.messages import AssistantMessage, Usage
from quire.core.screen import StyledText, Table
from quire.core.text import format_count, format_dollars
from quire.core.version import VERSION
from quire.ledger.entries import (
    BACKGROUND_MODEL,
    MemorySet,
    MessageEntry,
    ModelSet,
    RequestDiscarded,
    Summarised,
    WorkerRunEnded,
)
from quire.ledger.reader import LedgerReader
from quire.workspace.git import git_folder

_SHOWS_JOBS = "jobs are shown"

_WORKERS = "workers"


@command("status", anytime=True, gives_way=True)
async def status(chat: ChatController, _: str) -> None:
    """Show the session: its model, permissions, window, spending and jobs."""
    services = chat.services
    used = count_tokens(services)
    spent = chat.journal.spent
    rows = [
        *session_rows(chat),
        ("thinking", chat.settings.orchestrator.thinking_level or "the model's default"),
        ("session", chat.session.id),
        ("context", f"{used:,} tokens, {used / services.window.size:.0%} of the window"),
        *(_usage_rows(spent) if spent.prompt else ()),
        *(("job", job.summary) for job in services.jobs.running),
    ]
    chat.screen.show(Table(f"Quire {VERSION}", rows))


def session_rows(chat: ChatController) -> list[tuple[str, str]]:
    """Describe a session's project, model, autonomy and sandbox."""
    session = chat.session
    sandbox = chat.services.tool_env.sandbox
    home = Path.home()
    branch = read_git_branch(chat.root)
    project = f"~/{chat.root.relative_to(home)}" if home in chat.root.parents else str(chat.root)
    network = "on" if sandbox.settings.network else "off"
    return [
        ("project", project + (f" on {branch}" if branch else "")),
        ("model", f"{session.model.target}/{session.model.name}, {session.model.window:,} tokens"),
        ("autonomy", session.autonomy),
        ("sandbox", f"{sandbox.backend.name}, network {network}" if sandbox.backend else "none"),
    ]


@command(
    "jobs", anytime=True, keys=[KeyBinding("status.toggle", "alt+u", "Show or hide running jobs")]
)
async def jobs(chat: ChatController, _: str) -> None:
    """Show or hide the running jobs."""
    running = chat.services.jobs.running
    chat.state[_SHOWS_JOBS] = bool(running) and not chat.state.get(_SHOWS_JOBS)
    if not running:
        chat.notify("No job is running.")


@Panel
def running_jobs(chat: ChatController, _width: int) -> list[StyledText]:
    running = chat.services.jobs.running if chat.state.get(_SHOWS_JOBS) else []
    return [StyledText(job.summary, "quiet") for job in running]


@gauge(rank=3, place=80)
def job_count(chat: ChatController) -> StyledText | None:
    count = len(chat.services.jobs.running)
    return StyledText(format_count(count, "job"), "accent") if count else None


@gauge(rank=4, place=40)
def sandbox(chat: ChatController) -> StyledText | None:
    confinement = chat.services.tool_env.sandbox
    if not confinement.is_chosen:  # its settings have just changed
        return None
    if confinement.backend is None:
        return StyledText("no sandbox", "warning")
    label = confinement.backend.name + (" + network" if confinement.settings.network else "")
    return StyledText(label, "warning" if confinement.warning else "quiet")


@gauge(rank=7, place=20)
def branch(chat: ChatController) -> StyledText | None:
    name = read_git_branch(chat.root)
    return StyledText(name, "quiet") if name else None


def read_git_branch(root: Path) -> str | None:
    """Read the git branch from git's own files, which is quick enough to do for every frame."""
    with suppress(OSError):
        if git := git_folder(root):
            head = (git / "HEAD").read_text(errors="replace").strip()
            return head.removeprefix("ref: refs/heads/") if head.startswith("ref:") else head[:8]
    return None


@command("cost", anytime=True)
async def cost(chat: ChatController, _: str) -> None:
    """Show the tokens and money spent in this session, on every branch."""
    tables = await asyncio.to_thread(_usage_tables, chat.journal.ledger)
    if not tables:
        raise QuireError("Nothing has been spent yet.")
    chat.screen.show(*tables)


@gauge(rank=6, place=60)
def cache(chat: ChatController) -> StyledText | None:
    spent = chat.journal.spent
    if not spent.prompt or (spent.estimated and not spent.cache_read):
        return None
    return StyledText(f"cache {spent.cache_read / spent.prompt:.0%}", "quiet")


@gauge(rank=5, place=70)
def money(chat: ChatController) -> StyledText | None:
    spent = chat.journal.spent
    if spent.cost_usd is None:
        return None
    return StyledText(format_dollars(spent.cost_usd, spent.estimated), "quiet")


def _usage_tables(ledger: LedgerReader) -> list[Table]:
    spent = defaultdict[str, Usage](Usage)
    requests = Counter[str]()
    model = ""
    for entry in ledger.every_entry():
        match entry:
            case ModelSet():
                model = f"{entry.model.target}/{entry.model.name}"
            case MessageEntry(message=AssistantMessage(usage=usage)) | Summarised(usage=usage):
                spent[model] += usage or Usage()
                requests[model] += 1
            case MemorySet(usage=Usage() as usage):
                spent[BACKGROUND_MODEL] += usage
                requests[BACKGROUND_MODEL] += 1
            case RequestDiscarded():
                name = BACKGROUND_MODEL if entry.background else model
                spent[name] += entry.usage
                requests[name] += 1
            case WorkerRunEnded():
                spent[_WORKERS] += entry.usage
                requests[_WORKERS] += 1
    tables = []
    for name, count in requests.items():
        total = ("runs" if name == _WORKERS else "requests", f"{count:,}")
        tables.append(Table(name, [total, *_usage_rows(spent[name])]))
    return tables


def _usage_rows(usage: Usage) -> list[tuple[str, str]]:
    if not usage.prompt:
        return [("tokens", "not reported by the server")]
    cached = f"{usage.cache_read:,} cached ({usage.cache_read / usage.prompt:.0%})"
    reasoning = f", {usage.reasoning:,} of them reasoning" if usage.reasoning else ""
    unpriced = "unknown: the target has no `pricing`"
    dollars = format_dollars(usage.cost_usd, usage.estimated)
    about = "about " if usage.estimated else ""
    return [
        ("input", f"{about}{usage.prompt:,} tokens, {cached}"),
        ("output", f"{about}{usage.output:,} tokens{reasoning}"),
        ("cost", unpriced if usage.cost_usd is None else dollars),
    ]
