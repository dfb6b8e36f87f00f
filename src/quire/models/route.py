"""Resolving settings and flags to a `Route`: the one model that will answer, and its address."""

import json
import socket
from collections.abc import Mapping, Sequence

from quire.core.errors import UsageError
from quire.core.model import ModelInfo, ThinkingLevel, WindowOrigin
from quire.core.records import Record
from quire.core.text import did_you_mean
from quire.models.catalog import CatalogEntry, ServedModel, look_up_model, published_pricing
from quire.models.keys import MIN_KEY_LENGTH, require_key
from quire.models.runtimes import IMPLICIT_TARGETS, RUNTIMES, Runtime
from quire.settings.paths import Paths
from quire.settings.schema import Pricing, Settings, Target

_PROBE_SECONDS = 1
_MAX_BYTES = 1_000_000

SMALL_MODEL_PARAMETERS = 4_000_000_000  # parameters
ASSUMED_WINDOW = 32_768
CLOUD_WINDOW = 128_000
CLOUD_OUTPUT = 8_192
"""A cloud API refuses a cap above the model's own, where a local server only stops sooner."""

_NO_TARGET = """\
No model is configured. `quire configure` sets one up: a local server, a cloud API, or a small model
on this machine. Or name one for a single run:

  quire run --target embedded "your task"                   (needs the `local` extra and a download)
  quire run --target anthropic --model NAME "your task"     (needs ANTHROPIC_API_KEY)"""


def default_address(runtime: Runtime) -> str | None:
    """Return the address for a target that has no url: the default at which a server listens.

    If both listen, the former is kept, unless the program there is not a model server.
    """
    former = runtime.former_url
    if not (runtime.url and former and _is_listening(former)):
        return runtime.url
    return former if not _is_listening(runtime.url) or _is_model_server(former) else runtime.url


def _is_listening(address: str) -> bool:
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        probe.settimeout(_PROBE_SECONDS)
        return probe.connect_ex((host, int(port))) == 0


def _is_model_server(address: str) -> bool:
    """Return whether a model server is there. One that is loading or wants a key counts too."""
    from http.client import HTTPConnection, HTTPException

    connection = HTTPConnection(address, timeout=_PROBE_SECONDS)
    try:
        connection.request("GET", "/v1/models")
        with connection.getresponse() as response:
            answer = response.status, json.loads(response.read(_MAX_BYTES))
    except (OSError, HTTPException, ValueError, RecursionError):
        return False
    finally:
        connection.close()
    match answer:
        case (200, {"data": list()}) | (401 | 503, {"error": {"message": _}}):
            return True
    return False


class NoTargetError(UsageError):
    """No target is configured yet."""


class _RecordWithKey(Record, frozen=True):
    """A record that does not show its fields when it is printed."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class ModelChoice(_RecordWithKey, frozen=True):
    """What one run asks for, over and above the settings. It is never saved."""

    target: str | None = None
    model: str | None = None
    window: int | None = None
    sampling: Mapping[str, float] = {}
    kv_cache: str | None = None
    api_key: str | None = None
    last: ModelInfo | None = None
    """The model as a resumed session last recorded it."""


class Route(_RecordWithKey, frozen=True):
    """The address, key and settings that a wire needs to reach one model."""

    info: ModelInfo
    runtime: Runtime
    url: str
    native_tools: bool = True
    thinking: ThinkingLevel = "default"
    sampling: Mapping[str, float] = {}
    pricing: Pricing | None = None
    headers: Mapping[str, str] = {}
    """The user's own. A wire sends the `key` in its own way."""
    key: str | None = None
    has_varying_price: bool = False
    rejects_ollama: bool = False
    """Whether a reply from Ollama's OpenAI route raises `OllamaFoundError`."""

    def pricing_for(self, prompt_tokens: int) -> Pricing | None:
        """Return the prices of a request that is made now, with a prompt of this length."""
        if not self.has_varying_price:
            return self.pricing
        return published_pricing(self.runtime.id, self.info.name, prompt_tokens) or self.pricing

    @property
    def bearer_headers(self) -> dict[str, str]:
        return ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | dict(self.headers)

    def redact(self, text: str) -> str:
        """Hide the key and the user's headers in a server's words, so that they can be shown."""
        for value in (self.key or "", *self.headers.values()):
            if len(secret := value.removeprefix("Bearer ")) >= MIN_KEY_LENGTH:
                text = text.replace(secret, "[hidden]")
        return text


def choose_target(settings: Settings, choice: ModelChoice) -> Target:
    """Return the target that was asked for, the orchestrator's, or the only one there is.

    A runtime that has an address of its own can be named as a target without being configured.
    """
    implied = {name: Target(name, name) for name in IMPLICIT_TARGETS}
    targets = {t.id: t for t in settings.targets}
    targets |= {name: target for name, target in implied.items() if name not in targets}
    name = choice.target or settings.orchestrator.target
    if name is None and len(settings.targets) == 1:
        name = settings.targets[0].id
    if name is None and settings.targets:
        raise UsageError(
            "No target is chosen. Pass --target, or run `quire targets use ID`. "
            f"The choices are: {', '.join(each.id for each in settings.targets)}."
        )
    if name is None:
        raise NoTargetError(_NO_TARGET)
    if name not in targets:
        raise UsageError(f"There is no target `{name}`. {did_you_mean(name, targets)}")
    target = targets[name]
    if target.runtime.lower() not in RUNTIMES:
        raise UsageError(
            f"Target `{name}` has the runtime `{target.runtime}`, which Quire does not know. "
            f"{did_you_mean(target.runtime, RUNTIMES)}"
        )
    return target


