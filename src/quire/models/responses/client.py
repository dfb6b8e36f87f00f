"""The SDK's client, told everything by the route and nothing by the environment."""

from urllib.parse import parse_qsl

from openai import AsyncOpenAI, AsyncStream, Omit, RequestOptions

from quire.models.http.exchange import FROM_QUIRE, WITH_JSON
from quire.models.http.general import httpx_client
from quire.models.http.url import Url
from quire.models.route import Route


class Client(AsyncOpenAI):
    """Never retries, because the loop does."""

    def __init__(self, route: Route, root: Url) -> None:
        http = httpx_client(root)
        super().__init__(
            api_key="unused",  # the SDK looks in the environment for whatever it is not given
            admin_api_key="",
            base_url=str(root._replace(path=root.path.removesuffix("/responses"), query="")),
            default_query=dict(parse_qsl(root.query, keep_blank_values=True)),
            max_retries=0,
            timeout=http.timeout,
            http_client=http,
        )
        self._given: dict[str, str | Omit] = {"Authorization": Omit()}
        self._given |= {name.title(): value for name, value in route.bearer_headers.items()}

    @property
    def default_headers(self) -> dict[str, str | Omit]:
        """The SDK's own would add an organisation, a project and `OPENAI_CUSTOM_HEADERS`."""
        return {**FROM_QUIRE, **WITH_JSON}

    async def respond(self, body: bytes) -> AsyncStream[object]:
        """Post a body that is already encoded, and return its events as plain JSON."""
        options: RequestOptions = {"headers": self._given}
        return await self.post(
            "/responses",
            cast_to=object,
            content=body,
            options=options,
            stream=True,
            stream_cls=AsyncStream[object],
        )
