"""An input, copied to a temporary file and indexed, so that its samples can be read in any order without being held.

The copy also lets the input be mended while a run goes on.
"""

import hashlib
from array import array
from bisect import bisect_right
from itertools import islice
from typing import IO, Any

import msgspec
import numpy as np

from ...errors import ApiError, CommandError
from ..layouts.sample import Layout
from ..schema import KeptColumns
from .inputs import Input, Part
from .records import Record, decode_row


class DatasetSource:
    """Samples are numbered from 0, blank lines aside."""

    def __init__(
        self, input: Input, layout: Layout, copy: IO[bytes], most: int | None, n: int, keep: list[str]
    ) -> None:
        """Reads the first `most` samples. Each is to have `n` rows, unless it says otherwise."""
        self.input = input
        self.layout = layout
        self.kept = KeptColumns(keep)
        self.columns: set[str] = set()
        self.digests = array("Q")
        """A hash of each sample's values, which does not depend on how its line is spelled."""
        self.row_starts = array("Q", [0])
        """Output rows are numbered too. Sample i has those from `row_starts[i]` up to `row_starts[i + 1]`."""
        self._copy = copy
        self._offsets, self._numbers, self._lines, self._id_hashes = array("Q", [0]), array("I"), array("I"), array("q")
        self._parts = input.parts(layout.prompt_columns(), only_the_start=most is not None)
        self._part_starts: list[int] = []
        for part in self._parts:
            self._part_starts.append(len(self))
            for record in islice(part.records, None if most is None else most - len(self)):
                self._add(record, n)
        if not len(self):
            raise CommandError(f"{input.given} holds no samples")

    def __len__(self) -> int:
        return len(self.digests)

    def data(self, sample: int) -> bytes:
        self._copy.seek(self._offsets[sample])
        return self._copy.read(self._offsets[sample + 1] - self._offsets[sample])

    def row(self, sample: int) -> dict[str, Any]:
        """Raises `ApiError` for a bad line."""
        return decode_row(self.data(sample))

    def kept_of(self, sample: int) -> dict[str, Any]:
        return self.kept.of(self.row(sample)) if self.kept.keys else {}

    def rows_to_make(self, sample: int) -> range:
        return range(self.row_starts[sample], self.row_starts[sample + 1])

    def digest(self, sample: int) -> str:
        return f"{self.digests[sample]:016x}"

    def line(self, sample: int) -> int:
        return self._lines[sample]

    def where(self, sample: int) -> str:
        return f"{self._part(sample).label} {self._lines[sample]}"

    def sample_id(self, sample: int) -> str:
        try:
            return self.layout.own_id(self.row(sample)) or self.default_id(sample)
        except ApiError:
            return self.default_id(sample)

    def default_id(self, sample: int) -> str:
        return f"{self._part(sample).id_prefix}{self._numbers[sample]}"

    def has_id(self, sample: int, sample_id: str) -> bool:
        return self._id_hashes[sample] == hash(sample_id)

    def repeated_ids(self) -> str | None:
        hashes = np.asarray(self._id_hashes)
        ordered = np.sort(hashes)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if not repeated.size:
            return None
        sharing = np.flatnonzero(np.isin(hashes, repeated))
        first, second = map(int, np.flatnonzero(hashes == hashes[sharing[0]])[:2])
        return (
            f"{sharing.size:,} samples share their ID with another, such as {self.sample_id(first)!r} at "
            f"{self.where(first)} and {self.where(second)}. Each gets its own row."
        )

    def _add(self, record: Record, n: int) -> None:
        try:
            row = decode_row(record.data)
        except ApiError:  # a bad line is reported when the run reaches it
            row = {}
        values = msgspec.json.encode(row, order="sorted") if row else record.data
        self.columns.update(row)
        self.kept.add(row)
        self.digests.append(int.from_bytes(hashlib.blake2b(values, digest_size=8).digest()))
        self.row_starts.append(self.row_starts[-1] + (self.layout.own_n(row) or n))
        self._offsets.append(self._offsets[-1] + self._copy.write(record.data))
        self._numbers.append(record.number)
        self._lines.append(record.line)
        self._id_hashes.append(hash(self.layout.own_id(row) or self.default_id(len(self) - 1)))

    def _part(self, sample: int) -> Part:
        return self._parts[bisect_right(self._part_starts, sample) - 1]
