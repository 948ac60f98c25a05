"""The figures of an episode's samples, which are worked out without reading its tokens."""

from msgspec import Struct

from .records import Episode, Error
from .roles import Line


class Summary(Struct, frozen=True):
    episode: Episode
    lines: list[Line]
    """One for each sample."""
    lengths: list[int]
    """How many tokens each sample has."""
    errors: list[Error]
    warnings: list[str]
    """The code of each warning of each turn."""
    cut_turns: int
    """How many replies ended at their token limit."""
    versions: dict[str, float]
    """The weight versions that sampled it, oldest first, each with the earliest time that it is known to be in use."""
