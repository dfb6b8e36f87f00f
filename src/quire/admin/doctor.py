"""The checks of `quire doctor`, on an installation and a project. Each is tried, not assumed."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Literal

from quire.admin.disk_usage import measure_undo
from quire.admin.targets import describe_targets
from quire.core.errors import QuireError, UsageError
from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record
from quire.core.text import format_list, format_size
from quire.dispatch.node_check import OLDEST_GIT, is_old_git, preflight
from quire.dispatch.nodes import find_node, last_preflight
from quire.dispatch.transports import open_transport
from quire.dispatch.workdir import install_advice
from quire.extensions.hooks import load_hooks
from quire.extensions.resources import ResourceFolders
from quire.models.route import ModelChoice, NoTargetError, choose_target
from quire.project.validation.contract import PinnedContract
from quire.receipts.envelope import key_id
from quire.receipts.index import sealed_runs
from quire.receipts.keys import signing_key, trusted_signers
from quire.settings.layers import Configuration, load_configuration
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.report import effective_values
from quire.settings.safety_file import load_safety_files
from quire.settings.schema import Node, Settings, UndoSettings
from quire.settings.site import local_site
from quire.settings.trust import is_trusted
from quire.workspace.capture import OutputCapture
from quire.workspace.git import git_launch
from quire.workspace.processes import Processes
from quire.workspace.sandbox.confinement import Sandbox
from quire.workspace.sandbox.rules import SandboxBackend, SandboxRules
from quire.workspace.undo.store import UndoStore

_NEARLY_FULL = 0.9


class DoctorFinding(Record, frozen=True):
    """The result of one check. `install_on` names a node that lacks this build of Quire."""

    subject: str
    level: Literal["ok", "warning", "error"]
    text: str
    install_on: str | None = None


async def diagnose(
    paths: Paths, project: Path, *, all_nodes: bool = False
) -> AsyncIterator[DoctorFinding]:
    try:
        configuration = load_configuration(paths, project)
    except QuireError as error:
        yield DoctorFinding("settings", "error", str(error))
        configuration = Configuration()
    else:
        hooks = _check_hooks(paths, project, configuration.settings)
        site = [DoctorFinding("site rules", "ok", name) for name in local_site().rules]
        for finding in (
            *site,
            *_check_settings(configuration),
            *_check_policy(paths, project),
            *hooks,
        ):
            yield finding
        for finding in await _check_targets(configuration, paths):
            yield finding
    for finding in _check_key_privacy(paths):
        yield finding
    yield _check_state(paths)
    for finding in _check_receipts(paths):
        yield finding
    async with aclosing(Processes(project)) as runner:
        yield await _check_git(runner, project)
        settings = configuration.settings
        sandbox = Sandbox(
            project, settings.sandbox, runner, spare_cache=paths.build_cache, keys=(), emit=ignore
        )
        for finding in await _check_sandbox(sandbox, runner):
            yield finding
        yield await _check_undo_mechanism(sandbox, settings.undo)
        for finding in _check_undo_room(UndoStore(paths, project, runner, settings.undo)):
            yield finding
        tried = (
            _check_node(paths, project, settings, node, runner)
            if all_nodes or not _only_serves(paths, project, settings, node)
            else _check_login(node, runner)
            for node in settings.fleet.nodes
        )
        for finding in await asyncio.gather(*tried):
            yield finding


def fix_installation(paths: Paths) -> list[str]:
    """Make missing folders and make the keys private, and say what was done."""
    done = [f"Made {folder}" for folder in paths.roots if not folder.exists()]
    for folder in paths.roots:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in _open_to_others(paths):
        path.chmod(0o600)
        done.append(f"Made {path} private")
    return done


def _open_to_others(paths: Paths) -> list[Path]:
    secrets = filter(Path.exists, (paths.credentials, paths.signing_key))
    return [path for path in secrets if path.stat().st_mode & 0o077]


def _check_key_privacy(paths: Paths) -> Iterator[DoctorFinding]:
    for path in _open_to_others(paths):
        yield DoctorFinding("keys", "error", f"Others can read {path}. Run `quire doctor --fix`.")


def _check_receipts(paths: Paths) -> Iterator[DoctorFinding]:
    faults: list[str] = []
    try:
        count = len(sealed_runs(paths, faults))
        trusted_signers(paths)
        if paths.signing_key.exists():
            yield DoctorFinding(
                "receipts", "ok", f"{count:,} sealed; key {key_id(signing_key(paths))}"
            )
    except (QuireError, OSError) as error:
        yield DoctorFinding("receipts", "error", str(error))
    yield from (DoctorFinding("receipts", "warning", fault) for fault in faults)


async def _check_targets(configuration: Configuration, paths: Paths) -> list[DoctorFinding]:
    """Probe each target. A fault is an error only in the one that a run would use."""
    settings = configuration.settings
    try:
        used = choose_target(settings, ModelChoice())
    except NoTargetError:
        return [
            DoctorFinding("targets", "warning", "There are none. `quire configure` sets one up.")
        ]
    except QuireError as error:
        return [DoctorFinding("targets", "error", str(error))]
    others = [target for target in settings.targets if target != used]
    return [
        DoctorFinding("targets", "ok", f"{row.id}: {row.status}")
        if row.fault is None
        else DoctorFinding("targets", "error" if row.id == used.id else "warning", row.fault)
        for row in await describe_targets(configuration, [used, *others], paths, probe=True)
    ]


def _check_settings(configuration: Configuration) -> Iterator[DoctorFinding]:
    fleet = configuration.settings.fleet
    workers = configuration.settings.workers
    pins = fleet.checks_node, *(each.node for each in (workers.default, *workers.profiles.values()))
    for pin in filter(None, pins):
        try:
            find_node(fleet, pin)
        except QuireError as error:
            yield DoctorFinding("settings", "error", str(error))
    yield from (DoctorFinding("settings", "warning", text) for text in configuration.warnings)
    if inert := [value.key for value in effective_values(configuration) if not value.used]:
        yield DoctorFinding(
            "settings", "warning", f"These have no effect: {format_list(inert, 100)}."
        )
    elif not configuration.warnings:
        yield DoctorFinding("settings", "ok", f"autonomy {configuration.settings.autonomy}")


def _check_policy(paths: Paths, project: Path) -> Iterator[DoctorFinding]:
    if (project / PROJECT_FOLDER).is_dir():
        state = "trusted" if is_trusted(paths, project) else "not trusted, so it can only tighten"
        yield DoctorFinding("trust", "ok", f"{PROJECT_FOLDER} is {state}")
    for file in load_safety_files(paths, project):
        level: Literal["ok", "warning", "error"] = "warning" if file.untrusted else "ok"
        yield DoctorFinding(
            "policy", "error" if file.fault else level, file.warning or str(file.path)
        )
    contract = PinnedContract(project, paths)
    contract.reload()
    if contract.path:
        yield DoctorFinding(
            "validation", "error" if contract.fault else "ok", contract.fault or str(contract.path)
        )


def _check_hooks(paths: Paths, project: Path, settings: Settings) -> list[DoctorFinding]:
    faults: list[str] = []
    try:
        load_hooks(ResourceFolders(paths, project, settings, faults.append))
    except UsageError as error:
        return [DoctorFinding("hooks", "error", str(error))]
    return [DoctorFinding("hooks", "warning", fault) for fault in faults]


def _check_state(paths: Paths) -> DoctorFinding:
    nearest = next(folder for folder in (paths.state, *paths.state.parents) if folder.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        text = f"{nearest}: {error.strerror}. Make room, or set QUIRE_STATE_DIR."
        return DoctorFinding("state", "error", text)
    return DoctorFinding("state", "ok", str(paths.state))


async def _check_git(runner: Runner, project: Path) -> DoctorFinding:
    output = OutputCapture()
    with suppress(OSError):
        await runner.run(git_launch(project, "version"), output)
    if is_old_git(output.text):
        return DoctorFinding(
            "git", "error", f"Snapshots need git {OLDEST_GIT} or newer. Install it."
        )
    return DoctorFinding("git", "ok", output.text.strip())


async def _check_sandbox(sandbox: Sandbox, runner: Runner) -> list[DoctorFinding]:
    await sandbox.choose_backend()
    findings = [DoctorFinding("sandbox", "warning", failure) for failure in sandbox.failures]
    if (backend := sandbox.backend) is None:
        level: Literal["warning", "error"] = "error" if sandbox.is_required else "warning"
        findings.append(DoctorFinding("sandbox", level, "none is in use"))
    elif await _stops_a_write(backend, runner):
        network = f"network {'on' if sandbox.settings.network else 'off'}"
        findings.append(
            DoctorFinding("sandbox", "ok", f"{backend.name} stopped a test write; {network}")
        )
    else:
        findings.append(
            DoctorFinding("sandbox", "error", f"{backend.name} failed a test with a write")
        )
    return findings + [
        DoctorFinding("sandbox", "warning", f"not enforced: {gap}") for gap in sandbox.gaps
    ]


async def _check_undo_mechanism(sandbox: Sandbox, limits: UndoSettings) -> DoctorFinding:
    if not (fault := await sandbox.interception_fault()):
        return DoctorFinding("undo", "ok", "each file is saved on its first write")
    inside = "are read-only to commands" if sandbox.backend else "no sandbox protects"
    text = (
        f"snapshots are in force, because {fault}. They lack ignored files, files over "
        f"undo.maxFileBytes ({format_size(limits.max_file_bytes)}) and .git, which {inside}, and "
        "anything outside the project. A change that you make during a command is taken for the "
        "command's."
    )
    return DoctorFinding("undo", "warning", text)


def _check_undo_room(store: UndoStore) -> Iterator[DoctorFinding]:
    usage = measure_undo(store)
    budget = store.limits.max_bytes
    allowed = f"{format_size(budget)} (undo.maxBytes)"
    used = f"copies take {format_size(usage.copies)} of {allowed}"
    if usage.copies > _NEARLY_FULL * budget:
        advice = "A write that needs more is refused. `quire prune` frees room."
        yield DoctorFinding("undo", "warning", f"{used}. {advice}")
    else:
        yield DoctorFinding("undo", "ok", f"{used}; undo keeps {format_size(usage.size)} in all")
    if usage.deleted > budget:
        text = (
            f"links hold {format_size(usage.deleted)} of deleted files, which is outside the "
            f"budget and more than its {allowed}. `quire prune` frees them."
        )
        yield DoctorFinding("undo", "warning", text)
    if usage.fault:
        yield DoctorFinding("undo", "error", usage.fault)


def _only_serves(paths: Paths, project: Path, settings: Settings, node: Node) -> bool:
    """Tell whether a node serves a model, has had no other work here, and has others for that."""
    serving = {each.serve.node.strip().lower() for each in settings.targets if each.serve}
    pins = settings.fleet.checks_node, settings.workers.default.node
    serving -= {each.strip().lower() for each in pins if each}
    has_others = any(each.id.lower() not in serving for each in settings.fleet.nodes)
    return node.id.lower() in serving and has_others and not last_preflight(paths, project, node)


async def _check_login(node: Node, runner: Runner) -> DoctorFinding:
    """Check a node without a job, which would take a GPU and need a Quire there."""
    try:
        await open_transport(node, Path("/"), runner).list_jobs()
    except QuireError as error:
        return DoctorFinding("node", "warning", f"{node.id} cannot serve a model: {error}")
    text = (
        f"{node.id} serves a model, so its scheduler was asked and no job was run. "
        "To give it other work too, run `quire doctor --all-nodes`."
    )
    return DoctorFinding("node", "ok", text)


async def _check_node(
    paths: Paths, project: Path, settings: Settings, node: Node, runner: Runner
) -> DoctorFinding:
    try:
        checked = await preflight(paths, project, settings, node, runner)
    except UsageError as error:
        return DoctorFinding("node", "error", f"{node.id} gets no work: {error}")
    text = (
        f"{node.id}: {checked.text}"
        if checked.passed
        else f"{node.id} gets no work: {checked.text}"
    )
    if checked.passed and not checked.caveat:
        return DoctorFinding("node", "ok", text)
    lacks_quire = install_advice(node.id) in checked.text
    return DoctorFinding("node", "warning", text, node.id if lacks_quire else None)


async def _stops_a_write(backend: SandboxBackend, runner: Runner) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (inside := folder / "inside").mkdir()
        runner = backend.confine(runner, SandboxRules(writable=[inside]))
        await runner.run(Launch(["touch", "allowed", "../canary"], inside, 20), ignore)
        return (inside / "allowed").exists() and os.listdir(folder) == ["inside"]  # noqa: PTH208
