"""/targets."""

from quire.chat.commands.model import _switch_model
from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.screen import PickerRow, StyledText

_ADD = ("", "")


@command("targets [words]")
async def targets(chat: ChatController, query: str) -> None:
    """Probe your targets and switch to one, or add one."""
    from quire.admin.targets import describe
    from quire.admin.wizard import set_up_target

    await chat.session.configure({})
    paths = chat.services.paths
    configured = chat.settings.targets
    chat.screen.show_running("Asking each target for its models")
    try:
        rows = await describe(chat.services.config.configuration, configured, paths, probe=True)
    finally:
        chat.screen.show_running(None)
    chat.screen.show(*(StyledText(row.fault, "warning") for row in rows if row.fault))
    used = chat.session.model
    choices = [
        PickerRow(
            (row.id, used.name if row.id == used.target else row.models[0].model),
            row.id,
            row.status,
            row.url or "",
            row.id == used.target,
        )
        for row in rows
        if row.models
    ]
    chosen = await chat.screen.pick("Targets", [*choices, PickerRow(_ADD, "Add a target")], query)
    if chosen == _ADD:
        chosen = await set_up_target(chat.screen, paths, configured)
    if chosen:
        await _switch_model(chat, *chosen)
