"""The one place where tokens wait."""

from array import array
from bisect import bisect_left, bisect_right

from .events import Alternatives, CallPart, Delta, Step, Text, TokenError, WeightVersion, updated_versions
from .vocabulary import Vocabulary


class Ledger:
    """A choice's tokens, in order. Parsers read `raw`; tokens leave through `release` alone, so each leaves once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.raw = bytearray()
        self.offsets = array("Q", [0])
        """Token i is `raw[offsets[i]:offsets[i + 1]]`."""
        self.added: dict[int, int] = {}
        """The IDs of added tokens, by the offset at which each starts."""
        self.last_added_end = 0
        self._released = 0
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []
        self._scored = self._ranked = 0
        """How many logprobs, and lists of alternatives, each token has: 0 or 1."""
        self._pieces, self._added_ids = vocabulary.pieces, vocabulary.added
        self._versions: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append(self, step: Step) -> None:
        ids, logprobs, alternatives = step.ids, step.logprobs, step.alternatives
        if len(logprobs) != len(ids) * self._scored or (
            (alternatives or self._ranked) and len(alternatives) != len(ids) * self._ranked
        ):
            self._take_columns_from(step)
        if step.weight_versions:
            self._versions = updated_versions(self._versions, step.weight_versions)
        self._ids += ids
        self._logprobs += logprobs
        if alternatives:
            self._alternatives += alternatives
        raw = self.raw
        for token in ids:
            if token in self._added_ids:
                self.added[len(raw)] = token
                self.last_added_end = len(raw) + len(self._pieces[token])
            raw += self._pieces[token]
            self.offsets.append(len(raw))

    def token_at(self, offset: int) -> int:
        """The position of the token that holds this byte."""
        return bisect_right(self.offsets, offset) - 1

    def tokens_before(self, offset: int) -> int:
        """How many tokens start before this byte."""
        return bisect_left(self.offsets, offset)

    def keep_through(self, end: int) -> int:
        """Discard the tokens after the one in which a match ends. Returns how many there were."""
        kept = self.tokens_before(end)
        discarded = len(self) - kept
        waiting = kept - self._released
        del self._ids[waiting:], self._logprobs[waiting:], self._alternatives[waiting:]
        del self.offsets[kept + 1 :], self.raw[self.offsets[kept] :]
        return discarded

    def release(self, settled: int, events: list[Text | CallPart]) -> Delta:
        """Hand over, with `events`, the waiting tokens that end by the offset `settled`."""
        ids, logprobs, alternatives = self._ids, self._logprobs, self._alternatives
        if settled == len(self.raw):
            self._ids, self._logprobs, self._alternatives = [], [], []
            self._released += len(ids)
            return Delta(events, ids, logprobs, alternatives)
        count = bisect_right(self.offsets, settled, self._released) - 1 - self._released
        delta = Delta(events, ids[:count], logprobs[:count], alternatives[:count])
        del ids[:count], logprobs[:count], alternatives[:count]
        self._released += count
        return delta

    def weight_versions(self) -> list[WeightVersion]:
        starts = [(start, version) for start, version in self._versions if start < len(self)]
        ends = [start for start, _ in starts[1:]] + [len(self)]
        return [WeightVersion(version, (start, end)) for (start, version), end in zip(starts, ends, strict=False)]

    def _take_columns_from(self, step: Step) -> None:
        """The first tokens decide whether all have logprobs, and alternatives."""
        count, scored, ranked = len(step.ids), len(step.logprobs), len(step.alternatives)
        if len(self) or not {scored, ranked} <= {0, count}:
            raise TokenError(
                f"the step at token {len(self)} has {count} IDs, {scored} logprobs and {ranked} lists of alternatives"
            )
        self._scored, self._ranked = min(scored, 1), min(ranked, 1)
