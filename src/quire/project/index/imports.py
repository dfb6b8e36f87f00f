"""The imports of a file, and the names by which other files can import it."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from quire.project.index.records import Import, Symbol

_Reader = Callable[[str, str], Iterator[Import]]
"""A reader of imports. It takes a file's folder, which starts with a slash, and its code."""

_PACKAGE_STEMS = ("__init__", "index", "mod")


def imports_of(path: str, grammar: str, code: str) -> list[Import]:
    folder = posixpath.dirname(f"/{path}")
    if grammar == "rust" and (stem := PurePosixPath(path).stem) not in ("mod", "lib", "main"):
        folder = posixpath.join(folder, stem)
    return list(dict.fromkeys(_READERS[grammar](folder, code)))


def importable_names(path: str, grammar: str, symbols: Sequence[Symbol]) -> set[str]:
    file = PurePosixPath("/", path)
    if grammar == "go":
        return set() if file.stem.endswith("_test") else {str(file.parent)}
    if grammar in ("c", "cpp", "cuda", "bash"):
        return {str(file)}
    if grammar == "fortran":
        units = (s for s in symbols if not s.within and s.kind in ("module", "func"))
        return {str(file), *(f"/@{symbol.name.lower()}" for symbol in units)}
    bare = file.parent if file.stem in _PACKAGE_STEMS else file.with_suffix("")
    return {str(file), str(bare), str(file.with_suffix(""))}


def _join(folder: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(folder, name))


def _file_import(folder: str, name: str) -> Import:
    """Return the import of a file that is beside the importer, or else on a search path."""
    return Import(name, (_join(folder, name), re.sub(r"\A(\.{0,2}/)+", "", name)))


def _includes(folder: str, code: str) -> Iterator[Import]:
    for name in re.findall(r"""(?im)^[ \t]*#?[ \t]*include[ \t]*["'<]([^"'>\n]+)""", code):
        yield _file_import(folder, name)


def _fortran_imports(folder: str, code: str) -> Iterator[Import]:
    yield from _includes(folder, code)
    code = "\n" + code.lower().replace(";", "\n")
    used = r"\n[ \t]*+(?:use\b(?:[ \t]*,[ \t]*\w+)?[ \t:]*|submodule[ \t]*\([ \t]*)(\w+)"
    names = re.findall(rf"(?m){used}[ \t]*(?:[,:&)]|$)", code)
    names += re.findall(r"call(?<!\wcall)[ \t]+(\w+)\b(?!%)", code)
    for listed in re.findall(r"\n[ \t]*+external\b[ \t:]*([\w, \t]+)", code):
        names += re.findall(r"\w+", listed)
    yield from (Import(name, (f"/@{name}",)) for name in names)


def _python_imports(folder: str, code: str) -> Iterator[Import]:
    code = "\n" + code.replace("\\\n", " ")
    start = r"[\n:;][ \t]*+"
    for listed in re.findall(rf"{start}import[ \t]+([\w., \t]++)(?![^;\n])", code):
        for name in re.findall(r"(?:\A|,)\s*([\w.]+)", listed):
            yield Import(name, (name.replace(".", "/"),))
    statement = rf"{start}from[ \t]+(\.*)([\w.]*)[ \t]+import\b(\s*\([^)]*|[^;\n]*)"
    for dots, module, listed in re.findall(statement, code):
        base = module.replace(".", "/")
        base = _join(folder, "../" * (len(dots) - 1) + base) if dots else base
        for name in re.findall(r"(?:\A|,)[\s(]*(\w+|\*)", listed):
            yield Import(dots + module, (posixpath.join(base, name), base))


def _julia_imports(folder: str, code: str) -> Iterator[Import]:
    for name in re.findall(r'\binclude\((?:[\w.]+, *)?"([^"$]+)"\)', code):
        yield _file_import(folder, name)
    for listed in re.findall(r"(?m)(?:^|;)[ \t]*(?:using|import)[ \t]+([\w., ]+)", code):
        for name in re.findall(r"(?:\A|,)[ .]*(\w+)", listed):
            yield Import(name, (f"{name}.jl",))


