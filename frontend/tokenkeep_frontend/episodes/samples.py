"""An episode's tree, as the sequences that a trainer reads."""

from typing import Any

from tokenkeep.events import Span, WeightVersion

from ..core.sample import Sample, SampleTurn, top_columns
from .records import Columns, StoredTurn
from .roles import lines_of
from .tree import Tree

_NO_TURN = 0
_CONSTRAINED = ("constrained", "a grammar masked the model's choices, so a forward pass gives other logprobs")


def samples_of(tree: Tree) -> list[Sample]:
    """One for each leaf."""
    turns, columns = tree.turns, tree.episode.settings.columns
    samples: list[Sample] = []
    # For each turn: the sample that trains it, and that sample's turns and tokens through it.
    homes: dict[int, tuple[Sample | None, int, int]] = {_NO_TURN: (None, 0, 0)}
    # A trainer may drop `side` and `discarded` samples, so a shared turn is trained in a sample of another role.
    for line in sorted(lines_of(tree), key=lambda line: line.role not in ("main", "subagent")):
        untrained, key = [], line.leaf
        while key not in homes:
            untrained.append(key)
            key = turns[key].prompt.parent or _NO_TURN
        base, depth, length = homes[key]
        sample = Sample([], line.number, line.role, line.agent, line.branch, base, shared=depth, start=length)
        for key in reversed(untrained):
            sample.own.append(_sample_turn(turns[key], columns))
            depth, length = depth + 1, length + len(turns[key])
            homes[key] = sample, depth, length
        samples.append(sample)
    return sorted(samples, key=lambda sample: sample.number)


def _sample_turn(turn: StoredTurn, kept: Columns) -> SampleTurn:
    outcome, tokens, sampling = turn.outcome, turn.tokens, turn.prompt.sampling
    warnings = outcome.warnings
    if sampling and sampling["grammar"]:
        warnings = [*warnings, _CONSTRAINED]
    if sampling and outcome.seed is not None:
        sampling = sampling | {"seed": outcome.seed}
    return SampleTurn(
        given=turn.prompt.added,
        sampled=tokens.ids,
        columns={"logprobs": tokens.logprobs, **top_columns(tokens.alternatives, kept.top_logprobs), **turn.columns},
        images=turn.prompt.images,
        finish_reason=outcome.finish_reason,
        spans=None if outcome.spans is None else [_span(*each) for each in outcome.spans],
        weight_versions=[WeightVersion(version, (first, last)) for version, first, last in outcome.weight_versions],
        warnings=[{"code": code, "message": message} for code, message in warnings],
        sampling=sampling,
    )


def _span(kind: Any, first: int, last: int, first_byte: int, last_byte: int, index: int | None) -> Span:
    return Span(kind, (first, last), (first_byte, last_byte), index)
