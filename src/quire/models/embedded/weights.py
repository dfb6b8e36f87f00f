"""Getting a model's GGUF file: from the cache, from the hub, or by conversion."""

import fcntl
import io
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tqdm import tqdm

from quire.core.errors import QuireError
from quire.core.events import Notice, Progress
from quire.core.proxies import proxy_for, tidy_proxy_variables
from quire.core.text import MB, one_line
from quire.models.embedded import convert
from quire.models.embedded.catalog import CATALOG, DEFAULT, FALLBACK
from quire.models.embedded.protocol import Report


class HubError(QuireError):
    """A file could not be fetched. `refused`: the hub answered, and said no."""

    def __init__(self, repository: str, error: Exception) -> None:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        self.refused = status in (401, 403, 404, 451)
        self.cause = f"HTTP {status}" if status else one_line(str(cause), 200).rstrip(".")
        super().__init__(
            f"Cannot download {repository} from Hugging Face ({self.cause}). "
            "Check the connection, or pass a file with --model PATH.gguf."
        )


class Weights:
    """The folder of downloaded models. One that is there is used without any network."""

    def __init__(self, folder: Path, report: Callable[[Report], None]) -> None:
        self._folder, self._report = folder, report

    def obtain(self, model: str | None) -> tuple[str, Path]:
        """Return the name and file of a listed model, a user's file, or the default."""
        if model is not None:
            return (
                (model, self._listed(model))
                if model in CATALOG
                else (Path(model).stem, Path(model))
            )
        why = f"{DEFAULT} is not downloaded (--model {DEFAULT} tries again)"
        if self._path(DEFAULT).exists() or not self._path(FALLBACK).exists():
            try:
                return DEFAULT, self._listed(DEFAULT)
            except HubError as error:
                if not error.refused:
                    raise
                why = f"Hugging Face refused {CATALOG[DEFAULT].repository} ({error.cause})"
        self._report(Notice("warning", f"{why}. Using {FALLBACK}, which is weaker."))
        return FALLBACK, self._listed(FALLBACK)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.gguf"

    def _listed(self, name: str) -> Path:
        path, listed = self._path(name), CATALOG[name]
        if path.exists():
            return path
        staging = self._folder / f"{name}.partial"
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("w") as lock:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if path.exists():
                return path
            for file in listed.files:
                self._download(listed.repository, file, staging)
            made = staging / listed.files[0]
            if made.suffix != ".gguf":
                made = staging / "converted.gguf"
                label = f"Converting {name}"
                convert.to_gguf(staging, made, lambda *at: self._report(Progress(label, *at)))
            made.replace(path)
            shutil.rmtree(staging)
        return path

    def _download(self, repository: str, file: str, staging: Path) -> None:
        report = self._report

        class Reporting(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)
                super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

            def display(self, *_: Any, **__: Any) -> None:
                if (self.total or 0) > 16 * MB:
                    report(Progress(f"Downloading {repository}", int(self.n), int(self.total)))

        proxy_for(constants.ENDPOINT)  # which raises if the one that applies is unusable
        tidy_proxy_variables()
        try:
            hf_hub_download(repository, file, local_dir=staging, tqdm_class=Reporting)
        except (EntryNotFoundError, httpx2.HTTPError) as error:
            raise HubError(repository, error) from None
