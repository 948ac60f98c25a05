"""CSV and TSV: where the header is, and what the quotes mean.

To a program that writes such files, quotes enclose a cell. To someone who types one, they are text. A file that could
be either is refused, since the wrong reading would merge its rows or drop its quotes.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

import msgspec

from .records import Record, ending, open_text

_NO_DELIMITER = "\ud800"
"""The delimiter for a file of one column. No UTF-8 text has this character."""

_FIRST_LINES = 30
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)
_IN_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
_ID = re.compile(r"[\w-]*\d[\w-]*")
_MANY_LINES = 10
_LONGEST_CELL = 16 << 20
_AS_TEXT = 'A quote that is text is written twice, in a cell with quotes around it: """Two"" is from which play?"'
_EITHER_WAY = f"If the quotes only enclose the cell, put quotes around the header's names and every prompt. {_AS_TEXT}"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    prompt: int | None
    """The index of the first column that may hold a prompt."""
    is_quoted: bool
    has_tabs: bool
    """The file is TSV, even if it has one column."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    lines: list[str]
    """The row's lines, exactly as the file has them."""


class _Author(Enum):
    PROGRAM = auto()
    LIKELY_PROGRAM = auto()
    UNKNOWN = auto()
    PERSON = auto()


class QuoteError(ValueError):
    def __init__(self, line: int, text: str, problem: str, fix: str = _AS_TEXT) -> None:
        super().__init__(f"line {line}: {problem}: {text.strip()[:60]}\n{fix}")


def csv_records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    header = _find_header(path, prompt_columns)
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


def _named(cells: list[str], names: list[str]) -> dict[str, str]:
    """The cells by column name. This undoes Windows line ends inside cells, and the space in a hand-typed `a, b`."""
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if name or cell:
            text = cell.removeprefix(" ") if name.startswith(" ") else cell
            row[name.strip()] = text.replace("\r\n", "\n")
    return row


def _find_header(path: Path, prompt_columns: set[str]) -> _Header | None:
    """The line that names a prompt's column and has only titles above it. Otherwise the first line."""
    delimiters, first, found = ",;\t|", None, None
    above: list[str] = []
    for number, line in enumerate(islice(_lines(path, 0), _FIRST_LINES), 1):
        text = line.rstrip("\r\n")
        if not above and (declared := _SEP_LINE.fullmatch(text)):
            delimiters = declared[1]
        elif text.strip(f'{delimiters}" '):
            readings = _readings(number, text, delimiters, prompt_columns, is_tsv=ending(path) == ".tsv")
            first = first or readings[0]
            for header in readings:
                if header.prompt is None or not all(_is_title(title, header) for title in above):
                    continue
                # A title such as `Question` names a prompt's column too, but the header below it has more names.
                if found is None or _count_names(header) > _count_names(found):
                    found = header
                elif header.line > found.line and len(above) == 1 and _count_names(header):
                    raise ValueError(f"line {found.line} or line {number} could be the header: delete any title")
            if found and found.line == number and not _is_title(text, found):
                break
            if found and text.count('"') % 2:  # what follows may be inside a cell
                break
            above.append(text)
    return found or first


def _readings(number: int, text: str, delimiters: str, prompt_columns: set[str], *, is_tsv: bool) -> list[_Header]:
    """The line read as a header with each delimiter that splits it, the likeliest first."""
    headers: list[_Header] = []
    for delimiter in delimiters + _NO_DELIMITER:
        names = next(csv.reader([text], delimiter=delimiter))
        if len(names) > 1 or (delimiter == _NO_DELIMITER and not headers):
            prompt = next((at for at, name in enumerate(names) if name.strip().lower() in prompt_columns), None)
            is_quoted = text.strip(delimiter).startswith('"') and text.strip(delimiter).endswith('"')
            has_tabs = delimiter == "\t" or (is_tsv and len(names) == 1)
            headers.append(_Header(number, names, delimiter, prompt, is_quoted, has_tabs))
    return sorted(headers, key=lambda header: -len(header.names))


def _count_names(header: _Header) -> int:
    """How many column names the line has.

    A sentence with commas has none, and nor has a row that starts with a number.
    """
    names = [name for name in header.names if name]
    is_sentence = any(name.startswith(" ") for name in names) and any(" " in name.strip() for name in names)
    return 0 if is_sentence or names[0].isdecimal() else len(names)


