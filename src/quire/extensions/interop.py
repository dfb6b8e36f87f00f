"""Detection of other coding agents, and the user's decisions about delegating to them.

Only the PATH is searched. Nothing under another agent's folder is written, and none of its sessions
is read.
"""

import asyncio
import hashlib
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record, now, to_json
from quire.core.text import one_line
from quire.settings.editing import edit_settings
from quire.settings.paths import Paths
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path

FORMAT_VERSION = 1

Decision = Literal["accepted", "declined"]

_VERSION_SECONDS = 2
_KNOWN_AGENTS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "claude-code": ("claude", ".claude", ("npx", "-y", "@zed-industries/claude-code-acp")),
    "codex": ("codex", ".codex", ("npx", "-y", "@agentclientprotocol/codex-acp")),
    "opencode": ("opencode", ".config/opencode", ("opencode", "acp", "--cwd", ".")),
    "gemini": ("gemini", ".gemini", ()),
    "copilot": ("copilot", ".copilot", ()),
    "cursor": ("cursor-agent", ".cursor", ()),
    "antigravity": ("agy", ".antigravity", ()),
    "agents": ("", ".agents", ()),
}
"""Each agent's program, its folder in the user's home, and its command as an ACP server."""


class InstalledAgent(Record, frozen=True):
    """Another agent on this machine. A `decision` holds only for the same `fingerprint`."""

    kind: str
    binary: str | None
    version: str
    launch: tuple[str, ...]
    fingerprint: str
    decision: Decision | None

    @property
    def is_undecided(self) -> bool:
        return bool(self.binary and self.launch and not self.decision)

    @property
    def question(self) -> str:
        return f"Let Quire delegate to {self.kind}, by running `{' '.join(self.launch)}`?"

    @property
    def state(self) -> str:
        return self.decision or ("can be a delegate" if self.is_undecided else "found")


class _Consent(Record, frozen=True):
    kind: str
    decision: Decision
    decided_at: str


class _DecisionsFile(Record, frozen=True):
    version: int
    consents: dict[str, _Consent]


async def detect_agents(paths: Paths, root: Path, runner: Runner) -> list[InstalledAgent]:
    """Find the known agents that are installed, with their versions."""
    consents = _read_consents(paths)

    async def probe(kind: str) -> InstalledAgent | None:
        program, folder, launch = _KNOWN_AGENTS[kind]
        binary = shutil.which(program, path=trusted_search_path(root))
        output = OutputCapture()
        if not (binary or (Path.home() / folder).is_dir()):
            return None
        if binary:
            launch_version = Launch((binary, "--version"), Path("/"), _VERSION_SECONDS)
            with suppress(OSError):
                await runner.run(launch_version, output, ignore)
        version = one_line(output.text, 80)
        parts = "\0".join((kind, binary or "", version, " ".join(launch)))
        fingerprint = f"sha256:{hashlib.sha256(parts.encode(errors='replace')).hexdigest()}"
        decision = consents[fingerprint].decision if fingerprint in consents else None
        return InstalledAgent(kind, binary, version, launch, fingerprint, decision)

    return list(filter(None, await asyncio.gather(*map(probe, _KNOWN_AGENTS))))


def record_decision(paths: Paths, agent: InstalledAgent, *, accepted: bool) -> None:
    """Store the user's decision. A yes adds a delegate to the settings, unless its id is there."""
    if accepted:
        with edit_settings(paths.settings) as draft:
            listed = draft.get("delegation.agents") or []
            if all(each.get("id") != agent.kind for each in listed):
                new = {"id": agent.kind, "command": agent.launch[0], "args": [*agent.launch[1:]]}
                draft.set("delegation.agents", [*listed, new | {"toolGovernance": "quire-policy"}])
    consent = _Consent(agent.kind, "accepted" if accepted else "declined", now())
    with file_lock(paths.interop):
        consents = _read_consents(paths) | {agent.fingerprint: consent}
        save_atomically(paths.interop, to_json(_DecisionsFile(FORMAT_VERSION, consents)))


def _read_consents(paths: Paths) -> dict[str, _Consent]:
    if not paths.interop.exists():
        return {}
    remedy = "Delete it, to be asked again"
    return read_stored(paths.interop, _DecisionsFile, newest=FORMAT_VERSION, remedy=remedy).consents
