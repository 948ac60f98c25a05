"""CSV and TSV."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from .csv_header import NO_DELIMITER, Header, find_header
from .csv_quotes import Author, Row, author_of, checked, quoted_rows, ragged, typed_rows
from .opening import ending, open_text
from .records import Record


def csv_records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    with open_text(path) as file:
        header = find_header(file, prompt_columns, is_tsv=ending(path) == ".tsv")
    if header is None:
        return
    for name, count in Counter(name.strip() for name in header.names).items():
        if name and count > 1:
            raise ValueError(f"line {header.line}: two columns are named {name!r}")
    width, number = len(header.names), 0
    for row in _rows(path, header):
        is_header_again = width > 1 and row.cells == header.names  # as in files that were joined
        if is_header_again or not any(map(str.strip, row.cells)):
            continue
        if len(row.cells) < width or any(row.cells[width:]):
            raise ragged(row, header)
        number += 1
        yield Record(msgspec.json.encode(_named(row.cells, header.names)), number, row.line)


def _rows(path: Path, header: Header) -> Iterator[Row]:
    if header.is_quoted:
        return quoted_rows(_lines(path, header), header)
    author = author_of(_lines(path, header), header)
    # Between commas, text needs quotes too often for a file to do without them.
    if author is Author.PERSON and (header.has_tabs or header.delimiter == NO_DELIMITER):
        return typed_rows(_lines(path, header), header)
    return checked(quoted_rows(_lines(path, header), header), header, author)


def _lines(path: Path, header: Header) -> Iterator[str]:
    with open_text(path) as file:
        yield from islice(file, header.line, None)


def _named(cells: list[str], names: list[str]) -> dict[str, str]:
    """A file that was saved on Windows has its line ends inside the cells too. One typed by hand may have `a, b`."""
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if name or cell:
            text = cell.removeprefix(" ") if name.startswith(" ") else cell
            row[name.strip()] = text.replace("\r\n", "\n")
    return row
