"""The interactive set-up of a target, which starts from what is found on this machine."""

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
from quire.core.text import format_count
from quire.models.keys import find_key
from quire.models.runtimes import EMBEDDED, RUNTIMES, Runtime
from quire.models.servers import ServedModel, discover, survey
from quire.settings.paths import Paths
from quire.settings.schema import Target

_OTHER = "\0other"


class _DismissedError(Exception):
    """The user closed a question."""


async def set_up_target(
    screen: Screen, paths: Paths, existing: list[Target]
) -> tuple[str, str] | None:
    """Ask for a target, save it as the orchestrator's, and return its id and model.

    Esc on a later question goes back to the first.
    """
    choices = await _target_choices(paths)
    while target := await screen.pick("Where is your model?", choices):
        with suppress(_DismissedError):
            try:
                return await _configure_target(screen, paths, target, existing)
            except QuireError as error:
                screen.show(StyledText(str(error), "bad"))
    return None


async def _target_choices(paths: Paths) -> list[PickerRow[Target]]:
    """List targets, those ready to use first. Only this machine is asked, and no key is sent."""
    ready: list[PickerRow[Target]] = []
    for target, served in await discover(paths):
        runtime = RUNTIMES[target.runtime]
        port = urlsplit(target.url or runtime.url or "").port
        about = f"running here, {format_count(len(served), 'model')}, on port {port}"
        ready.append(PickerRow(target, runtime.title, about))
    rest: list[PickerRow[Target]] = []
    for runtime in RUNTIMES.values():
        target = Target(runtime.id, runtime.id)
        if variable := next(filter(os.environ.get, runtime.key_variables), None):
            ready.append(PickerRow(target, runtime.title, f"{variable} is set"))
        elif runtime.id == EMBEDDED:
            rest.insert(0, PickerRow(target, runtime.title, "a download of about 3 GB"))
        else:
            url = None if runtime.is_cloud else ""  # an empty one is asked for
            rest.append(
                PickerRow(replace(target, url=url), runtime.title, _describe_requirement(runtime))
            )
    return ready + rest


def _describe_requirement(runtime: Runtime) -> str:
    if not runtime.is_cloud:
        return "by its address"
    return "needs a key" if runtime.url else "uses your AWS credentials"


async def _configure_target(
    screen: Screen, paths: Paths, target: Target, existing: list[Target]
) -> tuple[str, str]:
    runtime = RUNTIMES[target.runtime]
    key = None
    if runtime.id == EMBEDDED and not find_spec("xllamacpp"):
        raise QuireError(
            'The embedded model needs an extra. Install Quire with: pip install ".[local]"'
        )
    if target.url == "":
        url = await _ask_required(screen, f"The address of {runtime.title}", runtime.url or "")
        target = replace(target, url=url)
    target = _reuse_or_name(existing, target)
    found = find_key(target, paths)
    if not found and runtime.is_cloud and runtime.url:
        key = await _ask_required(screen, f"Your key for {runtime.title}", secret=True)
    served, key = await _ask_for_models(screen, paths, target, found.value if found else key, key)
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
        raise _DismissedError
    model = await _ask_required(screen, "The model's name") if model == _OTHER else model
    values = {"runtime": runtime.id, "url": target.url, "defaultModel": model}
    save_target(paths, target.id, values, {"orchestrator": None}, key)
    kept = f", and its key in {paths.credentials}" if key else ""
    screen.show(StyledText(f"Saved the target `{target.id}` in {paths.settings}{kept}.", "good"))
    return target.id, model


async def offer_check(screen: Screen, target: Target, model: str) -> None:
    """Offer to run a short session against a target, and show what it finds."""
    choices = [
        PickerRow(False, "Not now", f"`quire targets check {target.id}` does it later"),
        PickerRow(True, "Check it", "about eight requests"),
    ]
    if not await screen.pick("Try it with a short real session?", choices):
        return
    from quire.admin.target_check import check_target

    def show_event(event: Event) -> None:
        if isinstance(event, Notice):
            screen.show(StyledText(event.text, "warning"))
        elif isinstance(event, Progress):
            screen.show_running(event.label)

    try:
        report = await check_target(target, model, None, screen.show_running, show_event)
    except QuireError as error:
        screen.show(StyledText(str(error), "bad"))
    else:
        screen.show(Table(f"{target.id}/{model}", report.rows), *map(StyledText, report.notes))
    finally:
        screen.show_running(None)


async def _ask_for_models(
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
    choices = [
        PickerRow("again", "Try again"),
        PickerRow("key", "Give it a key"),
        PickerRow("save", "Go on regardless"),
    ]
    match await screen.pick("It did not list its models", choices):
        case "save":
            return [], typed
        case "key":
            key = typed = await _ask_required(screen, "The key", secret=True)
        case None:
            raise _DismissedError
    return await _ask_for_models(screen, paths, target, key, typed)


async def _ask_required(screen: Screen, title: str, text: str = "", *, secret: bool = False) -> str:
    if answer := await screen.ask_text(title, text, secret=secret):
        return answer
    raise _DismissedError


def _reuse_or_name(existing: list[Target], target: Target) -> Target:
    """Return the same server if it is set up already, or else this one under a free name."""
    same = (t for t in existing if (t.runtime, t.url) == (target.runtime, target.url))
    stem = target.runtime.removesuffix("-native").replace("openai-compat", "server")
    names = (stem if n == 1 else f"{stem}{n}" for n in count(1))
    free = next(name for name in names if name not in {t.id for t in existing})
    return next(same, replace(target, id=free))
