"""An episode as it was at one moment. The reason for a branch comes from comparing its turn with its siblings."""

from dataclasses import dataclass
from enum import IntEnum

from ..core.sample import Branch, Reason
from .records import Episode, Error, Position, StoredTurn


@dataclass(frozen=True)
class Outline:
    """The shape of an episode's tree, without its tokens."""

    episode: Episode
    positions: list[tuple[int, Position, bytes]]
    """Each turn's key, position and answer's digest, in the order that they began."""

    def branches(self) -> dict[int, Branch | None]:
        """For each turn by its key, in the order that they began."""
        families: dict[int | None, _Siblings] = {}
        branches = {}
        for key, position, answered in self.positions:
            siblings = families.setdefault(position.parent, _Siblings())
            branches[key] = siblings.branch(position)
            siblings.add(position, answered)
        return branches


@dataclass(frozen=True)
class Tree(Outline):
    turns: dict[int, StoredTurn]
    """By their keys."""
    has_images: bool
    errors: list[Error]
    """Its latest errors, in the order that they came."""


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


def reason_for(position: Position, nearest: Nearest) -> Reason | None:
    """The first of the siblings continues its parent, and each later one is a branch."""
    if nearest == Nearest.NO_SIBLING:
        return None
    return position.cause.reason if position.cause else _REASONS[nearest]


class _Siblings:
    def __init__(self) -> None:
        self._requests: set[tuple[bytes, bytes]] = set()
        self._spellings: set[bytes] = set()
        self._histories: dict[bytes, set[bytes]] = {}
        """The digests of the siblings' histories, by their tools' digest. Each covers all the earlier messages too."""

    def add(self, position: Position, answered: bytes) -> None:
        histories = self._histories.setdefault(position.tools, set())
        histories.add(answered)
        self._spellings.add(position.spelling)
        if (position.tools, position.asked) not in self._requests:
            self._requests.add((position.tools, position.asked))
            histories.update(position.history)

    def branch(self, position: Position) -> Branch | None:
        reason = reason_for(position, self._nearest(position))
        if reason is None:
            return None
        if position.cause:
            return position.cause
        if reason == "tools_changed":
            return Branch(reason, 0)
        if reason == "resampled":
            return Branch(reason, position.first + len(position.history))
        if position.spelling not in self._spellings:
            return Branch(reason, position.first - 1)
        return Branch(
            reason, position.first + sum(digest in self._histories[position.tools] for digest in position.history)
        )

    def _nearest(self, position: Position) -> Nearest:
        if (position.tools, position.asked) in self._requests:
            return Nearest.REQUEST
        if position.tools in self._histories:
            return Nearest.TOOLS
        return Nearest.PARENT if self._histories else Nearest.NO_SIBLING
