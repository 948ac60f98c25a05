"""When a process was dead, which is all that excuses some outcomes."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..processes import Server


class Outages:
    def __init__(self) -> None:
        self._last_end = -math.inf

    @contextmanager
    def during(self) -> Iterator[None]:
        self._last_end = math.inf
        try:
            yield
        finally:
            self._last_end = time.monotonic()

    def any_since(self, moment: float) -> bool:
        return self._last_end >= moment


@dataclass(frozen=True)
class Excuses:
    engine: Outages
    worker: Outages = field(default_factory=Outages)
    database: Outages = field(default_factory=Outages)
    killed_servers: list[Server] = field(default_factory=list)
