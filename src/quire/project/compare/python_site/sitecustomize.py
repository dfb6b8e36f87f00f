"""Python's start-up file in a comparison, which leads imports from the user's tree into the copy.

An editable install would otherwise give both sides the same code. It runs under the user's own
Python, of any version from 3.4, and Quire does not import it.
"""

# ruff: noqa: ANN001, ANN201, PTH100, PTH110, PTH120
# mypy: ignore-errors

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location

ROOT = os.environ.get("QUIRE_COMPARE_ROOT", "")
COPY = os.environ.get("QUIRE_COMPARE_COPY", "")


def in_copy(path):
    """Return the place in the copy of a path in the user's tree, unless it is installed there."""
    if not os.path.isabs(path) or (path + "/").startswith(COPY + "/"):  # noqa: PTH117
        return path
    real = os.path.realpath(path)
    if not (real + "/").startswith(ROOT + "/"):
        return path
    moved = COPY + real[len(ROOT) :]
    return path if os.path.realpath(moved) == real else moved


class CopyFinder:
    """A finder that asks the others, and moves what they find in the user's tree."""

    is_asking = False

    def find_spec(self, name, path=None, target=None):
        if self.is_asking:
            return None
        self.is_asking = True
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self.is_asking = False
        if not (spec and spec.has_location) or in_copy(spec.origin) == spec.origin:
            return spec
        moved = in_copy(spec.origin)
        if not os.path.exists(moved):
            raise ImportError("This side of the comparison has no " + moved, name=name)
        return spec_from_file_location(name, moved)


def run_other_sitecustomize():
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != here])
    if spec and spec.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


if ROOT and COPY:
    sys.path[:] = map(in_copy, sys.path)
    sys.meta_path.insert(0, CopyFinder())
    run_other_sitecustomize()
