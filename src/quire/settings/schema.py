"""Every settings key, with its type and default."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, force_setattr, replace

from quire.core.discovery import module_names
from quire.core.effects import Autonomy
from quire.core.model import ThinkingLevel
from quire.core.text import MB

VERSION = 1

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Dollars = Annotated[float, Meta(ge=0, le=1e6)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]


DEFAULT_POLICY = "adaptive-v1"
POLICY_NAMES = tuple(name.replace("_", "-") for name in module_names("quire.context.policies"))
"""Read from the names of files, so that a new eviction policy needs no entry here."""

if TYPE_CHECKING:
    PolicyName = str
else:
    PolicyName = Literal[POLICY_NAMES]


class Section(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A mapping in a settings file."""


class Auth(Section, frozen=True):
    """How a target's requests are authenticated."""

    api_key_env_var: str | None = None
    headers: dict[str, str] = {}
    api_key_ref: str | None = None
    oauth_profile: str | None = None


class Pricing(Section, frozen=True):
    """A model's prices, in US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class Capabilities(Section, frozen=True):
    """What a target's model can do, where its server does not say."""

    context_window: Positive | None = None
    max_tokens: Positive | None = None
    tools: bool = True
    vision: bool | None = None
    small: bool | None = None
    chat: bool | None = None
    reasoning: bool | None = None
    tool_call_format: str | None = None
    thinking_format: str | None = None
    structured_outputs: bool | str | None = None
    audio: bool | None = None
    embeddings: bool | None = None
    rerank: bool | None = None
    fim: bool | None = None


class Serve(Section, frozen=True):
    """A model server that Quire starts as a job on a node, and ends when it is idle."""

    node: str
    command: str
    idle_minutes: Annotated[float, Meta(gt=0)] = 30


class Target(Section, frozen=True):
    """A place where models are served."""

    id: str
    runtime: str
    url: str | None = None
    default_model: str | None = None
    wire_models: list[str] = []
    auth: Auth = Auth()
    pricing: Pricing | None = None
    capabilities: Capabilities = Capabilities()
    gateway: bool | None = None
    lifecycle: str | None = None
    lmstudio: dict[str, Any] | None = None
    residency: Literal["observe", "manage"] | None = None
    pinned: list[str] = []
    max_loaded: Positive | None = None
    serve: Serve | None = None


class ModelRole(Section, frozen=True):
    """The model that does one kind of work."""

    target: str | None = None
    model: str | None = None
    thinking_level: ThinkingLevel = "default"


class Profile(ModelRole, frozen=True):
    """A model for workers, and the node that they run on."""

    node: str | None = None


class Escalation(Section, frozen=True):
    """How long a worker waits for the user's approval, and what happens then."""

    timeout_ms: Count = 120_000
    fallback: Literal["deny", "fail"] = "deny"


class Workers(Section, frozen=True):
    """The models of workers, their retries, and what happens when one needs approval."""

    default: Profile = Profile()
    profiles: dict[str, Profile] = {}
    agent_bindings: dict[str, str] = {}
    max_retries: Count = 2
    on_permission: Literal["deny", "fail", "escalate"] = "deny"
    resilience_cooldown_ms: Count = 15_000
    escalation: Escalation = Escalation()


class Slurm(Section, frozen=True):
    """What Slurm is asked for. The lines of `setup` run in the job, before the worker."""

    partition: str | None = None
    account: str | None = None
    time: str | Positive | None = None
    nodes: Positive | None = None
    ntasks: Positive | None = None
    cpus: Positive | None = None
    memory: str | Positive | None = None
    gres: str | None = None
    job_id: Positive | None = None
    args: list[str] = []
    setup: list[str] = []


class Node(Section, frozen=True):
    """A place where workers run.

    `transport` names a module of `dispatch/transports`, which checks the `options`. Without it,
    `slurm` chooses Slurm, with any `host` as the one that `srun` is run on, and `host` alone
    chooses SSH. With a `workdir`, the node shares no files, and keeps its own in that folder.
    """

    id: str
    host: str | None = None
    user: str | None = None
    port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    identity_file: str | None = None
    workdir: str | None = None
    labels: list[str] = []
    max_workers: Positive = 2
    residency: Literal["observe", "manage"] = "observe"
    entry: str | None = None
    clio_coder_entry: str | None = None
    slurm: Slurm | None = None
    transport: str | None = None
    options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        force_setattr(self, "entry", self.entry or self.clio_coder_entry)
        if not (self.host or self.slurm or self.transport):
            raise ValueError(f"The node `{self.id}` needs a `host`, `slurm: {{}}` or a `transport`")
        unfit = r"(~|\$HOME|\$\{HOME\})?/*|\.\.?(/.*)?|~[^/].*"
        if self.workdir is not None and re.fullmatch(unfit, self.workdir.strip()):
            raise ValueError(
                f"The `workdir` of `{self.id}` must name a folder of its own on the node, "
                "such as ~/quire-work or $SCRATCH/quire"
            )

    @property
    def transport_name(self) -> str:
        return (self.transport or ("slurm" if self.slurm else "ssh")).strip().lower()

    @property
    def connection(self) -> tuple[object, ...]:
        """The settings that decide how the node is reached. Stored checks hold a hash of them."""
        named = (self.transport_name, self.options) if self.transport or self.options else ()
        own = (self.workdir,) if self.workdir else ()
        return self.host, self.user, self.port, self.entry, self.slurm is None, *named, *own


class Fleet(Section, frozen=True):
    """The nodes, and the time limits for slots and for silent workers."""

    nodes: list[Node] = []
    checks_node: str | None = None
    queue_timeout_ms: Count = 60_000
    silence_ms: Annotated[int, Meta(ge=3_000)] = 15_000


