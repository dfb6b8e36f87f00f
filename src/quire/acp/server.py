"""The methods of the protocol. A process serves any number of sessions, in any folders."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import acp
from acp import schema

from quire.acp.editor import EditorConnection
from quire.acp.prompts import servers_in
from quire.acp.thread import AcpSession
from quire.core.errors import QuireError, UsageError, sentence_for
from quire.core.text import one_line, well_formed
from quire.core.version import VERSION
from quire.ledger.overview import overview
from quire.ledger.reader import LedgerReader
from quire.ledger.store import WORKERS, SessionStore
from quire.settings.paths import Paths

PAGE = 50

_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _method(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """Have an expected failure reach the editor with its message."""

    @wraps(function)
    async def answering(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return await function(*args, **kwargs)
        except (QuireError, OSError) as error:
            code = _INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR
            said = sentence_for(error)
            raise acp.RequestError(code, well_formed(said)) from None

    return answering


class AcpServer:
    """`options` are those of `open_session`. A question is refused after `patience` seconds."""

    def __init__(self, options: Mapping[str, Any], patience: float | None) -> None:
        self._options, self._patience = options, patience
        self._client: acp.Client
        self._threads: dict[str, AcpSession] = {}

    async def serve(self) -> None:
        """Answer on the standard streams until the input closes."""
        try:
            await acp.run_agent(cast("acp.Agent", self))
        finally:
            await asyncio.gather(*(thread.aclose() for thread in self._threads.values()))

    def on_connect(self, conn: acp.Client) -> None:
        self._client = conn

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse.model_validate(
            {
                "protocolVersion": 1,
                "agentInfo": {"name": "quire", "title": "Quire", "version": VERSION},
                "agentCapabilities": {
                    "loadSession": True,
                    "promptCapabilities": {"image": True, "embeddedContext": True},
                    "mcpCapabilities": {"http": True},
                    "sessionCapabilities": {"list": {}, "close": {}},
                },
            }
        )

    @_method
    async def new_session(
        self, cwd: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        thread = await self._open(cwd, mcp_servers, False)
        name = thread.chat.session.id
        # An editor would drop updates that came before the id.
        asyncio.get_running_loop().call_later(0.05, thread.editor.begin, name)
        return schema.NewSessionResponse(session_id=name, modes=thread.modes)

    @_method
    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        await self.close_session(session_id)
        thread = await self._open(cwd, mcp_servers, session_id or "?")
        thread.recount()
        thread.editor.begin(session_id)
        await thread.editor.caught_up()
        return schema.LoadSessionResponse(modes=thread.modes)

    @_method
    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        if cursor and not cursor.isdecimal():
            raise UsageError("That cursor is not one of Quire's.")
        store, start = SessionStore(Paths.from_environment().sessions), int(cursor or 0)
        every = store.ledgers(_folder(cwd) if cwd else None)
        ledgers = [path for path in every if path.parent.parent.name != WORKERS]
        found = await asyncio.to_thread(_listed, ledgers[start : start + PAGE])
        more = str(start + PAGE) if ledgers[start + PAGE :] else None
        return schema.ListSessionsResponse(sessions=found, next_cursor=more)

    @_method
    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        await self._thread(session_id).set_mode(mode_id)

    @_method
    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        thread = self._thread(session_id)
        thread.editor.begin(session_id)
        return schema.PromptResponse(stop_reason=await thread.prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if thread := self._threads.get(session_id):
            await thread.cancel()

    async def close_session(self, session_id: str, **_: Any) -> None:
        if thread := self._threads.pop(session_id, None):
            await thread.aclose()

    async def _open(self, cwd: str, servers: list[Any] | None, resume: str | bool) -> AcpSession:
        options = {**self._options, "mcp_servers": servers_in(servers)}
        thread = AcpSession(_folder(cwd), options, EditorConnection(self._client, self._patience))
        await thread.chat.open(resume)
        self._threads[resume if isinstance(resume, str) else thread.chat.session.id] = thread
        thread.offer_commands()
        return thread

    def _thread(self, name: str) -> AcpSession:
        if name not in self._threads:
            raise UsageError(f"The session `{one_line(name, 40)}` is not open. Load it first.")
        return self._threads[name]


def _folder(cwd: str) -> Path:
    if not Path(cwd).is_absolute() or "\0" in cwd:
        raise UsageError("`cwd` must be an absolute path.")
    return Path(cwd).resolve()


def _listed(ledgers: list[Path]) -> list[schema.SessionInfo]:
    found = []
    for path in ledgers:
        with suppress(UsageError, OSError):  # `quire session list` says what is wrong with it
            if (each := overview(LedgerReader(path))).turns:
                about = {"title": one_line(each.task, 100), "updatedAt": each.updated_at}
                found.append(about | {"sessionId": each.id, "cwd": each.cwd})
    return list(map(schema.SessionInfo.model_validate, found))
