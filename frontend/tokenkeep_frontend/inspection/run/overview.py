"""A few lines that say whether a run is healthy."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import fsum
from typing import NamedTuple

from ...engines.base import UNKNOWN_VERSION
from ..words import counted, moment, name, number, percent, plural
from .entries import Entry

_MANY = 0.1
"""A fault is marked once it is in more than this share of the episodes."""
_MANY_EQUAL_GROUPS = 0.5
_STALE = 2
"""Rollouts that go on through an update are one version behind by design."""
_TREND_PARTS = 10
_NAMED_REWARDS = 6


class Fact(NamedTuple):
    topic: str
    text: str
    needs_a_look: bool = False


def overview(entries: list[Entry], versions: list[str]) -> list[Fact]:
    """There must be at least one entry."""
    return [
        _episodes(entries),
        _reward(entries),
        *_trend(entries),
        *_named_rewards(entries),
        _groups(entries),
        _tokens(entries),
        _samples(entries),
        _occurrences("Branches", entries, Entry.branches)._replace(needs_a_look=_many_change_history(entries)),
        _occurrences("Cuts", entries, Entry.cuts),
        _occurrences("Warnings", entries, Entry.warnings),
        _occurrences("Errors", entries, Entry.errors),
        *_versions(entries, versions),
    ]


def mean(values: Sequence[float]) -> float:
    """A reward may be so large that a sum overflows, so each is divided first."""
    return min(max(fsum([value / len(values) for value in values]), min(values)), max(values))


def _episodes(entries: list[Entry]) -> Fact:
    finished = sum(entry.episode.status == "finished" for entry in entries)
    text = f"{finished:,} finished, {len(entries) - finished:,} open"
    empty = [entry.episode.status for entry in entries if not entry.summary.lines]
    if empty:
        text += f"; {len(empty):,} without a turn"
    last_change = moment(max(entry.episode.updated for entry in entries))
    return Fact("Episodes", f"{text}; last change {last_change} UTC", empty.count("finished") > _MANY * len(entries))


def _reward(entries: list[Entry]) -> Fact:
    rewards = [entry.episode.reward for entry in entries if entry.episode.reward is not None]
    missing = sum(entry.episode.status == "finished" and entry.episode.reward is None for entry in entries)
    text = "none"
    if rewards:
        text = f"mean {number(mean(rewards))}, lowest {number(min(rewards))}, highest {number(max(rewards))}"
    if missing:
        text += f"; {missing:,} finished without one"
    return Fact("Reward", text, missing > _MANY * len(entries))


def _trend(entries: list[Entry]) -> list[Fact]:
    episodes = sorted((entry.episode for entry in entries), key=lambda episode: episode.created)
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if len(rewards) < 10 * _TREND_PARTS:  # a mean of fewer is mostly noise
        return []
    ends = [len(rewards) * part // _TREND_PARTS for part in range(_TREND_PARTS + 1)]
    means = [f"{mean(rewards[start:end]) + 0.0:.3g}" for start, end in pairwise(ends)]
    return [Fact("Trend", f"{' '.join(means)} (mean reward in each tenth)")]


def _named_rewards(entries: list[Entry]) -> list[Fact]:
    by_name = defaultdict(list)
    for entry in entries:
        for key, reward in entry.episode.rewards.items():
            by_name[key].append(reward)
    if not by_name:
        return []
    commonest = sorted(by_name, key=lambda key: (-len(by_name[key]), key))[:_NAMED_REWARDS]
    text = ", ".join(f"{name(key)} {number(mean(by_name[key]))}" for key in commonest)
    if len(by_name) > len(commonest):
        text += f", and {len(by_name) - len(commonest):,} more"
    return [Fact("By name", f"mean {text}")]


def _groups(entries: list[Entry]) -> Fact:
    groups = {entry.group for entry in entries if entry.group}
    if not groups:
        return Fact("Groups", "none")
    compared = sum(group.rewards > 1 for group in groups)
    if not compared:
        return Fact("Groups", f"{len(groups):,}; none has two rewards")
    equal = sum(group.has_equal_rewards for group in groups)
    text = f"{len(groups):,}; all rewards are equal in {equal:,} ({percent(equal, compared)})"
    if compared < len(groups):
        text += f" of the {compared:,} that have two or more"
    return Fact("Groups", text, equal > _MANY_EQUAL_GROUPS * compared)


def _tokens(entries: list[Entry]) -> Fact:
    tokens = sum(entry.tokens for entry in entries)
    if not tokens:
        return Fact("Tokens", "none")
    trained = sum(entry.episode.sampled_tokens for entry in entries)
    longest = max(length for entry in entries for length in entry.summary.lengths)
    text = f"{tokens:,}, of which {trained:,} ({percent(trained, tokens)}) are trained; longest sample {longest:,}"
    return Fact("Tokens", text)


def _samples(entries: list[Entry]) -> Fact:
    roles = [line.role for entry in entries for line in entry.summary.lines]
    if not roles:
        return Fact("Samples", "none")
    most = max(len(entry.summary.lines) for entry in entries)
    each = f"{round(len(roles) / len(entries), 2):g} per episode, at most {most:,}"
    return Fact("Samples", f"{len(roles):,} ({each}): {counted(roles)}")


def _occurrences(topic: str, entries: list[Entry], names_of: Callable[[Entry], list[str]]) -> Fact:
    found = list(filter(None, map(names_of, entries)))
    if not found:
        return Fact(topic, "none")
    where = f"in {plural(len(found), 'episode')} ({percent(len(found), len(entries))})"
    text = f"{where}: {counted(each for names in found for each in names)}"
    return Fact(topic, text, len(found) > _MANY * len(entries))


def _many_change_history(entries: list[Entry]) -> bool:
    """Titles, sub-agents and several choices are meant to branch. A main line whose past changes is not."""
    changed = {
        entry.episode.key
        for entry in entries
        for line in entry.summary.lines
        if line.branch and line.role == "main" and line.branch.reason in ("history_changed", "reasoning_dropped")
    }
    return len(changed) > _MANY * len(entries)


def _versions(entries: list[Entry], versions: list[str]) -> list[Fact]:
    used = {version for entry in entries for version in entry.summary.versions}
    known = [version for version in versions if version in used]
    text = "none"
    if len(known) == 1:
        text = f"only {name(known[0])}"
    elif known:
        text = f"{len(known):,}, from {name(known[0])} to {name(known[-1])}"
    unknown = sum(UNKNOWN_VERSION in entry.summary.versions for entry in entries)
    if unknown:
        text += f"; unknown in {plural(unknown, 'episode')}"
    facts = [Fact("Versions", text, unknown > _MANY * len(entries))]
    if known:
        facts.append(_lag([entry.lag for entry in entries if entry.version is not None]))
    return facts


def _lag(lags: list[int]) -> Fact:
    if not any(lags):
        return Fact("Lag", "none")
    counts = Counter(min(lag, _STALE) for lag in lags)
    labels = "none", "1 version", f"{_STALE} or more"
    text = ", ".join(f"{labels[lag]} in {plural(counts[lag], 'episode')}" for lag in sorted(counts))
    if counts[_STALE]:
        text += f"; at most {max(lags):,}"
    return Fact("Lag", text, counts[_STALE] > _MANY * len(lags))
