"""A source's samples as conversations to make, with a word on whatever in them goes unused."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from ..errors import CommandError
from ..model.model import Model
from .dialogue import Dialogue
from .files import read_state
from .layouts.sample import read_example
from .naming import names_of
from .reading.inputs import Input
from .reading.source import Source
from .task import Task


class Reader:
    def __init__(self, source: Source, name: str, task: Task, say: Callable[[str], None]) -> None:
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
def open_readers(task: Task, out: Path | None, say: Callable[[str], None]) -> Iterator[list[Reader]]:
    inputs = [Input(given) for given in task.inputs]
    with ExitStack() as stack:
        readers = []
        for input, name in zip(inputs, names_of(inputs, out, task.shard), strict=True):
            most = _most_to_read(task, input, task.shard.folder(out, name)) if out else task.limit
            try:
                source = Source(input, task.layout, stack.enter_context(TemporaryFile()), most, task.n, task.keep)
            except OSError as error:
                raise CommandError(
                    f"cannot copy {input.given} to {gettempdir()}: {error.strerror}. TMPDIR names another folder."
                ) from None
            if repeated := source.repeated_ids():
                say(f"Warning: {repeated}")
            readers.append(Reader(source, name, task, say))
        columns = {column for reader in readers for column in reader.source.columns}
        if missing := [column for column in task.keep if column not in columns]:
            raise CommandError(f"--keep: there is no {missing[0]}; the columns are: {', '.join(sorted(columns))}")
        yield readers


def _most_to_read(task: Task, input: Input, folder: Path) -> int | None:
    """Rows beyond a lowered limit must still find their samples."""
    if input.path and input.path.resolve() == folder.resolve():
        raise CommandError(f"the rows would be written into the input {input.given}: use another --out")
    if task.limit and (state := read_state(folder)):
        return max(task.limit, state.read or state.samples)
    return task.limit
