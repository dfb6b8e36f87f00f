"""/context, /compact and /init: what fills the window, what has left it, and the handbook."""

import asyncio
from collections import Counter

from quire.agent.history import change_warning
from quire.agent.services import SessionServices
from quire.chat.controller import ChatController
from quire.chat.registry import command, gauge, split_action
from quire.context.report import context_report, working_set_rows
from quire.context.tokens import prompt_tokens, text_tokens
from quire.context.units import Unit
from quire.core.errors import QuireError
from quire.core.messages import AssistantMessage, Thinking
from quire.core.screen import Patch, PickerRow, StackedBar, StyledText, Table
from quire.dispatch.request import WorkerTask
from quire.ledger.entries import ToolReturned

_ACTIONS = ("compact", "recall", "init", "refresh", "reset")
_METER_CELLS = 8


@command(
    "context [compact [focus] | recall [ref] | init | refresh | reset]",
    anytime=True,
    words=_ACTIONS,
)
async def context(chat: ChatController, argument: str) -> None:
    """Show what fills the window; summarise it; see what has left it; or keep the handbook."""
    action, rest = split_action(argument, "context", _ACTIONS)
    if action == "compact":
        chat.enqueue(f"/context {argument}", lambda: _compact(chat, rest))
    elif action == "recall":
        await _recall(chat, rest)
    elif action:
        work = {"init": _init, "refresh": _refresh, "reset": _reset}[action]
        chat.enqueue(f"/context {action}", lambda: work(chat))
    else:
        services = chat.services
        figures = await asyncio.to_thread(context_report, services.journal.ledger)
        rows = working_set_rows(figures, services.settings.context.working_set)
        bar = StackedBar("Context", _tokens_by_category(services), services.window.size)
        chat.screen.show(bar, Table("Working set", rows))


@command("compact [focus]", gives_way=True)
async def compact(chat: ChatController, focus: str) -> None:
    """Summarise the conversation so far, to free the window."""
    await _compact(chat, focus)


@command("init", gives_way=True)
async def init(chat: ChatController, _: str) -> None:
    """Draft a handbook for this project, or add to the one that it has."""
    await _init(chat)


@gauge(rank=1, place=50)
def meter(chat: ChatController) -> StyledText:
    services = chat.services
    share = min(1, count_tokens(services) / services.window.size)
    filled = round(share * _METER_CELLS)
    is_tight = share >= 0.9 * services.settings.compaction.threshold
    bar = "━" * filled + "┄" * (_METER_CELLS - filled)
    return StyledText(f"{bar} {share:.0%}", "warning" if is_tight else "quiet")


def count_tokens(services: SessionServices) -> int:
    view = services.journal.view
    return view.tokens if view.prompt.system else view.tokens + prompt_tokens(services.prompt)


def _tokens_by_category(services: SessionServices) -> list[tuple[str, int]]:
    """Divide the window's token count among categories, in proportion to their estimates."""
    view = services.journal.view
    system = text_tokens(services.prompt.system)
    sizes = Counter({"system text": system, "tools": prompt_tokens(services.prompt) - system})
    for unit in view.units:
        thoughts = (block for block in unit.message.content if isinstance(block, Thinking))
        reasoning = sum(text_tokens(block.text) for block in thoughts)
        is_summary = view.summary is not None and unit.ref == view.summary.id
        sizes["summary" if is_summary else _category(unit)] += unit.tokens - reasoning
        sizes["thinking"] += reasoning
    scale = count_tokens(services) / sizes.total()
    return [(name, round(size * scale)) for name, size in sizes.items() if size]


def _category(unit: Unit) -> str:
    if unit.call:
        return "eviction markers" if unit.evicted else "tool results"
    if isinstance(unit.message, AssistantMessage):
        return "replies and calls"
    return "timeline" if unit.timeline else "your messages" if unit.is_from_user else "notes"


async def _compact(chat: ChatController, focus: str) -> None:
    view = chat.journal.view
    before = view.summary
    if not view.step:
        raise QuireError("There is nothing to summarise yet.")
    if (await chat.session.compact(focus)).status == "completed" and view.summary is before:
        chat.notify("No summary was made. The newest steps are always kept whole.")


async def _recall(chat: ChatController, wanted: str) -> None:
    journal = chat.journal
    absent = journal.view.absent
    if not absent:
        raise QuireError("Nothing has left the window yet.")
    choices = [PickerRow(ref, each.label, each.reason) for ref, each in absent.newest_first()]
    if ref := wanted if wanted in absent else await chat.screen.pick("Recall", choices, wanted):
        text = chat.session.recall(ref)
        evicted = absent[ref]
        about = [evicted.label, f"ref {ref}", evicted.reason, f"{text_tokens(text):,} tokens"]
        (entry,) = journal.ledger.entries([ref])
        if isinstance(entry, ToolReturned) and (
            path := entry.details.get("observation", {}).get("offloadPath")
        ):
            about.append(f"full: {path}")
        warning = change_warning(journal.view, journal.ledger, ref)
        unseen = StyledText(f"{warning} The model does not get this.".lstrip(), "quiet")
        chat.screen.show(StyledText(" · ".join(about), "strong"), StyledText(text), unseen)


async def _init(chat: ChatController) -> None:
    from quire.handbook import drafting

    draft = await drafting.draft_handbook(chat.dispatcher, WorkerTask(), "none", rewrite=False)
    if draft.after == draft.before:
        return chat.notify(f"There is nothing to add to {draft.path.name}.")
    chat.screen.show(Patch(draft.diff))
    if not await chat.confirm(f"Write this to {draft.path.name}?"):
        return chat.notify("Nothing was written.")
    draft.apply()
    return chat.notify(f"Wrote {draft.path.name}.")


async def _refresh(chat: ChatController) -> None:
    from quire.handbook import drafting

    chat.notify(await drafting.refresh_handbook(chat.dispatcher))


async def _reset(chat: ChatController) -> None:
    from quire.handbook import drafting

    found = drafting.list_derived_files(chat.services.paths, chat.root, with_handbook=False)
    chat.notify("\n".join(map(str, found)) or "There is nothing to remove.")
    if found and await chat.confirm("Remove these for good?"):
        drafting.remove_files(found)
        chat.notify("They are removed.")
