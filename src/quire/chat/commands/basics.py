"""/help and /quit."""

from quire.chat.controller import ChatController
from quire.chat.registry import command, commands
from quire.core.screen import Table

_MESSAGE_FORMS = (
    ("@path", "Attach a file. The path of an image attaches it too."),
    ("@agent task", "Give the task to an agent, as /run does."),
    ("!command", "Run it yourself, and let the model see the output."),
    ("!!command", "Run it yourself, unseen by the model."),
)


@command("help [words]", anytime=True)
async def help_(chat: ChatController, query: str) -> None:
    """List the commands and keys."""
    sections = {
        "Commands": [(f"/{each.usage}", each.summary) for each in commands().values()],
        "Messages": _MESSAGE_FORMS,
        "Keys": chat.screen.keys(),
    }
    words = query.lower().split()
    tables = (
        Table(title, [row for row in rows if all(w in " ".join(row).lower() for w in words)])
        for title, rows in sections.items()
    )
    chat.show_tables(*tables, empty=f"No command or key fits `{query}`.")


@command("quit", anytime=True)
async def quit_(chat: ChatController, _: str) -> None:
    """Leave Quire."""
    chat.screen.quit()
