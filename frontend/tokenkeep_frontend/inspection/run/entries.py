"""A run's episodes, each with the figures that only the whole run can give."""

import gc
from bisect import bisect_right
from collections import defaultdict
from math import inf

from msgspec import Struct

from ...engines.base import UNKNOWN_VERSION
from ...episodes.limits import limit_of
from ...episodes.records import Episode
from ...episodes.store import Store
from ...episodes.summary import Summary

_PAGE = 200


class Group(Struct, frozen=True):
    """The episodes of the whole run that have one group's name, whichever of them the filters choose."""

    name: str
    rewards: int
    """How many of them have a reward."""
    has_equal_rewards: bool
    """Such a group gives GRPO no gradient. This takes at least two rewards."""


class Entry(Struct, frozen=True):
    summary: Summary
    episode: Episode
    tokens: int
    """How many tokens all of its samples have."""
    version: int | None
    """The index in `Run.versions` of the oldest version that sampled it."""
    lag: int
    """How many newer versions were in use when it finished, or are now if it is open."""
    group: Group | None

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
    groups = _groups([summary.episode for summary in summaries])
    entries = []
    for summary in summaries:
        episode, oldest, lag = summary.episode, None, 0
        own = [places[version] for version in summary.versions if version != UNKNOWN_VERSION]
        if own:
            newest = bisect_right(times, inf if episode.status == "open" else episode.updated) - 1
            oldest = min(own)
            lag = max(newest, *own) - oldest
        entries.append(Entry(summary, episode, sum(summary.lengths), oldest, lag, groups.get(episode.settings.group)))
    return Run(entries, list(first_used))


def _groups(episodes: list[Episode]) -> dict[str | None, Group]:
    by_name: defaultdict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.settings.group is not None:
            rewards = by_name[episode.settings.group]
            if episode.reward is not None:
                rewards.append(episode.reward)
    return {
        name: Group(name, len(rewards), len(rewards) > 1 and min(rewards) == max(rewards))
        for name, rewards in by_name.items()
    }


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
