"""From settings and flags to the one model that will answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from quire.core.errors import UsageError
from quire.core.model import ModelInfo, ThinkingLevel, WindowOrigin
from quire.core.text import did_you_mean
from quire.models.catalog import CatalogEntry, ServedModel, look_up
from quire.models.keys import SHORTEST_KEY, required_key
from quire.models.ports import default_address
from quire.models.runtimes import IMPLIED, RUNTIMES, Runtime
from quire.settings.paths import Paths
from quire.settings.schema import Pricing, Settings, Target

SMALL_MODEL = 4_000_000_000  # parameters
ASSUMED_WINDOW = 32_768
CLOUD_WINDOW = 128_000
CLOUD_OUTPUT = 8_192
"""A cloud API refuses a cap above the model's own, where a local server only stops sooner."""


class NoTargetError(UsageError):
    """Nothing is configured yet."""


@dataclass(frozen=True, slots=True)
class ModelChoice:
    """What one run asks for, over and above the settings. It is never saved."""

    target: str | None = None
    model: str | None = None
    window: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    kv_cache: str | None = None
    api_key: str | None = field(default=None, repr=False)
    last: ModelInfo | None = None
    """The model as a resumed session last recorded it."""


@dataclass(frozen=True, slots=True)
class Route:
    """All that a wire needs in order to reach one model."""

    info: ModelInfo
    runtime: Runtime
    url: str
    native_tools: bool = True
    thinking: ThinkingLevel = "default"
    sampling: Mapping[str, float] = field(default_factory=dict)
    pricing: Pricing | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The user's own. A wire sends the `key` in its own way."""
    key: str | None = field(default=None, repr=False)

    @property
    def bearer_headers(self) -> dict[str, str]:
        return ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | dict(self.headers)

    def redact(self, text: str) -> str:
        """Hide the key and the user's headers in a server's words, so that they can be shown."""
        for value in (self.key or "", *self.headers.values()):
            if len(secret := value.removeprefix("Bearer ")) >= SHORTEST_KEY:
                text = text.replace(secret, "[hidden]")
        return text


def choose_target(settings: Settings, choice: ModelChoice) -> Target:
    """Return the target that was asked for, the orchestrator's, or the only one there is.

    A runtime that has an address of its own can be named as a target without being configured.
    """
    implied = {name: Target(name, name) for name in IMPLIED}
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
    role = settings.orchestrator
    of_role = role.model if role.target in (None, target.id) else None
    return choice.model or of_role or target.default_model or next(iter(target.wire_models), None)


def address_of(target: Target) -> str:
    """Return the target's url or its runtime's. Only a cloud runtime may have none."""
    runtime = RUNTIMES[target.runtime.lower()]
    if not (target.url or runtime.url or runtime.is_cloud):
        raise UsageError(f"Target `{target.id}` has no url. Add one to its settings.")
    return (target.url or default_address(runtime) or "").strip()


def server_of(target: Target) -> str:
    """Return a name that is the same for the usual ways to write one server's address."""
    runtime = RUNTIMES.get(target.runtime.lower())
    url = (target.url or (runtime and default_address(runtime)) or "").strip().rstrip("/")
    url = url.removeprefix("http://").removesuffix("/v1").removesuffix("/api")
    return url.replace("localhost:", "127.0.0.1:")


def route_to(
    settings: Settings,
    choice: ModelChoice,
    target: Target,
    paths: Paths,
    served: Sequence[ServedModel] = (),
) -> Route:
    """Return the route to a target, or say what its settings lack.

    Each fact is the target's, else what the server said in `served`, else the catalog's.
    """
    runtime, url = RUNTIMES[target.runtime.lower()], address_of(target)
    only = served[0].name if len(served) == 1 and not runtime.is_cloud else None
    if not (name := choose_model(settings, choice, target) or only):
        raise UsageError(
            f"Target `{target.id}` names no model. Pass --model or set defaultModel: "
            f"`quire models --target {target.id}` lists what it serves."
        )
    key = sendable(target, required_key(target, paths, choice.api_key))
    said = next((model for model in served if model.answers_to(name)), None)
    can, listed = target.capabilities, look_up(paths, runtime.id, name)
    window, origin = _window(choice, target, name, said, listed)
    cap = can.max_tokens or (said and said.max_output) or listed.max_output
    cap = cap or (CLOUD_OUTPUT if runtime.is_cloud else window)
    max_output = min(cap, settings.defaults.max_tokens or cap, window)
    sights = (can.vision, said.vision if said else None, listed.vision)
    vision = next((each for each in sights if each is not None), False)
    quoted = said.pricing if said and runtime.is_cloud else None
    is_small = (
        0 < ((said and said.parameters) or 0) < SMALL_MODEL if can.small is None else can.small
    )
    return Route(
        info=ModelInfo(target.id, name, window, max_output, vision, origin, runtime.id, is_small),
        runtime=runtime,
        url=url,
        native_tools=can.tools,
        thinking="off" if can.reasoning is False else settings.orchestrator.thinking_level,
        sampling=choice.sampling,
        pricing=target.pricing or quoted or listed.pricing,
        headers=target.auth.headers,
        key=key,
    )


def _window(
    choice: ModelChoice, target: Target, name: str, said: ServedModel | None, listed: CatalogEntry
) -> tuple[int, WindowOrigin | None]:
    """Take the best figure there is, unless the server is known to hold less."""
    runtime, last = RUNTIMES[target.runtime.lower()], choice.last
    real = (said.window or said.expected_window) if said else None
    trained = said.trained_window if said else None
    most = real or trained
    if runtime.wire == "ollama":
        # Each request sets the window. A large one that is loaded is kept, to spare a reload.
        loaded = (said and said.window) or 0
        most, real = trained, loaded if loaded > ASSUMED_WINDOW else None
    origin: WindowOrigin | None
    if configured := choice.window or target.capabilities.context_window:
        window, origin = configured, "configured"
    elif real:
        window, origin = real, "discovered"
    elif listed.window:
        window, origin = listed.window, "catalog"
    elif last and (last.target, last.name) == (target.id, name):
        window, origin = last.window, last.window_origin
    else:
        window, origin = CLOUD_WINDOW if runtime.is_cloud else ASSUMED_WINDOW, "runtime-default"
    return (most, "discovered") if most and most < window else (window, origin)


def sendable(target: Target, key: str | None) -> str | None:
    """Return the key, once it and the target's headers are known to be fit for HTTP."""
    for name, value in {"Authorization": key or "", **target.auth.headers}.items():
        if not ((name + value).isascii() and (name + value).isprintable()):
            raise UsageError(
                f"The {name} header of target `{target.id}` holds a line break or a non-ASCII "
                "character. Check the key or the value for a slip in copying."
            )
    return key


_NO_TARGET = """\
No model is configured. `quire configure` sets one up: a local server, a cloud API, or a small model
on this machine. Or name one for a single run:

  quire run --target embedded "your task"                   (needs the `local` extra and a download)
  quire run --target anthropic --model NAME "your task"     (needs ANTHROPIC_API_KEY)"""
