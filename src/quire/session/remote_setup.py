"""What a worker in a node's copy is sent of the user's rules, trust, handbook, skills and hooks."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.model import ModelInfo
from quire.core.records import to_json
from quire.core.text import MB, format_list, format_size
from quire.dispatch.outer_rules import outer_rules
from quire.dispatch.protocol import REPORT_FOLDERS, RemoteSetup, SentFile, Spec
from quire.extensions.hooks import Hook, load_hooks
from quire.extensions.resources import ResourceFolders
from quire.extensions.skills import INSTALL_RECORD, SHIPPED, find_skills
from quire.handbook.files import NAMES, load_handbooks
from quire.models.keys import known_keys
from quire.safety.paths import BUILT_IN, PathPolicy, has_secret_name, may_be_secret, path_rules
from quire.settings import safety_file
from quire.settings.paths import PROJECT_FOLDER, TRUST_EXEMPT, Paths
from quire.settings.safety_file import load_safety_files
from quire.settings.trust import is_trusted, load_consent
from quire.workspace.secrets.redactor import Redactor

MAX_BYTES = 8 * MB

_NOT_FOR_WORKERS = ("settings*.yaml", "mcp.json", "credentials.yaml", "signing.json")
"""Files that a worker never reads, and that may hold keys."""
_SCRIPTS = "skills/.hooks"
"""Where hooks' scripts go: in a part of the config folder that the sandbox shows."""


def remote_setup(
    paths: Paths, spec: Spec, model: ModelInfo, warn: Callable[[str], object]
) -> RemoteSetup:
    """Gather what a local worker would read. Raise `UsageError` if a safety file is faulty."""
    root, project = Path(spec.root), Path(spec.project)
    safety = load_safety_files(paths, project)
    for file in (file for file in safety if file.fault):
        raise UsageError(f"{file.fault} No worker goes to a node until then.")
    folders = ResourceFolders(paths, project, spec.settings, warn)
    in_config = {"profile.yaml": paths.config / "profile.yaml"}
    in_project = dict(_files_in(project / PROJECT_FOLDER, PROJECT_FOLDER, TRUST_EXEMPT))
    for name in REPORT_FOLDERS:
        in_project |= _files_in(root / name, name.rstrip("/"), ())
    if "context" in spec.recipe.tools:
        in_config |= _skill_files(folders)
    hooks = [_with_scripts_sent(hook, paths, project, in_config) for hook in load_hooks(folders)]
    pages = load_handbooks(paths.config, root) if spec.recipe.reads_handbook else []
    in_project |= {page.path.name: page.path for page in pages if page.path.parent == root}
    handbook = "\n\n".join(page.text for page in pages if page.path.parent != root)
    rules = path_rules(project, Path.home().resolve(), paths, safety)
    policy = PathPolicy(rule for rule in rules if rule.origin != BUILT_IN)
    sendable = _choose([*in_config.values(), *in_project.values()], policy, warn)
    made = {
        safety_file.NAME: to_json(outer_rules(paths, project, safety)),
        "hooks.yaml": to_json(hooks),
        NAMES[0]: handbook.encode(errors="replace"),
    }
    redact = Redactor(known_keys(spec.settings.targets, paths))
    config_files = (*_read(in_config, sendable), *(SentFile(*each) for each in made.items()))
    return RemoteSetup(
        root=spec.root,
        config=str(paths.config),
        blobs=str(paths.blobs),
        model=model,
        config_files=tuple(_without_secrets(each, redact) for each in config_files),
        project_files=tuple(_read(in_project, sendable)),
        trusted=load_consent(paths, project).trusted if is_trusted(paths, project) else {},
        grants=load_consent(paths, root).grants,
    )


def _without_secrets(file: SentFile, redact: Redactor) -> SentFile:
    """Redact a file of instructions. A script must stay as it is, to run."""
    if not file.path.lower().endswith(".md"):
        return file
    text = redact(file.data.decode(errors="surrogateescape"))
    return replace(file, data=text.encode(errors="surrogateescape"))


def _skill_files(folders: ResourceFolders) -> Iterator[tuple[str, Path]]:
    """Yield the files of the usable skills that neither Quire nor `.quire` brings to the node."""
    brought = SHIPPED, folders.root / PROJECT_FOLDER
    for number, skill in enumerate(find_skills(folders).values()):
        if not (skill.untrusted_reason or any(map(skill.path.is_relative_to, brought))):
            folder = skill.path.parent
            name = skill.name if (folder / INSTALL_RECORD).exists() else folder.resolve().name
            yield from _files_in(folder, f"skills/{number}/{name.replace('/', '-')}", {".git"})


def _with_scripts_sent(hook: Hook, paths: Paths, project: Path, sent: dict[str, Path]) -> Hook:
    """Add the user's own scripts that a hook names to `sent`, and have it name those copies."""
    argv = hook.command
    for at, path in enumerate(map(Path, argv)):
        is_users = any(map(path.is_relative_to, (Path.home(), paths.config)))
        if is_users and not path.is_relative_to(project) and _is_text(path):
            sent[name := f"{_SCRIPTS}/{len(sent)}/{path.name}"] = path
            argv[at] = str(paths.config / name)
    return replace(hook, argv=tuple(argv))


def _is_text(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size < MB and b"\0" not in path.read_bytes()
    return False


def _files_in(folder: Path, prefix: str, left_out: Collection[str]) -> Iterator[tuple[str, Path]]:
    for inner, folders, names in os.walk(folder):
        if Path(inner) == folder:
            folders[:] = set(folders).difference(left_out)
            names[:] = set(names).difference(left_out)
        for path in (Path(inner, name) for name in names):
            yield f"{prefix}/{path.relative_to(folder)}", path


def _choose(files: Sequence[Path], policy: PathPolicy, warn: Callable[[str], object]) -> set[Path]:
    """Return the files that are no secret, from the smallest up to as many as there is room for."""

    def is_secret(path: Path) -> bool:
        is_private = any(fnmatchcase(path.name, each) for each in _NOT_FOR_WORKERS)
        is_hidden = policy.is_hidden(path) and path.name != safety_file.NAME
        if is_private or is_hidden or has_secret_name(path):
            return True
        real = path.resolve()  # a link may lead to anything of the user's
        return real != path and (may_be_secret(real) or is_secret(real))

    plain = (path for path in set(files) if path.is_file() and not is_secret(path))
    room = MAX_BYTES
    chosen, too_large = set(), []
    for size, path in sorted((path.stat().st_size, path) for path in plain):
        if (room := room - size) >= 0:
            chosen.add(path)
        else:
            too_large.append(str(path))
    if too_large:
        warn(
            f"A worker on a node gets at most {format_size(MAX_BYTES)} of skills and other "
            f"configuration, so it lacks {format_list(too_large, 3)}."
        )
    return chosen


def _read(files: dict[str, Path], sendable: set[Path]) -> Iterator[SentFile]:
    for name, path in files.items():
        if path in sendable:
            yield SentFile(name, path.read_bytes(), os.access(path, os.X_OK))
