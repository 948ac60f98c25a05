"""Plots of a run, as places from 0 to 1. Episodes are pooled into a few points, so that the page stays small."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from ..words import moment, name, number
from .entries import Entry
from .overview import mean

_MOST_POINTS = 60
_FEWEST_POINTS = 10
_EPISODES_IN_POINT = 20


class Tick(NamedTuple):
    place: float
    label: str


class Pool(NamedTuple):
    place: float
    label: str
    entries: list[Entry]


class Axis(NamedTuple):
    """A plot's horizontal axis."""

    title: str
    pools: list[Pool]
    ticks: list[Tick]


class Point(NamedTuple):
    pool: Pool
    episodes: int
    """How many episodes of its pool have a value."""
    values: list[str]
    """Their mean, 10th percentile and 90th percentile."""
    heights: list[float]
    """The places of those three values on the vertical axis."""


class Plot(NamedTuple):
    measure: str
    axis: Axis
    points: list[Point]
    ticks: list[Tick]
    has_band: bool


def plots_of(entries: list[Entry], versions: list[str]) -> list[Plot]:
    axes = _by_time(entries), _by_version(entries, versions)
    measures: dict[str, Callable[[Entry], float | None]] = {
        "Reward": lambda entry: entry.episode.reward,
        "Trained tokens": lambda entry: entry.episode.sampled_tokens,
    }
    return [_plot(measure, value_of, axis) for measure, value_of in measures.items() for axis in axes]


def _by_time(entries: list[Entry]) -> Axis:
    """Each pool has the same number of episodes, so that no point is noisier than another."""
    entries = sorted(entries, key=lambda entry: entry.episode.created)
    first, last = entries[0].episode.created, entries[-1].episode.created
    pattern = "%H:%M:%S" if last - first < 600 else "%m-%d %H:%M"
    count = min(len(entries), _MOST_POINTS, max(_FEWEST_POINTS, len(entries) // _EPISODES_IN_POINT))
    pools = []
    for start, end in pairwise(len(entries) * part // count for part in range(count + 1)):
        time = entries[(start + end) // 2].episode.created
        pools.append(Pool(_place(time, first, last), moment(time, "%Y-%m-%d %H:%M:%S"), entries[start:end]))
    times = sorted({first, (first + last) / 2, last})
    return Axis("start time (UTC)", pools, [Tick(_place(time, first, last), moment(time, pattern)) for time in times])


def _by_version(entries: list[Entry], versions: list[str]) -> Axis:
    """An episode counts for the oldest version that sampled it."""
    by_version = defaultdict(list)
    for entry in entries:
        if entry.version is not None:
            by_version[entry.version].append(entry)
    used, pools = sorted(by_version), []
    if not used:
        return Axis("weight version", [], [])
    step = math.ceil(len(used) / _MOST_POINTS)
    for start in range(0, len(used), step):
        pooled = used[start : start + step]
        label = " to ".join(name(versions[version]) for version in sorted({pooled[0], pooled[-1]}))
        place = _place((pooled[0] + pooled[-1]) / 2, used[0], used[-1])
        pools.append(Pool(place, label, [entry for version in pooled for entry in by_version[version]]))
    named = sorted({used[0], (used[0] + used[-1]) // 2, used[-1]})
    ticks = [Tick(_place(version, used[0], used[-1]), name(versions[version], 12)) for version in named]
    return Axis("weight version", pools, ticks)


def _plot(measure: str, value_of: Callable[[Entry], float | None], axis: Axis) -> Plot:
    pooled: list[tuple[Pool, int, list[float]]] = []
    distinct: set[float] = set()
    for pool in axis.pools:
        values = sorted(value for value in map(value_of, pool.entries) if value is not None)
        if values:
            tenth = len(values) // 10
            pooled.append((pool, len(values), [mean(values), values[tenth], values[-1 - tenth]]))
            distinct.update(values)
    if not pooled:
        return Plot(measure, axis, [], [], False)
    shown = [value for _, _, figures in pooled for value in figures]
    levels = _round_levels(min(shown), max(shown))
    low, high = levels[0], levels[-1]
    points = [
        Point(pool, count, list(map(number, figures)), [_place(value, low, high) for value in figures])
        for pool, count, figures in pooled
    ]
    ticks = [Tick(_place(level, low, high), number(level)) for level in levels]
    return Plot(measure, axis, points, ticks, has_band=len(distinct) > 2)  # for pass or fail it would fill the plot


def _round_levels(low: float, high: float) -> list[float]:
    """A few round numbers that take in this range. It may be empty, or wider than the largest float."""
    size = max(abs(low), abs(high))
    margin = size / 100 if size > 1e-300 else 1
    if high - low < margin:
        low, high = low - margin, high + margin
    least_step = high / 5 - low / 5
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    return [step * multiple for multiple in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _place(value: float, low: float, high: float) -> float:
    if low == high:
        return 0.5
    return (value / 2 - low / 2) / (high / 2 - low / 2)  # halved, so that the differences cannot overflow
