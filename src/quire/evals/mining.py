"""Making a suite from the commits of a repository whose tests fail before them and pass after."""

import hashlib
import io
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record, to_json
from quire.core.text import format_list, one_line
from quire.evals import suite as files
from quire.evals.answers import CheckFiles, changed_paths, project_path, read_git
from quire.evals.item import EvalEnvironment, EvalItem, ItemRun
from quire.evals.planning import preflight, solution_trials
from quire.evals.suite import Suite, SuiteTarget, SuiteTask
from quire.project.checks import discover_checks
from quire.receipts.changed_tests import DOCUMENT
from quire.storage.reading import NewerFormatError
from quire.storage.saving import save_atomically
from quire.storage.writer_lock import WriterLock
from quire.workspace.files import real_path
from quire.workspace.git import PLAIN_DIFF, common_folder, git_fields, git_folder

FORMAT_VERSION = 1
MAX_FAILURES = 20
"""After this many commits in a row that were run and dropped, the check likely does not fit."""

_LEAD = "Make the change that this commit message describes.\n\n"
_RULES = (
    "\n\nYour change will be checked with `{check}`, after the tests and the build files have "
    "been replaced by the commit's."
)
_SHALLOW = "has no parent in this shallow clone (see `git fetch --unshallow`)"
_UNREADABLE = "cannot be read"
_UNREADY = "cannot be set up"
_MAX_NEW = 30
# What tells a name from a word of a comment: it is called, is a member, or has several parts.
_NAME = re.compile(r"\b(?!\d)(?:\w+(?=\()|(?<=[.%])\w+|\w*(?:_|[a-z][A-Z])\w+)", re.ASCII)
_MAX_MESSAGE = 8_000
_NOT_SOURCE = re.compile(
    r"(?i)(docs?|\.github)/.*|(.*/)?(\.[^/]*|(change|news|history|authors|readme)[a-z]*(\.txt)?)"
)
_VERSION_FILE = re.compile(r".+/(\w*_)?version_*\.py")
_SITE_PACKAGES = (
    "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"
)


class PastCommit(Record, frozen=True):
    """A commit of the history that is mined."""

    id: str
    parents: list[str]
    message: str

    def __str__(self) -> str:
        subject = self.message.partition("\n")[0]
        return f"{self.id[:12]} {one_line(subject, 50)}"


class MiningVerdict(Record, frozen=True):
    """Why a commit was dropped. One that was kept has no `reason`."""

    reason: str = ""
    detail: str = ""


class MiningRecord(Record, frozen=True):
    """The stored progress of mining: what it was asked, and a verdict for each commit so far."""

    version: int
    repository: str
    check: str
    verdicts: dict[str, MiningVerdict]
    tests: list[str] = []
    seconds: int = 600


def discovered_check(repository: Path) -> str:
    tests = [each for each in discover_checks(repository, in_copy=True) if each.name == "test"]
    if not tests:
        raise UsageError("No test command was found. Give one with --check.")
    return " && ".join(shlex.join(command) for each in tests for command in each.commands)


