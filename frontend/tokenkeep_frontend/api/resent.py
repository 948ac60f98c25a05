"""An agent sends the bytes of its last request again. The messages among them need not even be scanned.

A body is hashed in blocks, and each hash covers all the blocks before it. Two bodies that begin with the same blocks
have the same items in them. So those are cut out, and a stand-in keeps the JSON whole.
"""

import secrets
from bisect import bisect_right
from typing import Any, NamedTuple

import xxhash
from msgspec import Raw

from ..core import limits
from ..core.cache import Cache
from .body import most_values

SEED = secrets.randbits(64)

_BLOCK = 1 << 14
_CHANGING = 4  # The last items are not remembered, since harnesses move their cache marks along them.
_HEAD = 1024  # A history is located in its body by this many first bytes, since a search for all of it is slow.
_STAND_IN = b'"%s"' % secrets.token_hex(16).encode()


class _Known(NamedTuple):
    """The first items of a history."""

    key: bytes = b""
    start: int = 0
    end: int = 0
    """`start` and `end` are the offsets of these items in the body."""
    items: tuple[Any, ...] = ()
    size: int = 0
    values: int = 0


class Resent:
    def __init__(self, data: bytes, route: str, cache: Cache) -> None:
        self._data, self._cache = data, cache
        hasher, self._keys = xxhash.xxh3_128(route.encode(), SEED), list[bytes]()
        for end in range(_BLOCK, len(data), _BLOCK):
            hasher.update(memoryview(data)[end - _BLOCK : end])
            self._keys.append(hasher.digest())
        self._known = known = next(filter(None, cache.get_all(self._keys)[::-1]), _Known())
        self.rest = data[: known.start] + _STAND_IN + data[known.end :] if known.items else data
        """The body to decode."""
        if known.items and known.values + most_values(self.rest) > limits.JSON_CONTAINERS:
            self.rest = data  # the limit is on the whole body

    def take_known(self, raws: list[Raw]) -> list[Any]:
        """The items that were cut out of this history. Their stand-in is removed from `raws`."""
        if raws[:1] == [Raw(_STAND_IN)]:
            del raws[0]
        else:  # nothing was cut, or the body has the field twice
            self._known = _Known()
        return list(self._known.items)

    def remember(self, history: Raw, raws: list[Raw], items: list[Any]) -> None:
        """Cache the start of this history for the next request.

        `raws` are its JSON objects, and `items` are what was read from them. Each item has a `size`.
        """
        data, known = self._data, self._known
        if not self._keys or len(raws) <= _CHANGING:
            return
        start = known.start
        if not known.items:
            head = memoryview(history)[:_HEAD]
            place = data.find(head)
            if data.find(head, place + 1) >= 0:  # The same bytes occur twice, so the history's place is not certain.
                return
            start = data.index(b"{", place)
        ends = [known.end or start]
        for raw in raws[:-_CHANGING]:
            ends.append(data.index(b"{", ends[-1]) + len(raw))
        blocks = ends[-1] // _BLOCK
        count = bisect_right(ends, blocks * _BLOCK) - 1
        if count > 0:
            self._cache.take(known.key)
            key, size = self._keys[blocks - 1], known.size + sum(item.size for item in items[:count])
            values = known.values + most_values(data[ends[0] : ends[count]])
            self._cache.put(key, _Known(key, start, ends[count], (*known.items, *items[:count]), size, values), size)
