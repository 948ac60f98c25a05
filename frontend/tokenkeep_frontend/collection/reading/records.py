"""What the readers of all formats share: how a file is opened, and the records that they give."""

import lzma
from importlib import import_module
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple

from ...api.body import decode_body
from ...errors import or_fail
from ...files import without_nan

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".fods", ".numbers")
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAVE_AS_CSV = "Save its sheet as CSV, in UTF-8"


class Record(NamedTuple):
    data: bytes
    """A row as JSON, unless its line is bad."""
    number: int
    """The record's default ID, counting from 1."""
    line: int
    """The record's line in its file. Parquet and Arrow have no lines, so there it equals `number`."""


def decode_row(data: bytes) -> dict[str, Any]:
    return decode_body(without_nan(data), "sample")


def from_extra(module: str, reading: object) -> Any:
    advice = "In tokenkeep's folder, pip install '.[datasets]'"
    with or_fail(f"{reading} needs the `datasets` extra", ImportError, advice):
        return import_module(module)


def open_bytes(path: Path) -> BufferedReader:
    """Raises `ValueError` for a workbook, whatever its name."""
    if ending(path) in _WORKBOOKS:
        raise ValueError(f"it is a workbook. {_SAVE_AS_CSV}")
    file = _decompressed(path)
    if file.peek(4).startswith(_WORKBOOK_STARTS):
        file.close()
        raise ValueError(f"it is a workbook, or another archive. {_SAVE_AS_CSV}, or unpack it")
    return file


def open_utf8(path: Path) -> BufferedReader:
    """Text in UTF-16, or a binary file, would otherwise be read as one bad sample after another."""
    file = open_bytes(path)
    if b"\0" in file.peek(64)[:64]:
        file.close()
        raise UnicodeError
    return file


def open_text(path: Path) -> TextIOWrapper:
    """Open a text file without translating its line ends."""
    if not path.is_file():
        raise ValueError("CSV and text are read more than once, so they cannot come from a pipe")
    return TextIOWrapper(open_utf8(path), encoding="utf-8-sig", newline="")


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _CODECS else path


def ending(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def _decompressed(path: Path) -> BufferedReader:
    codec = _CODECS.get(path.suffix.lower())
    if codec is None:
        return path.open("rb")
    if codec == "xz":  # pyarrow lacks it
        return BufferedReader(lzma.open(path))
    return BufferedReader(from_extra("pyarrow", path).input_stream(str(path), compression=codec))
