"""Why a turn starts a branch. Only its siblings can say, since requests run side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .records import Branch, Node, Place


@dataclass
class _Seen:
    histories: set[bytes] = field(default_factory=set)
    """A digest stands for all the messages up to its own, so one set serves for every sibling."""
    requests: set[tuple[bytes, ...]] = field(default_factory=set)


class Siblings:
    """The turns that have one parent, or none."""

    def __init__(self) -> None:
        self._by_tools: dict[bytes, _Seen] = {}

    def add(self, place: Place) -> Branch | None:
        """The first continues its parent, and each later one is a branch."""
        branch = (place.cause or self._difference(place)) if self._by_tools else None
        seen = self._by_tools.setdefault(place.tools, _Seen())
        seen.histories.update(place.history, [place.answered])
        seen.requests.add(tuple(place.history[-1:]))
        return branch

    def _difference(self, place: Place) -> Branch:
        seen = self._by_tools.get(place.tools)
        if seen is None:
            return Branch("tools_changed", 0)
        if tuple(place.history[-1:]) in seen.requests:
            return Branch("resampled", place.first + len(place.history))
        return Branch("history_changed", place.first + sum(digest in seen.histories for digest in place.history))


def branches_of(nodes: Iterable[Node]) -> dict[int, Branch | None]:
    """For each turn by its key, in the order that they began."""
    families: dict[int | None, Siblings] = {}
    ordered = sorted(nodes, key=lambda node: (node.place.began, node.key))
    return {node.key: families.setdefault(node.parent, Siblings()).add(node.place) for node in ordered}
