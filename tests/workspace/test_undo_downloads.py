"""Undo in the folders of downloads: the shared package stores and the user's own cache."""

import os

import pytest
from support.undo import (
    ON_LINUX,
    assert_reversible,
    run_scripts,
    tree_state,
    undo,
    use_backend,
    written_by_agent,
)

pytestmark = [pytest.mark.system, ON_LINUX]

STORES = [".cargo/registry", ".m2/repository", ".gradle/caches/modules-2", "go/pkg/mod"]


@pytest.fixture
def home(rig, outside):
    os.environ["HOME"] = str(outside)
    os.environ.pop("XDG_CACHE_HOME", None)
    return outside


@pytest.mark.parametrize(
    ("backend", "stores"), [("bubblewrap", STORES), ("off", [*STORES, ".cache/weights"])]
)
async def test_what_was_downloaded_before_comes_back(rig, home, backend, stores):
    use_backend(rig, backend)
    for store in stores:
        rig.put({home / store / "lib/a.jar": "old", home / store / "b.jar": "old"})
        (home / store / "lib").chmod(0o555)  # as Go leaves a module
    script = "".join(f"cd ~/{s}; chmod +w lib; rm -r lib; echo new > b.jar\n" for s in stores)
    await assert_reversible(rig, script, state=lambda: [tree_state(home / s) for s in stores])


async def test_new_downloads_and_build_caches_are_no_changes(rig, home):
    use_backend(rig, "off")
    caches = [".julia/compiled/a.ji", ".gradle/caches/journal-1/a.bin", ".cache/ccache/stats"]
    rig.put({home / name: "old" for name in (*caches, ".m2/repository/old.jar")})
    names = [*caches, ".m2/repository/new.jar", ".cache/new"]
    await run_scripts(rig, "touch made\n" + "".join(f"echo new > ~/{name}\n" for name in names))
    assert (await undo(rig)).files == ["made"]
    assert {(home / name).read_text() for name in names} == {"new\n"}


async def test_a_tools_records_are_not_the_turns_work_and_do_not_stop_undo(rig, home):
    use_backend(rig, "bubblewrap")
    record = home / ".m2/repository/resolver-status.properties"
    rig.put({record: "old"})
    await run_scripts(rig, f"touch made; echo turn > {record}")
    assert written_by_agent(rig) == ["made"]
    record.write_text("the user's later build")
    assert (await undo(rig)).files == ["made"]
    assert record.read_text() == "the user's later build"
