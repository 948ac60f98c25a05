"""A turn's prompt or reply as it is shown: without what an earlier turn has too, and with a long middle folded."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ...core.sample import SampleTurn
from ..words import plural
from .diffs import repeats
from .turns import Turn

_WIDTH = 120
_ROW = re.compile(rf".{{0,{_WIDTH - 1}}}\n|.{{1,{_WIDTH}}}")
_PROMPT_ROWS = 3, 5  # how many stay in view, at the start and at the end
_REPLY_ROWS = 10, 10
_FEWEST_FOLDED_ROWS = 4


class Run(NamedTuple):
    """A row of a prompt, a sampled token, or a note in place of text that an earlier turn has."""

    text: str
    part: str = "given"
    token_id: int | None = None
    logprob: float | None = None
    repeats: int | None = None
    """For a note, the number of that turn."""


class Passage(NamedTuple):
    head: list[Run]
    folded: list[Run]
    tail: list[Run]

    @property
    def left_out(self) -> str:
        return plural(sum(len(run.text) for run in self.folded if not run.repeats), "more character")


def prompt_passage(given: str, earlier: list[tuple[Turn, str]]) -> Passage:
    """`earlier` has the texts that it may repeat, in order, each with its turn."""
    starts = list(accumulate((len(text) for _, text in earlier), initial=0))
    runs, position = [], 0
    for source, stretch in repeats("".join(text for _, text in earlier), given) if earlier else ():
        turn, _ = earlier[bisect_right(starts, source) - 1]
        runs += [*_rows(given[position : stretch.start]), _repeat(len(stretch), turn)]
        position = stretch.stop
    return _fold([*runs, *_rows(given[position:])], *_PROMPT_ROWS)


def same_prompt(turn: Turn) -> Passage:
    """The prompt of a later choice of this turn's request, which is only a note that names this turn."""
    return Passage([_repeat(len(turn.given), turn)], [], [])


def reply_passage(turn: SampleTurn, pieces: dict[int, bytes]) -> Passage:
    return _fold(list(_tokens(turn, pieces)), *_REPLY_ROWS)


def _rows(text: str) -> list[Run]:
    return list(map(Run, _ROW.findall(text)))


def _repeat(length: int, turn: Turn) -> Run:
    return Run(f"{plural(length, 'character')} repeated from", repeats=turn.number)


def _tokens(turn: SampleTurn, pieces: dict[int, bytes]) -> Iterator[Run]:
    """A character of several tokens is shown with the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    parts = {position: span.kind for span in turn.spans or () for position in range(*span.tokens)}
    for position, (token, logprob) in enumerate(zip(turn.sampled.tolist(), turn.column("logprobs"), strict=True)):
        text = decoder.decode(pieces[token], final=position == len(turn.sampled) - 1)
        yield Run(text, parts.get(position, "unknown"), token, logprob)


def _fold(runs: list[Run], head_rows: int, tail_rows: int) -> Passage:
    rows = list(_row_numbers(runs))
    if not rows or rows[-1] + 1 < head_rows + _FEWEST_FOLDED_ROWS + tail_rows:
        return Passage(runs, [], [])
    start, end = bisect_right(rows, head_rows - 1), bisect_right(rows, rows[-1] - tail_rows)
    return Passage(runs[:start], runs[start:end], runs[end:])


def _row_numbers(runs: Iterable[Run]) -> Iterator[int]:
    """The row of the screen in which each run begins."""
    row = column = 0
    for run in runs:
        yield row
        column += len(run.text)
        if "\n" in run.text or column >= _WIDTH or run.repeats:
            row, column = row + max(run.text.count("\n"), 1), 0
