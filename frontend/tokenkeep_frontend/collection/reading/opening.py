"""From a file's name to its bytes or its text."""

import lzma
from io import BufferedReader, TextIOWrapper
from pathlib import Path

from .records import from_extra

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".fods", ".numbers")
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAVE_AS_CSV = "Save its sheet as CSV, in UTF-8"


def open_bytes(path: Path) -> BufferedReader:
    """Raises `ValueError` for a workbook, whatever its name."""
    if ending(path) in _WORKBOOKS:
        raise ValueError(f"it is a workbook. {_SAVE_AS_CSV}")
    file = _decompressed(path)
    if file.peek(4).startswith(_WORKBOOK_STARTS):
        file.close()
        raise ValueError(f"it is a workbook, or another archive. {_SAVE_AS_CSV}, or unpack it")
    return file


def open_text(path: Path) -> TextIOWrapper:
    """Each line keeps the end that it has."""
    if not path.is_file():
        raise ValueError("CSV and text are read more than once, so they cannot come from a pipe")
    file = open_bytes(path)
    if b"\0" in file.peek(4)[:4]:  # UTF-16
        file.close()
        raise UnicodeError
    return TextIOWrapper(file, encoding="utf-8-sig", newline="")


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
