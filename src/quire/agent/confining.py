"""The sandbox, for a command that belongs to no session."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from quire.agent.masking import MaskBuilder
from quire.agent.safety_rules import SafetyRules
from quire.core.process import Runner, ignore
from quire.settings.paths import Paths
from quire.settings.schema import SandboxSettings
from quire.workspace.sandbox.box import Sandbox


async def chosen_sandbox(root: Path, settings: SandboxSettings, runner: Runner) -> Sandbox:
    cache = Paths.from_environment().build_cache
    made = Sandbox(root, settings, runner, spare_cache=cache, keys=(), emit=ignore)
    await made.choose()
    return made


async def confined(
    sandbox: Sandbox,
    project: Path,
    guarded: Iterable[Path] = (),
    write_roots: Sequence[Path] | None = None,
) -> Runner:
    """The safety files are those of the `project`, of which the sandbox's root may be a copy."""
    rules = SafetyRules(sandbox.root, Paths.from_environment(), sandbox.settings, ignore, project)
    masks = await MaskBuilder(sandbox.root, rules.paths, sandbox.runner).masks(guarded)
    return await sandbox.inside(masks, write_roots)
