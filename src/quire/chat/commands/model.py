"""/model, /targets and /thinking, and the footer's name of the model."""

from typing import get_args

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, command, gauge
from quire.core.model import ThinkingLevel
from quire.core.screen import PickerRow, StyledText
from quire.models.servers import last_survey
from quire.settings.paths import Paths
from quire.settings.schema import Target

_LEVELS: tuple[str, ...] = get_args(ThinkingLevel)
_STEPS = {"next": 1, "previous": -1}
_KEYS = (
    KeyBinding("model.select", "alt+l", "Choose the model"),
    KeyBinding("model.cycleForward", "alt+j", "Next model", "next"),
    KeyBinding("model.cycleBackward", "alt+k", "Previous model", "previous"),
)

_ADD = ("", "")


@command("model [words]", keys=_KEYS)
async def model(chat: ChatController, query: str) -> None:
    """Choose the model for this session. `target/name` takes one that is not listed."""
    targets = chat.settings.targets
    paths = chat.services.paths
    current = (chat.session.model.target, chat.session.model.name)
    listed = [(target.id, name) for target in targets for name in _list_models(target, paths)]
    routes = list(dict.fromkeys([*listed, current]))
    matches = [route for route in routes if query.lower() in "/".join(route).lower()]
    target, _, name = query.partition("/")
    is_route = name and target in {each.id for each in targets}
    chosen: tuple[str, str] | None
    if query in _STEPS:
        chosen = routes[(routes.index(current) + _STEPS[query]) % len(routes)]
    elif query and len(matches) == 1:
        chosen = matches[0]
    elif is_route and ((target, name) in routes or not matches):
        chosen = target, name
    else:
        choices = [PickerRow(each, each[1], each[0], current=each == current) for each in routes]
        chosen = await chat.screen.pick("Model", choices, query)
    if chosen and chosen != current:
        await _switch_model(chat, *chosen)


def _list_models(target: Target, paths: Paths) -> list[str]:
    """List a target's models: those in the settings, and those that its server last reported."""
    served = last_survey(target, paths) or ()
    return [*filter(None, [target.default_model]), *target.wire_models, *(s.name for s in served)]


async def _switch_model(chat: ChatController, target: str, name: str) -> None:
    await chat.session.configure({"orchestrator.target": target, "orchestrator.model": name})
    chat.notify(f"Now using {target}/{name}, with {chat.session.model.window:,} tokens.")


@command(
    "thinking [level]",
    words=_LEVELS,
    keys=[KeyBinding("thinking.cycle", "shift+tab", "Think harder, or not at all", "next")],
)
async def thinking(chat: ChatController, level: str) -> None:
    """Set how hard the model reasons."""
    current = chat.settings.orchestrator.thinking_level
    if level == "next":  # the footer shows it
        level = _LEVELS[(_LEVELS.index(current) + 1) % len(_LEVELS)]
        return await chat.session.configure({"orchestrator.thinkingLevel": level})
    choices = [PickerRow(each, each, current=each == current) for each in _LEVELS]
    if chosen := level or await chat.screen.pick("Thinking", choices):
        await chat.session.configure({"orchestrator.thinkingLevel": chosen})
        chat.notify(f"Thinking is {chosen.lower()}.")
    return None


@gauge(rank=2, place=10)
def route(chat: ChatController) -> StyledText:
    name = f"{chat.session.model.target}/{chat.session.model.name}"
    level = chat.settings.orchestrator.thinking_level
    return StyledText(name if level == "default" else f"{name} ({level})", "quiet")


@command("targets [words]")
async def targets(chat: ChatController, query: str) -> None:
    """Probe your targets and switch to one, or add one."""
    from quire.admin.targets import describe_targets
    from quire.admin.wizard import set_up_target

    await chat.session.configure({})
    paths = chat.services.paths
    configured = chat.settings.targets
    chat.screen.show_running("Asking each target for its models")
    try:
        rows = await describe_targets(
            chat.services.config.configuration, configured, paths, probe=True
        )
    finally:
        chat.screen.show_running(None)
    chat.screen.show(*(StyledText(row.fault, "warning") for row in rows if row.fault))
    used = chat.session.model
    choices = []
    for row in rows:
        if row.models:
            is_current = row.id == used.target
            name = used.name if is_current else row.models[0].model
            choices.append(PickerRow((row.id, name), row.id, row.status, row.url or "", is_current))
    chosen = await chat.screen.pick("Targets", [*choices, PickerRow(_ADD, "Add a target")], query)
    if chosen == _ADD:
        chosen = await set_up_target(chat.screen, paths, configured)
    if chosen:
        await _switch_model(chat, *chosen)
