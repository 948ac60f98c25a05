"""A worker that is short of CPU lets its streams' tokens gather, so that one pass and one write serve several."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SAMPLE_SECONDS = 0.25
_FEWEST_STREAMS = 16  # fewer are not what keeps a worker busy, and delaying them would not help
# Shares of a core. It starts late, since it saves plain text nothing; the wide gap keeps it from switching to and fro.
_START_ABOVE, _STOP_BELOW = 0.85, 0.3


class Gatherer:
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
