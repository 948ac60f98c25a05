"""JSON Lines, or one JSON array."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec

from ...errors import CommandError
from .opening import open_bytes
from .records import Record

_STRING_OR_NAN = re.compile(rb'("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)|NaN|-?Infinity')
_BETWEEN_ITEMS = re.compile(rb"[\s,]*")


def json_records(path: Path) -> Iterator[Record]:
    with open_bytes(path) as file:
        yield from _records(file, path)


def _records(file: IO[bytes], path: Path) -> Iterator[Record]:
    head = file.readline().removeprefix(BOM_UTF8)
    while head.isspace() and (line := file.readline()):
        head += line
    if b"\0" in head[:64] or head.startswith(b"\x1f\x8b"):
        raise CommandError(f"{path} is not UTF-8 text: save it as that, or give its name the ending of its format")
    if head.lstrip().startswith(b"["):
        head += file.read()
        if b"NaN" in head or b"Infinity" in head:  # Python writes these, which JSON lacks
            head = _STRING_OR_NAN.sub(lambda found: found[1] or b"null", head)
        if (items := _array_items(head, path)) is not None:
            yield from _array_records(head, items)
            return
    for number, line in enumerate(chain(BytesIO(head), file), 1):
        if line.strip():
            yield Record(line.rstrip(), number, number)


def _array_items(data: bytes, path: Path) -> list[msgspec.Raw] | None:
    """None for JSON Lines whose first line happens to be a list."""
    try:
        return msgspec.json.decode(data, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        if "trailing characters" in str(error) and data.lstrip().partition(b"\n")[0].rstrip().endswith(b"]"):
            return None
        byte = int(found[1]) if (found := re.search(r"\(byte (\d+)\)", str(error))) else len(data)
        line = data.count(b"\n", 0, byte) + 1
        raise CommandError(f"{path}, line {line}: the JSON array is not valid: {error}") from None


def _array_records(data: bytes, items: list[msgspec.Raw]) -> Iterator[Record]:
    """They are numbered by their place, since all may be on one line."""
    end = data.index(b"[") + 1
    line, counted = 1, 0
    for number, item in enumerate(items, 1):
        start = gap.end() if (gap := _BETWEEN_ITEMS.match(data, end)) else end
        line += data.count(b"\n", counted, start)
        end, counted = start + len(item), start
        yield Record(data[start:end], number, line)
