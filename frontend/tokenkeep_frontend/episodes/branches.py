"""Why a turn starts a branch. Only its siblings can say, since requests run side by side."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from .records import Branch, Place, Reason


class Nearest(IntEnum):
    """How much a turn has in common with the nearest of its earlier siblings: the turns that have its parent."""

    NO_SIBLING = 0
    PARENT = 1
    TOOLS = 2
    REQUEST = 3


_REASONS: dict[Nearest, Reason] = {
    Nearest.PARENT: "tools_changed",
    Nearest.TOOLS: "history_changed",
    Nearest.REQUEST: "resampled",
}


def reason_for(place: Place, nearest: Nearest) -> Reason | None:
    """The first of the siblings continues its parent, and each later one is a branch."""
    if nearest == Nearest.NO_SIBLING:
        return None
    return place.cause.reason if place.cause else _REASONS[nearest]


def branches_of(turns: Iterable[tuple[int, Place, bytes]]) -> Iterator[tuple[int, Branch | None]]:
    """Takes each turn's key, place and answer's digest, in the order that they began."""
    families: dict[int | None, _Siblings] = {}
    for key, place, answered in turns:
        siblings = families.setdefault(place.parent, _Siblings())
        yield key, siblings.branch(place)
        siblings.add(place, answered)


class _Siblings:
    def __init__(self) -> None:
        self._requests: set[tuple[bytes, bytes]] = set()
        self._histories: dict[bytes, set[bytes]] = {}
        """By their tools. A digest stands for all the messages up to its own, so one set serves for every sibling."""

    def add(self, place: Place, answered: bytes) -> None:
        histories = self._histories.setdefault(place.tools, set())
        histories.add(answered)
        if (place.tools, place.asked) not in self._requests:
            self._requests.add((place.tools, place.asked))
            histories.update(place.history)

    def branch(self, place: Place) -> Branch | None:
        reason = reason_for(place, self._nearest(place))
        if reason is None:
            return None
        if place.cause:
            return place.cause
        if reason == "tools_changed":
            return Branch(reason, 0)
        if reason == "resampled":
            return Branch(reason, place.first + len(place.history))
        return Branch(reason, place.first + sum(digest in self._histories[place.tools] for digest in place.history))

    def _nearest(self, place: Place) -> Nearest:
        if (place.tools, place.asked) in self._requests:
            return Nearest.REQUEST
        if place.tools in self._histories:
            return Nearest.TOOLS
        return Nearest.PARENT if self._histories else Nearest.NO_SIBLING
