"""Reading Claude Code's transcripts. One reply spans several records that share a message id."""

from quire.ledger.logs.common import Json, add_reply, text_of
from quire.ledger.trajectory import TrajectoryBuilder

_INJECTED_PREFIXES = ("<local-command", "<system-reminder", "[Request interrupted")


def read(records: list[Json], builder: TrajectoryBuilder) -> None:
    builder.root = next((str(record["cwd"]) for record in records if record.get("cwd")), "/")
    reply_id = None
    had_result = False
    for record in records:
        if record.get("isSidechain") or record.get("isCompactSummary"):
            continue
        if record.get("type") == "assistant":
            message = record["message"]
            continues = had_result and reply_id is not None and message.get("id") == reply_id
            add_reply(builder, message["content"], continues=continues)
            reply_id = message.get("id")
            had_result = continues
        elif record.get("type") == "user":
            content = record["message"]["content"]
            for block in content if isinstance(content, list) else ():
                if block.get("type") == "tool_result":
                    text = text_of(block.get("content"))
                    had_result = True
                    builder.add_result(
                        block["tool_use_id"], text, failed=bool(block.get("is_error"))
                    )
            words = text_of(content)
            is_injected = record.get("isMeta") or words.startswith(_INJECTED_PREFIXES)
            builder.add_user_message(words, injected=is_injected)
