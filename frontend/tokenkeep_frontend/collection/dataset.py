"""One dataset's folder, open for writing. The rows themselves say what is done, so no other record can disagree."""

import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..errors import ApiError, CommandError
from ..model.model import Model
from . import files
from .files import Appender, DatasetState, Refusal, has_rows, read_state, replace_file, whole_lines
from .matching import Change, Displaced, Moves, find_again, rewrite, stored_rows
from .migration import INPUT_DIGEST, Migration
from .reading.source import DatasetSource
from .schema import dataset_card
from .task import Task


class Dataset:
    def __init__(self, source: DatasetSource, folder: Path, task: Task, settings: dict[str, Any]) -> None:
        self.source = source
        self.folder = folder
        self.name = folder.name
        self.rows = self.tokens = self.rows_with_reasoning = self.truncated = self.refused = 0
        self._task = task
        self._chosen = task.chosen(len(source))
        self._settled = bytearray(source.row_starts[-1])
        self._rows, self._refusals = Appender(folder / files.ROWS), Appender(folder / files.REFUSED)
        earlier = read_state(folder)
        self._keeps_refusals = self._check_unchanged(earlier, settings) and not task.retry_refused
        self._earlier = earlier if has_rows(folder) else None
        self.state = DatasetState(
            settings=settings,
            samples=0,
            cap=task.cap,
            input=source.input.identity,
            read=len(source),
            in_flight=self._earlier.in_flight if self._earlier else 0,
            kept_as_json=source.kept.as_json(),
        )

    def resume(self, model: Model, say: Callable[[str], None]) -> None:
        """Count what earlier runs left, and cut off a last line that a killed run left unfinished."""
        self.folder.mkdir(exist_ok=True)
        if self._earlier and self._earlier.format == 1:
            migration = Migration(self.source, self._task, model)
            self._move(migration.moves(self.folder, self._earlier), migration.upgraded, say)
            say(f"{self.name}: its rows were in format 1, and are now in format {files.FORMAT}")
        if displaced := self._count_rows():
            digests = map(self.source.digest, range(len(self.source)))
            self._move(find_again(displaced, digests, self._is_free), self._renumbered, say)
            self._count_rows()
        self._settle_kept(say)
        self._count_refusals()
        to_make = sum(not self._settled[row] for sample in self._chosen for row in self.source.rows_to_make(sample))
        self.state.samples = self.rows + self.refused + to_make
        self._save_state()

    def pending(self) -> Iterator[tuple[int, int]]:
        """The samples and choices to generate, in a seeded shuffle, until the cap is reached."""
        # Of the standard generator, only `random()` is promised to stay the same across Python's versions.
        chance = random.Random(self._task.request["seed"])
        keys = np.fromiter((chance.random() for _ in self._chosen), float, len(self._chosen))
        order = keys.argsort(kind="stable") * self._chosen.step + self._chosen.start
        del keys
        # Samples that were in flight when a run was killed are mostly long ones. They are made even beyond the cap,
        # because leaving them out would skew the dataset.
        ahead = self.rows + self.refused
        owed = len(self._settled) if self.state.in_flight is None else self.state.in_flight
        self.state.started, self.state.tokens_before = time.time(), self.tokens
        self.state.in_flight = max(self.state.in_flight or 0, self._task.concurrency)
        self._save_state()
        for sample in map(int, order):
            for choice, row in enumerate(self.source.rows_to_make(sample)):
                if self._settled[row]:
                    ahead -= 1
                    continue
                was_in_flight = ahead > 0 and owed > 0
                if not was_in_flight and self.state.cap is not None and self.tokens >= self.state.cap:
                    return
                owed -= 1
                yield sample, choice

    def add(self, sample: int, choice: int, row: dict[str, Any]) -> None:
        self._rows.append(row)
        self._count(sample, choice, row["completion_tokens"], row["reasoning"], row["finish_reason"])

    def refuse(self, sample: int, choice: int, error: ApiError) -> None:
        source = self.source
        where = sample, source.sample_id(sample), source.line(sample)
        self._refusals.append(Refusal(*where, error.status, error.message, choice, source.digest(sample)))
        self.refused += 1

    def sync(self) -> None:
        self._rows.sync()
        self._refusals.sync()

    def finish(self) -> None:
        """Record that the run has left nothing in flight."""
        self.state.in_flight = 0
        self._save_state()

    def close(self) -> None:
        self._rows.close()
        self._refusals.close()

    def _index(self, sample: int, choice: int) -> int:
        return self.source.row_starts[sample] + choice

    def _exists(self, sample: int, choice: int) -> bool:
        return 0 <= sample < len(self.source) and 0 <= choice < len(self.source.rows_to_make(sample))

    def _is_free(self, sample: int, choice: int) -> bool:
        return self._exists(sample, choice) and not self._settled[self._index(sample, choice)]

    def _count(self, sample: int, choice: int, tokens: int, reasoning: str, finish_reason: str) -> None:
        self._settled[self._index(sample, choice)] = True
        self.rows += 1
        self.tokens += tokens
        self.rows_with_reasoning += bool(reasoning.strip())
        self.truncated += finish_reason == "length"

    def _count_rows(self) -> list[Displaced]:
        self.rows = self.tokens = self.rows_with_reasoning = self.truncated = 0
        self._settled = bytearray(len(self._settled))
        displaced = []
        for line, row, origin in stored_rows(self.folder):
            sample = origin.sample
            is_in_place = self._exists(sample, row.choice) and self.source.has_id(sample, row.sample_id)
            if not is_in_place or origin.digest != self.source.digest(sample):
                displaced.append(Displaced(line, origin.digest, row.choice))
                continue
            if not self._is_free(sample, row.choice):
                raise CommandError(f"{self.folder / files.ROWS}, line {line}: this row is repeated")
            self._count(sample, row.choice, row.completion_tokens, row.reasoning, row.finish_reason)
        return displaced

    def _move(self, moves: Moves, change: Change, say: Callable[[str], None]) -> None:
        """Rewrite the rows for these moves. If the moves look like a mistake, raise and leave the file as it was."""
        outdated, rows = list(moves.values()).count(None), self.rows + len(moves)
        is_elsewhere = self._earlier and self._earlier.input != self.state.input
        if outdated > rows / 2 and (outdated > 1 or is_elsewhere):
            raise CommandError(
                f"cannot resume {self.folder}: the samples of {outdated:,} of its {rows:,} rows are not in "
                f"{self.source.input.given}, so this looks like another input. Restore it, or use another --out."
            )
        shard = self._task.shard
        if any(sample is not None and sample % shard.of != shard.number for sample in moves.values()):
            raise CommandError(
                f"cannot resume {self.folder}: lines were inserted or removed, which moves samples to other shards. "
                "Mend lines in place, and add new ones at the end."
            )
        rewrite(self.folder, moves, change)
        if outdated:
            log = self.folder / files.OUTDATED
            say(f"Rows whose samples were changed or removed ({outdated:,}) are moved to {log}")

    def _renumbered(self, row: dict[str, Any], sample: int) -> dict[str, Any]:
        ours = msgspec.json.decode(msgspec.json.decode(row["tokenkeep"])) | {"sample": sample}
        return row | {"sample_id": self.source.sample_id(sample), "tokenkeep": msgspec.json.encode(ours).decode()}

    def _settle_kept(self, say: Callable[[str], None]) -> None:
        """More of the input, or a mended line, can change a kept column's type. All rows must agree on it."""
        as_json = self.state.kept_as_json
        if as_json:
            say(f"{self.name}: these kept columns have several types, and are written as JSON: {', '.join(as_json)}")
        if self._earlier and self._earlier.kept_as_json != as_json:
            # The values are taken from the input again, so repeating this after a kill does no harm.
            places: Moves = {line: origin.sample for line, _, origin in stored_rows(self.folder)}
            rewrite(self.folder, places, lambda row, sample: row | self.source.kept_of(sample))
        if self._task.keep:
            replace_file(self.folder / files.CARD, [dataset_card(self._task.request, self.source.kept.types())])
        else:
            (self.folder / files.CARD).unlink(missing_ok=True)

    def _count_refusals(self) -> None:
        """Keep and count the refusals that still stand: the sample was at fault, and has not changed since."""
        final = []
        for _, refusal in whole_lines(self.folder / files.REFUSED, Refusal):
            sample, choice = refusal.sample, refusal.choice
            if not self._keeps_refusals or refusal.status >= 500 or not self._is_free(sample, choice):
                continue
            if refusal.digest == self.source.digest(sample):
                self._settled[self._index(sample, choice)] = True
                final.append(refusal)
        self.refused = len(final)
        if (self.folder / files.REFUSED).exists():
            replace_file(self.folder / files.REFUSED, map(msgspec.json.encode, final))

    def _check_unchanged(self, earlier: DatasetState | None, now: dict[str, Any]) -> bool:
        """Returns whether the settings are unchanged. A change is an error only if the dataset already has rows."""
        if not earlier:
            if has_rows(self.folder):
                problem = f"{self.folder} has rows but no {files.STATE}"
                raise CommandError(f"{problem}, so it cannot be resumed: use another --out")
            return False
        then = {files.REPAIRS: False} | earlier.settings
        if isinstance(then.get(files.ESCAPING), bool):
            then[files.ESCAPING] = "all" if then[files.ESCAPING] else "default"
        changed = [
            f"{key} (was {then.get(key)}, is {now.get(key)})"
            for key in now | then
            if key != INPUT_DIGEST and now.get(key) != then.get(key)
        ]
        if changed and has_rows(self.folder):
            raise CommandError(
                f"cannot resume {self.folder}, because this changed: {'; '.join(changed)}. Use another --out."
            )
        return not changed

    def _save_state(self) -> None:
        replace_file(self.folder / files.STATE, [msgspec.json.format(msgspec.json.encode(self.state))])
