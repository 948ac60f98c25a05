"""A run's episodes, each with the figures that only the whole run can give."""

import gc
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from math import inf

from msgspec import Struct

from ...engines.base import UNKNOWN_VERSION
from ...episodes.limits import limit_of
from ...episodes.records import Episode
from ...episodes.store import Store
from ...episodes.summary import Summary

_PAGE = 200


class Entry(Struct, frozen=True):
    summary: Summary
    episode: Episode
    tokens: int
    """In all of its samples."""
    version: int | None
    """The index in `Run.versions` of the oldest one that sampled it."""
    lag: int
    """How many newer versions were in use when it finished, or are now if it is open."""
    has_equal_rewards: bool
    """Whether all the rewards in its group are equal."""

    def errors(self) -> list[str]:
        return [error.code for error in self.summary.errors]

    def branches(self) -> list[str]:
        return [line.branch.reason for line in self.summary.lines if line.branch]

    def cuts(self) -> list[str]:
        """`length` for each reply that ended at its token limit, and the episode's own limit if it reached one."""
        cuts = ["length"] * self.summary.cut_turns
        limit = limit_of(self.episode)
        if limit:
            cuts.append(f"limits.{limit}")
        return cuts

    def warnings(self) -> list[str]:
        return self.summary.warnings


class Run(Struct, frozen=True):
    entries: list[Entry]
    """In the order of their IDs."""
    versions: list[str]
    """In the order that they were first used, since a version may be any text."""


def read_run(store: Store) -> Run:
    summaries = _summaries(store)
    first_used = _first_used(summaries)
    places, times = {version: place for place, version in enumerate(first_used)}, list(first_used.values())
    groups = rewards_by_group(summary.episode for summary in summaries)
    equal = {group for group, rewards in groups.items() if are_equal(rewards)}
    entries = []
    for summary in summaries:
        episode, oldest, lag = summary.episode, None, 0
        own = [places[version] for version in summary.versions if version != UNKNOWN_VERSION]
        if own:
            newest = bisect_right(times, inf if episode.status == "open" else episode.updated) - 1
            oldest = min(own)
            lag = max(newest, *own) - oldest
        entries.append(Entry(summary, episode, sum(summary.lengths), oldest, lag, episode.settings.group in equal))
    return Run(entries, list(first_used))


def rewards_by_group(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    groups: defaultdict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.settings.group is not None:
            rewards = groups[episode.settings.group]
            if episode.reward is not None:
                rewards.append(episode.reward)
    return groups


def are_equal(rewards: list[float]) -> bool:
    """Such a group gives GRPO no gradient. A single reward has nothing to be compared with."""
    return len(rewards) > 1 and min(rewards) == max(rewards)


def _summaries(store: Store) -> list[Summary]:
    """A page at a time, so that few turns are in memory, and no transaction holds up a server's checkpoints."""
    by_id, after = {}, 0  # an ID that is removed and opened again meanwhile comes twice, and the later one stays
    gc.disable()  # all of this is kept, so searching it for garbage would only add a tenth to the time
    try:
        while page := store.summaries(after, _PAGE):
            by_id.update({summary.episode.id: summary for summary in page})
            after = page[-1].episode.key
        gc.freeze()
    finally:
        gc.enable()
    return [by_id[episode_id] for episode_id in sorted(by_id)]


def _first_used(summaries: list[Summary]) -> dict[str, float]:
    """The time for each version, earliest first. Equal times keep the order that they have in their episode."""
    earliest: dict[str, tuple[float, int]] = {}
    for summary in summaries:
        for place, (version, time) in enumerate(summary.versions.items()):
            if version not in earliest or time < earliest[version][0]:
                earliest[version] = time, place
    earliest.pop(UNKNOWN_VERSION, None)
    return {version: time for version, (time, _) in sorted(earliest.items(), key=lambda item: item[1])}
