"""/review, which has a worker read a change."""

from typing import TYPE_CHECKING

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import QuireError, UsageError
from quire.core.messages import WORKER_RESULT
from quire.core.text import clip_line, repair_unicode
from quire.dispatch.request import WorkerTask
from quire.workspace.files import store_blob
from quire.workspace.git import git_folder

if TYPE_CHECKING:
    from quire.workspace.review_diff import WorkTree

_TASK = (
    "Review {what}. The briefing has the diff. Read the code around it, and look for defects that "
    "it brings in: wrong results, crashes, lost data, weakened tests. Report each as a failed "
    "check, the worst first, with its file and line and the input on which it goes wrong."
)


@command("review [base] [focus]", gives_way=True)
async def review(chat: ChatController, argument: str) -> None:
    """Have a reviewer read the uncommitted change, or this branch against its base."""
    from quire.dispatch.briefs import MAX_QUOTED
    from quire.dispatch.reports import MAX_SHOWN
    from quire.workspace.review_diff import WorkTree

    if not git_folder(chat.root):
        raise QuireError("/review needs a git repository. /diff shows what a turn changed.")
    services = chat.services
    hidden = services.tool_env.safety_rules.paths.is_hidden
    tree = WorkTree(chat.root, services.tool_env.runner, hidden)
    base, focus = await _parse(tree, argument)
    what, patch = await _find_change(tree, base)
    patch = repair_unicode(services.redact_afresh(patch))
    task = _TASK.format(what=what) + (f"\n\nThe user adds: {focus}" if focus else "")
    if len(patch) > MAX_QUOTED:
        whole = store_blob(services.paths.blobs, patch.encode(), ".txt")
        task += f"\n\nThe briefing has only the start of the diff. Read all of it in {whole}"
    chat.notify(f"Reviewing {what}.")
    batch = chat.dispatcher.start_for_user(WorkerTask(task, "verifier", patch[:MAX_QUOTED]))
    await chat.dispatcher.wait_for_end(batch)
    if batch.record.failed:
        raise QuireError(batch.record.conclusion)
    for run in (each for each in batch.record.runs[-1:] if each.answer):
        about = f"{WORKER_RESULT} a review of {what} · run {run.id} · shared by the operator"
        chat.session.tell(f"{about}\n{clip_line(run.answer, MAX_SHOWN)}")


async def _parse(tree: "WorkTree", argument: str) -> tuple[str | None, str]:
    """Split an argument into the base, if it starts with one, and the user's own words."""
    first, *rest = argument.split(maxsplit=1) or [""]
    if first and await tree.has_commit(first):
        return first, "".join(rest)
    if first and not rest:
        raise UsageError(
            f"There is no branch or commit `{first}`. Name one, or say what to look at in a few "
            "words."
        )
    return None, argument


async def _find_change(tree: "WorkTree", base: str | None) -> tuple[str, str]:
    """Return what is to be reviewed, in words and as a diff."""
    if not base and (patch := await tree.changes_since("HEAD")):
        return "the uncommitted change", patch
    if not base or base == await tree.branch():
        base = await tree.usual_base()
    if base and (patch := await tree.changes_since(base)):
        return f"the change since {base}", patch
    raise QuireError(
        f"There is nothing to review: no file has changed since {base or 'the last commit'}. "
        "Check out the branch to review, or name an older base, as in: /review HEAD~1"
    )
