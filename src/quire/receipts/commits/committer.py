"""Commits whose trailers follow from evidence, each with a signed receipt."""

import asyncio
import os
from pathlib import Path

from msgspec.structs import replace

from quire.core.checks import untested_reason
from quire.core.errors import QuireError, UsageError
from quire.core.records import Record, now
from quire.core.text import format_list, one_line
from quire.core.version import VERSION
from quire.receipts.archive import RunArchive
from quire.receipts.commits import trailers
from quire.receipts.commits.evidence import collect_evidence
from quire.receipts.commits.repository import NOTES_REF, Commit, Repository
from quire.receipts.envelope import sign
from quire.receipts.keys import signing_key
from quire.receipts.receipt import CommitReceipt
from quire.safety.paths import has_secret_name
from quire.settings.paths import Paths
from quire.settings.schema import Attribution
from quire.storage.saving import save_atomically
from quire.workspace.undo.build_output import BuildOutput

_COMMIT = ("commit", "--quiet", "--cleanup=whitespace", "--file=-")
_AMEND = (*_COMMIT, "--amend", "--only", "--allow-empty")


class CommitResult(Record, frozen=True):
    """A commit that was made. With attribution off it has no receipt.

    Of the new files, some were `added`, and the build output was `left_out`.
    """

    commit: Commit
    receipt: CommitReceipt | None = None
    warnings: list[str] = []
    added: list[str] = []
    left_out: list[str] = []

    @property
    def report(self) -> str:
        subject = one_line(self.commit.message.partition("\n")[0], 80)
        lines = [f"Committed {self.commit.id[:12]}: {subject}"]
        lines += (f"  {trailer}" for trailer in self.commit.trailers)
        if self.added:
            lines.append(
                f"New files: {format_list([one_line(path, 200) for path in self.added], 20)}"
            )
        lines += filter(None, [_left_out_line(self.left_out)])
        if self.receipt is None:
            lines.append("Nothing was added or sealed, as attribution.gitCommits is off.")
        elif reason := untested_reason(self.receipt.checks):
            lines.append(f"No Tested-by: {reason}.")
        if (
            tests := [one_line(path, 200) for path in self.receipt.changed_tests]
            if self.receipt
            else []
        ):
            lines.append(f"This commit changes tests or tolerances: {format_list(tests, 10)}.")
        return "\n".join(lines)


def _left_out_line(tops: list[str]) -> str:
    names = format_list([one_line(top, 200) for top in tops], 20)
    return f"Left out as build output: {names}. `git add` stages any that you want." * bool(tops)


class _SealedMessage(Record, frozen=True):
    """A commit message with its trailers, and the signed receipt that it names."""

    message: str
    receipt: CommitReceipt
    envelope: bytes
    digest: str

    def matches(self, made: Commit) -> bool:
        expected = self.receipt.tree, ([self.digest], self.receipt.trailers)
        return (made.tree, trailers.split_evidence(made.trailers)) == expected


