"""JSON that may be too long to encode, or to hold, at once."""

import base64
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from .slices import tokens_per_slice

Encoded = bytes | Iterator[bytes]
"""Encoded JSON: bytes or, if it is long, an iterator that encodes each piece when it is taken."""
LongValue = Iterator[bytes]
"""Stands in a document for a value that is encoded as it is written."""

_SHORT = 1 << 18
_BASE64_SLICE = 3 << 15
_PLACE = b"\0"  # JSON always escapes this byte, so it can only be ours


def array_of(parts: Iterable[Encoded]) -> LongValue:
    """A JSON array made of parts. Each part is one or more encoded items, with commas between them."""
    yield b"["
    for number, part in enumerate(parts):
        if number:
            yield b","
        yield from pieces_of(part)
    yield b"]"


def as_base64(parts: Iterable[bytes], prefix: str = "") -> LongValue:
    """A JSON string of `prefix` and the parts in base64.

    Each part but the last must be a multiple of three bytes long, so that it needs no padding.
    """
    yield encode(prefix)[:-1]
    for part in parts:
        for start in range(0, len(part), _BASE64_SLICE):
            yield base64.b64encode(part[start : start + _BASE64_SLICE])
    yield b'"'


def long_array(items: Iterable[Any], alternatives: int = 0) -> LongValue:
    """A JSON array whose `items` are read only when it is written.

    Each item describes one token with this many `alternatives`, which sets how many items are encoded at once.
    """
    remaining, size = iter(items), tokens_per_slice(alternatives)
    slices = iter(lambda: list(islice(remaining, size)), [])
    return array_of(encode(each)[1:-1] for each in slices)


def encode_document(document: Any, before: bytes = b"", after: bytes = b"") -> Encoded:
    """Encode a document now, so that it may change afterwards. Only its `LongValue`s wait until they are written."""
    arrays: list[LongValue] = []

    def postpone(array: LongValue) -> Raw:
        arrays.append(array)
        return Raw(_PLACE)

    outline = before + encode(document, enc_hook=postpone) + after
    if not arrays:
        return outline
    first, *rest = outline.split(_PLACE)
    parts: list[Encoded] = [first]
    for array, following in zip(arrays, rest, strict=True):
        parts += [array, following]
    return joined(parts)


def named_event(kind: str, /, **fields: Any) -> Encoded:
    """A server-sent event that has its type both as its name and in its data."""
    return encode_document({"type": kind, **fields}, b"event: %b\ndata: " % kind.encode(), b"\n\n")


def joined(parts: Iterable[Encoded]) -> Encoded:
    """The parts, one after the other. A short result, which is nearly every one, is returned as bytes."""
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
