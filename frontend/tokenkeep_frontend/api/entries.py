"""Logprob entries as JSON, for chat and Responses. They are most of a reply's bytes, and of its cost."""

from collections.abc import Sequence
from functools import lru_cache
from operator import add

from msgspec.json import encode

from tokenkeep import Completion, Delta, Vocabulary
from tokenkeep.events import Alternatives

from ..pacing.pieces import LongValue, array_of
from ..pacing.slices import tokens_per_slice
from . import spellings

_NO_ALTERNATIVES = b',"top_logprobs":[]}'
_BETWEEN = _NO_ALTERNATIVES + b","


class Entries(dict[int, bytes]):
    """Maps a token to the JSON of its entry, up to the logprob's value. All requests share this cache."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._pieces = vocabulary.pieces
        self._by_id = by_id

    def __missing__(self, token: int) -> bytes:
        fields = {"token": self.name(token), "token_id": token, "bytes": list(self._pieces[token])}
        self[token] = encode(fields)[:-1] + b',"logprob":'
        return self[token]

    def name(self, token: int) -> str:
        return spellings.token_name(token, self._pieces[token], by_id=self._by_id)

    def joined(self, ids: Sequence[int], logprobs: Sequence[float], alternatives: Sequence[Alternatives]) -> bytes:
        """The entries of one or more tokens, with commas between."""
        if alternatives:
            rows = (b",".join([self[token] + encode(score) + b"}" for score, token in row]) for row in alternatives)
            parts = zip(ids, logprobs, rows, strict=True)
            return b",".join([b'%s%s,"top_logprobs":[%s]}' % (self[t], encode(score), row) for t, score, row in parts])
        if len(ids) == 1:
            return self[ids[0]] + encode(logprobs[0]) + _NO_ALTERNATIVES
        scores = encode(logprobs)[1:-1].split(b",")
        return _BETWEEN.join(map(add, map(self.__getitem__, ids), scores)) + _NO_ALTERNATIVES

    def array(self, tokens: Delta | Completion) -> LongValue:
        """The entries as a JSON array for `encode_document`. Tokens that are added after this call are left out."""
        ids, logprobs, alternatives = tokens.ids, tokens.logprobs, tokens.alternatives
        count, size = len(ids), tokens_per_slice(len(alternatives[0]) if alternatives else 0)
        slices = (slice(start, min(start + size, count)) for start in range(0, count, size))
        return array_of(self.joined(ids[each], logprobs[each], alternatives[each]) for each in slices)


entries_for = lru_cache(maxsize=8)(Entries)
