"""Text files, private files, and replies as people save them: one JSON document, or server-sent events."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .errors import CommandError, or_fail

_STRING_OR_NAN = re.compile(rb'("[^"\\\n]*(?:\\.[^"\\\n]*)*"?)|NaN|-?Infinity')


class Saved(NamedTuple):
    documents: list[dict[str, Any]]
    streamed: bool


def read_text(path: Path) -> str:
    try:
        with or_fail(f"cannot read {path}"):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"{path}, line {line}: this is not UTF-8 text, or is cut inside a character") from None


def write_file(path: Path, data: bytes) -> None:
    with or_fail(f"cannot write {path}"):
        path.write_bytes(data)


def make_private(path: Path) -> None:
    """Take away all permissions but the owner's, if the file exists."""
    with or_fail(f"others can read {path}, and that cannot be changed"), suppress(FileNotFoundError):
        mode = path.stat().st_mode
        if mode & 0o077:
            path.chmod(mode & 0o700)


def without_nan(data: bytes) -> bytes:
    """Python's `json` writes NaN and Infinity, which JSON lacks. They become null."""
    if b"NaN" in data or b"Infinity" in data:
        return _STRING_OR_NAN.sub(lambda found: found[1] or b"null", data)
    return data


def is_recording(text: str) -> bool:
    return text.lstrip().startswith("{") and '"tokenkeep_recording":' in text.lstrip().partition("\n")[0]


def parse_saved(text: str, source: object) -> Saved:
    if text.lstrip().startswith("{"):
        return Saved([_document(text, f"{source}")], streamed=False)
    documents = []
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also split on U+2028
        name, _, data = line.strip().partition(":")
        if name == "data" and data.strip() not in ("[DONE]", ""):
            documents.append(_document(data, f"{source}, line {number}"))
    if not documents:
        raise CommandError(f"{source} holds neither a JSON object nor `data:` lines")
    return Saved(documents, streamed=True)


def _document(text: str, where: str) -> dict[str, Any]:
    with or_fail(f"{where}: this is not a whole JSON object", (ValueError, msgspec.DecodeError, RecursionError)):
        return msgspec.json.decode(without_nan(text.encode()), type=dict[str, Any])
