"""The script that a new install runs on its node, to compile its zipped dependencies.

Python cannot save bytecode into a zip file, and only the node's own version can make it.
"""

import marshal
import sys
import warnings
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

SOURCES = "libs/sources.zip"
COMPILED = "libs/python.zip"

_UNCHECKED_HASH = (1).to_bytes(4, "little")


def compile_archive(install: Path) -> None:
    with (
        ZipFile(install / SOURCES) as given,
        ZipFile(install / COMPILED, "w", ZIP_DEFLATED) as made,
    ):
        for name in given.namelist():
            made.writestr(name, text := given.read(name), compresslevel=1)
            if name.endswith(".py"):
                with suppress(SyntaxError):  # a module for another version of Python
                    code = marshal.dumps(compile(text, name, "exec", dont_inherit=True))
                    header = MAGIC_NUMBER + _UNCHECKED_HASH + source_hash(text)
                    made.writestr(f"{name}c", header + code, compresslevel=1)
    (install / SOURCES).unlink()


if __name__ == "__main__" and Path(sys.prefix, SOURCES).exists():
    warnings.simplefilter("ignore")
    compile_archive(Path(sys.prefix))
