"""Under load, tokens travel several at a time.

An event costs SGLang's HTTP process, this worker and the client nearly the same, whether it has one token or ten. A new
stream therefore asks the engine for larger events. One that cannot, or that began earlier, is read less often.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..traffic import Traffic, TrafficBoard
from .connection import Connection

_SAMPLE_SECONDS = 0.25

# These are totals over all workers. SGLang's HTTP process manages about 12,000 events a second.
_FEWEST_STREAMS = 16  # fewer always get their tokens at once
_MANY_STREAMS = 64  # an event's size is fixed when its stream starts, so a burst must count before its tokens come
_MANY_TOKENS_A_SECOND = 4000
# A worker can also be short of CPU itself, as with a cumulative engine. Gathering lowers its use, hence the wide gap.
_START_ABOVE_CORES, _STOP_BELOW_CORES = 0.85, 0.3

# A stream's real speed is unknown when it starts, and in a burst so is that of the others.
_USUAL_TOKENS_A_SECOND = 50
_EVENTS_A_STEP = 128  # with many streams, events grow so that one step of the model sends about this many
_LARGEST_EVENT = 16


class Gatherer:
    def __init__(self, seconds: float, board: TrafficBoard) -> None:
        """A stream is paused for at most so many `seconds`. With 0, nothing ever gathers."""
        self.active = False
        self.event_size = 1
        """How many tokens a new stream should ask for in each event, while this is `active`."""
        self.tokens = 0
        """Streams add theirs to this."""
        self._seconds = seconds
        self._board = board
        self._traffic = Traffic()
        self._cores = 0.0
        self._is_sampling = False
        self._paused: list[Connection] = []

    @contextmanager
    def counting_stream(self) -> Iterator[None]:
        self.note(self._traffic._replace(streams=self._traffic.streams + 1), self._cores)
        if self._seconds and not self._is_sampling:
            self._start_sample()
        try:
            yield
        finally:
            self.note(self._traffic._replace(streams=self._traffic.streams - 1), self._cores)

    def note(self, traffic: Traffic, cores: float) -> None:
        """Publish this worker's traffic, and decide by that of all workers and by the CPU that this one uses."""
        self._traffic, self._cores = traffic, cores
        self._board.write(traffic)
        streams, tokens_a_second = self._board.total()
        most_cores = _STOP_BELOW_CORES if self.active else _START_ABOVE_CORES
        is_high = streams > _MANY_STREAMS or tokens_a_second > _MANY_TOKENS_A_SECOND or cores > most_cores
        self.active = is_high and streams >= _FEWEST_STREAMS and self._seconds > 0
        usual_size = 1 + round(self._seconds * _USUAL_TOKENS_A_SECOND)
        self.event_size = min(max(usual_size, int(streams) // _EVENTS_A_STEP), _LARGEST_EVENT)

    def pause(self, connection: Connection) -> None:
        """All are resumed together, so that the worker wakes once for them."""
        if not self._paused:
            asyncio.get_running_loop().call_later(self._seconds, self._resume_all)
        self._paused.append(connection)
        connection.pause()

    def _resume_all(self) -> None:
        paused, self._paused = self._paused, []
        for connection in paused:
            connection.resume()

    def _start_sample(self) -> None:
        self._is_sampling, self.tokens = True, 0
        asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._end_sample, time.monotonic(), time.thread_time())

    def _end_sample(self, started: float, cpu_at_start: float) -> None:
        streams, seconds = self._traffic.streams, time.monotonic() - started
        if not streams:
            self._is_sampling = False
            self.note(Traffic(), 0)
            return
        self.note(Traffic(streams, self.tokens / seconds), (time.thread_time() - cpu_at_start) / seconds)
        self._start_sample()
