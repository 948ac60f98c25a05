"""CSV and TSV: where the header is, and what the quotes mean.

To a program that writes such files, quotes enclose a cell. To someone who types one, they are text. A file that could
be either is refused, since the wrong reading would merge its rows or drop its quotes.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from .records import Record, ending, open_text

_NO_DELIMITER = "\ud800"
"""For a file of one column. No UTF-8 text has this character."""

_DELIMITERS = ",;\t|"
_FIRST_LINES = 30
_IN_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)

_LONGEST_CELL = 16 << 20
_QUOTED_WORD = re.compile(r'"\w|\w"')
_AS_TEXT = 'A quote that is text is written twice, in a cell with quotes around it: """Two"" is from which play?"'
_AS_QUOTING = "If the quotes only enclose the cell, say so with quotes around the names in the header"


class _CsvHeader(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_quoted: bool
    """Whoever puts quotes around a name uses them as CSV does."""
    has_tabs: bool
    """The file is TSV, even if it has one column."""


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]
    """As the file has them."""


class _Author(Enum):
    PROGRAM = auto()
    PERSON = auto()
    UNKNOWN = auto()


class QuoteError(ValueError):
    def __init__(self, line: int, text: str, problem: str, fix: str = _AS_TEXT) -> None:
        super().__init__(f"line {line}: {problem}: {text.strip()[:60]}\n{fix}")


def csv_records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    with open_text(path) as file:
        header = _find_header(file, prompt_columns, is_tsv=ending(path) == ".tsv")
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
            raise _ragged(row, header)
        number += 1
        yield Record(msgspec.json.encode(_named(row.cells, header.names)), number, row.line)


def _rows(path: Path, header: _CsvHeader) -> Iterator[_CsvRow]:
    if header.is_quoted:
        return _quoted_rows(_lines(path, header), header)
    author = _author_of(_lines(path, header), header)
    # Between commas, text needs quotes too often for a file to do without them.
    if author is _Author.PERSON and (header.has_tabs or header.delimiter == _NO_DELIMITER):
        return _typed_rows(_lines(path, header), header)
    return _checked(_quoted_rows(_lines(path, header), header), header, author)


def _lines(path: Path, header: _CsvHeader) -> Iterator[str]:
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


def _find_header(lines: Iterable[str], prompt_columns: set[str], *, is_tsv: bool) -> _CsvHeader | None:
    """The first line that names a column with a prompt, if only titles are above it. Otherwise the first line."""
    delimiters = _DELIMITERS
    above: list[tuple[int, str]] = []
    for number, line in enumerate(islice(lines, _FIRST_LINES), 1):
        text = line.rstrip("\r\n")
        if not above and (declared := _SEP_LINE.fullmatch(text)):
            delimiters = declared[1]
        elif text.strip(f'{delimiters}" '):
            for header in _readings(number, text, delimiters, is_tsv):
                has_prompt = any(name.strip().lower() in prompt_columns for name in header.names)
                if has_prompt and all(_is_title(title, header) for _, title in above):
                    return header
            above.append((number, text))
    return _readings(*above[0], delimiters, is_tsv)[0] if above else None


def _count_cells(line: str, delimiter: str) -> int:
    """A comma or semicolon before a space, or in brackets, is taken for part of the text."""
    if delimiter in ",;":
        line = _IN_BRACKETS.sub("", line).replace(f"{delimiter} ", "")
    return line.count(delimiter) + 1


def _readings(number: int, text: str, delimiters: str, is_tsv: bool) -> list[_CsvHeader]:
    """With each delimiter that splits the line, the likeliest first."""
    headers = []
    for delimiter in delimiters:
        names = next(csv.reader([text], delimiter=delimiter))
        if len(names) > 1:
            headers.append(_CsvHeader(number, names, delimiter, _is_quoted(text, delimiter), delimiter == "\t"))
    if not headers:
        names = next(csv.reader([text], delimiter=_NO_DELIMITER))
        headers.append(_CsvHeader(number, names, _NO_DELIMITER, _is_quoted(text, _NO_DELIMITER), is_tsv))
    return sorted(headers, key=lambda header: -len(header.names))


