"""A turn's columns beside its logprobs, as arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import DecodeError, json

from ...core.sample import Arrays
from ..records import Columns
from .database import Rows, Statement, as_json

OF_EPISODE = (
    "SELECT turn, name, dtype, shape, bytes FROM turns CROSS JOIN arrays WHERE episode = :episode AND turn = key"
)


def adding(turn: str, values: Mapping[str, Any], arrays: Arrays) -> Iterator[Statement]:
    """`turn` is the end of a query that finds it with these `values`."""
    for name, array in arrays.items():
        if array.shape != (0,):
            own = {"name": name, "dtype": array.dtype.str, "shape": as_json(array.shape), "bytes": array.tobytes()}
            yield f"INSERT INTO arrays SELECT turns.key, :name, :dtype, :shape, :bytes {turn}", {**values, **own}


def by_turn(rows: Rows) -> dict[int, Arrays]:
    arrays: dict[int, Arrays] = {}
    for turn, name, dtype, shape, data in rows:
        try:
            arrays.setdefault(turn, {})[name] = np.frombuffer(data, dtype).reshape(json.decode(shape))
        except (TypeError, ValueError) as error:
            raise DecodeError(f"turn {turn} has an array that cannot be read: {error}") from None
    return arrays


def columns_of(arrays: Arrays, turn: int, tokens: int, columns: Columns) -> dict[str, Any]:
    """The columns of the turn with the key `turn`, which sampled `tokens` tokens."""
    try:
        found = {"routed_experts": arrays["experts"]} if columns.routed_experts else {}
        for column in columns.for_each_token():
            found |= column.from_arrays(arrays, tokens)
    except KeyError:
        raise DecodeError(f"turn {turn} lacks a column") from None
    return found
