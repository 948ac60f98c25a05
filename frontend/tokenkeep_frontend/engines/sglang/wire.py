"""The parts of an event of `/generate` that we read."""

import struct
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from ..base import NOT_FINITE, ListFormat

TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Scored = tuple[float | None, TokenId, Any]
"""A token's logprob, which is null if it is not finite; its ID; and its text, which we never ask for."""

Lists = dict[str, list[Any]]
"""An event's long lists, by SGLang's names. Each has a value for each position, but experts come in blocks."""

_PAIR = struct.Struct("<dI")
_NULL = Raw(b"null")


class PackedRow(Sequence[tuple[float, int]]):
    """One position's alternatives, at 12 bytes each. As tuples they would take 120, and stall the collector."""

    __slots__ = ("_data",)

    def __init__(self, scores: list[Scored]) -> None:
        pack = _PAIR.pack
        self._data = b"".join([pack(NOT_FINITE if logprob is None else logprob, token) for logprob, token, _ in scores])

    def first(self, count: int) -> "PackedRow":
        if count >= len(self):
            return self
        row = PackedRow([])
        row._data = self._data[: count * _PAIR.size]
        return row

    def __len__(self) -> int:
        return len(self._data) // _PAIR.size

    def __iter__(self) -> Iterator[tuple[float, int]]:
        return _PAIR.iter_unpack(self._data)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def finite(logprob: float | None) -> float:
    return NOT_FINITE if logprob is None else logprob


_decode_rows = msgspec.json.Decoder(list[list[Scored] | None]).decode
SCORES = ListFormat(b"],", msgspec.json.Decoder(list[Scored]).decode)
ROWS = ListFormat(b"]],", lambda data: [PackedRow(row or []) for row in _decode_rows(data)])
OUTPUT_LISTS = {"output_token_logprobs": SCORES, "output_top_logprobs": ROWS}
PROMPT_LISTS = {"input_token_logprobs": SCORES, "input_top_logprobs": ROWS, "input_token_ids_logprobs": ROWS}
"""Every event repeats the prompt's lists, so only those of the first event are read."""


class FinishReason(Struct):
    type: str
    matched: Any = None
    status_code: int | None = None
    message: str | None = None


class _WeightSpan(Struct):
    version: str
    start: int


class MetaInfo(Struct, gc=False):
    completion_tokens: int
    id: Any = None
    prompt_tokens: int | None = None
    finish_reason: FinishReason | None = None
    output_token_logprobs: list[Scored] | None = None
    output_top_logprobs: list[list[Scored]] | None = None
    weight_version: str | None = None
    weight_versions: list[_WeightSpan] | None = None
    cached_tokens: int | None = None
    routed_experts: str | None = None


class _Event(Struct, gc=False):
    output_ids: list[TokenId] = []
    meta_info: MetaInfo | None = None
    error: Any = None


class _PlainInfo(Struct, gc=False):
    completion_tokens: int
    id: Any = None
    weight_version: str | None = None
    output_token_logprobs: tuple[tuple[float, TokenId, None], ...] = ()
    output_top_logprobs: tuple[list[Scored], ...] = ()
    finish_reason: None = None
    weight_versions: None = None


class _PlainEvent(Struct, gc=False):
    """The usual event: tokens, and no end. The types refuse any other."""

    output_ids: list[TokenId]
    meta_info: _PlainInfo


class _TokenEvent(Struct, gc=False):
    """A plain event of one token."""

    output_ids: tuple[TokenId]
    meta_info: _PlainInfo


class _RawEvent(Struct):
    meta_info: dict[str, Raw]


def lists_in(payload: bytes, formats: dict[str, ListFormat]) -> Lists:
    """Decode the lists that `formats` names. Few requests ask for them, so they are no part of `MetaInfo`."""
    info = _decode_raw(payload).meta_info
    return {name: each.decode(info[name]) for name, each in formats.items() if info.get(name, _NULL) != _NULL}


_decode_raw = msgspec.json.Decoder(_RawEvent).decode
decode_event = msgspec.json.Decoder(_Event).decode
decode_plain = msgspec.json.Decoder(_PlainEvent).decode_lines
decode_token = msgspec.json.Decoder(_TokenEvent).decode
