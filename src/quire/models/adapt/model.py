"""The model that sessions talk to: a client, with what is learned and saved about its server."""

import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quire.core.errors import ContextOverflowError, ModelError
from quire.core.events import Delta, Listener, Notice, Retracted
from quire.core.messages import AssistantMessage, Text, ToolCall, ToolMessage, UserMessage
from quire.core.model import ModelInfo, Prompt, Request, ToolSpec
from quire.core.records import Record, to_json
from quire.core.text import format_list
from quire.models.adaptations import (
    CALLS_AS_TEXT,
    Adaptation,
    Adaptations,
    describe,
    subjects_of,
)
from quire.models.failures import wait_until_loaded
from quire.models.route import Route, server_name
from quire.models.runtimes import runtime_id
from quire.models.streaming import StreamingClient
from quire.models.tuning import Tuning, build_tuning
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Target
from quire.storage.saving import save_atomically

VERSION = 1

_LIFETIME_SECONDS = 7 * 24 * 3600  # servers are upgraded, and learning again costs one refusal
# A flag of the server can end the need for these, and they cost too much to keep on a guess.
_FOR_ONE_SESSION = ("calls_as_text", "without_images")

REFUSED_NOTICE = "refused a request"

# llama.cpp gives a template's objection as 500, and None is an error inside a stream.
_REQUEST_FAULT_STATUSES = (400, 413, 415, 422, 500, 501, None)
_OPTION_KINDS = ("without_field", "without_effort", "output_cap")
_MAX_TRIES = 60

# A sample conversation, each part of which has a mark to look for in the rendered prompt.
_SYSTEM = "mark-of-system"
_PARAMETER = "mark_of_parameter"
_CALLS = [ToolCall(f"call0000{n}", "look", {_PARAMETER: f"mark-of-call-{n}"}) for n in range(3)]
_RESULTS = [ToolMessage((Text(f"mark-of-result-{call.id}"),), call.id, "look") for call in _CALLS]
_TOOL = ToolSpec(
    "look",
    "mark-of-tool",
    {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string", "description": "What to look at."}},
        "required": [_PARAMETER],
    },
)
_SAMPLE = Request(
    Prompt(_SYSTEM, (_TOOL,)),
    [
        UserMessage((Text("Look twice."),)),
        AssistantMessage((Text("Looking."), *_CALLS[:2]), "toolUse"),
        *_RESULTS[:2],
        AssistantMessage((Text("Done."),)),
        UserMessage((Text("Look again."),)),
        AssistantMessage((_CALLS[2],), "toolUse"),
        _RESULTS[2],
    ],
    max_tokens=1,
    blobs=Path(),
)
_SAMPLE_MARKS = (
    _TOOL.description,
    *(call.arguments[_PARAMETER] for call in _CALLS),
    *(result.text for result in _RESULTS),
)
_ONE_CALL = Adaptation("one_call")
_NO_TEXT = Adaptation("calls_without_text")
_MILDEST_FIRST = ((), (_ONE_CALL,), (_NO_TEXT,), (_ONE_CALL, _NO_TEXT), (CALLS_AS_TEXT,))


class _AdaptationsFile(Record, frozen=True):
    version: int
    adaptations: list[Adaptation]


class SavedAdaptations:
    """The adaptations learned for one model on one server, in a file for later sessions.

    The file is only a cache, so a faulty one counts as empty.
    """

    def __init__(self, paths: Paths, target: Target, model: str) -> None:
        self._path = _adaptations_folder(paths, target) / f"{_digest(model)}.json"

    def load(self) -> Adaptations:
        with suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_AdaptationsFile)
            is_fresh = time.time() - self._path.stat().st_mtime < _LIFETIME_SECONDS
            if stored.version == VERSION and is_fresh:
                return frozenset(stored.adaptations)
        return frozenset()

    def add(self, learned: Adaptations) -> None:
        if lasting := {each for each in learned if each.kind not in _FOR_ONE_SESSION}:
            data = to_json(_AdaptationsFile(VERSION, [*self.load() | lasting]))
            with suppress(OSError):  # a full or read-only disk costs the next session a refusal
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                save_atomically(self._path, data, sync=False)


