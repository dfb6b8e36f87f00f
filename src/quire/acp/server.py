"""The server of the protocol's methods. A process serves any number of sessions, in any folders."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import acp
from acp import schema

from quire.acp.editor import EditorConnection
from quire.acp.session import AcpSession
from quire.acp.translation import parse_servers
from quire.core.errors import QuireError, UsageError, error_sentence
from quire.core.text import one_line, repair_unicode
from quire.core.version import VERSION
from quire.ledger.overview import build_overview
from quire.ledger.reader import LedgerReader
from quire.ledger.store import WORKERS_FOLDER, SessionStore
from quire.settings.paths import Paths
from quire.settings.project_root import enter_project

PAGE_SIZE = 50

_INVALID_PARAMS = -32602
_INTERNAL_ERROR = -32603

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _report_errors(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """Wrap a method so that an expected failure reaches the editor with its message."""

    @wraps(function)
    async def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return await function(*args, **kwargs)
        except (QuireError, OSError) as error:
            code = _INVALID_PARAMS if isinstance(error, UsageError) else _INTERNAL_ERROR
            raise acp.RequestError(code, repair_unicode(error_sentence(error))) from None

    return wrapper


class AcpServer:
    """The ACP agent. `options` go to `open_session`, and `timeout` limits a question's wait."""

    def __init__(self, options: Mapping[str, Any], timeout: float | None) -> None:
        self._options = options
        self._timeout = timeout
        self._client: acp.Client
        self._sessions: dict[str, AcpSession] = {}

    async def serve(self) -> None:
        """Answer on the standard streams until the input closes."""
        try:
            await acp.run_agent(cast("acp.Agent", self))
        finally:
            await asyncio.gather(*(session.aclose() for session in self._sessions.values()))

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

    @_report_errors
    async def new_session(
        self, cwd: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        session = await self._open(cwd, mcp_servers, False)
        name = session.chat.session.id
        # An editor would drop updates that came before the id.
        asyncio.get_running_loop().call_later(0.05, session.editor.begin, name)
        return schema.NewSessionResponse(session_id=name, modes=session.modes)

    @_report_errors
    async def load_session(
        self, cwd: str, session_id: str, mcp_servers: list[Any] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        await self.close_session(session_id)
        session = await self._open(cwd, mcp_servers, session_id or "?")
        session.replay()
        session.editor.begin(session_id)
        await session.editor.flush()
        return schema.LoadSessionResponse(modes=session.modes)

    @_report_errors
    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        if cursor and not cursor.isdecimal():
            raise UsageError("That cursor is not one of Quire's.")
        paths = Paths.from_environment()
        store = SessionStore(paths.sessions)
        start = int(cursor or 0)
        root = enter_project(paths.state, _parse_cwd(cwd), stores_data=False) if cwd else None
        every = store.ledgers(root)
        ledgers = [path for path in every if path.parent.parent.name != WORKERS_FOLDER]
        page = ledgers[start : start + PAGE_SIZE]
        found = await asyncio.to_thread(_read_session_infos, store, page, cwd)
        more = str(start + PAGE_SIZE) if ledgers[start + PAGE_SIZE :] else None
        return schema.ListSessionsResponse(sessions=found, next_cursor=more)

    @_report_errors
    async def set_session_mode(self, session_id: str, mode_id: str, **_: Any) -> None:
        await self._find_session(session_id).set_mode(mode_id)

    @_report_errors
    async def prompt(self, session_id: str, prompt: list[Any], **_: Any) -> schema.PromptResponse:
        session = self._find_session(session_id)
        session.editor.begin(session_id)
        return schema.PromptResponse(stop_reason=await session.prompt(prompt))

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            await session.cancel()

    async def close_session(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.pop(session_id, None):
            await session.aclose()

    async def _open(self, cwd: str, servers: list[Any] | None, resume: str | bool) -> AcpSession:
        options = {**self._options, "mcp_servers": parse_servers(servers)}
        editor = EditorConnection(self._client, self._timeout)
        session = AcpSession(_parse_cwd(cwd), options, editor)
        await session.chat.open(resume)
        self._sessions[resume if isinstance(resume, str) else session.chat.session.id] = session
        session.offer_commands()
        return session

    def _find_session(self, name: str) -> AcpSession:
        if name not in self._sessions:
            raise UsageError(f"The session `{one_line(name, 40)}` is not open. Load it first.")
        return self._sessions[name]


def _parse_cwd(cwd: str) -> Path:
    if not Path(cwd).is_absolute() or "\0" in cwd:
        raise UsageError("`cwd` must be an absolute path.")
    return Path(cwd).resolve()


def _read_session_infos(
    store: SessionStore, ledgers: list[Path], cwd: str | None
) -> list[schema.SessionInfo]:
    """Describe sessions as those of `cwd`, if the editor asked for that folder's."""
    found = []
    for path in ledgers:
        with suppress(UsageError, OSError):  # `quire session list` says what is wrong with it
            if (each := build_overview(LedgerReader(path))).turns:
                about = {"title": one_line(each.task, 100), "updatedAt": each.updated_at}
                folder = _parse_cwd(cwd) if cwd else store.folder_of(path, each.cwd)
                found.append(about | {"sessionId": each.id, "cwd": str(folder)})
    return list(map(schema.SessionInfo.model_validate, found))