def _is_quoted(text: str, delimiter: str) -> bool:
    return any(re.fullmatch(r'"[^",]+"', name) for name in text.split(delimiter))


def _is_title(text: str, header: _CsvHeader) -> bool:
    """A line that is as wide as the header may be the real one, or a row."""
    delimiter = header.delimiter
    cells = _count_cells(re.sub(r'"[^"]*"', "", text).strip(delimiter), delimiter)
    return cells == 1 or cells < len(header.names)


def _typed_rows(lines: Iterable[str], header: _CsvHeader) -> Iterator[_CsvRow]:
    for number, line in enumerate(lines, header.line + 1):
        yield _CsvRow(number, line.rstrip("\r\n").split(header.delimiter), [line])


def _quoted_rows(lines: Iterable[str], header: _CsvHeader) -> Iterator[_CsvRow]:
    taken: list[str] = []

    def noting() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    csv.field_size_limit(_LONGEST_CELL)
    number = header.line + 1
    try:
        for cells in csv.reader(noting(), delimiter=header.delimiter, strict=True):
            yield _CsvRow(number, cells, taken)
            number += len(taken)
            taken = []
    except csv.Error:
        problem = "a quote opens a cell, and is not closed at the cell's end"
        raise QuoteError(number, _from_quote(taken[0], header), problem) from None


def _author_of(lines: Iterable[str], header: _CsvHeader) -> _Author:
    """Reads on until the file shows it."""
    is_typed = has_quoted_comma = has_bare_comma = False
    try:
        for row in _quoted_rows(lines, header):
            text = "".join(row.lines)
            if '"' not in text:
                has_bare_comma = has_bare_comma or "," in text
                continue
            if _is_by_program(row, header):
                return _Author.PROGRAM
            for cell, is_quoted in _with_quoting(row):
                if not is_quoted:
                    is_typed |= '"' in cell
                    has_bare_comma |= "," in cell
                elif "," in cell and len(row.lines) == 1:
                    # Of the programs, Excel alone does this in TSV, and it has these line ends.
                    has_quoted_comma |= not header.has_tabs or "\r" in text
                elif header.has_tabs:
                    is_typed |= _needs_no_quotes(cell)
    except QuoteError:
        is_typed = True
    if is_typed and (header.has_tabs or not has_quoted_comma):
        return _Author.PERSON
    return _Author.PROGRAM if has_quoted_comma and not (has_bare_comma or is_typed) else _Author.UNKNOWN


def _checked(rows: Iterable[_CsvRow], header: _CsvHeader, author: _Author) -> Iterator[_CsvRow]:
    """Stops at a row whose quotes may as well be text."""
    starts, may_end_empty = _first_cells(header), False
    for row in rows:
        if row.cells:
            starts.add(_kind(row.cells[0]))
            may_end_empty = may_end_empty or not row.cells[-1]
        if len(row.lines) > 1:
            is_one_row = author is _Author.PROGRAM and _is_unlike_its_rows(row, header, may_end_empty)
            if not (is_one_row or _has_quoted_word(row)) and _looks_like_rows(row, header, starts):
                problem = f"a quote joins this line and those to line {row.line + len(row.lines) - 1} into one cell"
                raise _doubt(row, _from_quote(row.lines[0], header), f"{problem}, but they look like rows")
        if header.has_tabs and '"' in row.lines[0]:
            for cell, is_quoted in _with_quoting(row):
                is_doubtful = _needs_no_quotes(cell) or (author is _Author.UNKNOWN and not _must_be_quoted(cell))
                if is_quoted and is_doubtful:
                    raise _doubt(row, f'"{cell}"', "the quotes around this cell may be part of its text")
        yield row


def _ragged(row: _CsvRow, header: _CsvHeader) -> ValueError:
    problem = f"the header has {len(header.names)} cells, but this row has {len(row.cells)}"
    if '"' in row.lines[0]:
        return QuoteError(row.line, _from_quote(row.lines[0], header), f"{problem}, perhaps because of this quote")
    return ValueError(f"line {row.line}: {problem}. A cell with {header.delimiter!r} in it needs quotes around it")


