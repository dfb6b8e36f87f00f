"""/cost and /jobs, and the footer's items for spending, jobs, the sandbox and the git branch."""

from contextlib import suppress
from pathlib import Path

from quire.chat.controller import ChatController
from quire.chat.registry import KeyBinding, Panel, command, gauge
from quire.core.screen import StyledText
from quire.core.text import counted
from quire.workspace.git import git_folder

_SHOWS_JOBS = "jobs are shown"


@command(
    "jobs", anytime=True, keys=[KeyBinding("status.toggle", "alt+u", "Show or hide running jobs")]
)
async def jobs(chat: ChatController, _: str) -> None:
    """Show or hide the running jobs."""
    running = chat.services.jobs.running
    chat.state[_SHOWS_JOBS] = bool(running) and not chat.state.get(_SHOWS_JOBS)
    if not running:
        chat.notify("No job is running.")


@Panel
def running_jobs(chat: ChatController, _width: int) -> list[StyledText]:
    running = chat.services.jobs.running if chat.state.get(_SHOWS_JOBS) else []
    return [StyledText(job.summary, "quiet") for job in running]


@gauge(rank=3, place=80)
def job_count(chat: ChatController) -> StyledText | None:
    count = len(chat.services.jobs.running)
    return StyledText(counted(count, "job"), "accent") if count else None


@gauge(rank=4, place=40)
def sandbox(chat: ChatController) -> StyledText | None:
    confinement = chat.services.tool_env.sandbox
    if not confinement.is_chosen:  # its settings have just changed
        return None
    if confinement.backend is None:
        return StyledText("no sandbox", "warning")
    label = confinement.backend.name + (" + network" if confinement.settings.network else "")
    return StyledText(label, "warning" if confinement.warning else "quiet")


@gauge(rank=7, place=20)
def branch(chat: ChatController) -> StyledText | None:
    name = read_git_branch(chat.root)
    return StyledText(name, "quiet") if name else None


def read_git_branch(root: Path) -> str | None:
    """Read the git branch from git's own files, which is quick enough to do for every frame."""
    with suppress(OSError):
        if git := git_folder(root):
            head = (git / "HEAD").read_text(errors="replace").strip()
            return head.removeprefix("ref: refs/heads/") if head.startswith("ref:") else head[:8]
    return None
