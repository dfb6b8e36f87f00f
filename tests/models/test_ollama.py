"""Ollama's own protocol, against a scripted server."""

import json

import pytest
from support.rig import PNG, wait_for
from support.server import Response

TARGET = {"runtime": "ollama-native", "capabilities": {"contextWindow": 20_000, "vision": True}}
END = {"message": {"content": ""}, "done": True, "done_reason": "stop"}


def lines(*messages, end=END):
    records = [*({"message": message, "done": False} for message in messages), end]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records if record)
    return Response([text[:30], text[30:]], headers={"Content-Type": "application/x-ndjson"})


def calling(name, **arguments):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


async def test_calls_reasoning_images_and_counts(rig):
    rig.put({"a": "AAA", "p.png": PNG})
    first = lines({"thinking": "Hm."}, calling("read", path="a"), calling("read", path="p.png"))
    counted = END | {"prompt_eval_count": 900, "eval_count": 7}
    server = rig.serve(first, lines({"content": "A\x85B"}, end=counted), target=TARGET)
    outcome = await rig.run(thinking="high", sampling={"top_k": 5})
    assert (outcome.text, outcome.usage.input, outcome.usage.output) == ("A\x85B", 900, 7)
    body = server.last.body
    _, _, reply, text, _, picture = body["messages"]
    assert server.last.path == "/api/chat"
    assert (body["options"]["num_ctx"], body["options"]["top_k"]) == (20_000, 5)
    assert (body["think"], body["truncate"], body["shift"]) == ("high", False, False)
    assert (reply["thinking"], reply["tool_calls"][0]["function"]["arguments"]) == (
        "Hm.",
        {"path": "a"},
    )
    assert (text["tool_name"], text["content"]) == ("read", "AAA")
    assert picture["images"][0].startswith("iVBOR")


@pytest.mark.parametrize("end", [None, {"error": "the runner has crashed"}])
async def test_a_call_from_an_unfinished_stream_never_runs(rig, end):
    rig.serve(*[lines(calling("write", path="f", content="x"), end=end)] * 4, target=TARGET)
    assert (await rig.run()).status == "failed"
    assert not (rig.project / "f").exists()


async def test_a_summary_request_keeps_the_tools_and_a_call_in_its_reply_is_rejected(rig):
    long, write = lines({"content": "so " * 3000}), lines(calling("write", path="f", content="x"))
    server = rig.serve(long, long, write, target=TARGET)
    async with rig.open() as session:
        await session.run("One.")
        await session.run("Two.")
        await session.compact()
    _, usual, summary = (request.body for request in server.requests)
    assert (summary.keys(), summary["tools"]) == (usual.keys(), usual["tools"])
    assert summary["options"]["num_ctx"] == usual["options"]["num_ctx"]
    assert "the model called a tool instead" in rig.notices
    assert not (rig.project / "f").exists()


@pytest.mark.parametrize("path", ["", "/v1", "/api", "/api/chat"])
async def test_forms_of_url(rig, path):
    server = rig.serve(lines({"content": "Ok."}))
    rig.serve(target=TARGET | {"url": server.url + path})
    await rig.run()
    assert server.last.path == "/api/chat"


def pausing():
    words = json.dumps({"message": {"content": "Writing."}, "done": False}) + "\n"
    return Response([words, 999], headers={"Content-Type": "application/x-ndjson"})


async def test_silence_while_a_call_is_written_is_not_a_stall(rig):
    def parts():
        yield pausing().parts[0]
        wait_for(lambda: len(asked) >= 3)
        yield from lines(calling("write", path="f", content="x")).parts

    asked = []
    slow = Response(parts(), headers=pausing().headers)
    retry = {"streamStallMs": 20, "enabled": False}
    server = rig.serve(slow, lines({"content": "Ok."}), target=TARGET, retry=retry)
    server.pages["/"] = lambda: asked.append(True)
    assert (await rig.run()).text == "Ok."
    assert rig.text("f") == "x"


async def test_a_server_that_dies_in_silence_is_noticed(rig):
    def die(_):
        server.close()
        return pausing()

    server = rig.serve(die, target=TARGET, retry={"streamStallMs": 20, "enabled": False})
    assert "raise retry.streamStallMs" in (await rig.run()).reason


async def test_a_live_server_is_not_waited_for_without_end(rig):
    rig.serve(pausing(), target=TARGET, retry={"streamStallMs": 200, "firstTokenMs": 1000})
    assert "raise retry.firstTokenMs" in (await rig.run()).reason