def _rust_imports(folder: str, code: str) -> Iterator[Import]:
    for name in re.findall(r"\bmod[ \t]+(\w+)[ \t]*;", code):
        yield Import(name, (_join(folder, name),))
    crate = f"{folder}/".rpartition("/src/")[0] + "/src"
    used = r"\b(?:use[ \t]+|(?=(?:crate|self|super)::))(\w+)((?:::\w+)*)(?:::\{([^;]*))?"
    for start, rest, group in re.findall(used, code):
        base = {"crate": crate, "self": folder, "super": posixpath.dirname(folder)}.get(start)
        for last in re.findall(r"(?:\A|,)\s*(\w+)", group) or [""]:
            parts = [".." if p == "super" else p for p in (*rest.split("::"), last) if p]
            prefixes = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
            wanted = tuple(_join(base or _join(folder, start), prefix) for prefix in prefixes)
            yield Import(start + rest if base else start, wanted)


def _go_imports(_: str, code: str) -> Iterator[Import]:
    for block in re.findall(r'(?m)^import[ \t]*(\([^)]*|[^\n]*")', code):
        for name in re.findall(r'"([^"]+)"', block):
            parts = name.split("/")
            own = range(1, len(parts)) if "." in parts[0] or parts[1:] else ()
            yield Import(name, tuple("/" + "/".join(parts[start:]) for start in own))


def _java_imports(folder: str, code: str) -> Iterator[Import]:
    """Yield imports, and guess that other classes are in the file's package or a wildcard's."""
    own = re.findall(r"(?m)^[ \t]*package[ \t]+([\w.]+)", code)
    packages = [name.replace(".", "/") for name in own] or [folder]
    classes = set(re.findall(r"""'\\?"'|"(?:[^"\\\n]|\\.)*+"|(?<![\w.])([A-Z]\w*)""", code)) - {""}
    statement = r"(?m)(?:^|;)[ \t]*import[ \t]+(?:static[ \t]+)?([\w.]*\w)(\.\*)?"
    for name, is_whole in re.findall(statement, code):
        path = name.replace(".", "/")
        if is_whole:
            packages.append(path)
        classes.discard(posixpath.basename(path))
        yield Import(name, (path, posixpath.dirname(path)))
    for name in sorted(classes):
        yield Import("", tuple(posixpath.join(package, name) for package in packages))


def _javascript_imports(folder: str, code: str) -> Iterator[Import]:
    for name in re.findall(r"""\b(?:from|import|require)\s*\(?\s*["']([^"'\s]+)["']""", code):
        places = [_join(folder, name)] * name.startswith(".")
        if name.startswith(("@/", "~/")):  # by custom, the top of the sources
            places = [f"src/{name[2:]}", name[2:]]
        yield Import(name, (*places, *(re.sub(r"\.[cm]?js\Z", "", place) for place in places)))


def _shell_imports(folder: str, code: str) -> Iterator[Import]:
    start = r"(?m)(?:^|;|&&|\|\|)[ \t]*(?:(?:then|else|do)[ \t]+)?"
    for rest in re.findall(rf"{start}(?:source|\.)[ \t]+([^\n;&|]+)", code):
        if found := re.search(r"""(?:\A|/)["']?([\w./-]+)["']?(?:\s|\Z)""", rest):
            yield _file_import(folder, found[1])


_READERS: dict[str, _Reader] = {
    **dict.fromkeys(("c", "cpp", "cuda"), _includes),
    **dict.fromkeys(("javascript", "typescript", "tsx"), _javascript_imports),
    "fortran": _fortran_imports,
    "python": _python_imports,
    "julia": _julia_imports,
    "rust": _rust_imports,
    "go": _go_imports,
    "java": _java_imports,
    "bash": _shell_imports,
}
