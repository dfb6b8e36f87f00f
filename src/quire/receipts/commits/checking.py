"""Verifying a commit against the receipt that its trailer names."""

import re
from collections import Counter
from contextlib import suppress

from quire.core.text import listed
from quire.receipts.commits.receipt import CommitReceipt
from quire.receipts.commits.repository import NOTES, Commit, Repository
from quire.receipts.commits.trailers import EVIDENCE, claims_in, split_evidence
from quire.receipts.envelope import BadReceiptError, Signed, unwrap
from quire.receipts.verifying import ReceiptVerdict, VerifiedAspect, signature_points
from quire.settings.paths import Paths


async def verify_commit(paths: Paths, repository: Repository, revision: str) -> ReceiptVerdict:
    commit = await repository.commit(revision)
    digests, others = split_evidence(commit.trailers)
    if len(digests) != 1 or not re.fullmatch("[0-9a-f]{64}", digests[0]):
        text = f"Commit {commit.id[:12]} does not have one sound {EVIDENCE} trailer."
        return ReceiptVerdict(
            [VerifiedAspect("trailers", False, f"{text} `quire commit` adds it.")]
        )
    try:
        signed = await _named(paths, repository, commit, digests[0])
        receipt = signed.read(CommitReceipt)
    except BadReceiptError as error:
        return ReceiptVerdict(
            [VerifiedAspect("receipt", False, f"The receipt of {commit.id[:12]} {error}.")]
        )
    tree = VerifiedAspect(
        "tree", True, f"The commit has the tree that was sealed, {commit.tree[:12]}."
    )
    if receipt.tree != commit.tree:
        differs = f"it is {commit.tree[:12]}, and {receipt.tree[:12]} was sealed"
        tree = VerifiedAspect("tree", False, f"The tree has been changed: {differs}.")
    stray = Counter(claims_in(commit.message)) - Counter(claims_in("\n".join(commit.trailers)))
    trailers = _trailer_point(receipt.trailers, [*others, *stray])
    points = [*signature_points(paths, signed, "The receipt"), tree, trailers]
    return ReceiptVerdict(points, receipt, signed)


def _trailer_point(sealed: list[str], found: list[str]) -> VerifiedAspect:
    changes = [f"`{each}` was added" for each in Counter(found) - Counter(sealed)]
    changes += [f"`{each}` was removed" for each in Counter(sealed) - Counter(found)]
    if changes:
        return VerifiedAspect(
            "trailers", False, f"The trailers have been changed: {listed(changes, 6)}."
        )
    return VerifiedAspect("trailers", True, "The trailers are those that were sealed.")


async def _named(paths: Paths, repository: Repository, commit: Commit, digest: str) -> Signed:
    """A commit that was rewritten has no note of its own, so every note is looked at."""
    if own := await repository.output("notes", f"--ref={NOTES}", "show", commit.id, fine=1):
        if (signed := unwrap(own)).digest != digest:
            raise BadReceiptError("is not the one that the trailer names, so one was changed")
        return signed
    for envelope in await _elsewhere(paths, repository, digest):
        with suppress(BadReceiptError):
            if (signed := unwrap(envelope)).digest == digest:
                return signed
    raise BadReceiptError(
        f"is not here. Get the notes with `git fetch origin +{NOTES}:{NOTES}-origin`. "
        "If they lack it, they were not pushed, or the trailer was changed"
    )


async def _elsewhere(paths: Paths, repository: Repository, digest: str) -> list[bytes]:
    with suppress(OSError):
        return [(paths.commit_receipts / f"{digest}.json").read_bytes()]
    refs = (await repository.line("for-each-ref", "--format=%(refname)", f"{NOTES}*")).split()
    every = ("grep", "-h", "--no-line-number", "--no-column", "-F", '"payloadType"', *refs, "--")
    return (await repository.output(*every, fine=1)).splitlines() if refs else []
