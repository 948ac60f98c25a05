"""A turn's columns beside its logprobs, as arrays, within a transaction."""

import sqlite3
from typing import Any

import numpy as np
from msgspec import DecodeError, json

from ...core.sample import Arrays
from ..records import Columns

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
    for name, array in arrays.items():
        if array.shape != (0,):
            row = [turn, name, array.dtype.str, json.encode(array.shape).decode(), array.reshape(-1).data]
            connection.execute("INSERT INTO arrays VALUES (?, ?, ?, ?, ?)", row)


def read_columns(connection: sqlite3.Connection, turn: int, tokens: int, columns: Columns) -> dict[str, Any]:
    """For a turn that sampled so many tokens."""
    if not columns.routed_experts and not columns.for_each_token():
        return {}
    rows = connection.execute("SELECT name, dtype, shape, bytes FROM arrays WHERE turn = ?", [turn])
    try:
        arrays = {name: np.frombuffer(data, dtype).reshape(json.decode(shape)) for name, dtype, shape, data in rows}
        found = {"routed_experts": arrays["experts"]} if columns.routed_experts else {}
        for column in columns.for_each_token():
            found |= column.from_arrays(arrays, tokens)
    except KeyError:
        raise DecodeError(f"turn {turn} lacks a column") from None
    except (TypeError, ValueError) as error:
        raise DecodeError(f"turn {turn} has an array that cannot be read: {error}") from None
    return found
