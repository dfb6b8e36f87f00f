"""Interpreting a server's refusal, and waiting for a server that is still loading its model."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from quire.core.errors import ModelError
from quire.core.events import Listener, Progress
from quire.core.patterns import lazy_pattern
from quire.core.text import one_line, repair_unicode
from quire.models.route import Route
from quire.settings.schema import Retry

GATEWAY_REMEDY = (
    "A proxy or a firewall on the way refused it. Check HTTP_PROXY, HTTPS_PROXY and NO_PROXY, "
    "and that this machine may reach the target."
)

_QUOTA_SPENT = (
    "insufficient_quota",
    "exceeded your current quota",
    "credit balance",
    "insufficient balance",
)
# Gemini words every limit as a spent quota, and names a short wait even where none would help.
_LASTING_LIMIT = lazy_pattern(r"limit: 0\b|quotaid\W+\w*perday")
_PASSING_LIMIT = lazy_pattern(r"quotaid\W+\w*perminute")
_WAIT = lazy_pattern(r"(?:retrydelay\W+|(?:retry|try again) in )((?:\d+(?:\.\d+)?(?:ms|[hms]))+)\b")
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_GATEWAY = lazy_pattern(r"<(?:!doctype|html|body|h1)|\bproxy\b")
_BAD_KEY = lazy_pattern(r"api key not valid|valid api key")
_NO_MODEL = lazy_pattern(
    r"(invalid|unknown|not a valid) model|model( \S+)? (does )?not (found|exist)"
)

_T = TypeVar("_T")
_LOADING = r"\b(load|start|initiali[sz]|warm|boot|wak)\w*|not (yet )?ready"
_POLL_SECONDS = 1


class UnreachableError(ModelError):
    """Nothing answered at the target's address when its models were asked for."""


class BrokenCallError(ModelError):
    """The server could not parse the model's call. `fault` is what the model is told."""

    def __init__(self, report: str, complaint: str) -> None:
        super().__init__(report)
        self.fault = (
            f"The server could not read a call in your reply: "
            f"{repair_unicode(one_line(complaint, 300)).rstrip('.')}. No call in it was run. "
            "Send it again, well formed, and call only the tools that you were given. "
            "If it was long, send less at a time: write a long file in several pieces."
        )


def parse_refusal(
    route: Route, status: int | None, body: Any, headers: Mapping[str, str]
) -> ModelError:
    """Turn an error body into a `ModelError`. `status` is None for an error inside a stream."""
    inner = _unwrap_error(body)
    code = inner.get("code") if isinstance(inner, dict) else None
    status = status or (code if isinstance(code, int) else None)
    error = _classify_refusal(route, status, body, headers)
    error.status = status
    # A model's name can hold the name of an effort or of a field.
    error.response_text = re.sub(rf"\b{re.escape(route.info.name)}\b", "", str(body)).lower()
    return error


def _classify_refusal(
    route: Route, status: int | None, body: Any, headers: Mapping[str, str]
) -> ModelError:
    from quire.models.refusal_patterns import find_call_error, find_overflow

    error = _unwrap_error(body)
    message = route.redact(str(error.get("message") or error if isinstance(error, dict) else error))
    target = route.info.target
    report = f"Target `{target}` answered {status or 'with an error'}: {one_line(message, 400)}"
    report = report.rstrip(".: ") + "."
    lowered = str(body).lower()
    if complaint := find_call_error(status, message, lowered):
        return BrokenCallError(report, complaint)
    if overflow := find_overflow(status, lowered, report):
        return overflow
    wait = _parse_retry_after(headers)
    if wait is None:
        wait = _parse_wait(lowered)
    if status in (402, 429) and _is_quota_spent(lowered, wait):
        return ModelError(f"{report} Its quota is spent: add credit, or use another target.")
    if is_from_gateway(status, lowered):
        return ModelError(f"{report} {GATEWAY_REMEDY}")
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(lowered)):
        return ModelError(f"{report} {key_remedy(target)}")
    if "does not support tools" in lowered:
        return ModelError(f"{report} Choose a model that can call tools.")
    if status == 404 or (status == 400 and _NO_MODEL.search(lowered)):
        return ModelError(
            f"{report} Check the target's url and the model `{route.info.name}`: "
            f"`quire models --target {target}` lists what it serves."
        )
    transient = status is None or status in (408, 425, 429) or status >= 500
    return ModelError(report, transient=transient, retry_after=wait)


def is_from_gateway(status: int | None, body: str) -> bool:
    """Return whether a proxy or a firewall refused, and not the server. `body` is lower case."""
    is_about_key = re.search(r"\bkey\b|api.?key|token", body)
    return status == 407 or (status == 403 and bool(_GATEWAY.search(body)) and not is_about_key)


def key_remedy(target: str) -> str:
    return (
        f"`quire auth status {target}` says where its key comes from, and "
        f"`quire auth login {target}` stores another."
    )


def unreachable_message(where: str, cause: str) -> str:
    """Describe a failure to connect and its remedy. `where` names the target and its host."""
    remedy = "Start the server or correct the target's url"
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        remedy = "Set SSL_CERT_FILE to your organisation's CA bundle"
    elif cause.startswith("the proxy"):
        remedy = "Correct the proxy's address or password, or name the target's host in NO_PROXY"
    return f"Cannot reach {where}: {cause}. {remedy}, then run `quire targets --probe`."


def _unwrap_error(body: Any) -> Any:
    if isinstance(body, str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return body
    if isinstance(body, list) and body:
        body = body[0]
    return body.get("error") or body if isinstance(body, dict) else body


def _is_quota_spent(body: str, wait: float | None) -> bool:
    if not any(sign in body for sign in _QUOTA_SPENT):
        return False
    return bool(_LASTING_LIMIT.search(body)) or (wait is None and not _PASSING_LIMIT.search(body))


def _parse_wait(body: str) -> float | None:
    """Read a wait such as `1m5.5s`. Of two the longer counts, as Gemini rounds one down."""
    waits = (
        sum(float(n) * _SECONDS_IN[unit] for n, unit in re.findall(r"([\d.]+)(ms|[hms])", wait))
        for wait in _WAIT.findall(body)
    )
    return max(waits, default=None)


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Read `Retry-After`, which is a number of seconds or a date."""
    from email.utils import mktime_tz, parsedate_tz

    value = headers.get("retry-after", "")
    try:
        return max(0.0, float(value))
    except ValueError:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None


async def wait_until_loaded(
    attempt: Callable[[], Awaitable[_T]], target: str, retry: Retry, notify: Listener, is_new: bool
) -> _T:
    """Repeat an attempt until the server is ready, for as long as a first token may take.

    If the server `is_new`, a 503 that gives no reason is also waited for, though not as long.
    """
    started = time.monotonic()
    while True:
        try:
            return await attempt()
        except ModelError as error:
            says_loading = re.search(_LOADING, error.response_text)
            may_be_loading = is_new and error.retry_after is None
            if error.status != 503 or not retry.enabled or not (says_loading or may_be_loading):
                raise
            waited = time.monotonic() - started
            key = "firstTokenMs" if says_loading else "maxDelayMs"
            limit = retry.first_token_ms if says_loading else retry.max_delay_ms
            if waited >= limit / 1000:
                raise ModelError(
                    f"{error} It was not ready after {waited:.0f} s. "
                    f"Look at the server's log, or raise retry.{key} to wait longer."
                ) from None
            notify(Progress(f"Waiting for `{target}` to load its model", int(waited), 0))
        await asyncio.sleep(_POLL_SECONDS)
