"""The base of worker processes: the handshake, the heartbeat and orders from the parent."""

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
    """A worker process, which does its `work` while it sends heartbeats and takes orders."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self._admitted = asyncio.Event()

    @abstractmethod
    async def work(self) -> None: ...

    def handle_order(self, order: protocol.Order) -> None:  # noqa: B027
        """Handle an order that only this kind of worker knows."""

    async def run(self, orders: asyncio.StreamReader) -> None:
        working = asyncio.create_task(self.work())
        reading = asyncio.create_task(self._read_orders(orders, working))
        heartbeats = asyncio.create_task(_send_heartbeats())
        await asyncio.wait([working])
        reading.cancel()
        heartbeats.cancel()
        if not working.cancelled():
            working.result()

    async def attest(self, **more: Any) -> None:
        """Send this worker's attestation, and wait until the orchestrator accepts it."""
        attestation = Attestation(
            protocol_version=protocol.VERSION,
            pid=os.getpid(),
            process_group_id=os.getpgrp(),
            host=os.uname().nodename,
            spec_digest=self._digest,
            cpus=os.cpu_count(),
            quire_version=VERSION,
            **more,
        )
        send_control(protocol.Announce(attestation, time.monotonic()))
        await self._admitted.wait()

    async def _read_orders(self, orders: asyncio.StreamReader, working: asyncio.Task[None]) -> None:
        def on_order(order: protocol.Order) -> None:
            match order:
                case protocol.Renew():
                    set_lease_timer(order.until - time.monotonic())
                case protocol.Admit():
                    self._admitted.set()
                case protocol.Stop() if not working.cancelling():
                    working.cancel()
                case _:
                    self.handle_order(order)

        reader = protocol.FrameReader(protocol.Order, on_order)
        while chunk := await orders.read(1 << 16):
            reader(chunk)
        on_order(protocol.Stop())


def set_lease_timer(seconds: float) -> None:
    """Have the kernel kill this process after `seconds`, so that even a hung one dies.

    Its reaper then ends its commands.
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))


def send_output(frame: protocol.Output) -> None:
    write(sys.stdout.buffer, protocol.encode_frame(frame))


def send_control(frame: protocol.Control) -> None:
    write(sys.stderr.buffer, protocol.CONTROL + protocol.encode_frame(frame))


def write(stream: BinaryIO, line: bytes) -> None:
    with suppress(OSError):  # the orchestrator has gone, and the input is about to close
        stream.write(line)
        stream.flush()


async def _send_heartbeats() -> None:
    while True:
        await asyncio.sleep(protocol.HEARTBEAT_SECONDS)
        send_control(protocol.Heartbeat(time.monotonic()))
