"""Follows episodes in the order that they finish."""

import math
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.json import decode

from .calls import Call

_POLL_SECONDS = 30  # shorter than the idle time-out of usual proxies


class FinishedEpisode(Struct, frozen=True):
    id: str
    cursor: int
    """A feed that starts from this cursor goes on with the next episode."""
    group: str | None
    reward: float | None
    rewards: dict[str, float]
    limit: str | None
    metadata: Any


class _Page(Struct):
    data: list[FinishedEpisode]
    has_more: bool
    cursor: int


def polls(cursor: int, group: str | None, wait: float | None) -> Iterator[Call[list[FinishedEpisode]]]:
    """Yields long polls, each starting where the last answer ended, until `wait` seconds have brought no episode."""
    page = _Page([], has_more=True, cursor=cursor)
    query = {} if group is None else {"group": group}

    def read(data: bytearray) -> list[FinishedEpisode]:
        nonlocal page
        page = decode(data, type=_Page)
        return page.data

    deadline = math.inf
    while True:
        if wait is not None and (page.data or page.has_more):
            deadline = time.monotonic() + wait
        elif time.monotonic() >= deadline:
            return
        seconds = round(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS), 3)
        yield Call("GET", "/episodes", read, query={**query, "cursor": page.cursor, "wait": seconds}, wait=seconds)
