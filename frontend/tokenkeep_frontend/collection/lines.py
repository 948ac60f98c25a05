"""The files of a dataset's folder, written so that a kill or a full disk leaves only whole lines."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import CommandError

Line = TypeVar("Line")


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
    """With their numbers. A torn last line is cut off the file."""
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
