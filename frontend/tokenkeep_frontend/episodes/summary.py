"""An episode in a few figures."""

from collections import Counter
from typing import Any

from msgspec import Struct

from .tree import Tree


class Summary(Struct, kw_only=True):
    id: str
    status: str
    reward: float | None
    metadata: Any
    turns: int
    sampled_tokens: int
    branches: dict[str, int]
    """How many there are for each reason."""


def summary_of(tree: Tree) -> Summary:
    episode, branches = tree.episode, tree.branches()
    return Summary(
        id=episode.id,
        status=episode.status,
        reward=episode.reward,
        metadata=episode.metadata,
        turns=len(branches),
        sampled_tokens=tree.sampled_tokens(),
        branches=dict(Counter(str(branch.reason) for branch in branches.values() if branch).most_common()),
    )
