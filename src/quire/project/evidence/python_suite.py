"""Whether the paths that pytest or unittest was given hold all of a project's tests."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from quire.project.checks import PLAIN_TEST, is_found_by_unittest, read_start
from quire.project.evidence.runners import RunnerCall

_TEST_FILE = re.compile(r"(.*/)?(test_[^/]*|[^/]*_test)\.py")
_TEST_PATHS = re.compile(r"(?m)^testpaths\s*=\s*(\[[^]]*]|.*(?:\n[ \t]+\S.*)*)")


def missed_test_files(
    call: RunnerCall, start: Path, folder: Path, sources: Collection[Path]
) -> list[Path]:
    """List the test files of the suite in `folder` that a call in `start` does not run in whole."""
    given = [(start / word).resolve() for word in call.rest]
    if call.system == "pytest":
        places = given or [start]
        if folder in places:
            return []
        return [f for f in _test_files(folder, sources) if not any(map(f.is_relative_to, places))]
    modules = [*given, *(start / f"{word.replace('.', '/')}.py" for word in call.rest)]
    return [
        file
        for file in _test_files(folder, sources)
        if not (file in modules if call.rest else is_found_by_unittest(file, start))
        or re.search(PLAIN_TEST, read_start(file))
    ]


def _test_files(folder: Path, sources: Collection[Path]) -> Iterator[Path]:
    names = ("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
    setting = _TEST_PATHS.search("\n".join(read_start(folder / name) for name in names))
    tops = [folder / word for word in re.findall(r"[^][\s\"',]+", setting[1])] if setting else []
    if not (tops and all(map(Path.exists, tops))):
        tops = [folder]
    return (f for f in sources if _TEST_FILE.fullmatch(str(f)) and any(map(f.is_relative_to, tops)))
