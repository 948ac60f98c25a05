"""A sample: one sequence of tokens for a trainer, made of turns.

Each turn holds only its own tokens, and samples share the turns that they have in common. A column for the whole
sequence is made when it is read, since all samples together may be far larger than their turns.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenkeep.events import Alternatives, Span, Stop, WeightVersion

Reason = Literal["resampled", "history_changed", "tools_changed", "reasoning_dropped"]
Role = Literal["subagent", "discarded", "side", "main"]

NO_LABEL = -100
"""The label that PyTorch's cross-entropy ignores."""

Integers = NDArray[np.integer[Any]]
Arrays = dict[str, NDArray[Any]]
"""A turn's columns, with the names and the form in which a store keeps them."""


class SampleColumn(NamedTuple):
    setting: str
    """The setting that turns this column on."""
    dtype: type[np.number[Any]]
    depth: int = 0
    """How many levels of lists a token's value has."""
    covers_prompt: bool = False
    """Whether prompt tokens have values too.

    If so, a turn's rows continue those of the turn before, up to its last token.
    """


SAMPLE_COLUMNS = {
    "logprobs": SampleColumn("logprobs", np.float64),
    "top_token_ids": SampleColumn("top_logprobs", np.int32, 1),
    "top_logprobs": SampleColumn("top_logprobs", np.float64, 1),
    "sampling_mask": SampleColumn("sampling_mask", np.int32, 1),
    "sampling_logprobs": SampleColumn("sampling_mask", np.float64),
    "routed_experts": SampleColumn("routed_experts", np.int32, 2, covers_prompt=True),
}


def smallest(numbers: Integers) -> Integers:
    """The numbers in the smallest type that holds them and that PyTorch can compute with."""
    low, high = (numbers.min(), numbers.max()) if numbers.size else (0, 0)
    for kind in np.uint8, np.int16:
        if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
            return numbers.astype(kind, copy=False)
    return numbers


class Branch(Struct, frozen=True):
    reason: Reason
    message: int
    """The index of the first message that differs."""
    sample: int | None = None
    """The number of the sample that this one branched from, if the two share a turn."""


class StoredImage(NamedTuple):
    media_type: str
    data: bytes
    start: int
    """The position of the image's first pad token, which is the same in every sample that has its turn."""
    end: int


@dataclass
class Ragged:
    """Lists of different lengths, one after the other in an array."""

    values: NDArray[Any]
    sizes: NDArray[Any]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the lists would have if they were padded to the longest."""
        return len(self.sizes), int(self.sizes.max(initial=0))

    def __iter__(self) -> Iterator[list[int]]:
        start = 0
        for size in self.sizes.tolist():
            yield self.values[start : start + size].tolist()
            start += size


@dataclass
class _Top:
    """The logprobs or the IDs of each token's alternatives. The harness may have asked for more than the trainer."""

    alternatives: Sequence[Alternatives]
    width: int
    side: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.alternatives), self.width

    def __iter__(self) -> Iterator[list[float]]:
        return ([pair[self.side] for pair in row[: self.width]] for row in self.alternatives)


def top_columns(alternatives: Sequence[Alternatives], width: int) -> dict[str, Any]:
    if not width:
        return {}
    return {"top_token_ids": _Top(alternatives, width, 1), "top_logprobs": _Top(alternatives, width, 0)}


class SampleTurn(Struct, frozen=True, kw_only=True):
    """The tokens that the model was given since the turn before, and those that it then sampled.

    Token positions in `stop`, `spans` and `weight_versions` count from the first sampled token.
    """

    given: NDArray[Any]
    sampled: NDArray[Any]
    columns: Mapping[str, Any] = {}
    """The turn's columns, by their names in `SAMPLE_COLUMNS`. Each is an array, or another iterable with a `shape`."""
    images: Sequence[StoredImage] = ()
    finish_reason: str | None = None
    stop: Stop | None = None
    spans: list[Span] | None = None
    weight_versions: list[WeightVersion] = []
    warnings: list[dict[str, str]] = []
    sampling: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.given) + len(self.sampled)

    def column(self, name: str) -> Iterable[Any]:
        values: Iterable[Any] = self.columns.get(name, ())
        return values.tolist() if isinstance(values, np.ndarray) else values


@dataclass
class Sample:
    own: list[SampleTurn] = field(default_factory=list)
    """The turns that have loss 1 here."""
    number: int = 0
    role: Role = "main"
    agent: str | None = None
    branch: Branch | None = None
    base: "Sample | None" = None
    """The sample that trains the last turn before this one's own."""
    shared: int = 0
    """How many turns come before `own`. They are trained in other samples."""
    start: int = 0
    """How many tokens those turns have."""

    def __len__(self) -> int:
        return self.start + sum(map(len, self.own))

    def turns(self) -> list[SampleTurn]:
        parts, sample = [self.own], self
        while sample.base is not None:
            parts.append(sample.base.own[: sample.shared - sample.base.shared])
            sample = sample.base
        return list(chain.from_iterable(reversed(parts)))

    def trained(self) -> Iterator[tuple[int, SampleTurn]]:
        """Yields each turn in `own` as (count of tokens with loss 0 just before its sampled tokens, turn)."""
        untrained = self.start
        for turn in self.own:
            yield untrained + len(turn.given), turn
            untrained = 0

    def trained_tokens(self) -> int:
        return sum(len(turn.sampled) for turn in self.own)

    def input_ids(self) -> NDArray[Any]:
        return np.concatenate([part for turn in self.turns() for part in (turn.given, turn.sampled)])

    def loss_mask(self) -> Iterator[int]:
        return self._spread((repeat(1, len(turn.sampled)) for turn in self.own), 0)

    def labels(self) -> Iterator[int]:
        return self._spread((turn.sampled.tolist() for turn in self.own), NO_LABEL)

    def column(self, name: str) -> Iterator[Any]:
        """A value for each of `input_ids`."""
        if SAMPLE_COLUMNS[name].covers_prompt:
            return map(np.ndarray.tolist, chain.from_iterable(self.parts(name)))
        blank: Any = [] if SAMPLE_COLUMNS[name].depth else 0.0
        return self._spread((turn.column(name) for turn in self.own), blank)

    def parts(self, name: str) -> list[NDArray[Any]]:
        """Each turn's part of a column that covers the prompt.

        The model never read the last token, so its row is zero.
        """
        parts = [turn.columns[name] for turn in self.turns()]
        missing = len(self) - sum(map(len, parts))
        return [*parts, np.zeros((missing, *parts[0].shape[1:]), np.uint8)]

    def row_shape(self, name: str) -> tuple[int, ...]:
        """The largest shape that one token's value has in this column."""
        return max(tuple(turn.columns[name].shape[1:]) for turn in self.own)

    def images(self) -> list[StoredImage]:
        return [image for turn in self.turns() for image in turn.images]

    def _spread(self, by_turn: Iterable[Iterable[Any]], blank: Any) -> Iterator[Any]:
        pairs = zip(self.trained(), by_turn, strict=True)
        return chain.from_iterable(chain(repeat(blank, gap), values) for (gap, _), values in pairs)


def with_ranges(turns: Iterable[SampleTurn], start: int = 0) -> Iterator[tuple[SampleTurn, int, int]]:
    """Each turn with the range of its sampled tokens, if the turns begin at `start`."""
    end = start
    for turn in turns:
        end += len(turn)
        yield turn, end - len(turn.sampled), end


def shifted(spans: Iterable[Span], by: int) -> list[Span]:
    return [Span(span.kind, (span.tokens[0] + by, span.tokens[1] + by), span.bytes, span.index) for span in spans]
