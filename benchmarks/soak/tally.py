"""What happened in a run."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

from .kinds import Outcome
from .scoring import Weights


class Event(Enum):
    """Each mode names those that must happen, or else it has not tested what it claims to."""

    UPDATE = "Weight updates"
    ABORT = "Generations that those aborted"
    DROP = "Connections that the engine dropped"
    ENGINE_KILL = "Engines killed"
    WORKER_KILL = "Workers killed"
    HOST_KILL = "Servers killed"
    DATABASE_CRASH = "Crashes of the database"
    ACROSS_UPDATE = "Whole replies with tokens from before and after an update"
    ACROSS_DEATH = "Whole replies with tokens from a killed engine and the next"
    RETRY = "Turns retried after the process that had them was killed"
    STORE_RETRY = "Turns retried after the database was away"
    REPEAT = "Retries that got the stored reply"
    SAMPLE = "Samples checked"
    RESUMED_SAMPLE = "Samples with a turn from two weight versions"
    FED = "Finished episodes that the feed gave"


@dataclass
class Tally:
    outcomes: Counter[tuple[str, Outcome]] = field(default_factory=Counter)
    """By the kind's name."""
    errors: Counter[str] = field(default_factory=Counter)
    """By their code."""
    events: Counter[Event] = field(default_factory=Counter)
    violations: Counter[str] = field(default_factory=Counter)
    killed_versions: set[str] = field(default_factory=set)
    """The weight versions that ended in their engine's death."""

    def fail(self, problem: str) -> None:
        self.violations[problem] += 1

    def count_seams(self, weights: list[Weights]) -> None:
        ended = (each.version for each in weights[:-1])
        self.events.update(
            {Event.ACROSS_DEATH if each in self.killed_versions else Event.ACROSS_UPDATE for each in ended}
        )
