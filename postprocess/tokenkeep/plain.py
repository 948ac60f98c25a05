"""A short cut for the usual step of a stream: one token of plain text, in plain text."""

from collections.abc import Callable
from functools import lru_cache

from .events import Delta, Step, Text, TextKind, TokenError
from .vocabulary import Vocabulary

_LONGEST_RUN = 512


class _PlainLengths(dict[int, int]):
    """For each token, its length if it is whole characters that wake no parser and begin no stop; else 0."""

    def __init__(self, vocabulary: Vocabulary, find_waking_byte: Callable[[bytes], object]) -> None:
        self._vocabulary = vocabulary
        self._find_waking_byte = find_waking_byte

    def __missing__(self, token: int) -> int:
        piece = self._vocabulary.pieces[token]
        is_text = token not in self._vocabulary.added and piece.decode(errors="ignore").encode() == piece
        self[token] = len(piece) if is_text and not self._find_waking_byte(piece) else 0
        return self[token]


_plain_lengths = lru_cache(maxsize=8)(_PlainLengths)


class PlainRun:
    """Tokens whose deltas are known without asking the keeper, which reads them later as one step.

    Its result is chunk-blind, so that changes nothing, and `confirm` checks that it did not. Under load each token
    finds the CPU's caches cold, and costs by how much code it touches. This touches a tenth as much.
    """

    def __init__(
        self, vocabulary: Vocabulary, kind: TextKind, find_waking_byte: Callable[[bytes], object], end: int
    ) -> None:
        self.kind = kind
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._vocabulary = vocabulary
        self._lengths = _plain_lengths(vocabulary, find_waking_byte)
        self._end = end

    def take(self, token: int, logprob: float | None) -> bool:
        """Returns whether the token was plain. If not, it is the keeper's to read, after this run."""
        length = self._lengths[token]
        if not length or len(self.ids) == _LONGEST_RUN:
            return False
        self._end += length
        self.ids.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
        return True

    def last_delta(self) -> Delta:
        """What the keeper would have given for the token that was taken last."""
        piece = self._vocabulary.pieces[self.ids[-1]]
        text = Text(self.kind, piece.decode(), self._end - len(piece), self._end)
        return Delta([text], self.ids[-1:], self._logprobs[-1:], [])

    def as_step(self) -> Step:
        return Step(self.ids, self._logprobs)

    def confirm(self, delta: Delta) -> None:
        """Check the keeper's delta for `as_step` against what was given out."""
        events = [(event.kind, event.end) if isinstance(event, Text) else None for event in delta.events]
        if events != [(self.kind, self._end)] or delta.ids != self.ids or delta.finish:
            raise TokenError("tokens that were delivered as plain text turned out not to be")
