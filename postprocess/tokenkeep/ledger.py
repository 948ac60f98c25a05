"""The one place where tokens wait."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from .columns import Columns, columns_of, cut, extend
from .events import CallPart, Delta, Step, Text, TokenError, WeightVersion, updated_versions
from .vocabulary import Vocabulary

_WORDS = {"ids": "IDs", "alternatives": "lists of alternatives"}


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
        self.resumed = 0
        """How many leading tokens an earlier keeper delivered before it was paused."""
        self._released = 0
        self._waiting: Columns | None = None
        self.names: set[str] = set()
        """The columns that the first token had, and that every other must have."""
        self._only_logprobs = False
        self._pieces, self._added_ids = vocabulary.pieces, vocabulary.added
        self._versions: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def all_released(self) -> bool:
        """Whether no token is waiting, which also means that every byte is settled."""
        return self._waiting is None

    def append(self, step: Step) -> None:
        columns = columns_of(step)
        ids = columns["ids"]
        # Most steps have only IDs and logprobs, like the steps before them, and need no full check.
        if not (self._only_logprobs and len(columns) == 2 and len(step.logprobs) == len(ids) > 0):
            self._check(columns)
        if step.weight_versions:
            self.note_versions(step.weight_versions)
        if self._waiting is None:
            self._waiting = columns
        else:
            extend(self._waiting, columns)
        raw = self.raw
        for token in ids:
            if token in self._added_ids:
                self.added[len(raw)] = token
                self.last_added_end = len(raw) + len(self._pieces[token])
            raw += self._pieces[token]
            self.offsets.append(len(raw))

    def note_versions(self, versions: Sequence[tuple[int, str]]) -> None:
        shifted = [(self.resumed + start, version) for start, version in versions]
        self._versions = updated_versions(self._versions, shifted)

    def count_as_resumed(self) -> None:
        """Treat the tokens so far as delivered, even if their bytes are not settled. The next step sets the columns."""
        self.resumed = self._released = len(self)
        self._waiting, self.names = None, set()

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
        if self._waiting:
            self._waiting = cut(self._waiting, 0, max(0, kept - self._released))
        del self.offsets[kept + 1 :], self.raw[self.offsets[kept] :]
        return discarded

    def release(self, settled: int, events: list[Text | CallPart]) -> Delta:
        """Hand over, with `events`, the waiting tokens that end by the offset `settled`."""
        leaving = self._waiting
        if leaving is None:
            return Delta(events, [], [], [])
        if settled == len(self.raw):
            self._waiting = None
        else:
            count = bisect_right(self.offsets, settled, self._released) - 1 - self._released
            if count <= 0:  # this holds throughout a jailed call, where copying the waiting tokens would be quadratic
                return Delta(events, [], [], [])
            leaving, self._waiting = cut(leaving, 0, count), cut(leaving, count)
        ids = leaving.pop("ids")
        self._released += len(ids)
        return Delta(events, ids, leaving.pop("logprobs", []), leaving.pop("alternatives", []), None, leaving)

    def weight_versions(self) -> list[WeightVersion]:
        # An output that was resumed may name the same version twice in a row.
        starts = [next(run) for _, run in groupby(self._versions, key=itemgetter(1))]
        starts = [(start, version) for start, version in starts if start < len(self)]
        ends = [start for start, _ in starts[1:]] + [len(self)]
        return [WeightVersion(version, (start, end)) for (start, version), end in zip(starts, ends, strict=False)]

    def _check(self, columns: Columns) -> None:
        count = len(columns["ids"])
        if count and not self.names:
            self.names = set(columns)
            self._only_logprobs = self.names == {"ids", "logprobs"}
        if count and columns.keys() != self.names:
            raise self._uneven(columns)
        for values in columns.values():
            if len(values) != count:
                raise self._uneven(columns)

    def _uneven(self, columns: Columns) -> TokenError:
        names = ["ids", *sorted(self.names.union(columns) - {"ids"})]
        counts = ", ".join(f"{len(columns.get(name, ()))} {_WORDS.get(name, name)}" for name in names)
        return TokenError(f"the step at token {len(self)} has {counts}: a column is for all tokens or for none")