class Committer:
    """Maker of commits that carry Quire's trailers and a signed receipt."""

    def __init__(self, paths: Paths, repository: Repository, attribution: Attribution) -> None:
        self._paths = paths
        self._repository = repository
        self._attribution = attribution

    async def staged_paths(self) -> set[str]:
        return await self._repository.names("diff", "--cached", "--name-only", "-z", "--no-renames")

    async def unstaged_paths(self) -> set[str]:
        """Return the paths that differ from the index, with new files but no build output."""
        new, _ = await self._new_files()
        return {*new, *await self._repository.names("ls-files", "--modified", "-z")}

    async def is_merging(self) -> bool:
        return bool(
            await self._repository.line("rev-parse", "-q", "--verify", "MERGE_HEAD", fine=1)
        )

    async def commit(
        self, message: str, *, everything: bool = False, note: bool = True
    ) -> CommitResult:
        """Commit what is staged or, with `everything`, all changes. The user is the author."""
        if not trailers.remove_claims(message, ()).strip() or "\0" in message:
            raise UsageError("The commit message is empty, or is not text. Say what has changed.")
        added, left_out = await self._new_files() if everything else ([], [])
        if everything:
            await self._stage_all(added)
        if not (await self.staged_paths() or await self.is_merging()):
            remedy = "" if everything else "Stage it with `git add`, or give --all."
            advice = remedy or _left_out_line(left_out)
            raise UsageError(f"There is nothing to commit. {advice}".strip())
        return replace(await self._commit_staged(message, note), added=added, left_out=left_out)

    async def _new_files(self) -> tuple[list[str], list[str]]:
        """Return the untracked sources, and the folders and files that are build output."""
        new = await self._repository.names("ls-files", "--others", "--exclude-standard", "-z")
        built = await asyncio.to_thread(BuildOutput(self._repository.top).tops, new)
        return sorted(new - built.keys()), sorted(set(built.values()))

    async def _stage_all(self, new: list[str]) -> None:
        """Stage the tracked files' changes and these new files, unless one looks like a secret."""
        if secrets := [path for path in new if has_secret_name(Path(path))]:
            raise UsageError(
                f"Nothing was staged, as {format_list(secrets, 5)} may hold a secret. Put that in "
                ".gitignore or, to commit it, stage it with `git add`."
            )
        await self._repository.run_as_user("add", "--update")
        names = "".join(f"{path.removesuffix('/')}\0" for path in new)
        adding = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        await self._repository.run_as_user(*adding, stdin=names)

    async def _commit_staged(self, message: str, note: bool) -> CommitResult:
        repository = self._repository
        if not self._attribution.git_commits:
            await repository.run_as_user("commit", "--quiet", "--file=-", stdin=message)
            return CommitResult(await repository.commit("HEAD"))
        runs = RunArchive(self._paths)
        runs.faults += (
            f"Run {run.run_id} is still at work here, so the trailers say nothing of its changes."
            for run, _ in runs.unsealed_runs()
            if Path(run.project).is_relative_to(repository.top)
        )
        parent = await repository.line("rev-parse", "-q", "--verify", "HEAD", fine=1)
        sealed = await self._seal(runs, message, parent, await repository.line("write-tree"))
        await repository.run_as_user(*_COMMIT, stdin=sealed.message)
        since = (f"^{parent}",) if parent else ()
        newest = await repository.line("rev-list", "--first-parent", "HEAD", *since, "--")
        *by_hooks, own = newest.split() or ["HEAD"]
        made = await repository.commit(own)
        if not sealed.matches(made):  # a hook has changed the files or the trailers
            if by_hooks:
                raise _amend_error(made, "It is no longer the newest commit.")
            made, sealed = await self._amend(runs, made, parent)
        return await self._store_receipt(runs, made, sealed, note)

    async def adopt(self) -> CommitResult:
        """Give the commit that a command has just made its trailers, signature and receipt."""
        repository = self._repository
        runs = RunArchive(self._paths)
        made = await repository.commit("HEAD")
        if await repository.line("branch", "--remotes", "--contains", "HEAD"):
            raise QuireError(f"Commit {made.id[:12]} is already pushed, so it is left as it is.")
        if not self._attribution.git_commits:
            await repository.output(*_AMEND, stdin=os.fsencode(made.message))
            return CommitResult(await repository.commit("HEAD"))
        parent = await repository.line("rev-parse", "-q", "--verify", "HEAD^", fine=1)
        return await self._store_receipt(runs, *await self._amend(runs, made, parent), note=True)

    async def _amend(
        self, runs: RunArchive, made: Commit, parent: str
    ) -> tuple[Commit, _SealedMessage]:
        sealed = await self._seal(runs, made.message, parent, made.tree)
        try:
            await self._repository.output(*_AMEND, stdin=os.fsencode(sealed.message))
        except QuireError as error:
            raise _amend_error(made, str(error)) from None
        if not sealed.matches(made := await self._repository.commit("HEAD")):
            raise _amend_error(made, "It has changed again.")
        return made, sealed

    async def _store_receipt(
        self, runs: RunArchive, made: Commit, sealed: _SealedMessage, note: bool
    ) -> CommitResult:
        folder = self._paths.commit_receipts
        warnings = list(dict.fromkeys(runs.faults))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        save_atomically(folder / f"{sealed.digest}.json", sealed.envelope)
        try:
            if note:
                adding = ("notes", f"--ref={NOTES_REF}", "add", "--force", "--file=-", made.id)
                await self._repository.output(*adding, stdin=sealed.envelope)
        except QuireError as error:
            warnings.append(f"The receipt is only on this machine, as no note was made: {error}")
        return CommitResult(made, sealed.receipt, warnings)

    async def _seal(self, runs: RunArchive, message: str, parent: str, tree: str) -> _SealedMessage:
        repository = self._repository
        base = parent or await repository.line("hash-object", "-t", "tree", os.devnull)
        evidence = await collect_evidence(runs, repository, base, tree)
        roles = trailers.roles_for(
            self._attribution,
            assisted=evidence.is_assisted,
            authored=evidence.is_authored,
            tested=evidence.is_tested,
            reviewed=bool(evidence.review and evidence.review.passed),
        )
        # A role that has evidence stays as the user spelled it, if it is among the trailers.
        present = trailers.claims_in("\n".join(await repository.trailers(message)))
        is_in_place = present == trailers.claims_in(message)
        message = trailers.remove_claims(message, roles if is_in_place else ())
        message = await repository.with_trailers(message, trailers.role_trailers(roles))
        final = await repository.trailers(message)
        receipt = CommitReceipt(
            VERSION,
            now(),
            tree,
            final,
            evidence.runs,
            evidence.checks,
            evidence.review,
            evidence.changed_tests,
        )
        envelope, signed = sign(receipt, signing_key(self._paths))
        message = await repository.with_trailers(
            message, [trailers.evidence_trailer(signed.digest)]
        )
        return _SealedMessage(message, receipt, envelope, signed.digest)


def _amend_error(made: Commit, why: str) -> QuireError:
    return QuireError(
        f"Commit {made.id[:12]} will not verify, and its trailers may be untrue. Take them out by "
        f"hand, as Quire could not amend it. {why}"
    )
