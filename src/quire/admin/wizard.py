"""Setting up a target by questions, starting from what is found on this machine."""

import os
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from urllib.parse import urlsplit

from msgspec.structs import replace

from quire.admin.targets import model_rows, save_target
from quire.core.errors import QuireError
from quire.core.events import Event, Notice, Progress
from quire.core.screen import PickerRow, Screen, StyledText, Table
from quire.core.text import counted
from quire.models.keys import find_key
from quire.models.runtimes import EMBEDDED, RUNTIMES, Runtime
from quire.models.servers import ServedModel, discover, survey
from quire.settings.paths import Paths
from quire.settings.schema import Target

_OTHER = "\0other"


class _GaveUpError(Exception):
    """The user closed a question."""


async def set_up_target(
    screen: Screen, paths: Paths, taken: list[Target]
) -> tuple[str, str] | None:
    """Save a target as the orchestrator's, and return it with its model. Esc starts again."""
    choices = await _offers(paths)
    while target := await screen.pick("Where is your model?", choices):
        with suppress(_GaveUpError):
            try:
                return await _complete(screen, paths, target, taken)
            except QuireError as error:
                screen.show(StyledText(str(error), "bad"))
    return None


async def _offers(paths: Paths) -> list[PickerRow[Target]]:
    """What is ready to use comes first. Only this machine is asked, and no key is sent."""
    ready: list[PickerRow[Target]] = []
    for target, served in await discover(paths):
        runtime = RUNTIMES[target.runtime]
        port = urlsplit(target.url or runtime.url or "").port
        about = f"running here, {counted(len(served), 'model')}, on port {port}"
        ready.append(PickerRow(target, runtime.title, about))
    rest: list[PickerRow[Target]] = []
    for runtime in RUNTIMES.values():
        target = Target(runtime.id, runtime.id)
        if variable := next(filter(os.environ.get, runtime.key_variables), None):
            ready.append(PickerRow(target, runtime.title, f"{variable} is set"))
        elif runtime.id == EMBEDDED:
            rest.insert(0, PickerRow(target, runtime.title, "a download of about 3 GB"))
        else:
            rest.append(
                PickerRow(
                    replace(target, url="" if not runtime.is_cloud else None),
                    runtime.title,
                    _needs(runtime),
                )
            )
    return ready + rest


def _needs(runtime: Runtime) -> str:
    if not runtime.is_cloud:
        return "by its address"
    return "needs a key" if runtime.url else "uses your AWS credentials"


async def _complete(
    screen: Screen, paths: Paths, target: Target, taken: list[Target]
) -> tuple[str, str]:
    runtime, key = RUNTIMES[target.runtime], None
    if runtime.id == EMBEDDED and not find_spec("xllamacpp"):
        raise QuireError(
            'The embedded model needs an extra. Install Quire with: pip install ".[local]"'
        )
    if target.url == "":
        target = replace(
            target,
            url=await _required(screen, f"The address of {runtime.title}", runtime.url or ""),
        )
    target = _among(taken, target)
    found = find_key(target, paths)
    if not found and runtime.is_cloud and runtime.url:
        key = await _required(screen, f"Your key for {runtime.title}", secret=True)
    served, key = await _served(screen, paths, target, found.value if found else key, key)
    rows = model_rows(target, served, paths)
    choices = [
        PickerRow(
            r.model, r.model, f"{r.window:,} tokens" if r.window_origin != "runtime-default" else ""
        )
        for r in rows
    ]
    choices.append(PickerRow(_OTHER, "Another name"))
    model: str | None = _OTHER
    if rows:
        model = await screen.pick("Which model?", choices)
    if model is None:
        raise _GaveUpError
    model = await _required(screen, "The model's name") if model == _OTHER else model
    values = {"runtime": runtime.id, "url": target.url, "defaultModel": model}
    save_target(paths, target.id, values, {"orchestrator": None}, key)
    kept = f", and its key in {paths.credentials}" if key else ""
    screen.show(StyledText(f"Saved the target `{target.id}` in {paths.settings}{kept}.", "good"))
    return target.id, model


async def offer_check(screen: Screen, target: Target, model: str) -> None:
    """Ask whether to play a short session against a target, and show what it finds."""
    ways = [
        PickerRow(False, "Not now", f"`quire targets check {target.id}` does it later"),
        PickerRow(True, "Check it", "about eight requests"),
    ]
    if not await screen.pick("Try it with a short real session?", ways):
        return
    from quire.admin.target_check import check_target

    def tell(event: Event) -> None:
        if isinstance(event, Notice):
            screen.show(StyledText(event.text, "warning"))
        elif isinstance(event, Progress):
            screen.show_running(event.label)

    try:
        report = await check_target(target, model, None, screen.show_running, tell)
    except QuireError as error:
        screen.show(StyledText(str(error), "bad"))
    else:
        screen.show(Table(f"{target.id}/{model}", report.rows), *map(StyledText, report.notes))
    finally:
        screen.show_running(None)


async def _served(
    screen: Screen, paths: Paths, target: Target, key: str | None, typed: str | None
) -> tuple[list[ServedModel], str | None]:
    """Return the server's models, and the key if the user had to type one."""
    screen.show_running(f"Asking {target.id} for its models")
    try:
        return await survey(target, paths, key), typed
    except QuireError as error:
        screen.show(StyledText(str(error), "warning"))
    finally:
        screen.show_running(None)
    ways = [
        PickerRow("again", "Try again"),
        PickerRow("key", "Give it a key"),
        PickerRow("save", "Go on regardless"),
    ]
    match await screen.pick("It did not list its models", ways):
        case "save":
            return [], typed
        case "key":
            key = typed = await _required(screen, "The key", secret=True)
        case None:
            raise _GaveUpError
    return await _served(screen, paths, target, key, typed)


async def _required(screen: Screen, title: str, text: str = "", *, secret: bool = False) -> str:
    if answer := await screen.enter(title, text, secret=secret):
        return answer
    raise _GaveUpError


def _among(taken: list[Target], target: Target) -> Target:
    """Return the same server if it is set up already, or else this one under a free name."""
    same = (t for t in taken if (t.runtime, t.url) == (target.runtime, target.url))
    stem = target.runtime.removesuffix("-native").replace("openai-compat", "server")
    names = (stem if n == 1 else f"{stem}{n}" for n in count(1))
    free = next(name for name in names if name not in {t.id for t in taken})
    return next(same, replace(target, id=free))
