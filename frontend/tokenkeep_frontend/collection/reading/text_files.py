"""One prompt a line."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec

from ...errors import ApiError
from .json_files import json_records
from .opening import open_text
from .records import Record, decode_row

_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\{.*[\]},])?")


def text_records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    """Rows of JSON or of a table are often saved as `.txt`, and must not be asked as they stand."""
    with open_text(path) as file:
        lines = ((number, line.rstrip("\r\n")) for number, line in enumerate(file, 1) if line.strip())
        number, first = next(lines, (0, ""))
        if _is_json(first.strip(), prompt_columns):
            yield from json_records(path)
        elif "\t" in first and prompt_columns.intersection(first.lower().split("\t")):
            raise ValueError(f"line {number} is the header of a table: end the file's name in .tsv")
        elif first:
            for place, line in chain([(number, first)], lines):
                yield Record(msgspec.json.encode({"prompt": line}), place, place)


def _is_json(line: str, prompt_columns: set[str]) -> bool:
    try:
        return any(name.lower() in prompt_columns for name in decode_row(line.encode()))
    except ApiError:
        return bool(_ARRAY_OF_OBJECTS.fullmatch(line))
