"""The files in a dataset's folder, written so that a kill or a full disk leaves only whole lines.

All but the rows are hidden, since `datasets` would load any other with them.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ..errors import CommandError

FORMAT = 2
ROWS = "raw_responses.jsonl"
REFUSED = ".refused.log"
OUTDATED = ".outdated.log"
STATE = ".collect.state"
CARD = ".huggingface.yaml"

ENGINE_FLAGS = "engine's flags"
"""The name of a setting that is null or absent if the rows were made without following the engine's flags."""
REPAIRS = "repairs"
"""The name of a setting that is absent if the rows were made before repairs existed."""
ESCAPING = "escape_special_tokens"
"""The name of a setting that older datasets store as true or false, for today's `all` or `default`."""

Line = TypeVar("Line")


class Refusal(Struct, omit_defaults=True):
    sample: int
    sample_id: str
    line: int
    status: int
    """Below 500, the sample is at fault. Otherwise the engine was, and the next run tries again."""
    message: str
    choice: int = 0
    digest: str = ""
    """The sample's digest. Format 1 has none."""


class DatasetState(Struct, kw_only=True):
    format: int = FORMAT
    settings: dict[str, Any]
    """The settings that must be the same in a resumed run."""
    samples: int
    """How many rows there are to make in all."""
    cap: int | None
    started: float | None = None
    """When the latest run reached this dataset. `tokens_before` is how many tokens the dataset had by then."""
    tokens_before: int = 0
    input: str | None = None
    """The input that the dataset was last read from."""
    read: int | None = None
    """How many of the input's samples the latest run read."""
    in_flight: int | None = None
    """The most samples that the latest run can have left unfinished."""
    kept_as_json: list[str] = []
    """The kept columns that the rows have as JSON text."""


def read_state(folder: Path) -> DatasetState | None:
    path = folder / STATE
    try:
        fields = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if fields.get("format") not in (1, FORMAT):
            raise CommandError(f"{path} has format {fields.get('format')!r}, and this tokenkeep reads 1 and {FORMAT}")
        return msgspec.convert(fields, DatasetState)
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise CommandError(f"cannot read {path}: {error}") from None


def has_rows(folder: Path) -> bool:
    return (folder / ROWS).exists() and (folder / ROWS).stat().st_size > 0


class Appender:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def append(self, value: object) -> None:
        """A line is written whole or, if the disk is full, not at all."""
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        data, size = msgspec.json.encode(value) + b"\n", os.fstat(self._descriptor).st_size
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, size)
            raise

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def close(self) -> None:
        self.sync()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def whole_lines(path: Path, kind: type[Line]) -> Iterator[tuple[int, Line]]:
    """Yields each decoded line with its number. An unfinished last line is cut off the file."""
    decode, whole = msgspec.json.Decoder(kind).decode, 0
    with suppress(FileNotFoundError), path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                file.truncate(whole)
                return
            whole += len(line)
            try:
                if line.strip():
                    yield number, decode(line)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise CommandError(
                    f"{path}, line {number}: this is damaged ({error}); delete the line to redo it"
                ) from None


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name.lstrip('.')}.new")
    with draft.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
