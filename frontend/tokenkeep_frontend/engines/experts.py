"""Which experts each token went through. A long episode has tens of millions of these numbers."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct, convert
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]


def smallest(numbers: Integers) -> Integers:
    """In the smallest type that fits, of those that PyTorch can compute with."""
    low, high = (numbers.min(), numbers.max()) if numbers.size else (0, 0)
    for kind in np.uint8, np.int16:
        if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max:
            return numbers.astype(kind, copy=False)
    return numbers


class StoredArray(Struct, frozen=True):
    """An array for JSON, in which its bytes are base64."""

    dtype: str
    shape: list[int]
    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(array.dtype.str, list(array.shape), array.tobytes())

    def restore(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Experts(Struct, frozen=True):
    """A token has its row once the model has read it, so the last token of an output has none."""

    start: int
    """The position of the first row's token, counted from the start of the prompt."""
    rows: Integers
    """Of the shape (tokens, layers, experts for each)."""

    @classmethod
    def empty(cls, start: int, shape: Sequence[int]) -> Self:
        return cls(start, np.zeros((0, *shape), np.uint8))

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def before(self, end: int) -> "Experts":
        return Experts(self.start, self.rows[: max(0, end - self.start)])

    def since(self, start: int) -> "Experts":
        return Experts(start, self.rows[start - self.start :]) if start > self.start else self

    def joined(self, later: "Experts") -> "Experts":
        return Experts(self.start, np.concatenate([self.before(later.start).rows, later.rows]))

    def stored(self) -> dict[str, Any]:
        return {"start": self.start, "rows": StoredArray.of(self.rows)}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["start"], convert(stored["rows"], StoredArray).restore())
