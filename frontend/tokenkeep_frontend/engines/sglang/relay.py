"""Carries one reply from the engine's connection to a sink.

Nearly every step takes the direct way, `_pass_on`, which runs inside the callback of the engine's socket and ends in
a write to the client's. The task wakes only for what cannot be done there: waiting for a slow client, working through
a large read in slices, or gathering. While it is behind, the connection's buffer fills and the socket is paused.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenkeep import Step
from tokenkeep.steps import regroup

from ...errors import engine_fault
from ...pacing.slices import tokens_per_slice, yield_to_others
from ..base import Job, Sink
from .connection import READ_SIZE, Connection
from .events import EventReader

_SAMPLE_SECONDS = 0.25
_FEWEST_STREAMS = 16  # fewer are not what keeps a worker busy, and delaying them would not help
# Shares of a core. It starts late, since it saves plain text nothing; the wide gap keeps it from switching to and fro.
_START_ABOVE, _STOP_BELOW = 0.85, 0.3


class Gatherer:
    """A worker that is short of CPU lets its streams' tokens gather, so that one pass and one write serve several."""

    def __init__(self, seconds: float) -> None:
        self.active = False
        self._seconds = seconds
        self._streams = 0
        self._sampler: asyncio.TimerHandle | None = None
        self._waiting: list[Callable[[], None]] = []

    @contextmanager
    def counting_stream(self) -> Iterator[None]:
        self._streams += 1
        if self._seconds and self._sampler is None:
            self._start_sample()
        try:
            yield
        finally:
            self._streams -= 1

    def call_at_end(self, wake: Callable[[], None]) -> None:
        """All streams share one interval, so the worker wakes once for them."""
        if not self._waiting:
            asyncio.get_running_loop().call_later(self._seconds, self._end_interval)
        self._waiting.append(wake)

    def note_load(self, share_of_core: float) -> None:
        if self._streams < _FEWEST_STREAMS or share_of_core < _STOP_BELOW:
            self.active = False
        elif share_of_core > _START_ABOVE:
            self.active = True

    def _end_interval(self) -> None:
        waiting, self._waiting = self._waiting, []
        for wake in waiting:
            wake()

    def _start_sample(self) -> None:
        loop = asyncio.get_running_loop()
        self._sampler = loop.call_later(_SAMPLE_SECONDS, self._end_sample, time.monotonic(), time.thread_time())

    def _end_sample(self, started: float, cpu_at_start: float) -> None:
        self.note_load((time.thread_time() - cpu_at_start) / (time.monotonic() - started))
        self._sampler = None
        if self._streams:
            self._start_sample()


class Relay:
    def __init__(self, job: Job, connection: Connection, reader: EventReader, sink: Sink, gatherer: Gatherer) -> None:
        self._job = job
        self._connection = connection
        self._reader = reader
        self._sink = sink
        self._gatherer = gatherer
        self._has_begun = False

    async def whole(self) -> None:
        while data := await self._read():
            self._reader.add(data)
        await self._push(self._reader.read_added())
        if not self._sink.finished:
            raise engine_fault("broke off before the end of the output")

    async def stream(self) -> None:
        connection, sink = self._connection, self._sink
        while not sink.finished:
            data = await self._read()
            if not data:
                raise engine_fault("broke off before the end of the output")
            for step in self._reader.feed(data):
                await self._push(step)
                if sink.finished:  # a fault beyond a stop string is of no account
                    return
            if not self._has_begun or self._is_in_large_event():
                continue
            if self._gatherer.active and not self._job.urgent:
                await connection.gather(self._gatherer.call_at_end)
                continue
            await connection.divert(self._pass_on)
            if not sink.finished:
                await sink.drain()

    def _pass_on(self, data: bytes) -> bool:
        """Returns whether the next read may come this way too."""
        scored = self._reader.read_token(data)
        if scored:
            logprob, token, _ = scored
            ready = self._sink.push_token(token, logprob)
        else:
            ready = self._pass_on_events(data)
        return ready and (not self._gatherer.active or self._job.urgent)

    def _pass_on_events(self, data: bytes) -> bool:
        ready = True
        for step in self._reader.feed(data):
            ready = self._sink.push(step)
            if self._sink.finished:
                return False
        return ready and not self._is_in_large_event()

    async def _read(self) -> bytes:
        data = await self._connection.read()
        if len(data) == READ_SIZE:  # more is waiting, so reading alone would never let anything else run
            await yield_to_others()
        return data

    async def _push(self, step: Step) -> None:
        self._has_begun = True
        size = tokens_per_slice(self._job.fetch.alternatives)
        slices = [step]
        if len(step.ids) > size:
            await yield_to_others()
            slices = regroup([step], range(0, len(step.ids), size))
        for each in slices:
            if len(slices) > 1:
                await yield_to_others()
            ready = self._sink.push(each)
            if self._sink.finished:
                return
            if not ready:
                await self._sink.drain()

    def _is_in_large_event(self) -> bool:
        event = self._reader.unfinished_event
        return event is not None and event.is_large
