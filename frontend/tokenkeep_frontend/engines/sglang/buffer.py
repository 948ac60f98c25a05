"""One event that arrives in several reads.

With many alternatives, or routed experts, an event can have hundreds of megabytes, nearly all in a few of its values.
Decoding that at once would stall the worker, so those of a large event are taken out and decoded as they arrive.
"""

import base64
import re
from array import array
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from msgspec import DecodeError
from msgspec.json import Decoder

from ..base import NOT_FINITE
from ..experts import Integers, smallest
from .wire import PackedRow, Scored, TokenId

Lists = dict[str, list[Any]]
"""By SGLang's name: a value for each position or, for experts, arrays of some of their numbers."""

EXPERTS = "routed_experts"

_LARGE = 1 << 17
_LONGEST_START = 256
_WHOLE_NUMBERS = 16  # characters of base64 that hold three int32

_decode_scores = Decoder(list[Scored]).decode
_decode_rows = Decoder(list[list[Scored] | None]).decode
_decode_masks = Decoder(list[list[TokenId]]).decode
_decode_mask_logprobs = Decoder(list[float | list[float | None] | None]).decode


def _rows(data: Any) -> list[PackedRow]:
    return [PackedRow(row or []) for row in _decode_rows(data)]


def _masks(data: Any) -> list[Any]:
    return [array("I", mask) for mask in _decode_masks(data)]


def _mask_logprobs(data: Any) -> list[Any]:
    values = _decode_mask_logprobs(data)
    return [array("d", map(_finite, each)) if isinstance(each, list) else _finite(each) for each in values]


def _finite(logprob: float | None) -> float:
    return NOT_FINITE if logprob is None else logprob


# For each list: what ends an item that is itself a list, and the decoder of some of its items.
_LISTS: dict[str, tuple[bytes, Callable[[Any], list[Any]]]] = {
    **dict.fromkeys(["input_token_logprobs", "output_token_logprobs"], (b"],", _decode_scores)),
    **dict.fromkeys(["input_top_logprobs", "output_top_logprobs"], (b"]],", _rows)),
    **dict.fromkeys(["input_token_ids_logprobs", "output_token_ids_logprobs"], (b"]],", _rows)),
    "output_token_sampling_mask": (b"],", _masks),
    "output_token_sampling_logprobs": (b"],", _mask_logprobs),
}
# Within a JSON string these quotes would be escaped, so a match is a key.
_START = re.compile(rf'"({"|".join(_LISTS)})"\s*:\s*\[|"({EXPERTS})"\s*:\s*"'.encode())


def decode_list(name: str, data: Any) -> list[Any]:
    return _LISTS[name][1](data)


def decode_experts(text: bytes) -> Integers:
    try:
        return smallest(np.frombuffer(base64.b64decode(text, validate=True), "<i4"))
    except ValueError as error:
        raise DecodeError(f"{EXPERTS} is not int32 in base64: {error}") from None


class EventBuffer:
    """Lists that are not `wanted` are skipped. Raises `msgspec.DecodeError` for one that is not of logprobs."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.is_large = False
        self._wanted = wanted
        self._rest = bytearray()
        self._lists: Lists = {}
        self._open_list: str | None = None
        self._unsorted = b""

    def add(self, data: bytes) -> None:
        self._unsorted += data
        self.is_large = self.is_large or len(self._unsorted) > _LARGE
        goes_on = self.is_large
        while goes_on:
            if self._open_list == EXPERTS:
                goes_on = self._read_experts()
            else:
                goes_on = self._read_list(self._open_list) if self._open_list else self._find_list()

    def take(self) -> tuple[bytes, Lists]:
        """The event, in which each list that was taken out is empty, and those lists."""
        return bytes(self._rest) + self._unsorted, self._lists

    def _find_list(self) -> bool:
        """Returns whether one has begun."""
        start = _START.search(self._unsorted)
        end = start.end() if start else max(0, len(self._unsorted) - _LONGEST_START)
        self._rest += self._unsorted[:end]
        self._unsorted = self._unsorted[end:]
        self._open_list = (start[1] or start[2]).decode() if start else None
        return start is not None

    def _read_list(self, name: str) -> bool:
        """Returns whether it has ended. It holds only numbers and nulls, so a quote or a brace comes after its end."""
        data = self._unsorted
        beyond = [at for at in (data.find(b'"'), data.find(b"}")) if at >= 0]
        if beyond:
            end = max(0, data.rfind(b"]", 0, min(beyond)))
            if data[end : min(beyond)].strip(b", \t\r\n") != b"]":
                raise DecodeError(f"{name} holds more than numbers")
            self._add_items(name, data[:end])
            self._unsorted, self._open_list = data[end:], None
            return True
        item_end = _LISTS[name][0]
        # A comma that nothing follows yet may be the one after the list.
        at = data.rstrip(b", \t\r\n").rfind(item_end)
        if at >= 0:
            comma = at + len(item_end) - 1
            self._add_items(name, data[:comma])
            self._unsorted = data[comma + 1 :]
        return False

    def _read_experts(self) -> bool:
        """Returns whether their string has ended."""
        text, quote, rest = self._unsorted.partition(b'"')
        text = text.replace(b"\\", b"")  # JSON may escape a slash
        end = len(text) if quote else len(text) - len(text) % _WHOLE_NUMBERS
        self._lists.setdefault(EXPERTS, []).append(decode_experts(text[:end]))
        self._unsorted = text[end:] + quote + rest
        if quote:
            self._open_list = None
        return bool(quote)

    def _add_items(self, name: str, items: bytes) -> None:
        if name in self._wanted:
            self._lists.setdefault(name, []).extend(decode_list(name, b"[%s]" % items))