class HistoryMiner:
    """The mining of one repository into the suite `out`, which is saved as each task is found.

    Commits are tried as `quire eval validate --solutions` would try them, `repeats` times.
    """

    def __init__(
        self,
        repository: Path,
        out: Path,
        environment: EvalEnvironment,
        runner: Runner,
        *,
        check: str,
        tests: Sequence[str],
        repeats: int,
        seconds: int,
    ) -> None:
        self._repository = repository
        self._out = out
        self._env = environment
        self._runner = runner
        self._repeats = repeats
        self._git = common_folder(git_folder(repository) or repository)
        name = hashlib.sha256(os.fsencode(out)).hexdigest()[:16]
        self.folder = environment.paths.evals / "mining" / name
        self.record = MiningRecord(FORMAT_VERSION, str(repository), check, {}, list(tests), seconds)
        self._checks = CheckFiles(tests, [check])
        self.tasks: set[str] = set()
        self.gave_up = False

    async def run(
        self, limit: int, show_status: Callable[[str], object], *, resume: bool
    ) -> AsyncGenerator[tuple[PastCommit, MiningVerdict], None]:
        """Judge commits, newest first, until the suite has `limit` tasks."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(WriterLock(self.folder / "lock", create=True)):
            self._load(resume=resume)
            failures = 0
            for commit in await self._history():
                self.gave_up = failures == MAX_FAILURES
                if len(self.tasks) >= limit or self.gave_up:
                    break
                if commit.id in self.record.verdicts or commit.id[:12] in self.tasks:
                    continue
                if isinstance(found := await self._candidate(commit), MiningVerdict):
                    verdict = found
                else:
                    verdict = await self._try(found, show_status)
                    failures = failures + 1 if verdict.reason else 0
                    if not verdict.reason:
                        self._add(found)
                self.record.verdicts[commit.id] = verdict
                if verdict.detail or not verdict.reason:  # the others cost nothing to judge again
                    self._save()
                yield commit, verdict
            self._save()

    def _load(self, *, resume: bool) -> None:
        if self._out.exists():
            if not resume:
                raise UsageError(f"{self._out} exists. Add to it with --resume, or remove it.")
            self.tasks = {task.id for task in files.read_suite(str(self._out)).tasks}
        path = self.folder / "record.json"
        if not (resume and path.exists()):
            return
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if fields.get("version", 0) > FORMAT_VERSION:
                raise NewerFormatError(path)
            saved = msgspec.convert(fields, MiningRecord)
        except (ValueError, TypeError) as error:
            raise QuireError(f"{path} is damaged: {error}. Remove it, and resume.") from None
        # Another check may pass where the old one failed. A task that the user took out stays out.
        is_same = replace(saved, verdicts={}) == self.record
        for commit, verdict in saved.verdicts.items():
            is_final = verdict.reason not in (_SHALLOW, _UNREADABLE, _UNREADY)
            if (is_same and is_final) if verdict.reason else self.tasks:
                self.record.verdicts[commit] = verdict

    def _save(self) -> None:
        save_atomically(self.folder / "record.json", to_json(self.record))

    async def _history(self) -> list[PastCommit]:
        if not (await self._fields("log", "-1", "-z", "--format=%H")):
            raise UsageError(f"{self._repository} has no commits. Run this in a git repository.")
        log = "log", "-z", "--encoding=UTF-8", "--format=%H %P%n%B", "HEAD", "--"
        listed = (await read_git(self._runner, self._repository, *log)).decode(errors="replace")
        parts = (each.partition("\n") for each in listed.split("\0")[:-1])
        return [PastCommit(ids.split()[0], ids.split()[1:], text.strip()) for ids, _, text in parts]

    async def _changes(self, commit: PastCommit, *options: str) -> list[str]:
        ends = commit.parents[0], commit.id
        return await changed_paths(self._runner, self._repository, *ends, *options)

    def _is_source(self, path: str) -> bool:
        return not (path in self._checks or DOCUMENT.fullmatch(path) or _NOT_SOURCE.fullmatch(path))

    async def _candidate(self, commit: PastCommit) -> SuiteTask | MiningVerdict:
        """Return the task to try for a commit, or why it has none."""
        if commit.parents[1:]:
            return MiningVerdict("is a merge")
        if not commit.parents:
            return MiningVerdict(_SHALLOW if (self._git / "shallow").exists() else "has no parent")
        try:
            paths = await self._changes(commit)
            return await self._unfit(commit, paths) or await self._task(commit, paths)
        except (QuireError, OSError) as error:  # as when a partial clone lacks its files
            return MiningVerdict(_UNREADABLE, describe_error(error))

    async def _unfit(self, commit: PastCommit, paths: list[str]) -> MiningVerdict | None:
        """Return the verdict on a commit that can be dropped without running a check."""
        needs = {
            "changes no test": any(map(self._checks.is_test, paths)),
            "changes no source": any(map(self._is_source, paths)),
            "has no message": commit.message,
        }
        for reason in (reason for reason, is_met in needs.items() if not is_met):
            return MiningVerdict(reason)
        if paths != await self._changes(commit, "--ignore-submodules=all"):
            return MiningVerdict("changes a submodule")
        return None

    async def _prompt(self, commit: PastCommit, paths: list[str]) -> str:
        """Return the prompt, with the new files and names that nobody could be sure to guess."""
        added = await self._changes(commit, "--diff-filter=A")
        sources = (path for path in added if self._is_source(path) and path.isprintable())
        new = [*sources, *await self._new_names(commit, paths)]
        prompt = _LEAD + commit.message[:_MAX_MESSAGE] + _RULES.format(check=self.record.check)
        return prompt + (f" They may use what it adds: {format_list(new, _MAX_NEW)}." * bool(new))

    async def _new_names(self, commit: PastCommit, paths: list[str]) -> list[str]:
        """List the names that a commit adds to both source and tests, and its parent lacks."""
        diff = "diff-tree", "-p", "-U0", *PLAIN_DIFF, commit.parents[0], commit.id, "--"
        sides = []
        for belongs in (self._is_source, self._checks.is_test):
            patch = await read_git(self._runner, self._repository, *diff, *filter(belongs, paths))
            lines = re.findall(r"(?m)^\+(?!\+\+ ).*", patch.decode(errors="replace"))
            sides.append(set(_NAME.findall("\n".join(lines))))
        names = sorted(sides[0] & sides[1])[: 10 * _MAX_NEW]
        search = "grep", "-zlwF", "-e"
        return [name for name in names if not await self._fields(*search, name, commit.parents[0])]

    async def _fields(self, *arguments: str) -> list[str]:
        return await git_fields(self._runner, self._repository, *arguments)

    async def _task(self, commit: PastCommit, paths: list[str]) -> SuiteTask:
        url = str(self._repository)
        parent = commit.parents[0]
        diff = shlex.join(["git", "-C", url, "diff-tree", "-p", "--binary", parent, commit.id])
        # In a folder such as the home, the suite is beside all that its checks need.
        shared = Path.home(), Path(tempfile.gettempdir()), Path("/")
        is_shared = self._out.parent in map(real_path, shared)
        copies = [*await self._checkouts(), *await self._installed_copies(paths)]
        hide = [self._out.name if is_shared else ".", *dict.fromkeys(map(str, copies))]
        setup = [shlex.join(["cp", f"{url}/{p}", f"./{p}"]) for p in await self._versions(parent)]
        return SuiteTask(
            id=commit.id[:12],
            workspace=files.TaskWorkspace("git", url=url, commit=parent, setup=setup),
            runner=files.TaskRunner("quire-run", await self._prompt(commit, paths)),
            timeout_ms=self.record.seconds * 1000,
            verify=files.TaskVerifier(commands=[self.record.check]),
            solution=[f"GIT_NO_LAZY_FETCH=1 {diff} | git apply --whitespace=nowarn"],
            answer=files.TaskAnswer(commit.id, hide, self.record.tests),
        )

    async def _versions(self, start: str) -> list[str]:
        """List the version files that installing has generated, which a fresh checkout lacks."""
        ignored = "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        found = []
        for path in filter(_VERSION_FILE.fullmatch, await self._fields(*ignored)):
            folder = f"{PurePosixPath(path).parent}/"
            tracked = await self._fields("ls-tree", "-z", "--name-only", start, "--", folder)
            if f"{folder}__init__.py" in tracked and path not in tracked:
                found.append(path)
        return found

    async def _checkouts(self) -> list[Path]:
        """List the repository, and the folders of its work trees, remotes and borrowed objects."""
        top = self._repository
        trees = os.fsdecode(await read_git(self._runner, top, "worktree", "list", "--porcelain"))
        remotes = await self._fields("config", "-z", "--get-regexp", r"^remote\..*\.url$")
        names = re.findall(r"(?m)^worktree (.*)", trees)
        counts = os.fsdecode(await read_git(self._runner, top, "count-objects", "-v"))
        others = *remotes, *re.findall(r"(?m)^alternate: (.*)/objects$", counts)
        names += (re.sub(r"^\S+\n(file://)?|/\.git/?$", "", each) for each in others)
        named = [*(top / os.path.expanduser(name) for name in names), self._git]  # noqa: PTH111
        places = (real_path(place) for place in named if os.access(place, os.F_OK))
        return [top, *(place for place in places if not place.is_relative_to(top))]

    async def _installed_copies(self, paths: list[str]) -> list[Path]:
        """List where Python has the changed packages installed, perhaps in a later version."""
        sources = filter(self._is_source, paths)
        names = {self._top_package(path) for path in sources if path.endswith(".py")}
        out = bytearray()
        if names:
            path = {"PATH": project_path(self._repository)}
            query = Launch(("env", "python3", "-I", "-c", _SITE_PACKAGES), Path("/"), 60, path)
            await self._runner.run(query, out.extend, ignore)
        sites = set(map(Path, os.fsdecode(bytes(out)).splitlines()))
        for folder in (self._repository, self._out.parent):  # whose virtualenvs are not hidden
            sites.update(folder.glob("*/lib/python*/site-packages"))
        return sorted(p for site in sites for name in names if os.access(p := site / name, os.F_OK))

    def _top_package(self, path: str) -> str:
        """Return the name under which a Python file's package, or the file itself, is installed."""
        for folder in reversed(PurePosixPath(path).parents[:-1]):
            if folder.name != "src" and (self._repository / folder / "__init__.py").exists():
                return folder.name
        return PurePosixPath(path.removeprefix("src/")).parts[0]

    async def _try(self, task: SuiteTask, show_status: Callable[[str], object]) -> MiningVerdict:
        """Run a task's check with its solution and without. A dropped task's last log is kept."""
        trials = solution_trials(Suite("mining", self._out.parent, [task]))
        await preflight(trials, self._env, self._runner)
        folder = self.folder / task.id
        for repeat in range(self._repeats):
            for trial in reversed(trials.tasks):
                side = trial.id.rpartition(".")[2]
                show_status(f"checking {side} {task.id}, {repeat + 1} of {self._repeats}")
                item = EvalItem(trial, SuiteTarget(), repeat)
                result = await ItemRun(item, self._env, folder).run()
                if result.failure_class not in (None, "verifier_failed"):
                    return MiningVerdict(_UNREADY, result.detail)
                if result.passed != (side == "after"):
                    reason = f"the check {'passes' if result.passed else 'fails'} {side} it"
                    if repeat:
                        return MiningVerdict("flaky", f"in round {repeat + 1}, {reason}")
                    return MiningVerdict(reason, result.detail or "its tests miss its change")
        shutil.rmtree(folder, ignore_errors=True)
        return MiningVerdict()

    def _add(self, task: SuiteTask) -> None:
        """Add a task to the suite's file, keeping what the user has written there."""
        yaml = YAML()
        yaml.width = 1_000_000
        empty = {"version": files.FORMAT_VERSION, "suite": {"id": self._repository.name}}
        document: Any = yaml.load(self._out) if self.tasks else empty | {"tasks": []}
        given = _without_empty(msgspec.to_builtins(task))
        if task.runner.prompt.replace("\n", "").isprintable():
            given["runner"]["prompt"] = LiteralScalarString(task.runner.prompt)
        next(value for key, value in document.items() if key.lower() == "tasks").append(given)
        yaml.dump(document, text := io.BytesIO())
        save_atomically(self._out, text.getvalue(), lambda draft: files.read_suite(str(draft)))
        self.tasks.add(task.id)


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    inner = {k: _without_empty(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {key: value for key, value in inner.items() if value}
