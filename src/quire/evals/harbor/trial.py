"""One task in its container, where Quire runs with no sandbox and every approval is given.

`python -m quire.evals.harbor.trial FOLDER PROJECT LOGS` reads `FOLDER/order.json`. It cancels the
turn when `FOLDER/stop` appears, and writes `FOLDER/status` when the turn has ended. The session
then stays open while FOLDER exists, since the task's tests may need the model's servers.
"""

import asyncio
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core import events
from quire.core.commands import Answer, Cancel, Respond
from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.session.opening import open_session

EVENTS = "events.jsonl"
LoggedEvent = (
    events.MessageAdded | events.ToolEnded | events.WorkerChanged | events.Notice | events.TurnEnded
)

_RUNTIMES = {"hosted_vllm": "vllm", "gemini": "google", "lm_studio": "lmstudio"}
_NOBODY = "Nobody can answer. Decide for yourself, and go on."
_SAFETY = "version: 1\ndisableDefaultPathPolicy: true\ndamageControl: ask\n"
_POLL_SECONDS = 0.1


class TrialOrder(Record, frozen=True):
    """What a trial is to do. It travels as a file, so that none of it is on a command line."""

    instruction: str
    settings: dict[str, Any]
    api_key: str | None = None
    thinking: str | None = None


def trial_settings(model: str, url: str | None, web: bool, own: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for `model`, which is RUNTIME/NAME, with the user's `own` on top."""
    provider, _, name = model.partition("/")
    if not (provider and name):
        raise UsageError("Give --model as RUNTIME/NAME, such as vllm/Qwen/Qwen3-Coder-30B.")
    # In Harbor, `openai/` with an address means any server of Chat Completions.
    is_compatible = provider == "openai" and url and "//api.openai.com/" not in f"{url}/"
    runtime = "openai-compat" if is_compatible else _RUNTIMES.get(provider, provider)
    target = {"id": "harbor", "runtime": runtime, "defaultModel": name, "url": url}
    rest = {key: value for key, value in own.items() if key != "target"}
    return {
        "autonomy": "full-auto",
        "sandbox": {"backend": "off"},
        "workers": {"onPermission": "escalate"},
        "targets": [target | own.get("target", {})],
        **rest,
        **({} if web else {"web": {"enabled": False}}),
    }


async def run_trial(folder: Path, project: Path, logs: Path) -> None:
    order = msgspec.json.decode((folder / "order.json").read_bytes(), type=TrialOrder)
    (folder / "order.json").unlink()
    config = folder / "home/config"
    config.mkdir(parents=True)
    (config / "settings.yaml").write_bytes(msgspec.json.encode(order.settings))
    (config / "safety.yaml").write_text(_SAFETY)
    os.environ["QUIRE_HOME"] = str(config.parent)
    (logs / EVENTS).write_bytes(b"")

    def follow(event: events.Event) -> None:
        if isinstance(event, events.TurnEnded):  # count workers, summaries and memory too
            event = events.TurnEnded(replace(event.outcome, usage=session.services.journal.spent))
        if isinstance(event, events.ApprovalRequested):
            session.send(Answer(event.id, allow=True))
        elif isinstance(event, events.QuestionsAsked):
            session.send(Respond(event.id, tuple(_NOBODY for _ in event.questions)))
        elif isinstance(event, LoggedEvent):
            with (logs / EVENTS).open("ab") as file:
                file.write(msgspec.json.encode(event) + b"\n")

    options: dict[str, Any] = {"api_key": order.api_key, "thinking": order.thinking}
    async with open_session(project, attended=True, on_event=follow, **options) as session:
        turn = asyncio.create_task(session.run(order.instruction))
        while not (await asyncio.wait([turn], timeout=_POLL_SECONDS))[0]:
            if (folder / "stop").exists():
                session.send(Cancel())
        outcome = turn.result()
        shutil.copyfile(session.ledger_path, logs / "ledger.jsonl")
        print(f"{outcome.status}: {outcome.reason or 'the model answered'}", flush=True)
        (folder / "status").write_text("1" if outcome.status == "failed" else "0")
        while folder.exists():
            await asyncio.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    # A shell starts a background process with SIGINT ignored, and commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        asyncio.run(run_trial(*map(Path, sys.argv[1:])))
    except QuireError as error:
        sys.exit(str(error))
