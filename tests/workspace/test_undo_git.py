"""Undo of what commands do to a git repository."""

import os
import shutil

import pytest
from support.undo import (
    ON_LINUX,
    assert_reversible,
    run_scripts,
    tree_state,
    undo,
    use_backend,
)

from quire.settings.project_ids import STAMP_NAME

pytestmark = [pytest.mark.system, ON_LINUX]


@pytest.fixture(autouse=True)
def _repository(rig):
    use_backend(rig, "bubblewrap")
    rig.commit({"a": "1\n"})
    rig.git("checkout", "-qb", "other")
    rig.commit({"b": "other\n"})
    rig.git("checkout", "-q", "main")
    rig.commit({"a": "2\n"})


def git_state(rig):
    """Return the files and what git says of itself, after checking that it is sound."""
    if not (rig.project / ".git").exists():
        return tree_state(rig.project)
    rig.git("fsck", "--strict")
    queries = ("status -sb", "for-each-ref", "stash list", "ls-files --stage", "worktree list")
    return tree_state(rig.project), [rig.git(*query.split()) for query in queries]


def objects_of(rig):
    return set(rig.git("cat-file", "--batch-all-objects", "--batch-check").splitlines())


@pytest.mark.parametrize(
    ("backend", "script"),
    [
        *(
            (name, "echo 3 > a; git commit -qam Third")
            for name in ("bubblewrap", "landlock", "off")
        ),
        ("bubblewrap", "git checkout -q other"),
        ("bubblewrap", "echo 3 > a; git stash -q"),
        ("bubblewrap", "git reset -q --hard HEAD~"),
        ("bubblewrap", "git checkout -q other; git rebase -q main"),
        ("bubblewrap", "git commit -q --amend -m Other; git gc -q"),
        (
            "bubblewrap",
            "git branch -qD other; git reflog expire --expire=now --all; git gc -q --prune=now",
        ),
        ("bubblewrap", "git worktree add -q linked other"),
        ("bubblewrap", "git clone -q . copy"),
        ("off", "rm -rf .git"),
        (
            "off",
            "rm -rf .git; git init -q; git add a",
        ),
    ],
)
async def test_what_git_does_is_undone_and_redone(rig, backend, script):
    use_backend(rig, backend)
    objects = objects_of(rig)
    reflog = rig.text(".git/logs/HEAD")
    await assert_reversible(rig, script, state=lambda: git_state(rig))
    assert objects_of(rig) >= objects
    assert rig.text(".git/logs/HEAD").startswith(reflog)
    assert not (rig.project / ".git/worktrees").exists()


async def test_a_stamp_that_quire_has_renewed_is_no_conflict(rig):
    await rig.play()
    stamp = rig.project / ".git" / STAMP_NAME
    os.utime(stamp, (1, 1))
    history = rig.git("log")
    await run_scripts(rig, f"rm {stamp} .git/HEAD")
    rig.quire("undo")
    assert rig.git("log") == history


async def test_a_repository_that_the_turn_made_goes_with_its_stamp(rig):
    shutil.rmtree(rig.project / ".git")
    await run_scripts(rig, "git init -q")
    rig.quire("undo")
    assert not (rig.project / ".git").exists()


async def test_a_deleted_repository_comes_back_whole(rig):
    before = tree_state(rig.project, without=[STAMP_NAME])
    await run_scripts(rig, "rm -rf .git || :")
    await undo(rig)
    assert tree_state(rig.project, without=[STAMP_NAME]) == before


async def test_an_undone_commit_keeps_its_objects_which_a_later_one_needs(rig):
    await run_scripts(rig, "echo 3 > a; git commit -qam Third")
    undone = rig.git("rev-parse", "HEAD").strip()
    rig.git("branch", "mine")
    await undo(rig)
    rig.git("fsck", "--strict")
    assert (rig.git("show", "mine:a"), rig.text("a")) == ("3\n", "2\n")
    assert undone in rig.git("rev-list", "--reflog")


async def test_a_refresh_of_the_index_is_no_change_and_no_conflict(rig):
    os.utime(rig.project / "a", (1, 1))
    index = rig.bytes(".git/index")
    await run_scripts(rig, "GIT_OPTIONAL_LOCKS=1 git status")
    assert rig.bytes(".git/index") != index
    assert "No turn has changes" in rig.quire("diff", expect=1).stderr
    await run_scripts(rig, "touch c; git add c")
    os.utime(rig.project / "a", (2, 2))
    rig.git("status")
    await undo(rig)
    assert rig.git("status", "-s") == ""


async def test_a_commit_of_the_users_since_keeps_the_whole_repository(rig):
    await run_scripts(rig, "echo 3 > a; git commit -qam Third; git tag agent")
    rig.commit({"mine": "x"})
    refs = rig.git("show-ref")
    assert "of yours: .git/" in rig.quire("undo", expect=1).stderr
    assert (await undo(rig, "keep")).lost == {".git": "kept as it was"}
    assert (rig.git("show-ref"), rig.text("a")) == (refs, "2\n")


async def test_a_commit_in_a_linked_worktree_is_undone(rig):
    rig.git("worktree", "add", "-q", str(rig.root / "linked"), "other")
    rig.project = rig.root / "linked"
    await assert_reversible(
        rig, "echo 3 > c; git add c; git commit -qm Third", state=lambda: git_state(rig)
    )
