"""Verification of a commit against the receipt that its trailer names."""

import re
from collections import Counter
from contextlib import suppress

from quire.core.text import format_list
from quire.receipts.commits.repository import NOTES_REF, Commit, Repository
from quire.receipts.commits.trailers import EVIDENCE, claims_in, split_evidence
from quire.receipts.envelope import BadReceiptError, SignedStatement, open_envelope
from quire.receipts.receipt import CommitReceipt
from quire.receipts.verifying import ReceiptVerdict, VerifiedAspect, verify_signature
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
        signed = await _find_receipt(paths, repository, commit, digests[0])
        receipt = signed.read(CommitReceipt)
    except BadReceiptError as error:
        return ReceiptVerdict(
            [VerifiedAspect("receipt", False, f"The receipt of {commit.id[:12]} {error}.")]
        )
    tree = _verify_tree(receipt.tree, commit.tree)
    stray = Counter(claims_in(commit.message)) - Counter(claims_in("\n".join(commit.trailers)))
    trailers = _verify_trailers(receipt.trailers, [*others, *stray])
    points = [*verify_signature(paths, signed, "The receipt"), tree, trailers]
    return ReceiptVerdict(points, receipt, signed)


def _verify_tree(sealed: str, found: str) -> VerifiedAspect:
    text = f"The commit has the tree that was sealed, {found[:12]}."
    if sealed != found:
        text = f"The tree has been changed: it is {found[:12]}, and {sealed[:12]} was sealed."
    return VerifiedAspect("tree", sealed == found, text)


def _verify_trailers(sealed: list[str], found: list[str]) -> VerifiedAspect:
    changes = [f"`{each}` was added" for each in Counter(found) - Counter(sealed)]
    changes += [f"`{each}` was removed" for each in Counter(sealed) - Counter(found)]
    text = "The trailers are those that were sealed."
    if changes:
        text = f"The trailers have been changed: {format_list(changes, 6)}."
    return VerifiedAspect("trailers", not changes, text)


async def _find_receipt(
    paths: Paths, repository: Repository, commit: Commit, digest: str
) -> SignedStatement:
    """Return the receipt with a digest. A rewritten commit has no note, so all are searched."""
    if own := await repository.output("notes", f"--ref={NOTES_REF}", "show", commit.id, fine=1):
        if (signed := open_envelope(own)).digest != digest:
            raise BadReceiptError("is not the one that the trailer names, so one was changed")
        return signed
    for envelope in await _candidate_envelopes(paths, repository, digest):
        with suppress(BadReceiptError):
            if (signed := open_envelope(envelope)).digest == digest:
                return signed
    raise BadReceiptError(
        f"is not here. Get the notes with `git fetch origin +{NOTES_REF}:{NOTES_REF}-origin`. "
        "If they lack it, they were not pushed, or the trailer was changed"
    )


async def _candidate_envelopes(paths: Paths, repository: Repository, digest: str) -> list[bytes]:
    with suppress(OSError):
        return [(paths.commit_receipts / f"{digest}.json").read_bytes()]
    refs = (await repository.line("for-each-ref", "--format=%(refname)", f"{NOTES_REF}*")).split()
    every = ("grep", "-h", "--no-line-number", "--no-column", "-F", '"payloadType"', *refs, "--")
    return (await repository.output(*every, fine=1)).splitlines() if refs else []
