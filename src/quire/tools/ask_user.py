"""The `ask_user` tool."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from quire.agent.services import SessionServices
from quire.agent.toolset import tool_factory
from quire.core.effects import UsesSession
from quire.core.errors import ToolError
from quire.core.events import Question
from quire.core.tool import Tool, ToolResult, tool


@tool_factory(capability="orchestration")
def ask_user_tool(services: SessionServices) -> Tool | None:
    if not services.inbox.attended:
        return None

    @tool(effects=lambda args: [UsesSession(outward=args.exposure == "outward")])
    async def ask_user(
        questions: Annotated[tuple[Question, ...], Meta(max_length=4)] = (),
        *,
        exposure: Literal["local", "outward"] = "local",
        action: Literal["ask", "complete"] = "ask",
        decisions: tuple[Any, ...] = (),
        summary: str = "",
        mode: str = "",
        max_rounds: int = 0,
    ) -> ToolResult:
        """Ask the user up to four questions, when the choice is theirs.

        `exposure` is `outward` if the answer leads to something that others will see, such as a
        push. `complete` asks nothing, and records `decisions` and a `summary`. `mode` and
        `max_rounds` have no effect.
        """
        if action == "complete":
            return ToolResult("Recorded.", details={"decisions": decisions, "summary": summary})
        if not questions:
            raise ToolError("Give at least one question in `questions`.")
        if not (answers := await services.inbox.answers(questions)):
            return ToolResult(
                "The user did not answer. Choose for yourself, and say what you chose."
            )
        pairs = zip(questions, (*answers, *[""] * len(questions)), strict=False)
        text = "\n".join(f"{q.question}\nAnswer: {answer or '(none)'}" for q, answer in pairs)
        return ToolResult(text, details={"answers": list(answers)})

    return ask_user
