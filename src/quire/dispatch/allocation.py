"""An allocation as its worker sees it: the nodes of its job, and how tasks are started on them.

This is all that a scheduler must supply for its launcher, such as `srun`, to work inside a confined
command. `worker/steps` does the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from quire.core.process import Launch
from quire.core.records import Record
from quire.core.text import format_count

TRANSPORT_VARIABLE = "QUIRE_ALLOCATION"
"""A job's script sets it to the name of the transport that can describe the job."""
JOB_NAME_VARIABLE = "QUIRE_JOB_NAME"
"""The script of a worker's job sets it to the name by which the scheduler lists that job."""


class StepPlan(Record, frozen=True):
    """A checked call of the launcher.

    `launch` runs unconfined, with the words that start a task added to it. Each task then runs
    `argv` in the sandbox, with `env` and all that the launcher gives it but the `inherited`
    variables. Without `argv`, the launcher only prints something, such as its version.
    """

    launch: Launch
    argv: Sequence[str] = ()
    cwd: str = ""
    env: Mapping[str, str] = {}
    inherited: Sequence[str] = ()


class Allocation(ABC):
    """The job that this process runs in."""

    launcher: ClassVar[str]
    """The name of the program that starts tasks."""
    node_variable: ClassVar[str]
    """The variable in which a task finds the name of its node."""

    nodes: Sequence[str]
    program: Path
    """The real launcher."""
    withheld: Sequence[str] = ()
    """The variables that would make a command take itself for one of the tasks."""

    @property
    def advice(self) -> str:
        """What the model of a worker is told of it."""
        return (
            f"You work inside a cluster job with {format_count(len(self.nodes), 'node')}. In bash, "
            f"{self.launcher} and mpirun start tasks within it. You cannot submit other jobs."
        )

    @abstractmethod
    def hidden(self, node: str) -> Sequence[Path]:
        """Return the paths on a node through which the scheduler could be asked for anything."""

    def shown(self, node: str) -> Sequence[Path]:
        """Return what stays open inside the `hidden` folders."""
        return ()

    @abstractmethod
    def on_each_node(self, argv: Sequence[str]) -> Launch:
        """Return what runs a program once on each node, with this process's environment.

        The program may use all that the job has there, and must use none of it up. Each copy gets
        all of the input, and short lines of their output do not mix.
        """

    @abstractmethod
    def plan_step(self, words: Sequence[str], cwd: str, env: Mapping[str, str]) -> StepPlan:
        """Check a confined command's call of the launcher, or raise `UsageError` with the remedy.

        Nothing in the call may make the launcher leave the job, run a program or open a file.
        """
