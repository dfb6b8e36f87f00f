"""Keys of Clio Coder's settings that are accepted, so that its files load, and do nothing."""

from typing import Any

from quire.core.schema import Schema


def _schema_with_keys(*names: str, **nested: Schema) -> Schema:
    return {"properties": {name: {} for name in names} | nested}


SECTIONS: dict[str, Schema] = {
    "modelSelector": _schema_with_keys("favorites", "recentLimit"),
    "routing": _schema_with_keys(
        "activeRoles", "activePostures", agentAutomation=_schema_with_keys("activeAgentRoles")
    ),
    "runtimePlugins": {},
    "scope": {},
    "terminal": _schema_with_keys(
        "showTerminalProgress",
        "outputVerbosity",
        "tuiMode",
        "fullscreenScrollbar",
        "smoothStreaming",
    ),
    "theme": {},
}
"""Whole sections. Their key names are checked, so that a typing slip is still caught."""

_CAPABILITIES = "chat toolCallFormat thinkingFormat structuredOutputs audio embeddings rerank fim"
KEYS = frozenset(
    {
        "compaction.excludeLastTurns",
        "compaction.model",
        "compaction.systemPrompt",
        "delegation.agents.labels",
        "guardrails.internalDispatchTimeoutMs",
        "targets.auth.oauthProfile",
        "targets.gateway",
        "targets.lmstudio",
        *(f"targets.capabilities.{name}" for name in _CAPABILITIES.split()),
    }
)
"""Single keys within sections that are otherwise in use."""


def is_inert(key: str) -> bool:
    """Tell whether a dotted key has no effect."""
    return any(f"{key}.".startswith(f"{inert}.") for inert in (*KEYS, *SECTIONS))


def without_inert_sections(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in SECTIONS}
