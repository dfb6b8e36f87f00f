"""Finding a model's GGUF file, and having a child process download one that is missing."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from quire.core.errors import QuireError, UsageError
from quire.core.events import Listener, Notice, Progress
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.text import KB, did_you_mean
from quire.models.embedded.catalog import DEFAULT_MODEL, EMBEDDED_MODELS, FALLBACK_MODEL


class FetchFailed(Record, frozen=True, tag=True):
    """The child's last report. `refusal` is the hub's answer, if it answered and said no."""

    reason: str
    refusal: str | None = None


def weights_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.gguf"


async def obtain_weights(
    model: str | None, folder: Path, runner: Runner, emit: Listener
) -> tuple[str, Path]:
    """Return the name and file of a listed model, a user's file, or the default."""
    own = _own_file(model) if model is not None and model.lower() not in EMBEDDED_MODELS else None
    if not all(map(find_spec, ("xllamacpp", "huggingface_hub", "gguf"))):
        raise UsageError(
            "The embedded model needs Quire's `local` extra. "
            'In a checkout of Quire, run: pip install ".[local]"'
        )
    if own:
        return own.stem, own
    name = model.lower() if model else await _choose_default(folder, runner, emit)
    if failed := await _fetch(name, folder, runner, emit):
        raise QuireError(failed.reason)
    return name, weights_file(folder, name)


def _own_file(name: str) -> Path:
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if not path.is_file():
        raise UsageError(
            f"`{name}` is neither a GGUF file nor an embedded model. "
            f"{did_you_mean(name, EMBEDDED_MODELS)}"
        )
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UsageError(f"{path} is not a GGUF file. Download or convert it again.")
    return path


async def _choose_default(folder: Path, runner: Runner, emit: Listener) -> str:
    """Return the default model, unless only the fallback is on disk or the hub refuses it."""
    why = f"{DEFAULT_MODEL} is not downloaded (--model {DEFAULT_MODEL} tries again)"
    has_default = weights_file(folder, DEFAULT_MODEL).exists()
    if has_default or not weights_file(folder, FALLBACK_MODEL).exists():
        if not (failed := await _fetch(DEFAULT_MODEL, folder, runner, emit)):
            return DEFAULT_MODEL
        if not failed.refusal:
            raise QuireError(failed.reason)
        why = f"Hugging Face refused {EMBEDDED_MODELS[DEFAULT_MODEL].repository} ({failed.refusal})"
    emit(Notice("warning", f"{why}. Using {FALLBACK_MODEL}, which is weaker."))
    return FALLBACK_MODEL


async def _fetch(name: str, folder: Path, runner: Runner, emit: Listener) -> FetchFailed | None:
    if weights_file(folder, name).exists():
        return None
    failed: FetchFailed | None = None
    unread = bytearray()
    log = bytearray()

    def on_reports(chunk: bytes) -> None:
        nonlocal failed
        *lines, unread[:] = (unread + chunk).split(b"\n")
        for line in lines:
            report = msgspec.json.decode(line, type=Progress | FetchFailed)
            if isinstance(report, FetchFailed):
                failed = report
            else:
                emit(report)

    def on_log(chunk: bytes) -> None:
        log[:] = (log + chunk)[-KB:]

    argv = (sys.executable, "-P", "-m", "quire.models.embedded.weights", str(folder), name)
    if status := await runner.run(Launch(argv, Path.cwd()), on_reports, on_log):
        tail = log.decode(errors="replace").strip()
        return FetchFailed(f"The download of {name} exited with {status}.\n{tail}".strip())
    return failed
