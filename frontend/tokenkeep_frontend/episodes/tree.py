"""An episode as it was at one moment. These are plain values, which need the store no more."""

from dataclasses import dataclass

from ..core.sample import Branch
from .branches import branches_of
from .records import Episode, Position, StoredTurn


@dataclass(frozen=True)
class Outline:
    """An episode without its tokens."""

    episode: Episode
    positions: list[tuple[int, Position, bytes]]
    """Each turn's key, position and answer's digest, in the order that they began."""
    sampled_tokens: int
    has_images: bool

    def branches(self) -> dict[int, Branch | None]:
        """For each turn by its key, in the order that they began."""
        return dict(branches_of(self.positions))


@dataclass(frozen=True)
class Tree(Outline):
    turns: dict[int, StoredTurn]
    """By their keys."""