def _is_title(text: str, header: _Header) -> bool:
    """Whether a line could be a title. A line as wide as the header may be the real header, or a row."""
    cells = _count_cells(re.sub(r'"[^"]*"', "", text).strip(header.delimiter), header.delimiter)
    return cells == 1 or cells < len(header.names)


def _count_cells(line: str, delimiter: str) -> int:
    """A comma or semicolon before a space, or in brackets, is taken for part of the text."""
    if delimiter in ",;":
        line = _IN_BRACKETS.sub("", line).replace(f"{delimiter} ", "")
    return line.count(delimiter) + 1


def _lines(path: Path, skipped: int) -> Iterator[str]:
    with open_text(path) as file:
        yield from islice(file, skipped, None)


def _rows(path: Path, header: _Header) -> Iterator[_Row]:
    if _quotes_every_prompt(path, header):
        yield from _quoted_rows(path, header)
        return
    author = _Author.PROGRAM if header.is_quoted else _author_of(path, header)
    # With commas between several columns, text so often needs quoting that quotes are always read as CSV quotes.
    may_be_typed = not header.is_quoted and (header.has_tabs or len(header.names) == 1)
    if may_be_typed and author is _Author.PERSON:
        for number, line in enumerate(_lines(path, header.line), header.line + 1):
            yield _Row(number, line.rstrip("\r\n").split(header.delimiter), [line])
        return
    may_end_empty = False
    for row in _quoted_rows(path, header):
        may_end_empty = may_end_empty or row.cells[-1:] == [""]
        if _may_be_rows(row, header, author, may_end_empty=may_end_empty):
            problem = f"a quote joins this line and those to line {row.line + len(row.lines) - 1} into one cell"
            raise QuoteError(row.line, _from_quote(row, header), f"{problem}, but they look like rows", _EITHER_WAY)
        for cell, is_quoted in _with_quoting(row):
            is_doubtful = may_be_typed and is_quoted and not _must_be_quoted(cell)
            if is_doubtful and (author is _Author.UNKNOWN or not _commas(header).intersection(cell)):
                problem = "the quotes around this cell may be part of its text"
                raise QuoteError(row.line, f'"{cell}"', problem, _EITHER_WAY)
        yield row


def _quoted_rows(path: Path, header: _Header) -> Iterator[_Row]:
    csv.field_size_limit(_LONGEST_CELL)
    lines, copy = tee(_lines(path, header.line))
    reader, done = csv.reader(lines, delimiter=header.delimiter, strict=True), 0
    try:
        for cells in reader:
            yield _Row(header.line + done + 1, cells, list(islice(copy, reader.line_num - done)))
            done = reader.line_num
    except csv.Error:
        row = _Row(header.line + done + 1, [], [next(copy)])
        problem = "a quote opens a cell, and is not closed at the cell's end"
        raise QuoteError(row.line, _from_quote(row, header), problem) from None


def _quotes_every_prompt(path: Path, header: _Header) -> bool:
    """Whether every prompt is quoted, so that no quote is a stray one.

    R writes such files, with a bare NA for no value. The header of a single column may be unquoted.
    """
    if not header.is_quoted and (header.has_tabs or len(header.names) > 1):
        return False
    is_shown = header.is_quoted
    try:
        for row in _quoted_rows(path, header):
            for column, (cell, is_quoted) in enumerate(_with_quoting(row)):
                if column == header.prompt and not is_quoted and cell.strip() not in ("", "NA"):
                    return False
                is_shown |= is_quoted and len(row.lines) == 1
    except QuoteError:
        return False
    return is_shown


def _author_of(path: Path, header: _Header) -> _Author:
    """Guess whether a program or a person wrote the file, reading rows until one settles it."""
    is_typed, hints = False, 0
    commas = _commas(header)  # the separators that every quoted cell has had, and that no bare cell has
    try:
        for row in _quoted_rows(path, header):
            if _is_by_program(row, header):
                return _Author.PROGRAM
            for cell, is_quoted in _with_quoting(row):
                if not is_quoted:
                    is_typed |= '"' in cell
                    commas = commas.difference(cell)
                elif _must_be_quoted(cell):
                    hints += '"' in cell
                elif not _commas(header).intersection(cell):
                    is_typed = True
                # Excel is the only program that quotes a comma in TSV, and it ends rows with CR LF.
                elif not header.has_tabs or row.lines[0].endswith("\r\n"):
                    hints += 1
                    commas = commas.intersection(cell)
    except QuoteError:
        is_typed = True
    if is_typed and (header.has_tabs or not hints):
        return _Author.PERSON
    if is_typed or not hints or not commas:
        return _Author.UNKNOWN
    return _Author.PROGRAM if hints > 1 else _Author.LIKELY_PROGRAM


