"""What can be judged only when a run is over."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from .kinds import Kind
from .sizes import Size
from .tally import Event, Tally
from .workers import Level

SPARE_FILES = 4  # a worker looks at its engine every few seconds
_SPARE_DATABASE_FILES = 2 * min(32, (os.cpu_count() or 1) + 4) + 8  # two for each of asyncio's threads, and a few


@dataclass(frozen=True)
class Moment:
    name: str
    requests: int
    survivor: Level
    victim: Level
    supervisor: Level


def untested(kinds: list[Kind], events: list[Event], tally: Tally) -> Iterator[str]:
    for event in events:
        if not tally.events[event]:
            yield f"This never happened: {event.value}"
    for name, expected in dict.fromkeys((kind.name, kind.expected) for kind in kinds):
        if not tally.outcomes[name, expected]:
            yield f"This never happened: {name}, with the outcome '{expected.value}'"


def leaks(size: Size, idle: Moment, rounds: list[Moment]) -> Iterator[str]:
    """The worker that is killed is too young to judge."""
    lives = {
        "surviving worker": (idle.survivor, [moment.survivor for moment in rounds]),
        "supervisor": (idle.supervisor, [moment.supervisor for moment in rounds]),
    }
    for name, (first, levels) in lives.items():
        warm, last = max(level.megabytes for level in levels[: size.warm_rounds]), levels[-1]
        if last.megabytes > warm * (1 + size.memory_slack):
            yield f"The {name}'s memory grew from {warm:.0f} MB to {last.megabytes:.0f} MB"
        others = (last.files - last.database_files) - (first.files - first.database_files)
        if others > SPARE_FILES or last.database_files > first.database_files + _SPARE_DATABASE_FILES:
            yield f"The {name}'s open files grew from {first.files} to {last.files}"


def tracebacks(log: IO[bytes]) -> Iterator[str]:
    """An exception that reached no client is a fault all the same."""
    text = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
    if (start := text.find(b"Traceback (most recent call last)")) >= 0:
        yield f"The server logged an exception:\n{text[max(0, start - 300) : start + 3000].decode(errors='replace')}"
