"""What every part of a run is given."""

from functools import cached_property
from pathlib import Path

from tokenkeep import Vocabulary

from .prompts.options import Options
from .results import Results
from .workloads import Writer


class Bench:
    def __init__(self, folder: Path, options: Options | None = None, *, quick: bool) -> None:
        self.folder = folder
        self.options = options or Options()
        self.quick = quick
        self.results = Results()
        self.writer = Writer(folder)
        self.length = 200 if quick else 2000
        """Of a reply. A long one is ten times this."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.from_tokenizer(self.writer.tokenizer)

    def repeats(self, count: int) -> range:
        return range(1 if self.quick else count)
