"""A turn's experts and sampling masks, as arrays, within a transaction."""

import sqlite3
from typing import Any

import numpy as np
from msgspec import DecodeError, json
from numpy.typing import NDArray

from ..records import Arrays, Columns

SCHEMA = (
    """CREATE TABLE arrays (
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
        name TEXT NOT NULL,  -- a field of `Arrays`
        dtype TEXT NOT NULL,  -- as NumPy spells it
        shape TEXT NOT NULL,  -- JSON
        bytes BLOB NOT NULL,
        UNIQUE (turn, name)
    )""",
)


def add_arrays(connection: sqlite3.Connection, turn: int, arrays: Arrays) -> None:
    for name in Arrays.__struct_fields__:
        array = getattr(arrays, name)
        if array is not None and array.shape != (0,):
            row = [turn, name, array.dtype.str, json.encode(array.shape).decode(), array.reshape(-1).data]
            connection.execute("INSERT INTO arrays VALUES (?, ?, ?, ?, ?)", row)


def read_arrays(connection: sqlite3.Connection, turn: int, tokens: int, columns: Columns) -> Arrays:
    """For a turn that sampled so many tokens."""
    if not columns.routed_experts and not columns.sampling_mask:
        return Arrays()
    rows = connection.execute("SELECT name, dtype, shape, bytes FROM arrays WHERE turn = ?", [turn])
    try:
        arrays = Arrays(**{name: _array(*rest) for name, *rest in rows})
    except (TypeError, ValueError) as error:
        raise DecodeError(f"turn {turn} has an array that cannot be read: {error}") from None
    has_masks = len(arrays.mask_sizes) == len(arrays.mask_logprobs) == tokens
    if (columns.routed_experts and arrays.experts is None) or (columns.sampling_mask and not has_masks):
        raise DecodeError(f"turn {turn} lacks a column")
    return arrays


def _array(dtype: str, shape: str, data: bytes) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(json.decode(shape))
