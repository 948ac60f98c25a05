"""What a server's workers are streaming from the engine, in memory that they share."""

from multiprocessing.sharedctypes import RawArray
from typing import NamedTuple


class Traffic(NamedTuple):
    streams: float = 0
    tokens_a_second: float = 0


_WIDTH = len(Traffic._fields)


class TrafficBoard:
    """Each worker writes its own row, and reads them all. There is no lock: a sum that is a moment old does no harm."""

    def __init__(self, workers: int = 1) -> None:
        self._values = RawArray("d", workers * _WIDTH) if workers > 1 else [0.0] * _WIDTH
        self._start = 0

    def take_row(self, worker: int) -> None:
        """This clears what a worker that died has left there."""
        self._start = worker * _WIDTH
        self.write(Traffic())

    def write(self, traffic: Traffic) -> None:
        self._values[self._start : self._start + _WIDTH] = traffic

    def total(self) -> Traffic:
        return Traffic(*(sum(self._values[column::_WIDTH]) for column in range(_WIDTH)))