def _doubt(row: _CsvRow, text: str, problem: str) -> QuoteError:
    return QuoteError(row.line, text, problem, f"{_AS_QUOTING}. {_AS_TEXT}")


def _is_by_program(row: _CsvRow, header: _CsvHeader) -> bool:
    if _has_quoted_word(row) or _has_other_line_ends(row):
        return True
    if len(row.lines) > 1:
        return not _looks_like_rows(row, header, _first_cells(header) | {_kind(row.cells[0])})
    return len(row.cells) == len(header.names) and any(
        is_quoted and _must_be_quoted(cell) for cell, is_quoted in _with_quoting(row)
    )


def _has_quoted_word(row: _CsvRow) -> bool:
    """Its quotes were doubled, which stray ones are not."""
    return any(is_quoted and _QUOTED_WORD.search(cell) for cell, is_quoted in _with_quoting(row))


def _has_other_line_ends(row: _CsvRow) -> bool:
    """Excel and Python end a row with CR LF, and a line within a cell with LF."""
    return row.lines[-1].endswith("\r\n") and not row.lines[0].endswith("\r\n")


def _is_unlike_its_rows(row: _CsvRow, header: _CsvHeader, may_end_empty: bool) -> bool:
    """A program's rows that two stray quotes had enclosed would each have the header's width."""
    delimiter, width = header.delimiter, len(header.names)
    lines = [line.rstrip("\r\n") for line in row.lines if line.strip()]
    if width == 1 or (not may_end_empty and any(line.endswith(delimiter) for line in lines)):
        return True
    widths = [line.count(delimiter) + 1 for line in lines]
    return min(widths) < width or max(widths[1:-1], default=0) > width


def _looks_like_rows(row: _CsvRow, header: _CsvHeader, starts: set[str]) -> bool:
    """Whether the lines of a row would be rows themselves, if its quotes were text."""
    delimiter, width = header.delimiter, len(header.names)
    if _has_other_line_ends(row):
        return False
    if width == 1:
        return True
    is_spaced = any(cell.startswith(" ") for cell in (*header.names, *row.cells))

    def is_wide(line: str) -> bool:
        return (line.count(delimiter) + 1 if is_spaced else _count_cells(line, delimiter)) >= width

    first, *rest = (line for line in row.lines if line.strip())
    like_rows = sum(is_wide(line) and _kind(line.partition(delimiter)[0]) in starts for line in rest)
    return is_wide(first) and like_rows >= len(rest) / 2


def _first_cells(header: _CsvHeader) -> set[str]:
    """The kinds that a row may start with, beside those that rows have. IDs are all of a kind."""
    return set() if header.names[0].strip().lower() in ("", "id", "idx", "index") else {"number", "text"}


def _kind(cell: str) -> str:
    if not cell.strip():
        return "empty"
    return "number" if cell.strip().isdecimal() else "text"


def _with_quoting(row: _CsvRow) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it had quotes around it."""
    text, start = "".join(row.lines), 0
    for cell in row.cells:
        is_quoted = text.startswith('"', start)
        yield cell, is_quoted
        start += len(cell) + 1
        if is_quoted:
            start += cell.count('"') + 2


def _must_be_quoted(cell: str) -> bool:
    return any(character in cell for character in '"\t\r\n')


def _needs_no_quotes(cell: str) -> bool:
    """In TSV, where some programs also quote an empty cell, or one with a comma."""
    return bool(cell) and "," not in cell and not _must_be_quoted(cell)


def _from_quote(line: str, header: _CsvHeader) -> str:
    """The line from the first quote that encloses no cell."""
    delimiter = re.escape(header.delimiter)
    sound_cells = re.compile(f'(?:(?:"[^"]*(?:""[^"]*)*"|[^"{delimiter}]*){delimiter})*')
    rest = sound_cells.sub("", line, count=1)
    return rest if '"' in rest else line
