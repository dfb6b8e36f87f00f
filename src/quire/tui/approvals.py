"""Dialogs for the model's requests: approvals, and the questions of `ask_user`."""

from collections.abc import Iterator

from rich.text import Text

from quire.core.commands import Answer, Cancel, Respond
from quire.core.effects import Runs
from quire.core.events import MAIN_AGENT, ApprovalRequested, QuestionsAsked
from quire.core.records import to_json
from quire.core.screen import PickerRow
from quire.tui.call_rows import call_target
from quire.tui.dialogs import DialogKind, Dialogs
from quire.tui.markdown import Highlighter
from quire.tui.rendering import INDENT, render_diff, render_lines, render_marked, render_text


def render_request(request: ApprovalRequested, root: str, width: int) -> Iterator[str]:
    """Render an approval request whole. It is printed, so that a short screen cannot cut it."""
    runs = [effect for effect in request.effects if isinstance(effect, Runs)]
    subject = f"{request.call.name} {'' if runs else call_target(request.call)}"
    yield from render_marked(Text("?", "warning"), subject, "strong", width)
    for run in runs:
        for line in Highlighter("bash").lines(run.command.split("\n")):
            yield from list(render_lines(line, width, INDENT)) or [""]
        if run.typed:
            yield from render_text("is running, and this would be typed:", width, "quiet", INDENT)
            yield from render_text(run.typed.strip("\n") or "Enter", width, "strong", INDENT)
        yield from render_text(f"in {run.path}" if run.path != root else "", width, "quiet", INDENT)
        yield from render_text(run.request and f"as {run.request}", width, "warning", INDENT)
    if request.diff:
        yield from render_diff(request.diff, width, INDENT)
    elif not runs:
        yield from render_text(to_json(request.call.arguments).decode(), width, "", INDENT)
    if request.unsandboxed:
        yield from render_text("It would run outside the sandbox.", width, "warning", INDENT)
    reason = request.reason
    for shown in (run.request for run in runs if run.request):
        reason = reason.replace(shown, "using the node")
    reason = reason[:1].upper() + reason[1:]
    why = f"Asked by {request.asked_by} · rule {request.rule}\n{reason}."
    if lasting := " and ".join(map(str, request.grants)):
        why += f"\nA lasting approval lets it {lasting}."
    yield from render_text(why, width, "quiet", INDENT)


async def ask_approval(dialogs: Dialogs, request: ApprovalRequested) -> Answer | Cancel:
    """Ask the user to approve a call. Esc denies a worker's call, and else cancels the turn."""
    lasting = [
        PickerRow(Answer(request.id, True, scope="session"), "Allow for this session"),
        PickerRow(Answer(request.id, True, scope="always"), "Always allow in this project"),
    ]
    choices = [
        PickerRow(Answer(request.id, True), "Allow once"),
        *(lasting if request.grants else ()),
        PickerRow(Answer(request.id, False), "Deny"),
    ]
    is_from_worker = request.asked_by != MAIN_AGENT
    asker = f" by {request.asked_by}" if is_from_worker else ""
    title = f"Allow this {request.call.name} call{asker}?"
    chosen = await dialogs.ask("menu", title, choices, unprompted=True)
    if isinstance(chosen, str):
        is_yes = chosen.lower() in ("y", "yes")
        refusal = "" if is_yes else f'The user refused, and said: "{chosen}".'
        return Answer(request.id, is_yes, refusal)
    return chosen or (Answer(request.id, False) if is_from_worker else Cancel())


async def ask_questions(dialogs: Dialogs, asked: QuestionsAsked) -> Respond:
    """Ask each question in turn. If all are skipped, the response has no answers."""
    answers = []
    for number, question in enumerate(asked.questions, start=1):
        count = f"{number}/{len(asked.questions)}" if len(asked.questions) > 1 else ""
        title = " · ".join(filter(None, (count, question.header, question.question)))
        rows = [PickerRow(o.label, o.label, o.description, o.description) for o in question.options]
        kind: DialogKind = "several" if question.multi_select else "one"
        answers.append(await dialogs.ask(kind, title, rows, unprompted=number == 1) or "")
    return Respond(asked.id, tuple(answers) if any(answers) else ())
