"""Finding the changes that alter what it means for a project's tests to pass."""

import re
from contextlib import suppress
from pathlib import Path

from quire.core.errors import QuireError
from quire.settings.paths import PROJECT_FOLDER
from quire.storage.documents import read_mapping
from quire.workspace.git import PLAIN_DIFF, GitObjects, split_fields

MAX_CHANGED_TESTS = 200

TEST_PATH = re.compile(
    r"(?i:(^|/)((unit|reg)?[-_]?test(s|ing|data|suite)?|__tests__|specs?|regression|golden|expected)/"
    r"|(^|/)(run_?)?tests?([-_.\d][^/]*)?$|[-_.](tests?|spec)\.\w+$|(^|/)validation\.ya?ml$)"
    r"|[a-z]Tests?\.\w+$|(^|/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|CTest\w*\.cmake)$"
    r"|(^|/)test[a-z]+\.(c|cc|cpp|f|f90|sh)$"
)
DOCUMENT = re.compile(r"(?i).*\.(md|rst|tex|adoc|org)")
# A line that sets a tolerance, or that defines or selects tests, in whichever file it is.
_TEST_LINE = re.compile(
    rb"(?mi)^[-+](?![-+]{2} )"
    rb"(.*\b(\w+_)?([ar]|rel|abs)?tol(erances?)?(_\w+)?\b[\"']?\s*[=:]?\s*[\d.]"
    rb"|.*\b(add_test|set_tests_properties|enable_testing|addopts|testpaths|pytest|ctest)\b"
    rb"|.*#\[(test|ignore)|.*\bassert_(eq|ne)!|\s*(test\(|\"test\":|-? *id: *test|>>> ))"
)
_TEST_RULE = re.compile(rb"(?m)^(tests?|check)\s*:.*(\n\t.*)*")
_MAX_READ = 100


async def changed_tests(objects: GitObjects, old: str, new: str, root: Path) -> list[str]:
    """List the files that differ between two trees and hold tests, references or tolerances.

    `root` is the folder of the trees.
    """
    if old == new:
        return []
    listed = await objects.output("diff-tree", "-r", "-z", "--name-only", old, new)
    paths = [path for path in split_fields(listed) if not DOCUMENT.fullmatch(path)]
    references = _references(root) if paths else set()
    found = {path for path in paths if TEST_PATH.search(path) or root / path in references}
    for path in [path for path in paths if path not in found][:_MAX_READ]:
        with suppress(QuireError):  # a snapshot has no copy of data
            if await _changes_test_lines(objects, old, new, path):
                found.add(path)
    return sorted(found)[:MAX_CHANGED_TESTS]


async def _changes_test_lines(objects: GitObjects, old: str, new: str, path: str) -> bool:
    is_makefile = path.lower().endswith("makefile")
    context = "-U100000" if is_makefile else "-U0"
    command = "--literal-pathspecs", "diff-tree", "-p", context, *PLAIN_DIFF, old, new, "--", path
    patch = await objects.output(*command)
    if is_makefile:
        lines = patch.split(b"\n")
        before, after = (
            [rule[0] for rule in _TEST_RULE.finditer(text)]
            for sign in b"+-"
            for text in [b"\n".join(line[1:] for line in lines if line[:1] != bytes([sign]))]
        )
        if before != after:
            return True
    return bool(_TEST_LINE.search(b"\n".join(line[:500] for line in patch.split(b"\n"))))


def _references(root: Path) -> set[Path]:
    """Return the files that the validation contract compares outputs with."""
    found = set()
    for contract in (
        *root.glob("validation.y*ml"),
        *root.glob(f"{PROJECT_FOLDER}/validation.y*ml"),
    ):
        with suppress(QuireError, TypeError, AttributeError):  # its own reader reports the fault
            artifacts = read_mapping(contract, newest=None).get("artifacts", ())
            found |= {root / each["reference"] for each in artifacts if each.get("reference")}
    return found
