"""Carries one reply from the engine's connection to a sink.

Nearly every step takes the direct way, `_pass_on`, which runs inside the callback of the engine's socket and ends in
a write to the client's. The task wakes only for what cannot be done there: waiting for a slow client, or working
through a large read in slices. While it is behind, the connection's buffer fills and the socket is paused.
"""

from tokenkeep import Step
from tokenkeep.steps import regroup

from ...errors import engine_fault
from ...pacing.slices import tokens_per_slice, yield_to_others
from ..base import Job, Sink
from .connection import READ_SIZE, Connection
from .events import EventReader
from .gathering import Gatherer


class Relay:
    def __init__(self, job: Job, connection: Connection, reader: EventReader, sink: Sink, gatherer: Gatherer) -> None:
        self._job = job
        self._connection = connection
        self._reader = reader
        self._sink = sink
        self._gatherer = gatherer
        self._has_begun = False
        self._may_gather = False

    async def whole(self) -> None:
        while data := await self._read():
            self._reader.add(data)
        await self._push(self._reader.read_added())
        if not self._sink.finished:
            raise engine_fault("broke off before the end of the output")

    async def stream(self, *, may_gather: bool) -> None:
        """With `may_gather`, the socket is paused after each read while the load is high."""
        connection, sink = self._connection, self._sink
        self._may_gather = may_gather
        while not sink.finished:
            data = await self._read()
            if not data:
                raise engine_fault("broke off before the end of the output")
            for step in self._reader.feed(data):
                self._gatherer.tokens += len(step.ids)
                await self._push(step)
                if sink.finished:  # a fault beyond a stop string is of no account
                    return
            if not self._has_begun or self._is_in_large_event():
                continue
            await connection.divert(self._pass_on)
            if not sink.finished:
                await sink.drain()

    def _pass_on(self, data: bytes) -> bool:
        """Returns whether the next read may come this way too."""
        gatherer = self._gatherer
        if not gatherer.active and (scored := self._reader.read_token(data)):
            gatherer.tokens += 1
            logprob, token, _ = scored
            return self._sink.push_token(token, logprob)
        plain, ready = self._reader.read_plain(data), True
        for step in [plain] if plain else self._reader.feed(data):
            gatherer.tokens += len(step.ids)
            ready = self._sink.push(step)
            if self._sink.finished:
                return False
        if not ready or self._is_in_large_event():
            return False
        if gatherer.active and self._may_gather:
            gatherer.pause(self._connection)
        return True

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
