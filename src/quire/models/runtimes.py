"""The table of runtimes: every kind of server that Quire knows, a row each."""

from collections.abc import Iterator, Mapping
from typing import Literal

from quire.core.records import Record
from quire.models.adaptations import Adaptation, Adaptations

EMBEDDED = "embedded"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# Sets of sampling fields.
_BASIC = ("temperature", "top_p")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_EXTENDED = (*_BASIC, *_PENALTIES, "top_k", "min_p")


class Dialect(Record, frozen=True):
    """How a server departs from its protocol. The defaults suit one that ignores unknown fields."""

    sampling: tuple[str, ...] = (*_EXTENDED, "repeat_penalty")
    """The sampling fields that it has."""
    efforts: tuple[str, ...] = EFFORTS[1:]
    """The reasoning efforts that its models take. Without `none`, the level `off` sends none."""
    effort_in: Literal["reasoning_effort", "reasoning"] = "reasoning_effort"
    thinking_switch: bool = False
    """It has `thinking.type`, and while that is on wants reasoning in every earlier reply."""
    thinking_flag: bool = False
    """It stops thinking at a top-level `enable_thinking: false`."""
    reasoning_fields: tuple[str, ...] | None = None
    """The only fields in which it takes reasoning back. `content` means a part of the text."""
    placeholder_signature: str | None = None
    """What it accepts as the thought signature of a call that has none."""
    plain_schemas: bool = False
    """A tool's schema may have only OpenAPI's keywords, and no object without properties."""
    adaptations: Adaptations = frozenset()
    """The adaptations that it is known to need, which are applied before any refusal."""
    none_hides_tools: bool = False
    """`tool_choice: none` takes the tools out of its prompt, which then misses the cache."""
    caches_on_request: tuple[str, ...] = ()
    """Models whose names start with these cache a prompt only if asked."""

    def sampling_field(self, flag: str) -> str | None:
        """Return its name for a sampling flag, or None if it has no such thing."""
        names = (flag, flag.replace("repeat_", "repetition_"))
        return next((name for name in names if name in self.sampling), None)


class Runtime(Record, frozen=True):
    """One kind of server. `wire` is its protocol, and `url` its default address.

    A key in one of `key_variables` is sent only to that `url`. `template_thinking` says that its
    chat template has a switch for reasoning.
    """

    id: str
    title: str
    url: str | None = None
    wire: Literal["openai_chat", "ollama", "anthropic", "responses"] = "openai_chat"
    server: str | None = "openai"
    """The module in `servers` that lists its models, or None if they cannot be listed."""
    key_variables: tuple[str, ...] = ()
    is_cloud: bool = False
    template_thinking: bool = False
    dialect: Dialect = Dialect()
    former_url: str | None = None
    """Where its earlier releases listen by default."""


_VLLM = Dialect((*_EXTENDED, "repetition_penalty"))
_SGLANG = Dialect(_VLLM.sampling, none_hides_tools=True)
_OLLAMA = Dialect(efforts=("low", "medium", "high", "max"))
_OPENAI = Dialect(_BASIC, EFFORTS)
_GOOGLE = Dialect(
    _BASIC,
    ("none", "minimal", "low", "medium", "high"),
    reasoning_fields=("extra_content",),
    placeholder_signature="skip_thought_signature_validator",
    plain_schemas=True,
)
_DEEPSEEK = Dialect(
    (*_BASIC, *_PENALTIES), thinking_switch=True, reasoning_fields=("reasoning_content",)
)
_GROQ = Dialect(_BASIC, ("none", "low", "medium", "high"), reasoning_fields=("reasoning",))
_MISTRAL = Dialect(
    (*_BASIC, *_PENALTIES),
    ("low", "medium", "high"),
    reasoning_fields=("content",),
    adaptations=frozenset(
        {
            Adaptation("without_field", "stream_options"),
            Adaptation("short_ids"),
            Adaptation("reply_after_results"),
        }
    ),
)
_OPENROUTER = Dialect(
    _VLLM.sampling, EFFORTS, "reasoning", caches_on_request=("anthropic/", "~anthropic/")
)

# fmt: off
_ROWS = (
    Runtime("llamacpp", "llama.cpp or llama-swap", "127.0.0.1:9931", server="llamacpp",
            template_thinking=True, former_url="127.0.0.1:8080"),
    Runtime("ollama-native", "Ollama", "127.0.0.1:11434", "ollama", "ollama", dialect=_OLLAMA),
    Runtime("lmstudio", "LM Studio", "127.0.0.1:1234", server="lmstudio",
            dialect=Dialect(efforts=EFFORTS)),
    Runtime("vllm", "vLLM", "127.0.0.1:8000", template_thinking=True, dialect=_VLLM),
    Runtime("sglang", "SGLang", "127.0.0.1:30000", template_thinking=True, dialect=_SGLANG),
    Runtime("lemonade", "Lemonade", "127.0.0.1:13305/api/v1", server="lemonade",
            dialect=Dialect(thinking_flag=True)),
    Runtime("openai-compat", "Any OpenAI-compatible server"),
    Runtime("anthropic-compat", "Any Anthropic-compatible server", None, "anthropic", "anthropic"),
    Runtime("anthropic", "Anthropic", "https://api.anthropic.com", "anthropic", "anthropic",
            ("ANTHROPIC_API_KEY",), is_cloud=True),
    Runtime("openai", "OpenAI", "https://api.openai.com/v1", "responses",
            key_variables=("OPENAI_API_KEY",), is_cloud=True, dialect=_OPENAI),
    Runtime("google", "Google Gemini", "https://generativelanguage.googleapis.com/v1beta/openai",
            key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"), is_cloud=True, dialect=_GOOGLE),
    Runtime("bedrock", "Claude on Amazon Bedrock", None, "anthropic", None,
            ("AWS_BEARER_TOKEN_BEDROCK",), is_cloud=True),
    Runtime("deepseek", "DeepSeek", "https://api.deepseek.com/v1",
            key_variables=("DEEPSEEK_API_KEY",), is_cloud=True, dialect=_DEEPSEEK),
    Runtime("groq", "Groq", "https://api.groq.com/openai/v1",
            key_variables=("GROQ_API_KEY",), is_cloud=True, dialect=_GROQ),
    Runtime("mistral", "Mistral", "https://api.mistral.ai/v1",
            key_variables=("MISTRAL_API_KEY",), is_cloud=True, dialect=_MISTRAL),
    Runtime("openrouter", "OpenRouter", "https://openrouter.ai/api/v1",
            key_variables=("OPENROUTER_API_KEY",), is_cloud=True, dialect=_OPENROUTER),
    Runtime(EMBEDDED, "A small model on this machine", server=None, template_thinking=True),
)
# fmt: on

_ALIASES = {"ollama": "ollama-native"}


def runtime_id(name: str) -> str:
    """Return the id of a runtime that is named by an alias, or in any letter case."""
    return _ALIASES.get(name.lower(), name.lower())


class _Runtimes(Mapping[str, Runtime]):
    """The runtimes by id. It also finds one by an alias or in any letter case."""

    def __init__(self) -> None:
        self.by_id = {row.id: row for row in _ROWS}

    def __getitem__(self, name: str) -> Runtime:
        return self.by_id[runtime_id(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_id)

    def __len__(self) -> int:
        return len(self.by_id)


RUNTIMES = _Runtimes()
IMPLICIT_TARGETS = tuple(name for name in (*RUNTIMES, *_ALIASES) if not name.endswith("-compat"))
"""The runtimes that can be named as a target without being configured."""
