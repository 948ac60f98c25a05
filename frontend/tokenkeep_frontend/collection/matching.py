"""Finds each stored row's sample in an input that may have been mended, and puts the file of rows right."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from ..errors import CommandError
from .files import OUTDATED, ROWS, Appender, replace_file, whole_lines

Moves = dict[int, int | None]
"""Maps a row's line number to its sample, or to None if the input no longer has that sample."""
Change = Callable[[dict[str, Any], int], dict[str, Any]]
"""Fits a row, whose values are `Raw`, to its sample."""


class RowOrigin(Struct):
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


class Displaced(NamedTuple):
    """A row whose sample has moved or changed in the input."""

    line: int
    digest: str
    choice: int


def stored_rows(folder: Path) -> Iterator[tuple[int, StoredRow, RowOrigin]]:
    for line, row in whole_lines(folder / ROWS, StoredRow):
        try:
            yield line, row, msgspec.json.decode(row.tokenkeep, type=RowOrigin)
        except msgspec.DecodeError:
            raise CommandError(f"{folder / ROWS}, line {line}: this row is not one that collect wrote") from None


def find_again(rows: list[Displaced], digests: Iterable[str], is_free: Callable[[int, int], bool]) -> Moves:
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


def rewrite(folder: Path, moves: Moves, change: Change) -> None:
    """Apply `change` to the moved rows. A row whose sample is gone is set aside in `OUTDATED`, and not destroyed."""

    def kept() -> Iterator[bytes]:
        with closing(Appender(folder / OUTDATED)) as outdated:
            for line, row in whole_lines(folder / ROWS, dict[str, Raw]):
                if line not in moves:
                    yield msgspec.json.encode(row)
                elif (sample := moves[line]) is None:
                    outdated.append(row)
                else:
                    yield msgspec.json.encode(change(row, sample))

    replace_file(folder / ROWS, kept())
