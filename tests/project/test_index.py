"""The code index, through `code_nav` and `quire context index`."""

import json
import os
import sys
from pathlib import PurePath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.project.index import building
from quire.project.index.definitions import find_definitions
from quire.project.index.imports import imports_of
from quire.project.index.preprocessing import c_declarations, fortran_declarations, strip_comments
from quire.project.languages import LANGUAGES, index_grammar_for
from quire.testing import call

FIXED = """\
C     SUBROUTINE NOTHING
      RECURSIVE
     *SUBROUTINE Solve(N,                                               SLV00020
     $   A)
      REAL A(N)
      DATA X / 0.99 144 /
      DO 10 I = 1, N
   10 END = 1
      ENTRY AGAIN(N)
      END
\tDOUBLE PRECISION FUNCTION norm(X)
\tEND
"""
FREE = """\
MODULE Heat
  integer, parameter :: dp = 8, &
     & sp = 4
  type :: grid
    real :: dx
  end type
  interface advance
    subroutine outer(u)
    end subroutine
  end interface
contains
#ifdef FAST
  pure function step(u) result(v)
#else
  function step(u) result(v)
#endif
    real :: local
  contains
    subroutine inner()
    end subroutine
  end function
end module
"""
CPP = """\
#define LIMIT 3
BEGIN_NAMESPACE
namespace sim {
template <class T> class SIM_API Mesh : public Base {
 public:
  Mesh(int n) : size_(n) {}
  ~Mesh();
  bool operator==(const Mesh&) const { FOR_EACH(x, y) { int local; } }
  using Real = double;
 private:
  int size_;
};
REGISTER(Mesh, "mesh");
template <class T> T* Mesh<T>::data() NOEXCEPT_IF(x) { return "}"; }
enum class Kind { A, B };
}
"""
SAMPLES = {
    "a.f": (FIXED, "func Solve 2, func Solve.AGAIN 9, func norm 11"),
    "free.f": ("subroutine a(x, &\n y)\nend\n", "func a 1"),
    "a.fi": ("C     INTEGER GONE\n      INTEGER N,\n     & M\n", "var N 2, var M 2"),
    "free.fi": ("character(3) :: tag\n", "var tag 1"),
    "a.F90": (
        FREE,
        "module Heat 1, var Heat.dp 2, var Heat.sp 2, class Heat.grid 4, var Heat.grid.dx 5, "
        "iface Heat.advance 7, decl Heat.advance.outer 8, func Heat.step 13, "
        "func Heat.step.inner 19",
    ),
    "a.hpp": (
        CPP,
        "macro LIMIT 1, module sim 3, class sim.Mesh 4, method sim.Mesh.Mesh 6, "
        "decl sim.Mesh.~Mesh 7, method sim.Mesh.operator== 8, type sim.Mesh.Real 9, "
        "method sim.Mesh.data 14, enum sim.Kind 15, const sim.Kind.A 15, const sim.Kind.B 15",
    ),
    "a.c": (
        "typedef struct node { int x; } Node;\nstatic int (*hook)(int), n = 1;\nint f(void);\n"
        "#if 0\nint gone(void) {}\n#else\nEXPORT char *\nf(a) int a; { return 0; }\n#endif\n",
        "type Node 1, class Node.node 1, var hook 2, var n 2, decl f 3, func f 8",
    ),
    "api.h": (
        "API(const char*) version(void);\nextern PyAPI_FUNC(void)\nreset(int);\n"
        "int CDECL main(void) {}\nstatic BOOL is_set(void);\nchar * WINAPI name(int);\n"
        "thread_local RNG rng(42);\n",
        "decl version 1, decl reset 3, func main 4, decl is_set 5, decl name 6, var rng 7",
    ),
    "a.cu": (
        "template <int N> __global__ void __launch_bounds__(256) k(float *u) {}\n"
        "__host__ __device__ float g() { k<<<1, 2>>>(u); }\n",
        "func k 1, func g 2",
    ),
    "a.py": (
        "N, M = 1, 2\nclass A:\n    @property\n    async def f(self):\n        x = 1\n",
        "var N 1, var M 1, class A 2, method A.f 4",
    ),
    "a.jl": (
        "module M\nconst c = 1\nstruct P{T} <: Q\nend\nf(x::T) where T = x\n"
        "function Base.show(io, p)\nend\nmacro m(x)\nend\nend\n",
        "module M 1, const M.c 2, class M.P 3, func M.f 5, method M.Base.show 6, macro M.m 8",
    ),
    "a.rs": (
        "struct A<T>(T);\nimpl<T> Tr for A<T> { fn go(&self) {} }\ntrait Tr { fn go(&self); }\n",
        "class A 1, method A.go 2, trait Tr 3, decl Tr.go 3",
    ),
    "a.go": (
        "package p\ntype A struct{}\nfunc (a *A) Go() { var x int }\nconst B, C = 1, 2\n",
        "class A 2, method A.Go 3, const B 4, const C 4",
    ),
    "A.java": ("class A {\n int n;\n A() {}\n}\n", "class A 1, var A.n 2, method A.A 3"),
    "a.js": (
        "const f = () => { let x; };\nA.prototype.g = h;\nclass B { m() {} }\n",
        "func f 1, method A.g 2, class B 3, method B.m 3",
    ),
    "b.js": (
        "class A {\n #p() {this.#s = () => 1}\n f = () => 1;\n #g = function () {}; n = 1;\n}\n",
        "class A 1, method A.p 2, func A.p.s 2, method A.f 3, method A.g 4",
    ),
    "c.js": (
        "function f() {\n var g = (function () { function h() {} }());\n var n = k();\n}\n"
        "a.b = (() => 1)();\n",
        "func f 1, func f.g 2, func f.g.h 2, method a.b 5",
    ),
    "b.ts": (
        "class A {\n private f: F = () => 1;\n #p() {}\n}\n",
        "class A 1, method A.f 2, method A.p 3",
    ),
    "a.ts": ("interface I { m(): void }\nexport type T = I;\n", "iface I 1, decl I.m 1, type T 2"),
    "a.sh": ("N=1\nf() { x=2; }\nfunction g { :; }\n", "var N 1, func f 2, func g 3"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_what_each_language_defines(name):
    (text, expected), grammar = SAMPLES[name], index_grammar_for(path := PurePath(name))
    symbols, error = find_definitions(grammar, text, strip_comments(path, grammar, text))
    found = [f"{s.kind} {'.'.join(filter(None, (s.within, s.name)))} {s.line}" for s in symbols]
    assert (", ".join(found), error) == (expected, None)


@given(
    st.sampled_from(sorted(LANGUAGES)),
    st.sampled_from(["a.f", "a.x"]),
    st.lists(st.sampled_from([*FREE.split(), *CPP.split(), *"\n\n\n\"'`&!\\", "/*", "     $"])),
)
def test_any_text_keeps_its_lines_and_can_be_read(grammar, name, words):
    text = " ".join(words)
    code = strip_comments(PurePath(name if grammar == "fortran" else "a.x"), grammar, text)
    for made in (code, c_declarations(code), fortran_declarations(code)):
        assert made.count("\n") == text.count("\n")
    assert all(
        1 <= s.line <= text.count("\n") + 1 for s in find_definitions(grammar, text, code)[0]
    )
    assert all(each.text or each.wanted for each in imports_of("src/a", grammar, code))


async def nav(rig, mode, query="", **more):
    return (await rig.use("code_nav", mode=mode, query=query, **more)).splitlines()


async def test_a_symbol_is_found_and_changes_by_anyone_are_followed(rig):
    rig.commit(
        {"heat.f90": FREE.replace("\n", "\r\n"), "mesh.hpp": "\ufeff" + CPP, ".gitignore": "o*"}
    )
    rig.put({"out/copy.f90": FREE, "tests/test_a.py": "def step(): pass\n"})
    assert await nav(rig, "symbol", "STEP") == [
        "heat.f90:13-21 func in Heat: pure function step(u) result(v)",
        "tests/test_a.py:1 func: def step(): pass",
    ]
    assert [line[:8] for line in await nav(rig, "symbol", "heat%step")] == ["Ask for ", "heat.f90"]
    assert (await nav(rig, "symbol", "Mesh::dat"))[0].startswith("mesh.hpp:14 method in sim.Mesh")
    before = (path := rig.project / "tests/test_a.py").stat()
    path.write_text("def leap(): pass\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    (rig.project / "heat.f90").rename(rig.project / "moved.f90")
    assert [line.split(":")[0] for line in await nav(rig, "symbol", "step")] == ["moved.f90"]
    assert await nav(rig, "symbol", "%") == ["No definitions."]


async def test_outline_entries_and_references(rig):
    rig.put(
        {
            "src/heat.f90": FREE,
            "main.f": "C     CALL STEP\n      PROGRAM P\n      X = STEP(U) + STEPS\n      END\n",
            "one.f90": "program p; use m; end\n",
            "run": "#!/bin/sh\ngo() { step; } # step\n",
            "lib.py": '"""step"""\nStep = 1\nx.step()\n',
        }
    )
    (rig.project / "run").chmod(0o755)
    assert (await nav(rig, "outline", "heat.f90"))[:4] == [
        "1-22 MODULE Heat",
        "  2 dp, sp",
        "  4-6 type :: grid",
        "    5 dx",
    ]
    assert await nav(rig, "entries") == [
        "main.f (Fortran, 4 lines)",
        "one.f90 (Fortran, 1 lines)",
        "run (Shell, 2 lines)",
    ]
    places = [line.partition(": ")[0] for line in await nav(rig, "references", "step")]
    assert places == ["lib.py:3", "main.f:3", "run:2", "src/heat.f90:13", "src/heat.f90:15"]
    assert (await nav(rig, "references", "step", limit=2))[-1].endswith("next: limit=4]")
    assert "is not a source file" in await rig.use("code_nav", mode="outline", query="nope.c")


@pytest.mark.parametrize(
    ("user", "text", "used", "decoy"),
    [
        ("p/a.py", "from . import b\nimport json", "p/b.py", "p/json.py"),
        ("x.py", "from p.q import (\n  thing)", "src/p/q/__init__.py", "q.py"),
        ("s/a.c", '#include "m/b.h"\n// #include "c.h"', "inc/m/b.h", "s/c.h"),
        ("a.f90", "program p\nUSE, non_intrinsic :: HEAT\nend", "heat.f90", "z.f90"),
        ("old/a.f", "      CALL SOLVE(1)\n      END", "old/b.f", "new/b.f"),
        ("s/A.jl", 'include("b.jl")', "s/b.jl", "b.jl"),
        ("src/a/b.rs", "use crate::c::{d, E};", "src/c/d.rs", "src/d.rs"),
        ("src/lib.rs", "mod a;", "src/a/mod.rs", "a.rs"),
        ("a.go", 'import (\n"fmt"\n"example.org/m/pkg/b"\n)', "pkg/b/x.go", "fmt/x.go"),
        ("A.java", "import static org.b.B.f;", "main/org/b/B.java", "B.java"),
        ("s/a.ts", 'import {x} from "../b.js"', "b.ts", "s/b.ts"),
        ("a.sh", '. "$(dirname "$0")/lib/b.sh"', "lib/b.sh", "b.sh"),
        ("a.sh", "if true; then . lib/b.sh; fi", "lib/b.sh", "b.sh"),
        ("x.py", "if x: import p.b\nprint('no: import c')", "p/b.py", "c.py"),
        ("x.py", "import os; from p import b; f(a, c)", "p/b.py", "p/c.py"),
        ("a.f90", "program p; use heat; end", "heat.f90", "z.f90"),
        ("s/a.f", "      INCLUDE 'b.fi'\n      END", "s/b.fi", "b.fi"),
        ("a.jl", "using Test; using B", "B.jl", "C.jl"),
        ("src/b.rs", "fn f() { crate::a::X::new(); }", "src/a.rs", "a.rs"),
        ("test/o/A.java", 'package o; class A { B b = f("C"); }', "main/o/B.java", "main/o/C.java"),
        ("o/A.java", "package o;\nimport q.B;\nclass A { B b; }", "q/B.java", "o/B.java"),
        ("o/A.java", "package o;\nimport q.*;\nclass A { B b; }", "q/B.java", "q/C.java"),
        ("src/x/a.ts", 'import {x} from "@/b"', "src/b.ts", "src/x/b.ts"),
    ],
)
async def test_dependencies_both_ways(rig, user, text, used, decoy):
    bodies = {"heat.f90": FREE, "old/b.f": FIXED, "new/b.f": FIXED}
    rig.put(
        {user: text + "\n", "p/__init__.py": ""} | {n: bodies.get(n, "") for n in (used, decoy)}
    )
    asked = ("deps", user), ("dependents", used), ("dependents", decoy)
    ended = await rig.play(*(call("code_nav", mode=m, query=q) for m, q in asked))
    own = [[n for n in e.message.text.splitlines() if (rig.project / n).exists()] for e in ended]
    assert own == [[used], [user], []]


async def test_what_imports_cannot_show_is_said(rig):
    rig.put({"A.java": "import java.util.List;\nclass A { String s; }\n"})
    assert await nav(rig, "deps", "A.java") == ["Not in the index: java.util.List"]
    none, caveat = await nav(rig, "dependents", "A.java")
    assert none == "No files."
    assert 'mode="references"' in caveat


async def test_an_owner_is_never_dropped_or_applied_in_silence(rig):
    rig.put({"p/m.py": "class A:\n  def run(): 1\nclass B: 1\ndef run(): 2\n"})
    method, function = "p/m.py:2 method in A: def run(): 1", "p/m.py:4 func: def run(): 2"
    more = "Ask for `run` to see 1 more, with another owner or none."
    none = "None is in `B`. These have another owner, or none:"
    assert await nav(rig, "symbol", "A.run") == [more, method]
    assert await nav(rig, "symbol", "p.m.run") == [more, function]
    assert await nav(rig, "symbol", "B.run") == [none, method, function]
    assert (await nav(rig, "references", "B.run"))[0].startswith("Every `run` counts")


async def test_letter_case_counts_in_references_except_in_fortran(rig):
    rig.put({"a.c": "int work;\n", "b.c": "int WORK;\n", "c.f90": "real :: Work\n"})
    for name, files in {"work": "ac", "WORK": "bc", "wORK": "c"}.items():
        assert "".join(line[0] for line in await nav(rig, "references", name)) == files


async def test_a_private_method_is_found_beside_others_of_its_name(rig):
    rig.put({"a.js": "class A {\n #load() {}\n}\nfunction load() {}\n"})
    for query in ("#load", "A.#load", "load"):
        assert "a.js:2 method in A: #load() {}" in await nav(rig, "symbol", query)


async def test_a_name_is_taken_whole(rig):
    julia = "sort!(x)\nsort(x)\n!sort!=x\n∇f(x)\nf(x)\nmacro time() end\ntime() = 1\n@time a ⊗ b\n"
    rig.put({"a.jl": julia, "b.sh": "my-func\n", "c.go": "func g() {}\n", "d.js": "f$;\n"})
    rig.put({"skipped.min.js": "f"})
    for name, places in {
        "sort!": ["a.jl:1", "a.jl:3"],
        "sort": ["a.jl:2", "a.jl:3"],
        "∇f": ["a.jl:4"],
        "f": ["a.jl:5"],
        "@time": ["a.jl:8"],
        "⊗": ["a.jl:8"],
        "my-func": ["b.sh:1"],
        "f$": ["d.js:1"],
    }.items():
        lines = await nav(rig, "references", name)
        assert [line.partition(": ")[0] for line in lines if ": " in line] == places
    assert await nav(rig, "symbol", "@time") == ["a.jl:6 macro: macro time() end"]


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ("python", 'q = f"""v # {kept(1)}\n"""\n"""gone"""'),
        ("python", '"""gone \\""" gone"""\nkept\n"""gone"""'),
        ("julia", '"""\ngone $x\n"""\nq = """\n$(kept(1))"""'),
        ("julia", 'function f()\n  """$kept"""\nend # gone'),
        ("javascript", "r = /[/*]/; kept() // gone"),
        ("javascript", "x = a / b /* gone */ / kept; return /`/ // gone `"),
        ("typescript", "s = `${f(`/*`)}`; kept() // gone"),
        ("rust", 'f(r#"a"/*"#, "\n/*"); kept() // gone'),
        ("cpp", 'f(R"(\n/*)"); kept() // gone'),
        ("java", 'f("""\n/*"""); kept() // gone'),
    ],
)
def test_code_is_not_taken_for_a_comment(grammar, text):
    code = strip_comments(PurePath("a"), grammar, text)
    assert ("kept" in code, "gone" in code) == (True, False)


async def test_tracked_source_is_indexed_whatever_its_folder_is_called(rig):
    tracked = ["build/forced.py", "pkg/build/deep/steps.py", "src/target/arm.c"]
    rig.commit(dict.fromkeys(tracked, "") | {"pkg/build/a.F90": ""})
    rig.put({".gitignore": "/build\n"})
    rig.put(dict.fromkeys(("build/made.py", "dist/made.py", "src/target/new.c"), ""))
    for query, paths in {
        "": sorted([*tracked, "pkg/build/a.F90", "src/target/new.c"]),
        "*.f90": ["pkg/build/a.F90"],
        "build/**/*.{py,c}": tracked[:2],
    }.items():
        assert [line.split()[0] for line in await nav(rig, "path", query)] == paths


async def test_an_included_file_is_read_in_the_language_that_it_shows(rig):
    rig.put(
        {
            "a.f": "      INCLUDE 'common.inc'\n      END\n",
            "common.inc": "C     NMAX\n      PARAMETER (NMAX = 9)\n      COMMON /A/ X(NMAX)\n",
            "table.inc": "#ifdef A\nint rows(void);\n#endif\n",
            "make.inc": "ifdef A\nNMAX = 3\nendif\n",
        }
    )
    assert await nav(rig, "path", ".inc") == [
        "common.inc (Fortran, 3 lines)",
        "table.inc (C++, 3 lines)",
    ]
    assert await nav(rig, "deps", "a.f") == ["common.inc"]
    places = [line.partition(": ")[0] for line in await nav(rig, "references", "NMAX")]
    assert places == ["common.inc:2", "common.inc:3"]


@pytest.mark.system
async def test_what_could_not_be_read_is_said(rig):
    rig.put(
        {
            "big.c": "int x;\n" * 400_000,
            "packed.js": "var a=1;" * 10_000,
            "wide.py": "def f(): pass\n".encode("utf-16"),
            "broken.py": "def good(): pass\ndef (:\n",
            "latin.c": b"/* caf\xe9 */ int fine;\n",
        }
    )
    os.mkfifo(rig.project / "pipe.c")
    assert json.loads(rig.quire("context", "index", "--json").stdout)["unparsed"] == {
        "big.c": "over 2MB",
        "packed.js": "minified",
        "wide.py": "not UTF-8 text",
        "broken.py": "not understood from line 2",
    }
    assert (
        "3 files not indexed, 1 file indexed only in part" in (await nav(rig, "symbol", "none"))[1]
    )
    assert (await nav(rig, "outline", "broken.py"))[1] == "1 def good(): pass"
    for mode in ("outline", "deps"):
        assert "`big.c` is not indexed, as it is over 2MB" in (await nav(rig, mode, "big.c"))[0]
    rig.put({"user.c": '#include "big.c"\n'})
    assert (await nav(rig, "dependents", "big.c"))[0] == "user.c"
    assert await nav(rig, "symbol", "fine") == ["latin.c:1 var: int fine;"]


async def test_long_macro_names_do_not_slow_the_reading(rig):
    rig.put({"a.h": f"template <class T> REQUIRES(T) {'LONG_NAME_' * 6} struct Found {{}};\n"})
    assert (await nav(rig, "symbol", "Found"))[0].startswith("a.h:1 class")


async def test_a_file_that_kills_the_parser_costs_only_itself(rig, monkeypatch):
    dying = (
        "import os; from quire.project.index import scanning as s; scan = s.scan\n"
        "s.scan = lambda path: os.abort() if path == 'b.py' else scan(path); s.main()"
    )
    monkeypatch.setattr(building, "_SCANNER", (sys.executable, "-c", dying))
    rig.put(dict.fromkeys(("a.py", "b.py", "c.py"), "def f(): pass\n"))
    assert len(await nav(rig, "symbol", "f")) == 2
    assert await nav(rig, "unparsed") == ["b.py (more than the parser can take)"]


@pytest.mark.system
async def test_a_secret_stays_hidden_and_a_damaged_index_is_made_anew(rig):
    rig.put({"keys.py": "TOKEN = 'x'\n", ".quire/safety.yaml": "zeroAccessPaths: [keys.py]\n"})
    rig.put({"use.py": "import keys\nTOKEN = keys.TOKEN\n"})
    rig.quire("context", "index")
    (index,) = rig.home.glob("cache/index/*")
    index.write_bytes(b"not a database" * 100)
    for mode, query in (("symbol", "TOKEN"), ("references", "TOKEN"), ("path", "")):
        assert [line[:6] for line in await nav(rig, mode, query)] == ["use.py"]


@pytest.mark.system
def test_a_long_build_shows_its_progress(rig):
    rig.put({f"m{n}.py": f"def f{n}(): pass\n" for n in range(400)})
    screen = rig.at_terminal("context", "index")
    assert "100% indexing the code" in screen
    assert "400 files, 400 lines, 400 definitions" in screen
    assert "indexing" not in rig.at_terminal("context", "index")


async def test_references_say_that_code_in_another_language_was_not_searched(rig):
    rig.put({"a.c": "int step(void);\n", "wrap.pyx": "step()\n", "b.c.in": "step();\n", "x.in": ""})
    assert (await nav(rig, "references", "step"))[-1] == '2 files not indexed; see mode="unparsed".'
    assert await nav(rig, "unparsed") == [
        f"{name} (in a language that the index does not read)" for name in ("b.c.in", "wrap.pyx")
    ]
