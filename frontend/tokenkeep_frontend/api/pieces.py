"""JSON that may be too long to encode, or to hold, at once."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from ..engines.pacing import tokens_per_slice

Encoded = bytes | Iterator[bytes]
"""Bytes or, if they are many, pieces that are each encoded when they are taken."""

_SHORT = 1 << 18
_PLACE = b"\0"  # JSON always escapes this byte, so it can only be ours


class LongArray:
    """Stands for an array in a document. Each of its `parts` is one or more items, with commas between."""

    def __init__(self, parts: Iterable[Encoded]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[bytes]:
        yield b"["
        for number, part in enumerate(self._parts):
            if number:
                yield b","
            yield from pieces_of(part)
        yield b"]"


def long_array(items: Iterable[Any], alternatives: int = 0) -> LongArray:
    """`items` is read only when the array is written. Each is about one token, with so many alternatives."""
    remaining, size = iter(items), tokens_per_slice(alternatives)
    slices = iter(lambda: list(islice(remaining, size)), [])
    return LongArray(encode(each)[1:-1] for each in slices)


def encode_document(document: Any, before: bytes = b"", after: bytes = b"") -> Encoded:
    """All but its long arrays is encoded now, so the document may change afterwards."""
    arrays: list[LongArray] = []

    def postpone(array: LongArray) -> Raw:
        arrays.append(array)
        return Raw(_PLACE)

    outline = before + encode(document, enc_hook=postpone) + after
    if not arrays:
        return outline
    first, *rest = outline.split(_PLACE)
    parts: list[Encoded] = [first]
    for array, following in zip(arrays, rest, strict=True):
        parts += [iter(array), following]
    return joined(parts)


def joined(parts: Iterable[Encoded]) -> Encoded:
    """One after the other: as bytes if that turns out to be short, which it nearly always does."""
    pieces = chain.from_iterable(map(pieces_of, parts))
    head, size = [], 0
    for piece in pieces:
        head.append(piece)
        size += len(piece)
        if size > _SHORT:
            return chain([b"".join(head)], pieces)
    return b"".join(head)


def pieces_of(data: Encoded) -> Iterable[bytes]:
    return [data] if isinstance(data, bytes) else data
