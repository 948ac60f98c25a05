"""The one place where tokens wait."""

from array import array
from bisect import bisect_left, bisect_right

from .events import Alternatives, CallPart, Delta, Step, Text, TokenError, WeightVersion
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
        self._released = 0
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []
        self._columns: tuple[bool, bool] | None = None
        self._versions: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append(self, step: Step) -> None:
        if step.weight_versions:
            first = step.weight_versions[0][0]
            self._versions = [*(known for known in self._versions if known[0] < first), *step.weight_versions]
        count = len(step.ids)
        if count and self._columns is None:
            self._columns = (bool(step.logprobs), bool(step.alternatives))
        scored, ranked = self._columns or (False, False)
        if len(step.logprobs) != count * scored or len(step.alternatives) != count * ranked:
            raise TokenError(
                f"the step at token {len(self)} has {count} IDs, "
                f"{len(step.logprobs)} logprobs and {len(step.alternatives)} lists of alternatives"
            )
        self._ids += step.ids
        self._logprobs += step.logprobs
        self._alternatives += step.alternatives
        raw, pieces, added = self.raw, self.vocabulary.pieces, self.vocabulary.added
        for token in step.ids:
            if token in added:
                self.added[len(raw)] = token
            raw += pieces[token]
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
