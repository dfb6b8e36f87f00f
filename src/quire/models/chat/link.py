"""Waiting on a server's stream, and saying what went wrong if it does not come."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol, TypeVar

from msgspec.structs import replace

from quire.core.errors import ModelError
from quire.core.messages import AssistantMessage, Stop
from quire.models.chat.pauses import PauseTimer, may_pause_for_calls
from quire.models.failures import BrokenCallError, unreachable
from quire.models.http.exchange import ConnectError, HttpError
from quire.models.http.url import Url
from quire.models.route import Route
from quire.settings.schema import Retry

_CLOSING_SECONDS = 0.2
_Piece = TypeVar("_Piece")
_Piece_contra = TypeVar("_Piece_contra", contravariant=True)


class ReplyBuilder(Protocol[_Piece_contra]):
    """Takes the pieces of one reply. It has `begun` once the model has produced something."""

    @property
    def begun(self) -> bool: ...

    @property
    def finished(self) -> bool: ...

    def add(self, piece: _Piece_contra, /) -> None: ...

    def message(self) -> AssistantMessage: ...

    def without_calls(self, stop: Stop) -> AssistantMessage: ...


class ReplyStream:
    """The way to one target. Its owner sets `reached` when the server first answers."""

    def __init__(self, route: Route, url: Url, patience: Retry) -> None:
        self._target = route.info.target
        self._url = url
        self._patience = patience
        self._may_pause = may_pause_for_calls(route, patience)
        self.reached = False

    async def follow(
        self, pieces: AsyncGenerator[_Piece | None], builder: ReplyBuilder[_Piece]
    ) -> AssistantMessage:
        """Build the reply within the time limits. A piece that is None marks the stream's end."""
        timer = PauseTimer(self._url, self._patience, self._may_pause)
        try:
            async with timer.deadline, aclosing(pieces):
                async for piece in pieces:
                    if piece is None:  # reading on lets the connection be used again
                        timer.end_in(_CLOSING_SECONDS)
                        continue
                    builder.add(piece)
                    if builder.begun:
                        timer.begin_again(builder.finished)
        except BrokenCallError as error:
            return replace(builder.without_calls("malformed"), fault=error.fault)
        except TimeoutError:
            if not builder.finished:
                raise self._timed_out(timer.is_stall) from None
        except HttpError as error:
            if not builder.finished:
                raise self._disconnection(error) from None
        finally:
            timer.stop_watching()
        return builder.message()

    def _timed_out(self, is_stall: bool) -> ModelError:
        patience = self._patience
        key, limit = ("streamStallMs", patience.stream_stall_ms)
        if not is_stall:
            key, limit = ("firstTokenMs", patience.first_token_ms)
        return ModelError(
            f"Target `{self._target}` was silent for {limit / 1000:g} s. "
            f"If it is only slow, raise retry.{key}.",
            transient=is_stall,
        )

    def _disconnection(self, error: HttpError) -> ModelError:
        where = f"`{self._target}` at {self._url.server}"
        cause = str(error).rstrip(".")
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            return ModelError(
                f"The certificate of {where} is not trusted: {cause}. "
                "Set SSL_CERT_FILE to your organisation's CA bundle."
            )
        if isinstance(error, ConnectError):
            # A server that has answered before may be restarting. Otherwise, waiting is no use.
            return ModelError(unreachable(where, cause), transient=self.reached)
        return ModelError(f"The connection to {where} broke: {cause}.", transient=True)
