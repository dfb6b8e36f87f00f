"""Claude on Amazon Bedrock, through Anthropic's SDK, which signs requests and reads its framing."""

import os
from collections.abc import AsyncGenerator

import anthropic
import boto3  # type: ignore[import-untyped]
import httpx2
import msgspec
from botocore.eventstream import ParserError  # type: ignore[import-untyped]
from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]
from msgspec.structs import replace

from quire.core.errors import ModelError, UsageError
from quire.models.anthropic.client import MessagesClient
from quire.models.anthropic.reply import MessagesEvent
from quire.models.encoding import Json
from quire.models.failures import parse_refusal
from quire.models.http.exchange import JSON_CONTENT, USER_AGENT, Body
from quire.models.http.general import HttpxClient, transport_error
from quire.models.route import Route
from quire.settings.schema import Retry

# The SDK's default is a later version, which refuses sampling and older models.
_VERSION = "bedrock-2023-05-31"


class BedrockClient(MessagesClient):
    """The Messages client for Bedrock. It sends the route's key, or signs with AWS credentials."""

    def __init__(self, route: Route, retry: Retry) -> None:
        self._region = _find_region(route.info.target)
        address = route.url or f"https://bedrock-runtime.{self._region}.amazonaws.com"
        super().__init__(replace(route, url=address), retry)

    def _endpoint(self, root: str) -> str:
        return root.removesuffix("/v1") or "/"

    def _open_http(self) -> HttpxClient:
        """Return an HTTP client, and set the SDK up to send through it."""
        http = HttpxClient(self._url)
        self._sdk = anthropic.AsyncAnthropicBedrock(
            aws_region=self._region,
            base_url=str(self._url),
            http_client=http.httpx,
            timeout=http.httpx.timeout,
            max_retries=0,
            open_telemetry=False,
        )
        self._sdk.api_key = self._route.key  # given None, the constructor looks in the environment
        return http

    async def _events(self, body: Body) -> AsyncGenerator[list[MessagesEvent]]:
        has_begun = False
        try:
            async with await self._post(b"".join(body)) as stream:
                self._was_reached = True
                if "stream" not in stream.response.headers.get("content-type", "stream").lower():
                    raise self._protocol_error(None, transient=False)
                async for fields in stream:
                    yield [msgspec.convert(fields, MessagesEvent, strict=False)]
                    has_begun = True
        except anthropic.APIStatusError as error:
            self._was_reached = True
            raise self._status_error(error) from None
        except anthropic.APIConnectionError as error:
            raise transport_error(error.__cause__ or error) from None
        except httpx2.RequestError as error:
            raise transport_error(error) from None
        except (ValueError, RecursionError, ParserError):
            raise self._protocol_error(None, transient=has_begun) from None

    async def _post(self, body: bytes) -> anthropic.AsyncStream[object]:
        """Post a body. `messages.create` has no sampling parameters, and prints warnings."""
        try:
            return await self._sdk.post(
                "/v1/messages",
                body=msgspec.json.decode(body) | {"anthropic_version": _VERSION},
                options={"headers": _sdk_headers(self._route)},
                cast_to=object,
                stream=True,
                stream_cls=anthropic.AsyncStream[object],
            )
        except (BotoCoreError, ClientError, RuntimeError) as error:
            target = self._route.info.target
            raise ModelError(
                f"Target `{target}` has no usable AWS credentials: {str(error).rstrip('.')}. "
                f"Run `aws configure` or `aws sso login`, or `quire auth login {target}`."
            ) from None

    def _status_error(self, error: anthropic.APIStatusError) -> ModelError:
        response = error.response
        route = self._route
        if token := error.request.headers.get("x-amz-security-token"):
            # AWS quotes the request when it rejects a signature.
            route = replace(route, headers={**route.headers, "x-amz-security-token": token})
        status = None if response.is_success else response.status_code
        return parse_refusal(route, status, error.body, response.headers)


def _find_region(target: str) -> str:
    try:
        region = os.environ.get("AWS_REGION") or boto3.Session().region_name
    except BotoCoreError as error:
        raise UsageError(f"{str(error).rstrip('.')}. Check AWS_PROFILE and ~/.aws.") from None
    if not region:
        raise UsageError(f"Target `{target}` has no AWS region. Set AWS_REGION.")
    return str(region)


def _sdk_headers(route: Route) -> Json:
    """Return the headers, without those from the SDK's environment, which may hold keys."""
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    omitted = {line.partition(":")[0].strip(): anthropic.omit for line in lines if ":" in line}
    layers: list[Json] = [omitted, USER_AGENT, JSON_CONTENT, dict(route.headers)]
    return {name.lower(): value for layer in layers for name, value in layer.items()}
