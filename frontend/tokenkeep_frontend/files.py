"""Text files, private files, and replies as people save them: one JSON document, or server-sent events."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .errors import CommandError


class Saved(NamedTuple):
    documents: list[dict[str, Any]]
    streamed: bool


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CommandError(f"{path}, line {line}: this is not UTF-8 text, or is cut inside a character") from None


def make_private(path: Path) -> None:
    """Leaves the file, if there is one, to its owner alone."""
    try:
        with suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if mode & 0o077:
                path.chmod(mode & 0o700)
    except OSError as error:
        raise CommandError(f"others can read {path}, and that cannot be changed: {error.strerror}") from None


def standard_json(text: str | bytes) -> bytes:
    """Python's `json` writes NaN and Infinity, which JSON lacks. They become null. Raises `ValueError`."""
    return msgspec.json.encode(json.loads(text))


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
    try:
        return msgspec.json.decode(standard_json(text), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CommandError(f"{where}: this is not a whole JSON object: {error}") from None
