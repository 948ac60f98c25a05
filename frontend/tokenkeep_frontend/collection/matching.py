"""Finds each stored row's sample in an input that may have been mended, and puts the file of rows right."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from ..errors import CommandError
from .files import OUTDATED, ROWS
from .lines import Appender, replace_file, whole_lines
from .reading.source import Source


class Origin(Struct):
    sample: int
    digest: str = ""


class StoredRow(Struct):
    sample_id: str
    input_ids: Raw
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str
    reasoning: str
    tokenkeep: str
    choice: int = 0

    def prompt(self) -> list[int]:
        return msgspec.json.decode(self.input_ids, type=list[int])[: self.prompt_tokens]


class Displaced(NamedTuple):
    """A row whose sample is not where it was, or not as it was."""

    line: int
    digest: str
    choice: int


def stored_rows(folder: Path) -> Iterator[tuple[int, StoredRow, Origin]]:
    for line, row in whole_lines(folder / ROWS, StoredRow):
        try:
            yield line, row, msgspec.json.decode(row.tokenkeep, type=Origin)
        except msgspec.DecodeError:
            raise CommandError(f"{folder / ROWS}, line {line}: this row is not one that collect wrote") from None


def find_again(
    rows: list[Displaced], digests: Iterable[str], is_free: Callable[[int, int], bool]
) -> dict[int, int | None]:
    """For each row's line, a sample with the same digest that still lacks that choice."""
    samples: dict[str, list[int]] = {row.digest: [] for row in rows}
    for sample, digest in enumerate(digests):
        if digest in samples:
            samples[digest].append(sample)
    candidates: dict[tuple[str, int], Iterator[int]] = {}
    found = {}
    for row in rows:
        left = candidates.setdefault((row.digest, row.choice), iter(samples[row.digest]))
        found[row.line] = next((sample for sample in left if is_free(sample, row.choice)), None)
    return found


def prompt_digest(ids: list[int] | None) -> str:
    """A row of format 1 has only its prompt to be known by."""
    return hashlib.blake2b(msgspec.json.encode(ids), digest_size=8).hexdigest()


def rewrite(folder: Path, source: Source, moves: dict[int, int | None]) -> None:
    """A row that has a new sample takes its number and ID. One that has none is set aside, and not destroyed."""

    def kept() -> Iterator[bytes]:
        with closing(Appender(folder / OUTDATED)) as outdated:
            for line, row in whole_lines(folder / ROWS, dict[str, Raw]):
                if line not in moves:
                    yield msgspec.json.encode(row)
                elif (sample := moves[line]) is None:
                    outdated.append(row)
                else:
                    ours: dict[str, Any] = msgspec.json.decode(msgspec.json.decode(row["tokenkeep"]))
                    tokenkeep = msgspec.json.encode(ours | {"sample": sample}).decode()
                    yield msgspec.json.encode({**row, "sample_id": source.sample_id(sample), "tokenkeep": tokenkeep})

    replace_file(folder / ROWS, kept())


def rewrite_kept(folder: Path, source: Source) -> None:
    """The kept columns are taken from the input again, so it does no harm to do this twice."""

    def rows() -> Iterator[bytes]:
        for _, row in whole_lines(folder / ROWS, dict[str, Raw]):
            origin = msgspec.json.decode(msgspec.json.decode(row["tokenkeep"]), type=Origin)
            yield msgspec.json.encode({**row, **source.kept_of(origin.sample)})

    replace_file(folder / ROWS, rows())
