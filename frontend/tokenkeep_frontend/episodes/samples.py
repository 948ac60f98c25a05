"""An episode's tree, as the sequences that a trainer reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np

from ..engines.experts import Integers
from .branches import branches_of
from .records import Branch, Outcome, StoredImage, StoredTurn
from .tree import Tree

Value = TypeVar("Value")


@dataclass
class Sample:
    """From a root to a leaf. Its columns are made when they are read: together they may be far larger than the tree."""

    path: list[StoredTurn]
    shared: int
    """So many of its first turns are trained in an earlier sample."""
    branch: Branch | None

    def __len__(self) -> int:
        return sum(len(turn.tokens.added) + len(turn.tokens.ids) for turn in self.path)

    def trained(self) -> Iterator[tuple[int, StoredTurn]]:
        """Each turn that has loss 1 here, after the count of tokens with loss 0 that come just before its own."""
        untrained = sum(len(turn.tokens.added) + len(turn.tokens.ids) for turn in self.path[: self.shared])
        for turn in self.path[self.shared :]:
            yield untrained + len(turn.tokens.added), turn
            untrained = 0

    def trained_tokens(self) -> int:
        return sum(len(turn.tokens.ids) for _, turn in self.trained())

    def column(self, of_turn: Callable[[StoredTurn], Iterable[Value]], blank: Value) -> Iterator[Value]:
        """A value for each token, which is `blank` where the loss is 0."""
        return chain.from_iterable(chain(repeat(blank, gap), of_turn(turn)) for gap, turn in self.trained())

    def input_ids(self) -> Iterator[int]:
        return chain.from_iterable(chain(turn.tokens.added, turn.tokens.ids) for turn in self.path)

    def loss_mask(self) -> Iterator[int]:
        return self.column(lambda turn: repeat(1, len(turn.tokens.ids)), 0)

    def logprobs(self) -> Iterator[float]:
        return self.column(lambda turn: turn.tokens.logprobs, 0.0)

    def experts(self) -> list[Integers]:
        """In parts, with a row for each token. The last token went through no experts, and its row is zeros."""
        parts = [turn.arrays.experts for turn in self.path if turn.arrays.experts is not None]
        missing = len(self) - sum(map(len, parts))
        return [*parts, np.zeros((missing, *parts[0].shape[1:]), np.uint8)]

    def images(self) -> list[StoredImage]:
        return [image for turn in self.path for image in turn.images]

    def turns(self) -> list[dict[str, Any]]:
        described, end = [], 0
        for turn in self.path:
            start = end + len(turn.tokens.added)
            end = start + len(turn.tokens.ids)
            described.append(_describe(turn.outcome, start, end))
        return described


def samples_of(tree: Tree) -> list[Sample]:
    """They need the store no more."""
    by_key = {turn.node.key: turn for turn in tree.turns()}
    samples: list[Sample] = []
    # For each turn, the first sample that has it, and that sample's length through it.
    homes: dict[int | None, tuple[Sample, int]] = {}
    for key, branch in branches_of(turn.node for turn in by_key.values()).items():
        turn = by_key[key]
        home, depth = homes.get(turn.node.parent, (None, 0))
        if branch or home is None:
            home = Sample([] if home is None else home.path[:depth], depth, branch)
            samples.append(home)
        home.path.append(turn)
        homes[key] = home, depth + 1
    return samples


def _describe(outcome: Outcome, start: int, end: int) -> dict[str, Any]:
    spans = []
    for kind, first, last, first_byte, last_byte, index in outcome.spans or ():
        span = {"kind": kind, "tokens": [start + first, start + last], "bytes": [first_byte, last_byte]}
        spans.append(span if index is None else span | {"index": index})
    return {
        "tokens": [start, end],
        "finish_reason": outcome.finish_reason,
        "warnings": [{"code": code, "message": message} for code, message in outcome.warnings],
        "spans": None if outcome.spans is None else spans,
        "weight_versions": [
            {"version": version, "tokens": [start + first, start + last]}
            for version, first, last in outcome.weight_versions
        ],
    }
