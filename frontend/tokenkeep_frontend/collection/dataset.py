"""One dataset's folder, open for writing. The rows themselves say what is done, so no other record can disagree."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ..errors import CommandError
from .files import REFUSED, ROWS, STATE, Refusal, Row, State, read_state
from .inputs import InputFile

Line = TypeVar("Line")


class _StoredRow(Struct):
    completion_tokens: int
    reasoning: str
    tokenkeep: str


class _Origin(Struct):
    sample: int


class Dataset:
    def __init__(self, source: InputFile, out: Path, settings: dict[str, Any], cap: int | None) -> None:
        self.source = source
        self.name = source.path.stem
        self.folder = out / self.name
        self.rows = self.tokens = self.rows_with_reasoning = self.refused = 0
        self.state = State(settings={**settings, "input": source.digest}, samples=len(source), cap=cap)
        self._settled = bytearray(len(source))
        self._descriptors: dict[str, int] = {}
        self._check_unchanged(read_state(self.folder))

    def resume(self) -> None:
        """Count what earlier runs left, and cut off a line that one of them tore."""
        self.folder.mkdir(exist_ok=True)
        for number, row in self._whole_lines(ROWS, _StoredRow):
            try:
                sample = msgspec.json.decode(row.tokenkeep, type=_Origin).sample
                repeated = self._settled[sample]
            except (msgspec.DecodeError, IndexError):
                repeated = True
            if repeated:
                raise CommandError(f"{self.folder / ROWS}, line {number}: this row is repeated, or not of this input")
            self._count(sample, row)
        final = [refusal for _, refusal in self._whole_lines(REFUSED, Refusal) if refusal.status < 500]
        for refusal in final:
            self._settled[refusal.sample] = True
        self.refused = len(final)
        if (self.folder / REFUSED).exists():
            self._replace(REFUSED, msgspec.json.Encoder().encode_lines(final))
        self._save_state()

    def pending(self, seed: int) -> Iterator[int]:
        """The samples to generate, in a seeded shuffle, until the cap is reached."""
        # Of the standard generator, only `random()` is promised to stay the same across Python's versions.
        chance = random.Random(seed)
        order = sorted(range(len(self.source)), key=lambda _: chance.random())
        # Samples in flight at a kill are mostly long ones. Leaving them out at the cap would skew the dataset.
        begun = max((position for position, sample in enumerate(order) if self._settled[sample]), default=-1)
        self.state.started, self.state.rows_before, self.state.tokens_before = time.time(), self.rows, self.tokens
        self._save_state()
        for position, sample in enumerate(order):
            if position > begun and self.state.cap is not None and self.tokens >= self.state.cap:
                return
            if not self._settled[sample]:
                yield sample

    def add(self, sample: int, row: Row) -> None:
        self._append(ROWS, row)
        self._count(sample, row)

    def refuse(self, refusal: Refusal) -> None:
        self._append(REFUSED, refusal)
        self.refused += 1

    def sync(self) -> None:
        for descriptor in self._descriptors.values():
            os.fsync(descriptor)

    def close(self) -> None:
        self.sync()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _count(self, sample: int, row: Row | _StoredRow) -> None:
        self._settled[sample] = True
        self.rows += 1
        self.tokens += row.completion_tokens
        self.rows_with_reasoning += bool(row.reasoning.strip())

    def _check_unchanged(self, earlier: State | None) -> None:
        has_rows = (self.folder / ROWS).exists() and (self.folder / ROWS).stat().st_size > 0
        if not earlier:
            if has_rows:
                raise CommandError(f"{self.folder} has rows but no {STATE}, so it cannot be resumed: use another --out")
            return
        now, then = self.state.settings, earlier.settings
        changed = [
            f"{key} (was {then.get(key)}, is {now.get(key)})" for key in now | then if now.get(key) != then.get(key)
        ]
        if changed and has_rows:
            raise CommandError(
                f"cannot resume {self.folder}, because this changed: {'; '.join(changed)}. Use another --out."
            )
        if changed:  # no rows, so nothing is mixed; what was refused may pass now
            (self.folder / REFUSED).unlink(missing_ok=True)

    def _whole_lines(self, name: str, kind: type[Line]) -> Iterator[tuple[int, Line]]:
        path, decode, whole = self.folder / name, msgspec.json.Decoder(kind).decode, 0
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

    def _append(self, name: str, line: Struct) -> None:
        """A line is written whole or, if the disk is full, not at all."""
        if name not in self._descriptors:
            self._descriptors[name] = os.open(self.folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        descriptor, data = self._descriptors[name], msgspec.json.encode(line) + b"\n"
        size = os.fstat(descriptor).st_size
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, size)
            raise

    def _save_state(self) -> None:
        self._replace(STATE, msgspec.json.format(msgspec.json.encode(self.state)) + b"\n")

    def _replace(self, name: str, data: bytes) -> None:
        with (draft := self.folder / f"{name}.new").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / name)
