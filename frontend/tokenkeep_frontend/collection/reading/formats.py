"""The readers of JSON, text, Parquet, Arrow and the hub."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from ...errors import ApiError, CommandError
from ...files import without_nan
from ...model.imports import torch_unlisted
from .records import Record, decode_row, ending, from_extra, open_bytes, open_text, open_utf8

_LIST_THEN_ROW = re.compile(rb"\s*\[[^\n]*\][ \t\r]*\n\s*[^\s,\]}]")
"""Matches JSON Lines whose first line happens to be a list. A single JSON array cannot continue like this."""
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\{.*[\]},])?")

_BATCH_ROWS = 256

HUB_PREFIX = "hf:"
HUB_USAGE = "hf:NAME[:SUBSET]:SPLIT"


def json_records(path: Path) -> Iterator[Record]:
    with open_utf8(path) as file:
        head = file.readline().removeprefix(BOM_UTF8)
        while head.isspace() and (line := file.readline()):
            head += line
        if head.lstrip().startswith(b"["):
            head += file.read()
            if not _LIST_THEN_ROW.match(head):
                yield from _array_records(without_nan(head), path)
                return
        for number, line in enumerate(chain(BytesIO(head), file), 1):
            if line.strip():
                yield Record(line.rstrip(), number, number)


def _array_records(data: bytes, path: Path) -> Iterator[Record]:
    """The items of a JSON array. They are numbered by position, since they may all be on one line."""
    try:
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        found = re.search(r"\(byte (\d+)\)", str(error))
        line = data.count(b"\n", 0, int(found[1]) if found else None) + 1
        raise CommandError(f"{path}, line {line}: the JSON array is not valid: {error}") from None
    line, start, end = 1, 0, data.index(b"[") + 1
    for number, item in enumerate(map(bytes, items), 1):
        previous, start = start, data.index(item, end)
        line += data.count(b"\n", previous, start)
        end = start + len(item)
        yield Record(item, number, line)


def text_records(path: Path, prompt_columns: set[str]) -> Iterator[Record]:
    """One prompt per line. JSON or a table is often saved as `.txt`, and its lines must not be sent as prompts."""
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


def table_records(path: Path) -> Iterator[Record]:
    with open_bytes(path) as file:
        if ending(path) == ".arrow":
            batches = from_extra("pyarrow.ipc", path).open_stream(file)
        else:  # with the defaults a whole row group is read at once, and that may be the whole file
            table = from_extra("pyarrow.parquet", path).ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield _table_record(row, number)


def hub_parts(given: str) -> tuple[str, str | None, str]:
    """The name, the subset and the split."""
    parts = given.removeprefix(HUB_PREFIX).split(":")
    if len(parts) > 3 or not all(parts) or parts[0].startswith("//"):
        raise CommandError(f"{given} is not of the form {HUB_USAGE}, such as hf:openai/gsm8k:main:train")
    name, *rest = parts
    split = rest.pop() if rest else "train"
    return name, rest[0] if rest else None, split


def hub_records(given: str, *, streaming: bool) -> Iterator[Record]:
    """Streaming fetches only what is read. Otherwise the split is downloaded, and is in the cache for a resume."""
    name, subset, split = hub_parts(given)
    datasets = from_extra("datasets", given)
    try:
        with torch_unlisted():
            loaded = datasets.load_dataset(name, subset, split=split, streaming=streaming)
            rows = loaded if streaming else loaded.to_iterable_dataset()
            for number, row in enumerate(rows.decode(False) if rows.features else rows, 1):
                yield _table_record(row, number)
    except Exception as error:  # its errors, and those of the libraries under it, have no other base in common
        raise CommandError(f"cannot load {given} (as {HUB_USAGE}): {error.__cause__ or error}") from None


def _table_record(row: dict[str, Any], number: int) -> Record:
    cells = {column: _without_padding(value) for column, value in row.items()}
    return Record(msgspec.json.encode(cells, enc_hook=str), number, number)


def _without_padding(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. A prompt would show them."""
    if isinstance(value, dict):
        return {key: _without_padding(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_padding(each) for each in value]
    return value
