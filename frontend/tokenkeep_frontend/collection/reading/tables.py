"""Parquet and Arrow, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .opening import open_bytes
from .records import Record, from_extra, table_record

_BATCH_ROWS = 256


def parquet_records(path: Path) -> Iterator[Record]:
    with open_bytes(path) as file:
        # With the defaults a whole row group is read at once, and that may be the whole file.
        table = from_extra("pyarrow.parquet", path).ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _records(table.iter_batches(_BATCH_ROWS, use_threads=False))


def arrow_records(path: Path) -> Iterator[Record]:
    with open_bytes(path) as file:
        yield from _records(from_extra("pyarrow.ipc", path).open_stream(file))


def _records(batches: Iterable[Any]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    return (table_record(row, number) for number, row in enumerate(rows, 1))
