"""Resolving paths and finding files by name, with little asked of the file system."""

import os
import random
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support.rig import wait_for

from quire.workspace.files import RealPaths
from quire.workspace.folder_watch import FolderWatch
from quire.workspace.path_finder import PathFinder, WatchingFinder
from quire.workspace.secrets.files import is_secret_file, secrets_in_file, select_secret_files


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


def watched_tree(top):
    """Return a finder that watches a new tree of many folders."""
    for n in range(160):
        (top / f"many/{n}").mkdir(parents=True)
    finder = WatchingFinder(top, lambda _, names: [name for name in names if name == ".env"])
    for _ in range(2):
        finder.find()
    return finder


def test_an_unchanged_folder_of_a_large_project_is_not_looked_at(tmp_path):
    watch = FolderWatch(str(tmp_path))
    for name in ("a", "a/b", "c"):
        (tmp_path / name).mkdir()
    for folder in (tmp_path, tmp_path / "a", tmp_path / "a/b", tmp_path / "c"):
        watch.add(str(folder))
    (tmp_path / "a/.env").touch()
    assert watch.unchanged() == {str(tmp_path), f"{tmp_path}/a/b", f"{tmp_path}/c"}


def test_a_folder_that_other_machines_may_change_is_not_watched(tmp_path, monkeypatch):
    device = tmp_path.stat().st_dev
    row = f"1 0 {os.major(device)}:{os.minor(device)} / / rw - lustre host:/home rw\n"
    (table := tmp_path / "mountinfo").write_text(row)
    monkeypatch.setattr("quire.workspace.mounts.MOUNT_TABLE", table)
    watch = FolderWatch(str(tmp_path))
    watch.add(str(tmp_path))
    assert not watch.unchanged()


@pytest.mark.parametrize("seed", range(4))
def test_a_watching_finder_finds_what_a_fresh_search_does(tmp_path, seed):
    rng, top = random.Random(seed), tmp_path / "project"
    finder = watched_tree(top)
    with ExitStack() as held:
        for _ in range(150):
            for _ in range(rng.randrange(1, 5)):
                one, other = (top.joinpath(*rng.choices("ab", k=rng.randint(1, 3))) for _ in "12")
                with suppress(OSError):
                    match rng.choice(["make", "secret", "secret", "remove", "move", "hold", "top"]):
                        case "make":
                            one.mkdir(parents=True)
                        case "secret":
                            one.mkdir(parents=True, exist_ok=True)
                            (one / ".env").touch()
                        case "remove":
                            shutil.rmtree(one)
                        case "move":
                            one.rename(other)
                        case "hold":
                            held.callback(os.close, os.open(one, os.O_RDONLY))
                        case "top" if rng.random() < 0.1:
                            old = top.rename(tmp_path / str(rng.random()))
                            shutil.copytree(old, top)
            assert sorted(finder.find()) == sorted(map(str, top.rglob(".env")))


def test_a_watch_at_its_limit_goes_on_after_a_folder_is_moved(tmp_path, monkeypatch):
    (limit := tmp_path / "limit").write_text("64")
    monkeypatch.setattr("quire.workspace.folder_watch._USER_LIMIT", limit)
    folders = [str(tmp_path / name) for name in ("", "a", "b")]
    for folder in folders[1:]:
        Path(folder).mkdir()
    watch = FolderWatch(folders[0])
    for name, new in ("bc", "cb"):
        for folder in filter(os.path.isdir, folders):
            watch.add(folder)
        assert watch.unchanged() == set(folders[:2])
        (tmp_path / name).rename(tmp_path / new)
        assert not watch.unchanged()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_secrets_of_a_file_are_found_whatever_ends_its_lines(end):
    value = "q7Zk2Lm9Xp4Rt8Vw1Yb6Nc3Hd5"
    assert secrets_in_file("conf.py", end.join(["A=1", f"FOO={value}", "B=2"])) == {value}
