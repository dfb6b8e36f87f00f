"""The SDK's client, set up from a route and from nothing else."""

import os
from typing import Any

import anthropic

from quire.core.errors import ModelError, UsageError
from quire.models.chat.wire import Json
from quire.models.http.exchange import FROM_QUIRE, WITH_JSON
from quire.models.http.general import httpx_client
from quire.models.http.url import Url, api_root
from quire.models.route import Route

Events = anthropic.AsyncStream[object]

# The SDK's default is a later version, which refuses sampling and older models on Bedrock.
_API_VERSION = "2023-06-01"
_BEDROCK_VERSION = "bedrock-2023-05-31"


class Direct:
    """Anthropic's API, or a server that imitates it."""

    garbled: tuple[type[Exception], ...] = (ValueError, RecursionError)
    """What reading a stream raises when it is not the protocol's."""

    def __init__(self, route: Route) -> None:
        root = api_root(route.url, route.info.target)
        base = root.path.removesuffix("/messages").removesuffix("/v1")
        self.url = root.at(f"{base}/v1/messages")
        own: Json = {"anthropic-version": _API_VERSION, "Authorization": anthropic.omit}
        if route.key:
            own["X-Api-Key"] = route.key
        if route.key and not route.runtime.is_cloud:  # some servers read only this one
            own["Authorization"] = f"Bearer {route.key}"
        self._headers = _headers(route, own)
        # Any explicit key, even an empty one, stops the SDK's search of variables and profiles.
        self._sdk = anthropic.AsyncAnthropic(api_key="", **_options(self.url))

    async def send(self, body: Json) -> Events:
        return await _post(self._sdk, str(self.url), body, self._headers)

    async def aclose(self) -> None:
        await self._sdk.close()


class Bedrock:
    """Claude on AWS. Requests carry the route's key, or else are signed by AWS's credentials."""

    def __init__(self, route: Route) -> None:
        self._target = route.info.target
        region = _region(self._target)
        from botocore.eventstream import ParserError  # type: ignore[import-untyped]

        self.garbled = (*Direct.garbled, ParserError)
        root = api_root(
            route.url or f"https://bedrock-runtime.{region}.amazonaws.com", self._target
        )
        self.url = root.at(root.path.removesuffix("/v1") or "/")
        self._headers = _headers(route, {})
        self._sdk = anthropic.AsyncAnthropicBedrock(aws_region=region, **_options(self.url))
        self._sdk.api_key = route.key  # given None, the constructor looks in the environment

    async def send(self, body: Json) -> Events:
        from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped]

        body = body | {"anthropic_version": _BEDROCK_VERSION}
        try:
            return await _post(self._sdk, "/v1/messages", body, self._headers)
        except (BotoCoreError, ClientError, RuntimeError) as error:
            raise ModelError(
                f"Target `{self._target}` has no usable AWS credentials: {str(error).rstrip('.')}. "
                f"Run `aws configure` or `aws sso login`, or `quire auth login {self._target}`."
            ) from None

    async def aclose(self) -> None:
        await self._sdk.close()


def _region(target: str) -> str:
    try:
        import boto3  # type: ignore[import-untyped]
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise UsageError(
            f"Target `{target}` needs the `bedrock` extra. "
            'In a checkout of Quire, run: pip install ".[bedrock]"'
        ) from None
    try:
        region = os.environ.get("AWS_REGION") or boto3.Session().region_name
    except BotoCoreError as error:
        raise UsageError(f"{str(error).rstrip('.')}. Check AWS_PROFILE and ~/.aws.") from None
    if not region:
        raise UsageError(f"Target `{target}` has no AWS region. Set AWS_REGION.")
    return str(region)


def _options(url: Url) -> dict[str, Any]:
    http = httpx_client(url)
    return {
        "base_url": str(url),
        "http_client": http,
        "timeout": http.timeout,
        "max_retries": 0,
        "open_telemetry": False,
    }


def _headers(route: Route, own: Json) -> Json:
    """Strike out the headers that the SDK takes from the environment, since they may hold keys."""
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    unasked = {line.partition(":")[0].strip(): anthropic.omit for line in lines if ":" in line}
    layers: list[Json] = [unasked, FROM_QUIRE, WITH_JSON, own, dict(route.headers)]
    return {name.lower(): value for layer in layers for name, value in layer.items()}


async def _post(
    sdk: anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock,
    path: str,
    body: Json,
    headers: Json,
) -> Events:
    """`messages.create` has no sampling parameters, and prints warnings over the terminal."""
    return await sdk.post(
        path,
        body=body,
        options={"headers": headers},
        cast_to=object,
        stream=True,
        stream_cls=Events,
    )
