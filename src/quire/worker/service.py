"""The base of every worker process: its handshake, heartbeat and commands from the parent."""

import asyncio
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, BinaryIO

from quire.core.version import VERSION
from quire.core.work import Attestation
from quire.dispatch import protocol


class Service(ABC):
    def __init__(self, digest: str) -> None:
        self._digest, self._admitted = digest, asyncio.Event()

    @abstractmethod
    async def work(self) -> None: ...

    def obey(self, order: protocol.Order) -> None:  # noqa: B027
        """Take an order that only this kind of worker knows."""

    async def run(self, orders: asyncio.StreamReader) -> None:
        working = asyncio.create_task(self.work())
        helpers = [asyncio.create_task(each) for each in (self._listen(orders, working), _beat())]
        await asyncio.wait([working])
        for task in helpers:
            task.cancel()
        if not working.cancelled():
            working.result()

    async def attest(self, **more: Any) -> None:
        """Return once the orchestrator has accepted what this worker says of itself."""
        own = protocol.VERSION, os.getpid(), os.getpgrp(), os.uname().nodename, self._digest
        said = Attestation(*own, cpus=os.cpu_count(), quire_version=VERSION, **more)
        control(protocol.Announce(said, time.monotonic()))
        await self._admitted.wait()

    async def _listen(self, orders: asyncio.StreamReader, working: asyncio.Task[None]) -> None:
        def take(order: protocol.Order) -> None:
            match order:
                case protocol.Renew():
                    die_in(order.until - time.monotonic())
                case protocol.Admit():
                    self._admitted.set()
                case protocol.Stop() if not working.cancelling():
                    working.cancel()
                case _:
                    self.obey(order)

        lane = protocol.FrameReader(protocol.Order, take)
        while chunk := await orders.read(1 << 16):
            lane(chunk)
        take(protocol.Stop())


def die_in(seconds: float) -> None:
    """The kernel does it, so a worker that hangs dies too. Its reaper then ends its commands."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))


def output(frame: protocol.Output) -> None:
    write(sys.stdout.buffer, protocol.line_of(frame))


def control(frame: protocol.Control) -> None:
    write(sys.stderr.buffer, protocol.CONTROL + protocol.line_of(frame))


def write(lane: BinaryIO, line: bytes) -> None:
    with suppress(OSError):  # the orchestrator has gone, and the input is about to close
        lane.write(line)
        lane.flush()


async def _beat() -> None:
    while True:
        await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
        control(protocol.Heartbeat(time.monotonic()))
