"""The runner of a suite's items, several at a time. Each result is saved for a resume."""

import asyncio
import hashlib
import os
import platform
import shlex
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from itertools import product
from pathlib import Path

import msgspec

from quire.core.errors import UsageError
from quire.core.records import new_id, to_json
from quire.core.text import format_count, format_dollars
from quire.core.version import VERSION
from quire.evals.artifact import (
    FORMAT_VERSION,
    EvalArtifact,
    ItemResult,
    summarize_results,
    threshold_breaches,
)
from quire.evals.components import Component
from quire.evals.item import EvalEnvironment, EvalItem, ItemRun
from quire.evals.metrics import Metrics
from quire.evals.suite import MAX_ITEMS, Suite, SuiteTarget
from quire.storage.saving import save_atomically
from quire.storage.writer_lock import LockedError, WriterLock

ProgressCallback = Callable[[EvalItem, ItemResult | None], object]
"""Called with each item as it starts, and again with its result."""


class Evaluation:
    """One run of a suite. It can be resumed only with the same tasks, matrix and components."""

    def __init__(
        self,
        suite: Suite,
        environment: EvalEnvironment,
        components: list[Component],
        *,
        resume: bool,
    ) -> None:
        self._suite = suite
        self._env = environment
        self._components = components
        self._targets = suite.matrix.targets or [SuiteTarget()]
        repeats = range(suite.matrix.repeats)
        if len(suite.tasks) * len(self._targets) * len(repeats) > MAX_ITEMS:
            raise UsageError(f"That is over {MAX_ITEMS:,} runs. Lower `matrix.repeats`.")
        every = product(self._targets, repeats, suite.tasks)
        self.items = [EvalItem(task, target, repeat) for target, repeat, task in every]
        plan = (
            suite.hash,
            str(suite.folder),
            self._targets,
            len(repeats),
            environment.entry,
            components,
        )
        self._plan_hash = hashlib.sha256(to_json(plan)).hexdigest()
        kind = "trial" if suite.is_trial else "eval"
        fresh = f"{kind}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{new_id(4)}"
        self.id = self._unfinished_id() if resume else fresh
        self._folder = environment.paths.evals / self.id
        self.results = {n: saved for n in range(len(self.items)) if (saved := self._load_result(n))}
        self._folder_locks = defaultdict[Path, asyncio.Lock](asyncio.Lock)

    @property
    def path(self) -> Path:
        return self._folder.with_suffix(".json")

    async def run(self, jobs: int, report: ProgressCallback) -> EvalArtifact:
        """Run the items that have no result yet, `jobs` at a time, and save the artifact."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        pending = iter([n for n in range(len(self.items)) if n not in self.results])

        async def work() -> None:
            for number in pending:
                result = await self._run_item(number, report)
                self._require_reply(self.items[number], result)
                self.results[number] = result
                save_atomically(self._item_folder(number).with_suffix(".json"), to_json(result))
                report(self.items[number], result)

        try:
            lock = WriterLock(self._folder / self._plan_hash, create=True)
        except LockedError:
            raise UsageError(f"{self.id} is still running.") from None
        with closing(lock):
            workers = [asyncio.create_task(work()) for _ in range(jobs)]
            try:
                await asyncio.gather(*workers)
            finally:
                for task in (task for task in workers if not task.cancelling()):
                    task.cancel()
                await asyncio.wait(workers)
        save_atomically(self.path, to_json(artifact := self._artifact()))
        return artifact

    async def _run_item(self, number: int, report: ProgressCallback) -> ItemResult:
        item = self.items[number]
        limit = self._suite.matrix.max_cost_usd
        place = (self._suite.folder / item.task.workspace.path).resolve()
        async with (
            self._folder_locks[place] if item.task.workspace.kind == "local" else nullcontext()
        ):
            if limit and (spent := sum(map(_cost, self.results.values()))) >= limit:
                is_estimate = any("cost.estimatedUsd" in r.metrics for r in self.results.values())
                why = (
                    f"{format_dollars(spent, is_estimate)} is spent, and matrix.maxCostUsd "
                    f"is {format_dollars(limit)}"
                )
                metrics: Metrics = {"result.pass": False, "result.failureClass": "budget_exhausted"}
                return ItemResult(
                    item.task.id,
                    item.repeat,
                    item.target,
                    False,
                    "budget_exhausted",
                    why,
                    metrics,
                    {},
                )
            report(item, None)
            return await ItemRun(item, self._env, self._item_folder(number)).run()

    def _require_reply(self, item: EvalItem, result: ItemResult) -> None:
        """Raise if a target has never answered, which is a set-up fault and gets no score."""
        own = (each for each in self.results.values() if each.target == item.target)
        has_answered = any(each.metrics.get("runner.replies") for each in own)
        if item.task.runner.is_agent and result.is_unanswered and not has_answered:
            kept = f"--resume keeps {format_count(len(self.results), 'finished run')}. "
            raise UsageError(
                f"{item.target} gave no reply for `{item.task.id}`, so nothing is scored. "
                f"{kept if self.results else ''}{result.detail}"
            )

    def _item_folder(self, number: int) -> Path:
        return self._folder / str(number + 1)

    def _load_result(self, number: int) -> ItemResult | None:
        with suppress(OSError, ValueError):  # then it is run again
            data = self._item_folder(number).with_suffix(".json").read_bytes()
            return msgspec.json.decode(data, type=ItemResult)
        return None

    def _unfinished_id(self) -> str:
        for mark in sorted(self._env.paths.evals.glob(f"*/{self._plan_hash}"), reverse=True):
            if not mark.parent.with_suffix(".json").exists():
                return mark.parent.name
        raise UsageError(
            "No run of this suite is left to resume. A change to its tasks, to the flags or to "
            "one of `quire components list` makes it another."
        )

    def _artifact(self) -> EvalArtifact:
        results = [self.results[number] for number in range(len(self.items))]
        machine = {"platform": platform.platform(), "python": platform.python_version()}
        return EvalArtifact(
            version=FORMAT_VERSION,
            eval_id=self.id,
            suite={"id": self._suite.id, "hash": self._suite.hash},
            quire={"version": VERSION, "entry": shlex.join(self._env.entry)},
            environment=machine | {"cpus": str(os.cpu_count())},
            matrix=self._targets,
            components=self._components,
            summary=summarize_results(results),
            breaches=threshold_breaches(results, self._suite.thresholds.fail),
            results=results,
        )


def _cost(result: ItemResult) -> float:
    names = "cost.usd", "cost.estimatedUsd", "cost.partialUsd", "receiptUsage.costUsd"
    return max(float(result.metrics.get(name, 0)) for name in names)
