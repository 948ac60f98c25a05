"""What every reader gives."""

from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import msgspec

from ...api.decoding import decode_body
from ...errors import CommandError
from ...files import standard_json


class Record(NamedTuple):
    data: bytes
    """A row as JSON, unless its line is bad."""
    number: int
    """Its default ID, from 1."""
    line: int
    """In Parquet or Arrow, the number again."""


def decode_row(data: bytes) -> dict[str, Any]:
    if b"NaN" in data or b"Infinity" in data:
        with suppress(ValueError, RecursionError):
            data = standard_json(data)
    return decode_body(data, "sample")


def table_record(row: dict[str, Any], number: int) -> Record:
    cells = {column: _without_padding(value) for column, value in row.items()}
    return Record(msgspec.json.encode(cells, enc_hook=str), number, number)


def from_extra(module: str, reading: object) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise CommandError(
            f"{reading} needs the `datasets` extra ({error}): in tokenkeep's folder, pip install '.[datasets]'"
        ) from None


def _without_padding(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. A prompt would show them."""
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_padding(each) for each in value]
    return value
