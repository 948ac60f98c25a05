"""Logprob entries, as chat and Responses send them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

import msgspec
from msgspec import Raw, Struct

from tokenkeep import Vocabulary
from tokenkeep.events import Alternatives

from . import spellings


class Alternative(Struct, gc=False):
    token: str
    token_id: int
    logprob: float
    bytes: Raw


class Entry(Alternative, gc=False):
    top_logprobs: Sequence[Alternative]


class Entries(dict[int, tuple[str, Raw]]):
    """Each token's name and its `bytes` as JSON, worked out once for all requests."""

    def __init__(self, vocabulary: Vocabulary, *, by_id: bool) -> None:
        self._pieces = vocabulary.pieces
        self._by_id = by_id

    def __missing__(self, token: int) -> tuple[str, Raw]:
        piece = self._pieces[token]
        self[token] = spellings.token_name(token, piece, by_id=self._by_id), Raw(msgspec.json.encode(list(piece)))
        return self[token]

    def of(self, ids: list[int], logprobs: list[float], alternatives: list[Alternatives]) -> list[Entry]:
        entries = []
        for token, logprob, row in zip(ids, logprobs, alternatives or repeat(()), strict=False):
            name, piece = self[token]
            top = [Alternative(self[other][0], other, score, self[other][1]) for score, other in row] if row else ()
            entries.append(Entry(name, token, logprob, piece, top))
        return entries


entries_for = lru_cache(maxsize=8)(Entries)
