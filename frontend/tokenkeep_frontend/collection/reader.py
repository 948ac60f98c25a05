"""Opens a run's inputs, gives each the same name in every run, and reads their samples as dialogues."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from ..errors import CommandError, or_fail
from ..model.model import Model
from .dialogue import Dialogue
from .files import STATE, read_state
from .layouts.sample import read_example
from .reading.inputs import Input
from .reading.source import DatasetSource
from .task import Shard, Task


class InputReader:
    def __init__(self, source: DatasetSource, name: str, task: Task, say: Callable[[str], None]) -> None:
        self.source = source
        self.name = name
        self._task = task
        self._say = say
        self._told = set(task.keep)

    def dialogue(self, model: Model, sample: int, choice: int = 0) -> Dialogue:
        """Raises `ApiError` for a bad sample."""
        read = read_example(self.source.row(sample), self.source.layout)
        if unused := [column for column in read.unused if column not in self._told]:
            self._say(f"{self.name}: these columns are not used: {', '.join(unused)}")
        for note in read.notes:
            if note not in self._told:
                self._say(f"{self.name}: {note}")
        self._told.update(unused, read.notes)
        return Dialogue(model, self._task, read, f"{self.name} {sample}", choice)


@contextmanager
def open_readers(task: Task, out: Path | None, say: Callable[[str], None]) -> Iterator[list[InputReader]]:
    inputs = [Input(given) for given in task.inputs]
    with ExitStack() as stack:
        readers = []
        for input, name in zip(inputs, names_of(inputs, out, task.shard), strict=True):
            most = _most_to_read(task, input, task.shard.folder(out, name)) if out else task.limit
            with or_fail(f"cannot copy {input.given} to {gettempdir()}", advice="TMPDIR names another folder."):
                copy = stack.enter_context(TemporaryFile())
                source = DatasetSource(input, task.layout, copy, most, task.n, task.keep)
            if repeated := source.repeated_ids():
                say(f"Warning: {repeated}")
            readers.append(InputReader(source, name, task, say))
        columns = {column for reader in readers for column in reader.source.columns}
        if missing := [column for column in task.keep if column not in columns]:
            raise CommandError(f"--keep: there is no {missing[0]}; the columns are: {', '.join(sorted(columns))}")
        yield readers


def _most_to_read(task: Task, input: Input, folder: Path) -> int | None:
    """How many samples to read. If the limit was lowered, the rows beyond it must still find their samples."""
    if input.path and input.path.resolve() == folder.resolve():
        raise CommandError(f"the rows would be written into the input {input.given}: use another --out")
    if task.limit and (state := read_state(folder)):
        return max(task.limit, state.read or state.samples)
    return task.limit


def names_of(inputs: list[Input], out: Path | None, shard: Shard) -> list[str]:
    for identity, count in Counter(each.identity for each in inputs).items():
        if count > 1:
            raise CommandError(f"{identity} is given {count} times")
    earlier = _earlier_names(out, shard) if out else {}
    names = []
    for each in inputs:
        namesakes = [other for other in inputs if other.name == each.name]
        name = earlier.get(each.identity, "")
        # Reuse an earlier name only if it is one of this input's own. A shard's folder must not get the whole dataset.
        if name not in (each.name, *_longer_names(each)):
            name = each.name if len(namesakes) == 1 else _distinct_name(each, namesakes)
        names.append(name)
    for name, count in Counter(names).items():
        if count > 1:
            raise CommandError(f"{count} inputs would share the folder {name}: rename one")
    return names


def _earlier_names(out: Path, shard: Shard) -> dict[str, str]:
    names: dict[str, str] = {}
    for path in sorted(out.glob(f"*{shard.suffix}/{STATE}"), key=lambda path: len(path.parent.name)):
        with suppress(CommandError):  # it is reported if its dataset is resumed
            if (state := read_state(path.parent)) and state.input:
                names.setdefault(state.input, path.parent.name.removesuffix(shard.suffix))
    return names


def _longer_names(input: Input) -> list[str]:
    """Names made of the last parts of the input's path, shortest first: `q-csv`, `data-q-csv`, and so on."""
    parts = input.identity.replace(":", os.sep).replace(".", "-").strip(os.sep).split(os.sep)
    return ["-".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _distinct_name(input: Input, namesakes: list[Input]) -> str:
    taken = {name for other in namesakes if other is not input for name in (other.name, *_longer_names(other))}
    return next((name for name in _longer_names(input) if name not in taken), input.name)
