"""Resolving paths and finding files by name, with little asked of the file system."""

import os
import random

import pytest
from support.rig import wait_for

from quire.workspace.files import RealPaths
from quire.workspace.path_finder import PathFinder
from quire.workspace.secrets.files import is_secret_file, select_secret_files


def test_real_paths_agree_with_the_standard_library(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, target in {"up": "..", "a/up": "..", "a/b/a": tmp_path / "a", "b": "a/b"}.items():
        (tmp_path / name).symlink_to(target)
    rng, real = random.Random(1), RealPaths()
    for _ in range(500):
        names = rng.choices(["a", "b", "up", "..", ".", "", "absent"], k=rng.randrange(6))
        path = "/".join([str(tmp_path), *names])
        assert real[path] == os.path.realpath(path), path
    assert real.is_real(os.path.realpath(tmp_path) + "/x" * 1_500)


def test_a_folder_is_listed_again_only_when_it_has_changed(tmp_path):
    listings = []
    finder = PathFinder([tmp_path], lambda _, names: listings.append(names) or list(names))

    def is_remembered():
        before = len(listings)
        finder.find()
        return len(listings) == before

    for count in range(1, 4):
        wait_for(is_remembered)
        (tmp_path / str(count)).touch()
        assert len(finder.find()) == count


@pytest.mark.parametrize(
    "name",
    [".npmrc", ".pypirc", ".netrc", ".cdsapirc", ".Renviron", ".dev.vars", "id_rsa"],
)
def test_a_secret_file_is_chosen_among_others(name):
    assert is_secret_file(name)
    assert select_secret_files("/p", ["src", name, "main.c"]) == [name]
