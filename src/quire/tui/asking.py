"""Putting the model's requests to the user: approvals, and the questions of `ask_user`."""

from collections.abc import Iterator

from rich.text import Text

from quire.core.commands import Answer, Cancel, Respond
from quire.core.effects import Runs
from quire.core.events import MAIN_AGENT, ApprovalRequested, QuestionsAsked
from quire.core.records import to_json
from quire.core.screen import PickerRow
from quire.tui.code import Highlighter
from quire.tui.dialogs import Dialogs
from quire.tui.drawings import diff_lines, marked, verbatim
from quire.tui.ink import lines_of
from quire.tui.rows import BODY, target_of


def request_lines(request: ApprovalRequested, root: str, width: int) -> Iterator[str]:
    """Draw all of what is asked for. It is printed, so that no height of screen can cut it."""
    runs = [effect for effect in request.effects if isinstance(effect, Runs)]
    subject = f"{request.call.name} {'' if runs else target_of(request.call)}"
    yield from marked(Text("?", "warning"), subject, "strong", width)
    for run in runs:
        for line in Highlighter("bash").lines(run.command.split("\n")):
            yield from list(lines_of(line, width, BODY)) or [""]
        yield from verbatim(f"in {run.path}" if run.path != root else "", width, "quiet", BODY)
    if request.diff:
        yield from diff_lines(request.diff, width, BODY)
    elif not runs:
        yield from verbatim(to_json(request.call.arguments).decode(), width, "", BODY)
    yield from verbatim(
        "It would run outside the sandbox." if request.unsandboxed else "", width, "warning", BODY
    )
    reason = request.reason[:1].upper() + request.reason[1:]
    why = f"Asked by {request.asked_by} · rule {request.rule}\n{reason}."
    lasting = " and ".join(map(str, request.grants))
    yield from verbatim(
        why + (f"\nA lasting approval lets it {lasting}." if lasting else ""), width, "quiet", BODY
    )


async def approve(dialogs: Dialogs, request: ApprovalRequested) -> Answer | Cancel:
    lasting = [
        PickerRow(Answer(request.id, True, scope="session"), "Allow for this session"),
        PickerRow(Answer(request.id, True, scope="always"), "Always allow in this project"),
    ]
    choices = [
        PickerRow(Answer(request.id, True), "Allow once"),
        *(lasting if request.grants else ()),
        PickerRow(Answer(request.id, False), "Deny"),
    ]
    is_workers = request.asked_by != MAIN_AGENT
    whose = f" by {request.asked_by}" if is_workers else ""
    title = f"Allow this {request.call.name} call{whose}?"
    chosen = await dialogs.ask("menu", title, choices, unbidden=True)
    if isinstance(chosen, str):
        is_yes = chosen.lower() in ("y", "yes")
        return Answer(
            request.id, is_yes, "" if is_yes else f'The user refused, and said: "{chosen}".'
        )
    return chosen or (Answer(request.id, False) if is_workers else Cancel())


async def answer(dialogs: Dialogs, asked: QuestionsAsked) -> Respond:
    answers = []
    for number, question in enumerate(asked.questions, start=1):
        count = f"{number}/{len(asked.questions)}" if len(asked.questions) > 1 else ""
        title = " · ".join(filter(None, (count, question.header, question.question)))
        choices = [
            PickerRow(o.label, o.label, o.description, o.description) for o in question.options
        ]
        answers.append(
            await dialogs.ask(
                "several" if question.multi_select else "one", title, choices, unbidden=number == 1
            )
            or ""
        )
    return Respond(asked.id, tuple(answers) if any(answers) else ())
