"""One session as each other agent would log it."""

import json


def text(words):
    return [{"type": "text", "text": words}]


READ = {"type": "toolCall", "id": "a", "name": "read", "arguments": {"path": "x.c"}}
CAT = {"name": "bash", "arguments": '{"command": "cat /p/x.c"}'}
# Each holds the same session: a task, a look at /p/x.c that fails, and an answer.
LOGS = {
    "claude-code": [
        {"type": "summary"},
        {"type": "user", "cwd": "/p", "isMeta": True, "message": {"content": "Caveat"}},
        {"type": "user", "message": {"content": "Task"}},
        {"type": "assistant", "message": {"id": "1", "content": text("Looking")}},
        {"type": "assistant", "isSidechain": True, "message": {"id": "9", "content": text("No")}},
        {
            "type": "assistant",
            "message": {
                "id": "1",
                "content": [
                    {
                        "type": "tool_use",
                        "id": "a",
                        "name": "Read",
                        "input": {"file_path": "/p/x.c"},
                    }
                ],
            },
        },
        {
            "type": "user",
            "message": {
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": text("BODY"),
                        "is_error": True,
                    }
                ]
            },
        },
        {"type": "assistant", "message": {"id": "2", "content": text("Done")}},
    ],
    "codex": [
        {"type": "session_meta", "payload": {"cwd": "/p"}},
        *(
            {"type": "response_item", "payload": payload}
            for payload in (
                {"type": "message", "role": "user", "content": text("<environment_context>")},
                {"type": "message", "role": "user", "content": text("Task")},
                {
                    "type": "function_call",
                    "name": "exec_command",
                    "call_id": "a",
                    "arguments": '{"cmd": "cat x.c"}',
                },
                {
                    "type": "function_call_output",
                    "call_id": "a",
                    "output": "Process exited with code 1\nBODY",
                },
                {"type": "message", "role": "assistant", "content": text("Done")},
            )
        ),
    ],
    "pi": [
        {"type": "session", "id": "s", "cwd": "/p"},
        {"id": "1", "parentId": None, "message": {"role": "user", "content": "Task"}},
        {"id": "2", "parentId": "1", "message": {"role": "user", "content": "Abandoned"}},
        {"id": "3", "parentId": "1", "message": {"role": "assistant", "content": [READ]}},
        {
            "id": "4",
            "parentId": "3",
            "message": {
                "role": "toolResult",
                "toolCallId": "a",
                "content": text("BODY"),
                "isError": True,
            },
        },
        {"id": "5", "parentId": "4", "message": {"role": "assistant", "content": text("Done")}},
    ],
    "clio": [
        {"type": "session", "version": 3, "cwd": "/p"},
        *(
            {
                "kind": "message",
                "turnId": n,
                "parentTurnId": n - 1,
                "role": role,
                "payload": payload,
            }
            for n, (role, payload) in enumerate(
                [
                    ("user", {"text": "Task"}),
                    ("assistant", {"content": [READ]}),
                    ("tool_call", {"toolCallId": "a"}),
                    (
                        "tool_result",
                        {"toolCallId": "a", "result": {"content": text("BODY")}, "isError": True},
                    ),
                    ("assistant", {"content": text("Done")}),
                ]
            )
        ),
        {"kind": "custom", "turnId": 99, "parentTurnId": 0},
    ],
    "mini-swe-agent, native": [
        {
            "messages": [
                {"role": "user", "content": "Task"},
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "a", "function": CAT}],
                },
                {"role": "tool", "tool_call_id": "a", "content": '{"returncode": 1, BODY'},
                {"role": "assistant", "content": "Done", "tool_calls": None},
                {"role": "exit", "content": "Submitted"},
            ]
        }
    ],
    "mini-swe-agent, responses": [
        {
            "messages": [
                {"role": "user", "content": "Task"},
                {
                    "object": "response",
                    "output": [{"type": "function_call", "call_id": "a", **CAT}],
                },
                {
                    "type": "function_call_output",
                    "call_id": "a",
                    "output": "BODY",
                    "extra": {"returncode": 1},
                },
                {"object": "response", "output": [{"type": "message", "content": text("Done")}]},
            ]
        }
    ],
    "mini-swe-agent, own markers": [
        {
            "messages": [
                {"role": "user", "content": "Task"},
                {
                    "role": "assistant",
                    "content": "RUN",
                    "extra": {"actions": [{"command": "cat /p/x.c"}]},
                },
                {"role": "user", "content": "BODY", "extra": {"returncode": 1}},
                {"role": "assistant", "content": "Done"},
            ]
        }
    ],
    "mini-swe-agent": [
        {
            "messages": [
                {"role": "system", "content": "Rules"},
                {"role": "user", "content": "Task"},
                {"role": "assistant", "content": "THOUGHT\n```bash\ncat /p/x.c\n```"},
                {"role": "user", "content": "<returncode>1</returncode>BODY"},
                {"role": "assistant", "content": "Done"},
            ]
        }
    ],
}


def write(path, records, end="\n", start=""):
    path.write_text(start + "".join(json.dumps(record) + end for record in records), newline="")
    return path
