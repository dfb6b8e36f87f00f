"""Records of runs that have no receipt yet. A run loads only this module at its start."""

import os
from collections.abc import Iterator
from pathlib import Path

from quire.core.errors import UsageError, error_sentence
from quire.core.records import Record, to_json
from quire.ledger.entries import BatchJob, Identity
from quire.settings.paths import Paths
from quire.storage.owners import this_process
from quire.storage.reading import NewerFormatError, read_stored
from quire.storage.saving import save_atomically
from quire.storage.writer_lock import may_be_writing

FORMAT_VERSION = 1


class OpenRun(Record, frozen=True):
    """A run with no receipt yet. It starts at `offset` in `ledger`, within the sessions folder."""

    version: int
    id: str
    ledger: str
    offset: int
    writer: str

    def is_abandoned(self, paths: Paths) -> bool:
        """Tell whether it is certain that the run's process no longer writes the session."""
        return not may_be_writing(paths.sessions / self.ledger, self.writer)


def register_run(paths: Paths, run: str, ledger: Path, offset: int) -> OpenRun:
    """Record that a run has begun, so that another Quire can seal it if this one is killed."""
    place = str(ledger.relative_to(paths.sessions))
    opened = OpenRun(FORMAT_VERSION, run, place, offset, this_process(short=True))
    paths.running.mkdir(mode=0o700, parents=True, exist_ok=True)
    save_atomically(paths.running / f"{run}.json", to_json(opened), sync=False)
    return opened


def open_runs(paths: Paths, faults: list[str]) -> Iterator[OpenRun]:
    for path in paths.running.glob("*.json"):
        remedy = "That run gets no receipt. Delete the file"
        try:
            yield read_stored(path, OpenRun, newest=FORMAT_VERSION, remedy=remedy)
        except (FileNotFoundError, NewerFormatError):  # just sealed, or for that Quire to seal
            continue
        except (OSError, UsageError) as error:
            faults.append(error_sentence(error))


def current_identity() -> Identity:
    user = os.environ.get("USER") or os.environ.get("LOGNAME") or f"uid {os.getuid()}"
    return Identity(os.uname().nodename, user, os.getpid(), _batch_job())


def _batch_job() -> BatchJob | None:
    env = os.environ.get
    if job := env("SLURM_JOB_ID"):
        variables = ("SLURM_CLUSTER_NAME", "SLURM_JOB_PARTITION", "SLURM_JOB_NODELIST")
        return BatchJob("slurm", job, *map(env, variables))
    if job := env("PBS_JOBID"):
        return BatchJob("pbs", job, partition=env("PBS_QUEUE"))
    if job := env("LSB_JOBID"):
        return BatchJob("lsf", job, partition=env("LSB_QUEUE"))
    return None
