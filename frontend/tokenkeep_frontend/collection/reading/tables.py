"""Parquet, Arrow and CSV, a batch at a time."""

from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from ...errors import CommandError
from .records import Record, from_extra, table_record

_BATCH_ROWS = 256
_LONGEST_CSV_ROW = 16 << 20


def parquet_records(file: IO[bytes], path: Path) -> Iterator[Record]:
    # With the defaults a whole row group is read at once, and that may be the whole file.
    table = from_extra("pyarrow.parquet", path).ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return _records(_rows(table.iter_batches(_BATCH_ROWS, use_threads=False)))


def arrow_records(file: IO[bytes], path: Path) -> Iterator[Record]:
    return _records(_rows(from_extra("pyarrow.ipc", path).open_stream(file)))


def csv_records(file: BufferedReader, path: Path) -> Iterator[Record]:
    csv = from_extra("pyarrow.csv", path)
    header = file.peek().lstrip().partition(b"\n")[0].decode(errors="replace")
    delimiter = max(",;\t", key=header.count)
    try:
        reader = csv.open_csv(
            file,
            csv.ReadOptions(block_size=_LONGEST_CSV_ROW, use_threads=False),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank),
            csv.ConvertOptions(default_column_type="string"),  # or the ID 007 would be 7
        )
        _check_header(reader.schema.names)
        yield from _records(_text_cells(row) for row in _rows(reader) if any(map(str.strip, row.values())))
    except ValueError as error:
        raise CommandError(
            f"cannot read {path}: {error}. It must be UTF-8, start with the columns' names, and have commas, "
            "semicolons or tabs between its cells."
        ) from None


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _check_header(names: list[str]) -> None:
    if len(names) == 1 and "|" in names[0]:
        raise ValueError(f"its first line is the one cell {names[0]!r}")
    named = [name.strip() for name in names if name.strip()]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}")


def _text_cells(row: dict[str, str]) -> dict[str, str]:
    """A file that was saved on Windows has its line ends inside the cells too. One typed by hand may have `a, b`."""
    cells = {name: cell.removeprefix(" ") if name.startswith(" ") else cell for name, cell in row.items()}
    return {name.strip(): cell.replace("\r\n", "\n") for name, cell in cells.items() if name or cell}


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from batch.to_pylist(maps_as_pydicts="strict")


def _records(rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    return (table_record(row, number) for number, row in enumerate(rows, 1))
