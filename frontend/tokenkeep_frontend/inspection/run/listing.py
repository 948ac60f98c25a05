"""The rows of a list of episodes, each with notes on what is wrong with it."""

from collections.abc import Callable, Iterator
from heapq import nlargest
from typing import NamedTuple

from ..words import counted, number, plural, short_id
from .entries import Entry
from .overview import mean

HEADINGS = "episode", "status", "reward", "turns", "samples", "tokens", "trained"


class Row(NamedTuple):
    entry: Entry
    note: str

    def cells(self) -> list[str]:
        """A text for each of `HEADINGS`."""
        episode = self.entry.episode
        reward = "-" if episode.reward is None else number(episode.reward)
        counts = episode.turns, len(self.entry.summary.lines), self.entry.tokens, episode.sampled_tokens
        return [short_id(episode.id), episode.status, reward, *(f"{count:,}" for count in counts)]


class _Fault(NamedTuple):
    size: Callable[[Entry], float]
    """It is above 0 for an episode that has the fault."""
    describe: Callable[[Entry], str]


def _counting(topic: str, names_of: Callable[[Entry], list[str]]) -> _Fault:
    return _Fault(lambda entry: len(names_of(entry)), lambda entry: f"{topic}: {counted(names_of(entry))}")


_FAULTS = (
    _counting("errors", Entry.errors),
    _counting("branches", Entry.branches),
    _counting("warnings", Entry.warnings),
    _counting("cuts", Entry.cuts),
    _Fault(lambda entry: entry.lag, lambda entry: f"{plural(entry.lag, 'version')} behind"),
)


def listed(entries: list[Entry]) -> list[Row]:
    return [Row(entry, "; ".join(_notes(entry))) for entry in entries]


def _notes(entry: Entry) -> list[str]:
    return [fault.describe(entry) for fault in _FAULTS if fault.size(entry)]


def worst(entries: list[Entry], count: int) -> list[Row]:
    """The faults take turns to name their worst episode, so that one common fault does not hide the others."""
    rankings = [_ranking(entries, fault, count) for fault in (*_FAULTS, *_outliers(entries))]
    rows: dict[int, Row] = {}
    for ranking in rankings * count:
        row = next((row for row in ranking if row.entry.episode.key not in rows), None)
        if row and len(rows) < count:
            rows[row.entry.episode.key] = row
    return list(rows.values())


def _outliers(entries: list[Entry]) -> list[_Fault]:
    """A reward below the mean, and more than twice the mean of tokens."""
    usual_reward = mean([entry.episode.reward for entry in entries if entry.episode.reward is not None] or [0])
    many_tokens = 2 * sum(entry.tokens for entry in entries) / len(entries)

    def shortfall(entry: Entry) -> float:
        return 0 if entry.episode.reward is None else usual_reward - entry.episode.reward

    return [
        _Fault(shortfall, lambda entry: "low reward"),
        _Fault(lambda entry: entry.tokens - many_tokens, lambda entry: "many tokens"),
    ]


def _ranking(entries: list[Entry], fault: _Fault, count: int) -> Iterator[Row]:
    """Among equals, the one with more tokens matters more."""
    faulty = [entry for entry in entries if fault.size(entry) > 0]
    for entry in nlargest(count, faulty, lambda entry: (fault.size(entry), entry.tokens)):
        notes = dict.fromkeys([fault.describe(entry), *_notes(entry)])  # the fault that chose it comes first
        yield Row(entry, "; ".join(notes))
