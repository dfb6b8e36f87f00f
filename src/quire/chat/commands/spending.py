"""/cost, and the gauges of cache and cost."""

import asyncio
from collections import Counter, defaultdict

from quire.chat.controller import ChatController
from quire.chat.registry import command, gauge
from quire.core.errors import QuireError
from quire.core.messages import AssistantMessage, Usage
from quire.core.screen import StyledText, Table
from quire.core.text import dollars
from quire.ledger.entries import BACKGROUND, ModelSet, Remembered, Said, Summarised, WorkerRan
from quire.ledger.reader import LedgerReader

_WORKERS = "workers"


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
    if not spent.prompt:
        return None
    return StyledText(f"cache {spent.cache_read / spent.prompt:.0%}", "quiet")


@gauge(rank=5, place=70)
def money(chat: ChatController) -> StyledText | None:
    spent = chat.journal.spent.cost_usd
    return None if spent is None else StyledText(dollars(spent), "quiet")


def _usage_tables(ledger: LedgerReader) -> list[Table]:
    spent = defaultdict[str, Usage](Usage)
    requests = Counter[str]()
    model = ""
    for entry in ledger.every_entry():
        match entry:
            case ModelSet():
                model = f"{entry.model.target}/{entry.model.name}"
            case Said(message=AssistantMessage(usage=usage)) | Summarised(usage=usage):
                spent[model] += usage or Usage()
                requests[model] += 1
            case Remembered(usage=Usage() as usage):
                spent[BACKGROUND] += usage
                requests[BACKGROUND] += 1
            case WorkerRan():
                spent[_WORKERS] += entry.usage
                requests[_WORKERS] += 1
    return [
        Table(
            name,
            [("runs" if name == _WORKERS else "requests", f"{count:,}"), *_usage_rows(spent[name])],
        )
        for name, count in requests.items()
    ]


def _usage_rows(usage: Usage) -> list[tuple[str, str]]:
    if not usage.prompt:
        return [("tokens", "not reported by the server")]
    cached = f"{usage.cache_read:,} cached ({usage.cache_read / usage.prompt:.0%})"
    reasoning = f", {usage.reasoning:,} of them reasoning" if usage.reasoning else ""
    unpriced = "unknown: the target has no `pricing`"
    return [
        ("input", f"{usage.prompt:,} tokens, {cached}"),
        ("output", f"{usage.output:,} tokens{reasoning}"),
        ("cost", unpriced if usage.cost_usd is None else dollars(usage.cost_usd)),
    ]
