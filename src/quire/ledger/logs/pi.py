"""Reading the sessions of pi, and of Clio Coder, whose replies have the same shape."""

from quire.ledger.logs.common import Json, active_path, add_reply, text_of
from quire.ledger.trajectory import TrajectoryBuilder


def read(records: list[Json], builder: TrajectoryBuilder) -> None:
    builder.root = str(records[0].get("cwd", "/"))
    is_tree = any("parentId" in record for record in records)
    for record in active_path(records[1:], "id", "parentId") if is_tree else records:
        match record.get("message"):
            case {"role": "user", "content": content}:
                builder.add_user_message(text_of(content))
            case {"role": "assistant", "content": content}:
                add_reply(builder, content)
            case {"role": "toolResult", "toolCallId": call_id, "content": content, **rest}:
                builder.add_result(call_id, text_of(content), failed=bool(rest.get("isError")))
            case {"role": "bashExecution"}:
                _add_user_command(record["message"], builder)


def read_clio(records: list[Json], builder: TrajectoryBuilder, leaf: str | None) -> None:
    """Read Clio Coder's session. `leaf` is the user's last rewind point, if nothing followed."""
    builder.root = str(records[0].get("cwd", "/"))
    # Entries of other kinds hang off the chain, so only these can be its end.
    ends = [n for n, r in enumerate(records) if r.get("kind") in ("message", "bashExecution")]
    ends = [n for n, r in enumerate(records) if leaf and r.get("turnId") == leaf] or ends
    for record in active_path(records[: max(ends, default=0) + 1], "turnId", "parentTurnId"):
        match record.get("role") or record.get("kind"), record.get("payload"):
            case "user", dict(payload):
                text = payload.get("operatorText") or payload.get("text")
                text = text or text_of(payload.get("content"))
                builder.add_user_message(text, injected=bool(payload.get("synthetic")))
            case "assistant", dict(payload):
                add_reply(builder, payload.get("content") or payload.get("text", ""))
            case "tool_result", {"toolCallId": call_id, "result": result, **rest}:
                content = result.get("content") if isinstance(result, dict) else result
                builder.add_result(call_id, text_of(content), failed=bool(rest.get("isError")))
            case "bashExecution", _:
                _add_user_command(record, builder)


def _add_user_command(run: Json, builder: TrajectoryBuilder) -> None:
    if not run.get("excludeFromContext"):
        builder.add_user_message(f"$ {run['command']}\n{run.get('output', '')}")
