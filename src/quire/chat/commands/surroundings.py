"""Where the work goes on: the branch, the sandbox and the running jobs."""

from contextlib import suppress
from pathlib import Path

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, Panel, command, gauge
from quire.core.screen import StyledText
from quire.core.text import counted
from quire.workspace.git import git_folder

_SHOWN = "jobs are shown"


@command(
    "jobs", anytime=True, keys=[KeyBinding("status.toggle", "alt+u", "Show or hide running jobs")]
)
async def jobs(chat: ChatController, _: str) -> None:
    """Show or hide the running jobs."""
    running = chat.services.jobs.running
    chat.state[_SHOWN] = bool(running) and not chat.state.get(_SHOWN)
    if not running:
        chat.notify("No job is running.")


@Panel
def running_jobs(chat: ChatController, _width: int) -> list[StyledText]:
    running = chat.services.jobs.running if chat.state.get(_SHOWN) else []
    return [StyledText(job.summary, "quiet") for job in running]


@gauge(rank=3, place=80)
def job_count(chat: ChatController) -> StyledText | None:
    count = len(chat.services.jobs.running)
    return StyledText(counted(count, "job"), "accent") if count else None


@gauge(rank=4, place=40)
def sandbox(chat: ChatController) -> StyledText | None:
    box = chat.services.tool_env.sandbox
    if not box.is_chosen:  # its settings have just changed
        return None
    if box.backend is None:
        return StyledText("no sandbox", "warning")
    label = box.backend.name + (" + network" if box.settings.network else "")
    return StyledText(label, "warning" if box.warning else "quiet")


@gauge(rank=7, place=20)
def branch(chat: ChatController) -> StyledText | None:
    name = branch_of(chat.root)
    return StyledText(name, "quiet") if name else None


def branch_of(root: Path) -> str | None:
    """Read the name from git's files, which is quick enough to do for every frame."""
    with suppress(OSError):
        if git := git_folder(root):
            head = (git / "HEAD").read_text(errors="replace").strip()
            return head.removeprefix("ref: refs/heads/") if head.startswith("ref:") else head[:8]
    return None
