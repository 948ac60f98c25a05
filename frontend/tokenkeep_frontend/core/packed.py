"""Token IDs in an array. As a list, a long prompt costs more to build, to write as JSON and to free than to encode."""

from array import array
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

import numpy as np
from msgspec.json import encode
from numpy.typing import NDArray

Packed: TypeAlias = "array[int]"

_FEW = 4096
_LARGEST_TABLE = 1 << 20


def pack(ids: Iterable[int] | bytes) -> Packed:
    return array("I", ids)


def as_json_items(ids: Packed) -> memoryview:
    """The IDs as a JSON array without its brackets. A long array is built from a table of space-padded numbers."""
    numbers = np.asarray(ids)
    if len(ids) <= _FEW or (largest := int(numbers.max())) >= _LARGEST_TABLE:
        return memoryview(encode(ids.tolist()))[1:-1]
    return _cells(max(1 << largest.bit_length(), 1 << 18)).take(numbers).view(np.uint8)[:-1].data


@cache
def _cells(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(b"%7d," * count % tuple(range(count)), np.uint64)
