"""Continuous batching.

In each round, every running sequence that is still reading its prompt takes a pass of its own, and the others share
one. A sequence can join or leave between any two passes. One pass runs at a time, on the model's thread, and the
event loop changes no sequence meanwhile. Sinks are touched only on the event loop.
"""

import asyncio
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from tokenkeep import Step

from ...errors import ApiError, engine_fault
from ..base import Sink
from .network import Network
from .sequence import Sequence

RUNNING_AT_ONCE = 16  # At most this many sequences hold an attention cache.
_PREFILL_CHUNK = 256  # bounds the logits held at once, and how long other sequences wait
_MOST_PADDING = 1024  # more would cost about as much as a pass of its own

Outcomes = dict[Sequence, Step | Exception | None]


class _Reader(NamedTuple):
    sink: Sink
    filled: asyncio.Future[None]


class Scheduler:
    def __init__(self, network: Network, thread: Executor) -> None:
        self.network = network
        self._thread = thread
        self._queue: dict[Sequence, _Reader] = {}
        """The sequences whose sinks have room, in order of arrival. The first `RUNNING_AT_ONCE` of them run."""
        self._cached: list[Sequence] = []
        """The sequences that may hold a cache: first the running ones, then those that wait for their sink to drain."""
        self._rounds: asyncio.Task[None] | None = None
        self._passes: dict[Sequence, asyncio.Future[Outcomes]] = {}
        """The pass that is running now, for each sequence in it."""

    async def fill(self, sequence: Sequence, sink: Sink) -> None:
        """Push steps until the sink is full or finished."""
        reader = self._queue[sequence] = _Reader(sink, asyncio.get_running_loop().create_future())
        if not self._rounds or self._rounds.done():
            self._rounds = asyncio.create_task(self._run())
        try:
            await reader.filled
        finally:
            self._queue.pop(sequence, None)

    async def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, and wait for any forward pass that it is part of."""
        if sequence in self._cached:
            self._cached.remove(sequence)
        if sequence in self._passes:
            await asyncio.wait([self._passes[sequence]])

    async def _run(self) -> None:
        while self._queue:
            for sequence in self._admit():
                if not self._can_batch(sequence):
                    await self._pass([sequence])
            batches = defaultdict(list)
            for sequence in filter(self._can_batch, self._admit()):
                batches[sequence.read // _MOST_PADDING].append(sequence)
            for batch in batches.values():
                await self._pass(batch)

    def _admit(self) -> list[Sequence]:
        """The sequences that run now. One that waits for a slow client loses its cache if a running one needs room."""
        running = list(self._queue)[:RUNNING_AT_ONCE]
        cached = running + [sequence for sequence in self._cached if sequence not in running]
        for sequence in cached[RUNNING_AT_ONCE:]:
            sequence.drop_cache()
        self._cached = cached[:RUNNING_AT_ONCE]
        return running

    def _can_batch(self, sequence: Sequence) -> bool:
        return self.network.batches and sequence.cache is not None and sequence.unread == 1

    async def _pass(self, sequences: list[Sequence]) -> None:
        sequences = [sequence for sequence in sequences if sequence in self._queue]
        if not sequences:
            return
        work = asyncio.get_running_loop().run_in_executor(self._thread, self._advance, sequences, [*self._cached])
        self._passes = dict.fromkeys(sequences, work)
        outcomes = await work
        self._passes = {}
        for sequence, outcome in outcomes.items():
            if outcome is not None:
                self._deliver(sequence, outcome)

    def _deliver(self, sequence: Sequence, outcome: Step | Exception) -> None:
        reader = self._queue.get(sequence)
        if reader is None or reader.filled.cancelled():
            return
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if reader.sink.push(outcome):
                return
            reader.filled.set_result(None)
        except Exception as error:
            reader.filled.set_exception(error)
        del self._queue[sequence]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _advance(self, sequences: list[Sequence], cached: list[Sequence]) -> Outcomes:
        """Run one forward pass. This method and those below it run on the model's thread."""
        rows: Any = [None] * len(sequences)
        if len(sequences) > 1:
            with suppress(Exception):  # If the batch fails, each sequence tries alone, and only the one at fault fails.
                rows = self.network.read_together([s.ids[-1] for s in sequences], [s.cache for s in sequences])
        outcomes: Outcomes = {}
        for sequence, logits in zip(sequences, rows, strict=True):
            try:
                if logits is None:
                    outcomes[sequence] = self._advance_alone(sequence, cached)
                else:
                    outcomes[sequence] = sequence.advance(1, logits)
            except ApiError as error:
                outcomes[sequence] = error
            except Exception as error:
                outcomes[sequence] = engine_fault(f"failed with {type(error).__name__}: {error}")
        return outcomes

    def _advance_alone(self, sequence: Sequence, cached: list[Sequence]) -> Step | None:
        if self.network.batches and sequence.unread > 1:
            self._borrow_prefix(sequence, cached)
            if self._can_batch(sequence):
                return None
        ids = sequence.ids[sequence.read :]
        if self.network.reads_in_chunks:
            ids = ids[:_PREFILL_CHUNK]
        logits, sequence.cache = self.network.read(ids, sequence.cache, sequence.rows_wanted(len(ids)))
        return sequence.advance(len(ids), logits)

    def _borrow_prefix(self, sequence: Sequence, cached: list[Sequence]) -> None:
        """Copy a shared prefix from another sequence's cache, so that a group of rollouts reads its prompt once."""
        lender = max(cached, key=sequence.shared_with)
        length = sequence.shared_with(lender)
        if length > sequence.read and (prefix := self.network.prefix_of(lender.cache, length)) is not None:
            sequence.cache, sequence.read = prefix, length
