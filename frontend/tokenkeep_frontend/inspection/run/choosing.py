"""Which of a run's episodes to show or export, and in what order."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, get_args

from tokenkeep.events import WarningCode

from ...core.sample import Reason
from ...episodes.records import Status
from ...errors import CommandError
from .entries import Entry

Test = Callable[[Entry], object]

TRAITS: dict[str, Test] = {
    "reward": lambda entry: entry.episode.reward is not None,
    "equal_rewards": lambda entry: entry.group and entry.group.has_equal_rewards,
    "branches": Entry.branches,
    "cuts": Entry.cuts,
    "warnings": Entry.warnings,
    "errors": Entry.errors,
}

ORDERS: dict[str, Callable[[Entry], Any]] = {
    "id": lambda entry: entry.episode.id,
    "time": lambda entry: entry.episode.created,
    "reward": lambda entry: entry.episode.reward,
    "turns": lambda entry: entry.episode.turns,
    "samples": lambda entry: len(entry.summary.lines),
    "tokens": lambda entry: entry.tokens,
    "lag": lambda entry: entry.lag,
}

_REASONS = get_args(Reason)
_WARNINGS = (*get_args(WarningCode), "constrained")
_ERROR = "error:"  # an engine can give any code, so without this a mistyped name could not be told from one


class Filters:
    """Raises `CommandError` when it is made, and so before a large store is read."""

    def __init__(
        self,
        *,
        status: Status | None,
        group: str | None,
        min_reward: float | None,
        max_reward: float | None,
        max_lag: int | None,
        has: list[str],
        without: list[str],
    ) -> None:
        self._required = list(map(_trait, has))
        self._forbidden = list(map(_trait, without))
        if status is not None:
            self._required.append(lambda entry: entry.episode.status == status)
        if group is not None:
            self._required.append(lambda entry: entry.episode.settings.group == group)
        if min_reward is not None:
            self._required.append(lambda entry: entry.episode.reward is not None and entry.episode.reward >= min_reward)
        if max_reward is not None:
            self._required.append(lambda entry: entry.episode.reward is not None and entry.episode.reward <= max_reward)
        if max_lag is not None:
            self._required.append(lambda entry: entry.lag <= max_lag)

    def __bool__(self) -> bool:
        return bool(self._required or self._forbidden)

    def matching(self, entries: list[Entry]) -> list[Entry]:
        for test in self._required:
            entries = [entry for entry in entries if test(entry)]
        for test in self._forbidden:
            entries = [entry for entry in entries if not test(entry)]
        return entries


class Order:
    def __init__(self, name: str) -> None:
        """`-reward` is the reverse of `reward`."""
        self._descends = name.startswith("-")
        if name.removeprefix("-") not in ORDERS:
            raise CommandError(f"cannot sort by {name}: give one of {', '.join(ORDERS)}, with - for highest first")
        self._key = ORDERS[name.removeprefix("-")]

    def sorted(self, entries: list[Entry]) -> list[Entry]:
        """Those that lack the value, as a reward, come last in both directions."""
        known = [entry for entry in entries if self._key(entry) is not None]
        unknown = [entry for entry in entries if self._key(entry) is None]
        return sorted(known, key=self._key, reverse=self._descends) + unknown


def _trait(name: str) -> Test:
    if name in TRAITS:
        return TRAITS[name]
    if name in _REASONS:
        return lambda entry: name in entry.branches()
    if name in _WARNINGS:
        return lambda entry: name in entry.warnings()
    if name.startswith(_ERROR):
        return lambda entry: name.removeprefix(_ERROR) in entry.errors()
    close = get_close_matches(name, [*TRAITS, *_REASONS, *_WARNINGS], n=1, cutoff=0.8)
    if close:
        raise CommandError(f"--has and --without do not know {name}: did you mean {close[0]}?")
    known = f"{', '.join(TRAITS)}, a branch's reason, a warning's code, or {_ERROR}CODE"
    raise CommandError(f"--has and --without do not know {name}: give {known}")
