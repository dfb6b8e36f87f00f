"""Count the redactor's alarms in source files, and time it.

    python benchmarks/secrets_alarms.py FOLDER... [--list]

With `--list` it prints each alarm's line, so that the false ones can be told from the true.
"""

import argparse
import random
import string
import time
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from quire.workspace.secrets.shapes import shape_spans

SUFFIXES = """.c .h .cc .cpp .hpp .cu .f .f90 .go .rs .java .jl .js .mjs .ts .tsx .py .pm .pl .sh
    .cmake .mk .toml .yaml .yml"""


def source_files(folders: list[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each source file and its text, and no text twice."""
    seen = set()
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix.lower() in SUFFIXES.split() and path.is_file():
                data = path.read_bytes()
                if data and (digest := sha256(data).digest()) not in seen:
                    seen.add(digest)
                    yield path, data.decode(errors="replace")


def report_generated_values(count: int = 2_000) -> None:
    """Print the share of random values that are found, in a `.env` line and in code."""
    draw = random.Random(0)
    alphabets = {
        "hexadecimal": "0123456789abcdef",
        "lower case and digits": string.ascii_lowercase + string.digits,
        "letters and digits": string.ascii_letters + string.digits,
        "base64": string.ascii_letters + string.digits + "+/",
    }
    for name, alphabet in alphabets.items():
        values = ["".join(draw.choices(alphabet, k=32)) for _ in range(count)]
        for form in ("API_TOKEN={}", 'api_token = "{}"'):
            found = sum(any(shape_spans(form.format(value), eager=False)) for value in values)
            print(f"{found / count:.1%} of 32 characters of {name}, in {form}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    files: Counter[str] = Counter()
    alarms: Counter[Path] = Counter()
    lines = size = seconds = 0.0
    for path, text in source_files(options.folders):
        started = time.process_time()
        spans = list(shape_spans(text, eager=False))
        seconds += time.process_time() - started
        files[path.suffix.lower()] += 1
        lines += text.count("\n")
        size += len(text)
        for number, (start, end) in {text.count("\n", 0, a) + 1: (a, b) for a, b in spans}.items():
            alarms[path] += 1
            if options.list:
                before = text[max(0, start - 50) : start].rpartition("\n")[2].lstrip()
                print(f"{path}:{number}: {before}«{text[start:end][:50]}»")
    print(", ".join(f"{count:,} {suffix}" for suffix, count in files.most_common()))
    print(f"{files.total():,} files, {lines:,.0f} lines, {size / 1e6 / seconds:.0f} MB/s")
    print(f"{alarms.total():,} lines with an alarm, in {len(alarms):,} files")
    report_generated_values()


if __name__ == "__main__":
    main()
