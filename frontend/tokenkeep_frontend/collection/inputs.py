"""An input file, indexed so that its samples can be read in any order without being held."""

import hashlib
import os
import re
from array import array
from codecs import BOM_UTF8
from pathlib import Path

import msgspec

from ..errors import CommandError

_BETWEEN_ITEMS = re.compile(rb"[\s,]*")


class InputFile:
    """JSON Lines, or one JSON array. Samples are numbered from 0, blank lines aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_array = False
        self._starts, self._lengths, self._lines = array("Q"), array("Q"), array("Q")
        self._hash = hashlib.sha256()
        try:
            self._file = path.open("rb", buffering=1 << 16)
            self._index()
            self._stamp = self._current_stamp()
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror or error}") from None
        if not len(self):
            raise CommandError(f"{path} holds no samples")

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def digest(self) -> str:
        """Of the samples and their default IDs. Line endings and a byte-order mark do not count."""
        return self._hash.hexdigest()

    def line(self, sample: int) -> int:
        return self._lines[sample]

    def default_id(self, sample: int) -> str:
        """An array may have all of its samples on one line."""
        return str(sample + 1 if self.is_array else self._lines[sample])

    def read(self, sample: int) -> bytes:
        if self._current_stamp() != self._stamp:
            raise CommandError(f"the input {self.path} changed during the run")
        self._file.seek(self._starts[sample])
        return self._file.read(self._lengths[sample])

    def close(self) -> None:
        self._file.close()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _index(self) -> None:
        head = self._file.read(1 << 16)
        offset = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
        if b"\0" in head[:64] or head.startswith(b"\x1f\x8b"):
            raise CommandError(f"{self.path} is not UTF-8 text: save it as JSON Lines or a JSON array, in UTF-8")
        self._file.seek(offset)
        if head[offset:].lstrip().startswith(b"[") and self._index_array(offset):
            return
        self._file.seek(offset)
        for number, line in enumerate(self._file, 1):
            if line.strip():
                self._add(line.rstrip(), offset, number)
            offset += len(line)

    def _index_array(self, offset: int) -> bool:
        """False for JSON Lines whose first line happens to be a list."""
        data = self._file.read()
        try:
            items = msgspec.json.decode(data, type=list[msgspec.Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            if "trailing characters" in str(error) and data.lstrip().partition(b"\n")[0].rstrip().endswith(b"]"):
                return False
            byte = int(found[1]) if (found := re.search(r"\(byte (\d+)\)", str(error))) else len(data)
            line = data.count(b"\n", 0, byte) + 1
            raise CommandError(f"{self.path}, line {line}: the JSON array is not valid: {error}") from None
        self.is_array = True
        end = data.index(b"[") + 1
        line, counted = 1, 0
        for item in items:
            start = gap.end() if (gap := _BETWEEN_ITEMS.match(data, end)) else end
            line += data.count(b"\n", counted, start)
            end, counted = start + len(item), start
            self._add(data[start:end], offset + start, line)
        return True

    def _add(self, sample: bytes, start: int, line: int) -> None:
        self._starts.append(start)
        self._lengths.append(len(sample))
        self._lines.append(line)
        self._hash.update(b"%s %s\n" % (self.default_id(len(self) - 1).encode(), sample.replace(b"\r", b"")))