class Defaults(Section, frozen=True):
    """Defaults for requests to a model."""

    max_tokens: Count = 32_768


class Compaction(Section, frozen=True):
    """When and how the conversation is summarised."""

    auto: bool = True
    threshold: Fraction = 0.8
    exclude_last_turns: Count = 6
    model: str | None = None
    system_prompt: str | None = None


class WorkingSetSettings(Section, frozen=True):
    """When and how old results leave the model's view."""

    enabled: bool = True
    policy: PolicyName = DEFAULT_POLICY
    target: Fraction = 0.6
    protect_last_turns: Positive = 6
    min_evictable_tokens: Count = 200


class Context(Section, frozen=True):
    """What the model is shown."""

    working_set: WorkingSetSettings = WorkingSetSettings()
    files: bool = True


class Intervention(Section, frozen=True):
    """How often a background model looks at the session, and its limits."""

    enabled: bool = True
    every_n_tools: Positive = 10
    window_steps: Positive = 8
    max_tokens: Positive = 400
    timeout_ms: Positive = 180_000


class Memory(Section, frozen=True):
    """The settings of memory."""

    intervention: Intervention = Intervention()


class Retry(Section, frozen=True):
    """How failed requests are retried, and how long a reply is waited for."""

    enabled: bool = True
    max_retries: Count = 3
    base_delay_ms: Count = 2_000
    max_delay_ms: Count = 60_000
    first_token_ms: Positive = 3_600_000
    stream_stall_ms: Positive = 180_000


class Guardrails(Section, frozen=True):
    """Limits on calls, reads, workers and waiting."""

    turn_tool_call_budget: Positive = 5_000
    read_max_bytes: Positive = 51_200
    observation_turn_budget_bytes: Positive = 196_608
    worker_tool_call_cap: Positive = 150
    max_dispatch_runs: Positive = 1_000
    internal_dispatch_timeout_ms: Positive = 900_000
    status_stuck_ms: Positive = 180_000
    hook_budget_ms: Annotated[int, Meta(ge=100, le=600_000)] = 2_000
    shutdown_hook_ms: Positive | None = None


class SandboxSettings(Section, frozen=True):
    """The sandbox for commands, and what it lets through."""

    backend: Literal["auto", "bubblewrap", "landlock", "seatbelt", "off"] = "auto"
    network: bool = False
    hosts: list[str] = []
    writable: list[str] = []
    readable: list[str] = []
    keep_env: list[str] = []

    def __post_init__(self) -> None:
        for host in self.hosts:
            from quire.core.hosts import parse_host

            parse_host(host)


class UndoSettings(Section, frozen=True):
    """What snapshots copy, and how long they are kept."""

    max_file_bytes: Count = 32 * MB
    max_files: Count = 100_000
    max_bytes: Count = 1024 * MB
    exclude: list[str] = []
    keep_days: Positive = 30
    keep_turns: Positive = 200


class Budget(Section, frozen=True):
    """The most that a session may spend, and the most workers at a time."""

    session_ceiling_usd: Dollars = 5
    concurrency: Positive | Literal["auto"] = "auto"


class Web(Section, frozen=True):
    """Whether the web may be fetched, and which private hosts."""

    enabled: bool = True
    allow_private: list[str] = []


class Attribution(Section, frozen=True):
    """How Quire credits itself in commits."""

    git_commits: bool = True
    co_author: bool = True


class Skills(Section, frozen=True):
    """Which skills are loaded."""

    trust_project_compat_roots: bool = False


class DelegateLimits(Section, frozen=True):
    """A delegate's limits. `clio-policy` is another name for `quire-policy`."""

    connect_timeout_ms: Positive | None = None
    turn_timeout_ms: Positive | None = None
    permission_timeout_ms: Positive | None = None
    tool_governance: Literal["quire-policy", "clio-policy", "agent-managed", "deny-all"] | None = (
        None
    )


class Delegate(DelegateLimits, frozen=True, kw_only=True):
    """Another agent, which is started as an ACP server."""

    id: str
    command: str
    args: list[str] = []
    cwd: str = "."
    env: dict[str, str] = {}
    labels: Any = None
    project_context: Literal["none", "bounded"] = "none"
    stall_timeout_ms: Positive = 300_000


class Delegation(Section, frozen=True):
    """The other agents that work can be given to."""

    agents: list[Delegate] = []
    defaults: DelegateLimits = DelegateLimits()

    def named(self, name: str) -> Delegate | None:
        """Return a delegate with every limit filled in."""
        if not (found := next((a for a in self.agents if a.id.lower() == name.lower()), None)):
            return None
        usual = DelegateLimits(30_000, 300_000, 120_000, "quire-policy")
        layers = [asdict(each) for each in (found, self.defaults, usual)]
        return replace(found, **{k: next(v[k] for v in layers if v[k]) for k in layers[-1]})


class Settings(Section, frozen=True):
    """All the settings."""

    version: Positive = VERSION
    autonomy: Autonomy = "auto-edit"
    targets: list[Target] = []
    orchestrator: ModelRole = ModelRole()
    background: ModelRole = ModelRole()
    workers: Workers = Workers()
    fleet: Fleet = Fleet()
    defaults: Defaults = Defaults()
    context: Context = Context()
    compaction: Compaction = Compaction()
    memory: Memory = Memory()
    retry: Retry = Retry()
    guardrails: Guardrails = Guardrails()
    keybindings: dict[str, str | list[str]] = {}
    auto_check: bool = True
    rigor: Literal["auto", "normal", "high"] = "auto"
    sandbox: SandboxSettings = SandboxSettings()
    undo: UndoSettings = UndoSettings()
    budget: Budget = Budget()
    web: Web = Web()
    attribution: Attribution = Attribution()
    skills: Skills = Skills()
    delegation: Delegation = Delegation()
