"""`quire run --agent`: one worker in place of the main agent."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from quire.agent.location import describe_start
from quire.cli.environment import env
from quire.cli.headless import SignalHandler
from quire.cli.json_events import notice_fields, worker_fields
from quire.cli.output import show, show_error, show_json
from quire.core.errors import QuireError
from quire.core.events import Event, Notice, WorkerChanged
from quire.dispatch.reports import run_line
from quire.dispatch.request import WorkerTask
from quire.session.added_folders import existing_folders
from quire.session.dispatching import open_dispatcher
from quire.settings.layers import load_configuration


async def run_delegated(
    worker_task: WorkerTask, options: Mapping[str, Any], json_events: str | None
) -> int:
    """Run the worker, print its answer, and return the exit status."""
    signals = SignalHandler()
    paths = env.paths
    root = env.root
    if env.start != root:
        worker_task = replace(worker_task, briefing=describe_start(root, env.start))
    configuration = load_configuration(paths, root)
    configuration.require_no_lapse()
    if options["autonomy"]:
        configuration.override({"autonomy": options["autonomy"]}, "a flag")
    if not options["context_files"]:
        configuration.override({"context.files": False}, "a flag")
    if added := existing_folders(env.start, options["add_dirs"]):
        writable = [*configuration.settings.sandbox.writable, *map(str, added)]
        configuration.override({"sandbox.writable": writable}, "a flag")

    report = partial(_report, json_events)
    for warning in configuration.warnings:
        report(Notice("warning", warning))
    try:
        async with open_dispatcher(
            paths, root, configuration.settings, options["api_key"], report
        ) as dispatcher:
            batch = dispatcher.start_for_user(worker_task)
            await dispatcher.wait_for_end(batch)
    except asyncio.CancelledError:
        return signals.exit_status(None)
    if not dispatcher.runs:
        raise QuireError(batch.record.conclusion)
    (run,) = dispatcher.runs
    if run.answer and not json_events:
        show(run.answer.strip())
    if run.settlement and run.settlement.code == "bad_setup":
        return 2
    return int(run.state != "succeeded")


def _report(json_events: str | None, event: Event) -> None:
    if isinstance(event, Notice):
        show_error(event.text)
        if json_events:
            show_json({"type": "notice", **notice_fields(event)})
    elif isinstance(event, WorkerChanged):
        end = event.run.settlement
        if json_events == "full" or (json_events and end):
            show_json({"type": "worker", **worker_fields(event.run)})
        elif end:
            show_error("\n".join(filter(None, (run_line(event.run), end.detail))))
