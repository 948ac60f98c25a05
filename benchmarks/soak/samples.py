"""The sixth law, checked from an episode's samples and from what its harness received."""

from collections import Counter
from dataclasses import dataclass

from msgspec import Struct

from .reply import Wrong
from .scoring import Weights, logprobs_of


class SampledTurn(Struct):
    tokens: tuple[int, int]
    weight_versions: list[Weights]


class Sample(Struct):
    input_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    turns: list[SampledTurn]

    def trained(self) -> list[SampledTurn]:
        """It also lists the turns that it shares with an earlier sample, which have loss 0 here."""
        return [turn for turn in self.turns if any(self.loss_mask[slice(*turn.tokens)])]


class Finished(Struct):
    status: str
    reward: float | None
    samples: list[Sample]


@dataclass(frozen=True)
class Delivered:
    """A turn whose reply came whole."""

    ids: list[int]
    prompt: list[int]
    """Empty if the harness asked for text alone."""


def check_samples(samples: list[Sample], delivered: list[Delivered]) -> None:
    for sample in samples:
        _check_on_policy(sample)
    trained = Counter(tuple(sample.input_ids[slice(*turn.tokens)]) for sample in samples for turn in sample.trained())
    received = Counter(tuple(turn.ids) for turn in delivered)
    if received - trained:
        raise Wrong("a turn that was delivered has loss 1 in no sample")
    if trained - received:
        raise Wrong("a turn has loss 1 twice, or was never delivered")
    for turn in delivered:
        sequence = turn.prompt + turn.ids
        if turn.prompt and not any(sample.input_ids[: len(sequence)] == sequence for sample in samples):
            raise Wrong("no sample begins with the prompt and the tokens that a reply had")


def _check_on_policy(sample: Sample) -> None:
    ids = sample.input_ids
    mask, logprobs = [0] * len(ids), [0.0] * len(ids)
    for turn in sample.trained():
        start, end = turn.tokens
        mask[start:end] = [1] * (end - start)
        logprobs[start:end] = logprobs_of(ids[:start], ids[start:end], turn.weight_versions)
    if sample.loss_mask != mask:
        raise Wrong("a sample's loss mask is not that of its turns")
    if sample.logprobs != logprobs:
        raise Wrong("a sample is off policy: a logprob is not that of the tokens before it, under its weight version")
