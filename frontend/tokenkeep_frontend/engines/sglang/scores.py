"""Logprobs as SGLang lists them, and a compact form for a position's alternatives."""

import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta

from ..base import NOT_FINITE

TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Scored = tuple[float | None, TokenId, Any]
"""The logprob, null if it is not finite; the ID; and a text that we never ask for."""

_PAIR = struct.Struct("<dI")


class Row(Sequence[tuple[float, int]]):
    """One position's alternatives, at 12 bytes each. As tuples they would take 120, and stall the collector."""

    __slots__ = ("_data",)

    def __init__(self, scores: list[Scored]) -> None:
        pack = _PAIR.pack
        self._data = b"".join([pack(NOT_FINITE if logprob is None else logprob, token) for logprob, token, _ in scores])

    def first(self, count: int) -> "Row":
        if count >= len(self):
            return self
        row = Row([])
        row._data = self._data[: count * _PAIR.size]
        return row

    def __len__(self) -> int:
        return len(self._data) // _PAIR.size

    def __iter__(self) -> Iterator[tuple[float, int]]:
        return _PAIR.iter_unpack(self._data)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]
