"""Claude Code's transcripts. One reply spans several records that share a message id."""

from quire.ledger.logs.common import Json, add_reply, text_of
from quire.ledger.trace import TrajectoryBuilder

_NOT_THE_USER = ("<local-command", "<system-reminder", "[Request interrupted")


def read(records: list[Json], builder: TrajectoryBuilder) -> None:
    builder.root = next((str(record["cwd"]) for record in records if record.get("cwd")), "/")
    reply_id, had_result = None, False
    for record in records:
        if record.get("isSidechain") or record.get("isCompactSummary"):
            continue
        if record.get("type") == "assistant":
            message = record["message"]
            continues = had_result and reply_id is not None and message.get("id") == reply_id
            add_reply(builder, message["content"], continues=continues)
            reply_id, had_result = message.get("id"), continues
        elif record.get("type") == "user":
            content = record["message"]["content"]
            for block in content if isinstance(content, list) else ():
                if block.get("type") == "tool_result":
                    text, had_result = text_of(block.get("content")), True
                    builder.result(block["tool_use_id"], text, failed=bool(block.get("is_error")))
            words = text_of(content)
            builder.user(words, injected=record.get("isMeta") or words.startswith(_NOT_THE_USER))
