"""The relay of a model, with its two ends joined through the protocol's own encoding."""

import asyncio
from contextlib import aclosing
from pathlib import Path

import pytest
from msgspec.structs import replace

from quire.core.errors import ContextOverflowError, CostCeilingError, ModelError
from quire.core.events import TextDelta
from quire.core.messages import AssistantMessage, Image, Text, ToolMessage, Usage, UserMessage
from quire.core.model import ModelInfo, Prompt, Request
from quire.core.process import ignore
from quire.dispatch import protocol
from quire.dispatch.folder_names import FolderRenamer
from quire.dispatch.model_relay import ModelRelay, RelayedModel
from quire.dispatch.node_work import kept_work
from quire.settings.paths import Paths

PAID = Usage(10, 2, cost_usd=0.6)
REPLY = AssistantMessage((Text("Hi"),), usage=PAID)
REQUEST = Request(Prompt("system", ()), [UserMessage((Text("first"),))], 100, Path())


class Line:
    """Both ends, and a model that does as `act` does."""

    def __init__(self, act=None, ceiling=0):
        self.asked, self.requests, self._act = [], [], act
        down = protocol.FrameReader(protocol.Order, lambda news: self.model.receive(news))
        up = protocol.FrameReader(protocol.Output, self._on_output)
        self.model = RelayedModel(ModelInfo("t", "m", 9, 9), lambda f: up(protocol.encode_frame(f)))
        self.relay = ModelRelay(
            self,
            lambda news: down(protocol.encode_frame(news)),
            Path(),
            ceiling,
            lambda text: text.replace("sk-secret", "[hidden]"),
        )

    async def reply(self, request, emit):
        self.requests.append(request)
        emit(TextDelta("Hi"))
        return await self._act(request) if self._act else REPLY

    def _on_output(self, frame):
        if isinstance(frame, protocol.ModelAsked):
            self.asked.append(frame)
            self.relay.ask(frame)
        else:
            self.relay.cancel()


async def test_only_what_is_new_is_sent_and_the_model_gets_it_all():
    line, deltas = Line(), []
    first, second, third = (UserMessage((Text(word),)) for word in "abc")
    conversations = [[first], [first, REPLY, second], [first, third], [first]]
    for messages in conversations:
        request = replace(REQUEST, messages=messages, must_call=True)
        assert await line.model.reply(request, deltas.append) == REPLY
    assert [(r.prompt, r.messages, r.must_call) for r in line.requests] == [
        (REQUEST.prompt, messages, True) for messages in conversations
    ]
    assert [(bool(a.prompt), len(a.added)) for a in line.asked] == [
        (True, 1),
        (False, 2),
        (False, 1),
        (False, 0),
    ]
    assert deltas == [TextDelta("Hi")] * 4


@pytest.mark.parametrize(
    "error",
    [
        ContextOverflowError("full", 8, 9, output_too_large=True, evidence="silence"),
        ModelError("busy", transient=True, retry_after=2.5),
        CostCeilingError("spent"),
    ],
)
async def test_an_error_crosses_with_its_type_and_its_facts(error):
    async def fail(_):
        raise error

    with pytest.raises(type(error), match=str(error)) as raised:
        await Line(fail).model.reply(REQUEST, ignore)
    assert vars(raised.value) == vars(error)


async def test_the_orchestrator_holds_the_ceiling_and_counts_a_cancelled_request():
    line = Line(ceiling=1)
    for _ in range(2):
        await line.model.reply(REQUEST, ignore)
    with pytest.raises(CostCeilingError, match=r"\$1\.20"):
        await line.model.reply(REQUEST, ignore)
    assert line.relay.usage_beyond(PAID + PAID) is None

    async def hang(request):
        try:
            await asyncio.sleep(999)
        finally:
            request.budget.discard(PAID, was_cancelled=True)

    line, begun = Line(hang), asyncio.Event()
    async with aclosing(line.relay):
        asking = asyncio.create_task(line.model.reply(REQUEST, lambda _: begun.set()))
        await begun.wait()
        asking.cancel()
        await asyncio.wait([asking])
    assert line.relay.usage_beyond(Usage()) == PAID


async def test_the_model_gets_no_key_and_no_file_that_the_worker_did_not_send():
    line = Line()
    line.relay.sent_blobs.add("sent.png")
    sent, other = Image("image/png", "sent.png"), Image("image/png", "../other.png")
    result = ToolMessage((Text("key sk-secret"), sent, other), "id", "read")
    await line.model.reply(replace(REQUEST, messages=[result]), ignore)
    assert line.requests[0].messages[0].content == (Text("key [hidden]"), sent)


def test_only_whole_paths_are_renamed():
    rename = FolderRenamer({"/app": "/n/app", "/app/state": "/s"})
    text = "See /app. `/app/a` /app/state/b src/app /apple /app.old /app-2"
    assert rename(text) == "See /n/app. `/n/app/a` /s/b src/app /apple /app.old /app-2"
    assert rename("cc -I/app/h file:///app/a") == "cc -I/n/app/h file:///n/app/a"


def test_a_record_of_the_first_format_opens_and_a_damaged_one_is_named(rig):
    paths, warnings = Paths.from_environment(), []
    paths.node_work.mkdir(parents=True)
    sample = Path(__file__).parent.parent / "fixtures/node-work-v1.json"
    text = sample.read_text().replace("/home/ada/solver", str(rig.project))
    (paths.node_work / "a.json").write_text(text)
    (paths.node_work / "b.json").write_text(text[:50])
    (record,) = kept_work(paths, rig.project, warnings.append)
    assert (record.sent.name, record.write_roots) == ("hpc-1", (f"{rig.project}/src",))
    assert "b.json is damaged" in warnings[0]
