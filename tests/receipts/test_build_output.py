"""What real builds leave is not source: not in a diff, a receipt or a commit."""

import json
import os
import subprocess
import sys

import pytest
from support.rig import need
from support.undo import tree_state

from quire.testing import call
from quire.workspace.undo.build_output import BuildOutput

MAIN = "int main(void) { return 0; }\n"
CMAKE = {
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(d C)\nenable_testing()\n"
    "configure_file(cmake/template config.h)\nadd_subdirectory(sub)\n"
    "add_executable(demo main.c)\nadd_test(NAME t COMMAND demo)\n",
    "cmake/template": "",
    "sub/CMakeLists.txt": "add_library(f SHARED f.c)\n"
    "set_target_properties(f PROPERTIES VERSION 1.2 SOVERSION 1)\n",
    "sub/f.c": "int f;\n",
}
AUTOTOOLS = {
    "configure.ac": "AC_INIT([d],[1])\nAM_INIT_AUTOMAKE([foreign])\nAC_PROG_CC\n"
    "AC_CONFIG_HEADERS([config.h])\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n",
    "Makefile.am": "bin_PROGRAMS = d\nd_SOURCES = main.c\nTESTS = d\n",
}
MAKE = {"Makefile": "CFLAGS = -MMD\ntest: main\n\t./main\nmain: main.o\nclean:\n\trm main *.[od]\n"}
LOOKALIKES = {
    "build/make.py": "",
    "target/lib/wall.c": "",
    "go.mod": "module m\n",
    "app.d": "void main() {}\n",
    "tools/Makefile": "all:\n",
    "tools/compile": "#!/bin/sh\n",
    "results.dat": "1\n",
}


@pytest.mark.parametrize(
    ("program", "files", "command"),
    [
        ("cmake", CMAKE, "cmake -B out/any && make -C out/any all test"),
        ("cmake", CMAKE, "cmake . -DCMAKE_EXPORT_COMPILE_COMMANDS=1 && make all test"),
        ("ninja", CMAKE, "cmake . -GNinja && ninja && ctest"),
        ("meson", {"meson.build": "project('d', 'c')\n"}, "meson setup m"),
        ("automake", AUTOTOOLS, "autoreconf -i && mkdir b && cd b && ../configure && make check"),
        ("automake", AUTOTOOLS, "autoreconf -i && ./configure && make check"),
        ("gfortran", {"m.f90": "module m\nend module\n"}, "gfortran -c m.f90 && ar r libm.a m.o"),
        ("make", MAKE, f"make && {sys.executable} -m venv --without-pip env"),
    ],
    ids=range(8),
)
def test_all_that_a_build_leaves_is_recognised_and_no_source_is(rig, program, files, command):
    need(program)
    if program == "ninja":  # only its Makefiles list what CMake has configured
        files = files | {"CMakeLists.txt": files["CMakeLists.txt"].replace("configure_file", "#")}
    rig.put(sources := files | LOOKALIKES | {"main.c": MAIN})
    subprocess.run(command, shell=True, cwd=rig.project, check=True, capture_output=True)
    every = {
        os.path.relpath(f"{folder}/{name}", rig.project)
        for folder, _, names in os.walk(rig.project)
        for name in names
    }
    assert every - BuildOutput(rig.project).tops(every).keys() == sources.keys()


def committed(rig):
    return rig.git("show", "--name-only", "--format=").split()


@pytest.mark.system
async def test_a_build_folder_is_undone_but_neither_shown_nor_committed(rig):
    need("cmake")
    rig.commit(CMAKE)
    rig.configure(autoCheck=False)
    before = tree_state(rig.project)
    build = call("bash", command="cmake -B out && cmake --build out")
    await rig.play(call("write", path="main.c", content=MAIN), build)
    for options in ((), ("--stat",), ("--json",)):
        shown = rig.quire("diff", *options).stdout
        assert "Build output, not shown" in shown
        assert not {"CMakeFiles", "Makefile"} & {*shown.replace("/", " ").split()}
    rig.quire("undo")
    assert tree_state(rig.project) == before
    rig.quire("redo")
    await rig.bash("echo '# more' >> CMakeLists.txt; cmake --build out")
    assert [r["tree"]["changed"] for r in rig.receipts] == [["main.c"], ["CMakeLists.txt"]]
    rig.put({"out/ca.pem": "", "build/notes.txt": ""})
    rig.git("add", "out/config.h")
    assert "Left out as build output: out/." in rig.quire("commit", "-am", "Add").stdout
    assert committed(rig) == ["CMakeLists.txt", "build/notes.txt", "main.c", "out/config.h"]
    assert "build output: out/" in rig.quire("commit", "-am", "More", expect=2).stderr
    await rig.bash("echo '/* tracked */' >> out/config.h")
    assert "+/* tracked */" in rig.quire("diff").stdout
    await rig.bash("rm -r out")
    assert "CMakeCache" not in rig.quire("diff").stdout


@pytest.mark.system
async def test_a_suite_that_builds_among_the_sources_earns_tested_by(rig):
    need("make")
    rig.commit(MAKE | {"gone.txt": ""})
    (rig.project / "gone.txt").unlink()
    await rig.play(call("write", path="main.c", content=MAIN), call("verify", check="test"))
    made = json.loads(rig.quire("commit", "--json", "-am", "Add").stdout)
    assert (made["added"], made["leftOut"]) == (["main.c"], ["main", "main.d", "main.o"])
    assert committed(rig) == ["gone.txt", "main.c"]
    assert any(each.startswith("Tested-by") for each in made["trailers"])
    await rig.bash("make clean")
    assert rig.receipts[-1]["tree"]["changed"] == []
