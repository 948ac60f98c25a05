"""Where a CSV or TSV file's header is, and what it says of the rows."""

import csv
import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

NO_DELIMITER = "\ud800"
"""For a file of one column. No UTF-8 text has this character."""

_DELIMITERS = ",;\t|"
_FIRST_LINES = 30
_IN_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_quoted: bool
    """Whoever puts quotes around a name uses them as CSV does."""
    has_tabs: bool
    """The file is TSV, even if it has one column."""


def find_header(lines: Iterable[str], prompt_columns: set[str], *, is_tsv: bool) -> Header | None:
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


def count_cells(line: str, delimiter: str) -> int:
    """A comma or semicolon before a space, or in brackets, is taken for part of the text."""
    if delimiter in ",;":
        line = _IN_BRACKETS.sub("", line).replace(f"{delimiter} ", "")
    return line.count(delimiter) + 1


def _readings(number: int, text: str, delimiters: str, is_tsv: bool) -> list[Header]:
    """With each delimiter that splits the line, the likeliest first."""
    headers = []
    for delimiter in delimiters:
        names = next(csv.reader([text], delimiter=delimiter))
        if len(names) > 1:
            headers.append(Header(number, names, delimiter, _is_quoted(text, delimiter), delimiter == "\t"))
    if not headers:
        names = next(csv.reader([text], delimiter=NO_DELIMITER))
        headers.append(Header(number, names, NO_DELIMITER, _is_quoted(text, NO_DELIMITER), is_tsv))
    return sorted(headers, key=lambda header: -len(header.names))


def _is_quoted(text: str, delimiter: str) -> bool:
    return any(re.fullmatch(r'"[^",]+"', name) for name in text.split(delimiter))


def _is_title(text: str, header: Header) -> bool:
    """A line that is as wide as the header may be the real one, or a row."""
    delimiter = header.delimiter
    cells = count_cells(re.sub(r'"[^"]*"', "", text).strip(delimiter), delimiter)
    return cells == 1 or cells < len(header.names)