def _is_by_program(row: _Row, header: _Header) -> bool:
    if len(row.lines) > 1 and not _may_be_rows(row, header, _Author.UNKNOWN, may_end_empty=True):
        return True
    if len(row.lines) >= _MANY_LINES or len(row.cells) != len(header.names):
        return False
    # Only a program doubles a quote beside a word, or quotes a tab within one line.
    sign = r'["\t]' if len(row.lines) == 1 else r'"\w|\w"'
    return any(is_quoted and re.search(sign, cell) for cell, is_quoted in _with_quoting(row))


def _may_be_rows(row: _Row, header: _Header, author: _Author, *, may_end_empty: bool) -> bool:
    """Whether the lines of a row would be rows themselves, if its quotes were text."""
    # Excel and Python end a row with CR LF, and a line within a cell with LF.
    if len(row.lines) == 1 or [line for line in row.lines if line.endswith("\r\n")] == row.lines[-1:]:
        return False
    delimiter, width = header.delimiter, len(header.names)
    if width == 1:
        return author is not _Author.PROGRAM or header.is_quoted
    lines = [line.rstrip("\r\n") for line in row.lines if line.strip()]
    wide = [line for line in lines if line.count(delimiter) >= width - 1]
    exact = [line for line in wide if line.count(delimiter) == width - 1]
    if author is _Author.PROGRAM:
        # A program's rows are exactly as wide as the header. Lines of verse or JSON often end in a comma, so such a
        # line counts only if real rows can end in an empty cell.
        wide = exact = [line for line in exact if may_end_empty or not line.endswith(delimiter)]
    if len(lines) >= _MANY_LINES and len(exact) >= 0.9 * len(lines):
        return True
    # A few lines of prose or code can have that width by chance, so they must be more like rows than that.
    alike = sum(_is_like_row(line, row, header) for line in wide)
    share = 0.9 if author is _Author.PROGRAM else 0.5
    return lines[0] in wide and alike - 1 >= share * (len(lines) - 1)  # one line has the row's other cells


def _is_like_row(line: str, row: _Row, header: _Header) -> bool:
    start = line.partition(header.delimiter)[0].strip()
    if _ID.fullmatch(row.cells[0]):
        if _ID.fullmatch(start):
            return True
        if not header.has_tabs and header.names[0].strip().lower() in ("", "id", "idx", "index"):
            return False
    is_spaced = any(cell.startswith(" ") for cell in (*header.names, *row.cells))
    is_indented = not start and bool(row.cells[0])
    return not is_indented and (is_spaced or _count_cells(line, header.delimiter) == len(header.names))


def _with_quoting(row: _Row) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it had quotes around it."""
    text, start = "".join(row.lines), 0
    for cell in row.cells:
        is_quoted = text.startswith('"', start)
        yield cell, is_quoted
        start += len(cell) + 1
        if is_quoted:
            start += cell.count('"') + 2


def _must_be_quoted(cell: str) -> bool:
    return not cell or any(character in cell for character in '"\t\r\n')


def _commas(header: _Header) -> set[str]:
    """The other separators for which a program may quote a cell. A one-column file does not show its delimiter."""
    return {","} if header.has_tabs else {",", ";", "|"}


def _ragged(row: _Row, header: _Header) -> ValueError:
    problem = f"the header has {len(header.names)} cells, but this row has {len(row.cells)}"
    if '"' in row.lines[0]:
        return QuoteError(row.line, _from_quote(row, header), f"{problem}, perhaps because of this quote")
    return ValueError(f"line {row.line}: {problem}. A cell with {header.delimiter!r} in it needs quotes around it")


def _from_quote(row: _Row, header: _Header) -> str:
    """The row's first line, from the first quote that encloses no cell."""
    delimiter = re.escape(header.delimiter)
    sound_cells = re.compile(f'(?:(?:"[^"]*(?:""[^"]*)*"|[^"{delimiter}]*){delimiter})*')
    rest = sound_cells.sub("", row.lines[0], count=1)
    return rest if '"' in rest else row.lines[0]
