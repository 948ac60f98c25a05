"""The rows of a list of episodes, each with notes on what is wrong with it."""

from collections.abc import Callable
from heapq import nlargest
from itertools import chain, zip_longest
from typing import NamedTuple

from .entries import Entry
from .words import counted, number, plural, short_id

HEADINGS = "episode", "status", "reward", "turns", "samples", "tokens", "trained"


class Row(NamedTuple):
    entry: Entry
    note: str

    def cells(self) -> list[str]:
        """Those under `HEADINGS`."""
        episode = self.entry.episode
        reward = "-" if episode.reward is None else number(episode.reward)
        counts = episode.turns, len(self.entry.summary.lines), self.entry.tokens, episode.sampled_tokens
        return [short_id(episode.id), episode.status, reward, *(f"{count:,}" for count in counts)]


class _Fault(NamedTuple):
    size: Callable[[Entry], float]
    """It is 0 for an episode without the fault."""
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
_LENGTH = _Fault(lambda entry: entry.tokens, lambda entry: "many tokens")


def listed(entries: list[Entry]) -> list[Row]:
    return [Row(entry, "; ".join(fault.describe(entry) for fault in _FAULTS if fault.size(entry))) for entry in entries]


def worst(entries: list[Entry], count: int) -> list[Row]:
    """The worst by each measure, then the second worst by each, so that one common fault does not hide the others."""
    rankings = [_ranking(entries, fault, count) for fault in _FAULTS]
    rankings += [_lowest_rewards(entries, count), _ranking(entries, _LENGTH, count)]
    rows: dict[str, Row] = {}
    for row in chain.from_iterable(zip_longest(*rankings)):
        if row:
            rows.setdefault(row.entry.episode.id, row)
    return list(rows.values())[:count]


def _ranking(entries: list[Entry], fault: _Fault, count: int) -> list[Row]:
    """Among equals, the one with more tokens matters more."""
    largest = nlargest(count, filter(fault.size, entries), lambda entry: (fault.size(entry), entry.tokens))
    return [Row(entry, fault.describe(entry)) for entry in largest]


def _lowest_rewards(entries: list[Entry], count: int) -> list[Row]:
    rewarded = [(entry.episode.reward, entry) for entry in entries if entry.episode.reward is not None]
    best = max((reward for reward, _ in rewarded), default=0)
    lowest = nlargest(count, rewarded, lambda pair: (-pair[0], pair[1].tokens))
    return [Row(entry, "low reward") for reward, entry in lowest if reward < best]
