"""An episode's tree, as the sequences that a trainer reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, TypeVar

import numpy as np

from ..engines.experts import Integers
from .records import Branch, StoredImage, StoredTurn
from .tree import Tree

Value = TypeVar("Value")

_CONSTRAINED = ("constrained", "a grammar masked the model's choices, so a forward pass gives other logprobs")


@dataclass
class Sample:
    """From a root to a leaf. Its columns are made when they are read: together they may be far larger than the tree."""

    number: int
    branch: Branch | None
    base: "Sample | None" = None
    """The earlier sample that has the turn from which this one branches."""
    shared: int = 0
    """How many turns it shares with `base`. They are trained in earlier samples."""
    start: int = 0
    """How many tokens those have."""
    own: list[StoredTurn] = field(default_factory=list)

    def __len__(self) -> int:
        return self.start + sum(map(len, self.own))

    def path(self) -> list[StoredTurn]:
        parts, sample = [self.own], self
        while sample.base is not None:
            parts.append(sample.base.own[: sample.shared - sample.base.shared])
            sample = sample.base
        return list(chain.from_iterable(reversed(parts)))

    def trained(self) -> Iterator[tuple[int, StoredTurn]]:
        """Each turn that has loss 1 here, after the count of tokens with loss 0 that come just before its own."""
        untrained = self.start
        for turn in self.own:
            yield untrained + len(turn.prompt.added), turn
            untrained = 0

    def trained_tokens(self) -> int:
        return sum(len(turn.tokens.ids) for turn in self.own)

    def column(self, of_turn: Callable[[StoredTurn], Iterable[Value]], blank: Value) -> Iterator[Value]:
        """A value for each token, which is `blank` where the loss is 0."""
        return chain.from_iterable(chain(repeat(blank, gap), of_turn(turn)) for gap, turn in self.trained())

    def packed_ids(self) -> Integers:
        return np.concatenate([part for turn in self.path() for part in (turn.prompt.added, turn.tokens.ids)])

    def input_ids(self) -> Iterator[int]:
        return iter(self.packed_ids().data)

    def loss_mask(self) -> Iterator[int]:
        return self.column(lambda turn: repeat(1, len(turn.tokens.ids)), 0)

    def logprobs(self) -> Iterator[float]:
        return self.column(lambda turn: turn.tokens.logprobs.tolist(), 0.0)

    def experts(self) -> list[Integers]:
        """In parts, with a row for each token. The last token went through no experts, and its row is zeros."""
        parts = [turn.arrays.experts for turn in self.path() if turn.arrays.experts is not None]
        missing = len(self) - sum(map(len, parts))
        return [*parts, np.zeros((missing, *parts[0].shape[1:]), np.uint8)]

    def images(self) -> list[StoredImage]:
        return [image for turn in self.path() for image in turn.prompt.images]

    def turns(self) -> list[dict[str, Any]]:
        return _describe_all(self.path(), 0)

    def own_turns(self) -> list[dict[str, Any]]:
        return _describe_all(self.own, self.start)


def samples_of(tree: Tree) -> list[Sample]:
    """They need the store no more."""
    turns = tree.turns()
    samples: list[Sample] = []
    # For each turn: the first sample that has it, and that sample's turns and tokens through it.
    homes: dict[int | None, tuple[Sample | None, int, int]] = {None: (None, 0, 0)}
    for key, branch in tree.branches().items():
        turn = turns[key]
        home, depth, length = homes[turn.prompt.parent]
        if branch or home is None:
            home = Sample(len(samples), branch, home, depth, length)
            samples.append(home)
        home.own.append(turn)
        homes[key] = home, depth + 1, length + len(turn)
    return samples


def _describe_all(turns: list[StoredTurn], end: int) -> list[dict[str, Any]]:
    described = []
    for turn in turns:
        end += len(turn)
        described.append(_describe(turn, end - len(turn.tokens.ids), end))
    return described


def _describe(turn: StoredTurn, start: int, end: int) -> dict[str, Any]:
    outcome, sampling = turn.outcome, turn.prompt.sampling
    spans = []
    for kind, first, last, first_byte, last_byte, index in outcome.spans or ():
        span = {"kind": kind, "tokens": [start + first, start + last], "bytes": [first_byte, last_byte]}
        spans.append(span if index is None else span | {"index": index})
    warnings = outcome.warnings
    if sampling and sampling["grammar"]:
        warnings = [*warnings, _CONSTRAINED]
    if sampling and outcome.seed is not None:
        sampling = sampling | {"seed": outcome.seed}
    return {
        "tokens": [start, end],
        "finish_reason": outcome.finish_reason,
        "sampling": sampling,
        "warnings": [{"code": code, "message": message} for code, message in warnings],
        "spans": None if outcome.spans is None else spans,
        "weight_versions": [
            {"version": version, "tokens": [start + first, start + last]}
            for version, first, last in outcome.weight_versions
        ],
    }