def forget_adaptations(paths: Paths, target: Target) -> None:
    """Delete the saved adaptations of every model on a target's server."""
    for file in _adaptations_folder(paths, target).glob("*.json"):
        with suppress(OSError):
            file.unlink()


def _adaptations_folder(paths: Paths, target: Target) -> Path:
    return paths.cache / "adapted" / _digest(f"{runtime_id(target.runtime)} {server_name(target)}")


def _digest(name: str) -> str:
    """Return a file name for text: an address can hold a password, and a model's name a slash."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


class AdaptingModel:
    """A `Model` that changes a refused request until it is accepted, and remembers how.

    A change is kept only if it alters the server's answer, and saved only once a reply has come.
    """

    def __init__(
        self,
        client: StreamingClient[Any],
        route: Route,
        saved: SavedAdaptations,
        retry: Retry,
        notify: Listener,
    ) -> None:
        self._client = client
        self._route = route
        self._saved = saved
        self._retry = retry
        self._notify = notify
        self.adaptations = route.runtime.dialect.adaptations | saved.load()
        if not route.native_tools:
            self.adaptations |= {CALLS_AS_TEXT}
        self._knows_template = not route.native_tools
        self._has_answered = False
        self._unconfirmed: Adaptations = frozenset()
        self._failures = 0
        """How many requests in a row have failed."""

    @property
    def info(self) -> ModelInfo:
        return self._route.info

    async def reply(self, request: Request, emit: Callable[[Delta], None]) -> AssistantMessage:
        async def attempt() -> AssistantMessage:
            if request.prompt.tools and not self._knows_template:
                await self._inspect_template()
            return await self._search_for_reply(request, emit)

        try:
            if self._route.runtime.is_cloud:
                reply = await attempt()
            else:
                target = self.info.target
                is_new = not self._has_answered
                reply = await wait_until_loaded(attempt, target, self._retry, self._notify, is_new)
        except ModelError:
            self._failures += 1
            raise
        self._failures = 0
        self._has_answered = True
        return reply

    async def _inspect_template(self) -> None:
        async def render(sample: Request, changes: Adaptations) -> str | None:
            prepared, tuning = self._prepare(sample, self.adaptations | changes)
            return await self._client.render_prompt(prepared, tuning)

        try:
            needs = await _find_template_needs(render)
        except ModelError:  # the request that follows meets the same fault, and reports it
            return
        self._knows_template = True
        self._adopt(needs, "has a chat template that cannot show all calls and results")

    async def _search_for_reply(
        self, request: Request, emit: Callable[[Delta], None]
    ) -> AssistantMessage:
        """Send the request with one set of changes after another, until it is accepted.

        The search is depth first: a new refusal may be the next fault, or caused by the change.
        """
        trial = self.adaptations
        refusals: dict[str, ModelError] = {}
        untried: Iterator[Adaptations] = iter(())
        for _ in range(_MAX_TRIES):
            try:
                reply = await self._send(request, trial, emit)
            except ModelError as error:
                if error.status not in _REQUEST_FAULT_STATUSES or not (
                    error.status or error.response_text
                ):
                    raise
                if (wording := _normalize_refusal(error)) not in refusals:
                    refusals[wording] = error
                    untried = chain(self._alternatives(request, trial, error), untried)
                if not (trial := next(untried, frozenset())):
                    break
                emit(Retracted())  # an error can come in the middle of a stream
            else:
                if refusals or self._unconfirmed:
                    self._learn(trial - self.adaptations, refusals.values())
                return reply
        raise _choose_error([*refusals.values()])

    def _learn(self, changes: Adaptations, refusals: Iterable[ModelError]) -> None:
        """Keep the changes that got a reply.

        If the fault may have passed by itself, they must first work a second time.
        """
        may_have_passed = any(
            each.transient and "jinja" not in each.response_text for each in refusals
        )
        if may_have_passed and changes != self._unconfirmed:
            self._unconfirmed = changes
            return
        self._unconfirmed = frozenset()
        self._saved.add(changes)
        self._adopt(changes, REFUSED_NOTICE)

    def _alternatives(
        self, request: Request, kept: Adaptations, error: ModelError
    ) -> Iterator[Adaptations]:
        """Yield each set of changes that would send something that has not been sent yet."""
        from quire.models.adapt.remedies import suggest_remedies

        def sent_with(adaptations: Adaptations) -> tuple[Request, dict[str, Any]]:
            changed, tuning = self._prepare(request, adaptations)
            return changed, self._client.options(changed, tuning)

        sent = [sent_with(kept)]
        retries = self._retry.max_retries if self._retry.enabled else 0
        is_final = not error.transient or self._failures >= retries or bool(self._unconfirmed)
        tuning = build_tuning(self._route, kept)
        for remedy in suggest_remedies(error, request, sent[0][1], tuning, is_final=is_final):
            if CALLS_AS_TEXT in remedy and self._route.runtime.wire == "responses":
                continue
            if (body := sent_with(kept | remedy)) not in sent:
                sent.append(body)
                yield kept | remedy

    async def _send(
        self, request: Request, adaptations: Adaptations, emit: Callable[[Delta], None]
    ) -> AssistantMessage:
        changed, tuning = self._prepare(request, adaptations)
        if CALLS_AS_TEXT not in adaptations or not request.prompt.tools:
            return await self._client.reply(changed, emit, tuning)
        from quire.models.adapt.history import request_constrained_reply

        return await request_constrained_reply(self._client, changed, emit, tuning)

    def _prepare(self, request: Request, adaptations: Adaptations) -> tuple[Request, Tuning]:
        if caps := subjects_of(adaptations, "output_cap"):
            request = replace(request, max_tokens=min(request.max_tokens, *map(int, caps)))
        if any(each.kind not in _OPTION_KINDS for each in adaptations):
            from quire.models.adapt.history import rewrite_request

            request = rewrite_request(request, adaptations)
        return request, build_tuning(self._route, adaptations)

    def _adopt(self, adaptations: Adaptations, cause: str) -> None:
        if new := adaptations - self.adaptations:
            self.adaptations |= new
            message = f"`{self.info.target}` {cause}, so Quire {format_list(describe(new), 9)}."
            self._notify(Notice("info", message, "adaptation"))


def _choose_error(refusals: list[ModelError]) -> ModelError:
    """Return an overflow, which the caller can mend, or else the first refusal with the second."""
    first, *later = refusals
    if overflow := next((e for e in refusals if isinstance(e, ContextOverflowError)), None):
        return overflow
    if later:
        first.args = (f"{first} To a changed request: {later[0]}",)
    return first


def _normalize_refusal(error: ModelError) -> str:
    """Return a refusal without the ids, times and positions that differ each time."""
    return re.sub(
        r"[\w-]+", lambda word: "" if re.search(r"\d", word[0]) else word[0], error.response_text
    )


async def _find_template_needs(
    render: Callable[[Request, Adaptations], Awaitable[str | None]],
) -> Adaptations:
    """Return the mildest changes with which the chat template shows tools, calls and results.

    A template that drops them fails silently: the request is accepted, and the model never sees its
    own calls.
    """
    for changes in map(frozenset, _MILDEST_FIRST):
        if (prompt := await render(_SAMPLE, changes)) is None:
            break
        if _SYSTEM not in prompt:
            moved = changes | {Adaptation("no_system_role")}
            if _SYSTEM in (other := await render(_SAMPLE, moved) or ""):
                changes = moved
                prompt = other
        if all(mark in prompt for mark in _SAMPLE_MARKS):
            return changes
    return frozenset()