def choose_model(settings: Settings, choice: ModelChoice, target: Target) -> str | None:
    """Return the model that the flags, the orchestrator's settings or the target name, if any."""
    role = settings.orchestrator
    role_model = role.model if role.target in (None, target.id) else None
    return choice.model or role_model or default_model(target)


def default_model(target: Target) -> str | None:
    return target.default_model or next(iter(target.wire_models), None)


def target_address(target: Target) -> str:
    """Return the target's url or its runtime's. Only a cloud's or a served one may be empty."""
    runtime = RUNTIMES[target.runtime]
    if target.serve:
        return target.url or ""
    if not (target.url or runtime.url or runtime.is_cloud):
        raise UsageError(f"Target `{target.id}` has no url. Add one to its settings.")
    return (target.url or default_address(runtime) or "").strip()


def server_name(target: Target) -> str:
    """Return a name that is the same for the usual ways to write one server's address."""
    if target.serve:  # its address is new each time
        return f"{target.serve.node} {target.serve.command}"
    runtime = RUNTIMES.get(target.runtime)
    url = (target.url or (runtime and default_address(runtime)) or "").strip().rstrip("/")
    url = url.removeprefix("http://").removesuffix("/v1").removesuffix("/api")
    return url.replace("localhost:", "127.0.0.1:")


def resolve_route(
    settings: Settings,
    choice: ModelChoice,
    target: Target,
    paths: Paths,
    served: Sequence[ServedModel] = (),
) -> Route:
    """Return the route to a target, or raise `UsageError` for what its settings lack.

    Each fact is the target's, else what the server said in `served`, else the catalog's.
    """
    runtime = RUNTIMES[target.runtime]
    url = target_address(target)
    only_model = served[0].name if len(served) == 1 and not runtime.is_cloud else None
    if not (name := choose_model(settings, choice, target) or only_model):
        raise UsageError(
            f"Target `{target.id}` names no model. Pass --model or set defaultModel: "
            f"`quire models --target {target.id}` lists what it serves."
        )
    key = check_headers(target, require_key(target, paths, choice.api_key))
    reported = next((model for model in served if model.matches_name(name)), None)
    capabilities = target.capabilities
    listed = look_up_model(paths, runtime.id, name)
    window, origin = _choose_window(choice, target, name, reported, listed)
    cap = capabilities.max_tokens or (reported and reported.max_output) or listed.max_output
    cap = cap or (CLOUD_OUTPUT if runtime.is_cloud else window)
    max_output = min(cap, settings.defaults.max_tokens or cap, window)
    vision_claims = (capabilities.vision, reported.vision if reported else None, listed.vision)
    vision = next((each for each in vision_claims if each is not None), False)
    reported_pricing = reported.pricing if reported and runtime.is_cloud else None
    is_small = (
        0 < ((reported and reported.parameters) or 0) < SMALL_MODEL_PARAMETERS
        if capabilities.small is None
        else capabilities.small
    )
    return Route(
        info=ModelInfo(target.id, name, window, max_output, vision, origin, runtime.id, is_small),
        runtime=runtime,
        url=url,
        native_tools=capabilities.tools,
        thinking="off" if capabilities.reasoning is False else settings.orchestrator.thinking_level,
        sampling=choice.sampling,
        pricing=target.pricing or reported_pricing or listed.pricing,
        headers=target.auth.headers,
        key=key,
        has_varying_price=listed.has_varying_price and not (target.pricing or reported_pricing),
    )


def _choose_window(
    choice: ModelChoice,
    target: Target,
    name: str,
    reported: ServedModel | None,
    listed: CatalogEntry,
) -> tuple[int, WindowOrigin | None]:
    """Return the best known window and its origin, capped by what the server is known to hold."""
    runtime = RUNTIMES[target.runtime]
    last = choice.last
    usable = (reported.window or reported.expected_window) if reported else None
    trained = reported.trained_window if reported else None
    limit = usable or trained
    if runtime.wire == "ollama":
        # Each request sets the window. A large one that is loaded is kept, to spare a reload.
        loaded = (reported and reported.window) or 0
        limit = trained
        usable = loaded if loaded > ASSUMED_WINDOW else None
    candidates: list[tuple[int | None, WindowOrigin | None]] = [
        (choice.window or target.capabilities.context_window, "configured"),
        (usable, "discovered"),
        (listed.window, "catalog"),
    ]
    if last and (last.target, last.name) == (target.id, name):
        candidates.append((last.window, last.window_origin))
    candidates.append((CLOUD_WINDOW if runtime.is_cloud else ASSUMED_WINDOW, "runtime-default"))
    window, origin = next((size, source) for size, source in candidates if size)
    return (limit, "discovered") if limit and limit < window else (window, origin)


def check_headers(target: Target, key: str | None) -> str | None:
    """Return the key, after checking that it and the target's headers are valid in HTTP."""
    for name, value in {"Authorization": key or "", **target.auth.headers}.items():
        if not ((name + value).isascii() and (name + value).isprintable()):
            raise UsageError(
                f"The {name} header of target `{target.id}` holds a line break or a non-ASCII "
                "character. Check the key or the value for a slip in copying."
            )
    return key
