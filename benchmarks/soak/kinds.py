"""The kinds of request: how the client and the engine behave in each, and how often each comes."""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import ceil

from ..workloads import Workload, Writer
from .engine import Playbook, Script


class Outcome(Enum):
    WHOLE = "Whole"
    ERROR = "Explicit error"
    ABANDONED = "Abandoned"
    CUT_OFF = "Cut off"
    BROKEN = "Lost with its process"
    WRONG = "Wrong"


class Habit(Enum):
    READS = auto()
    READS_SLOWLY = auto()
    HANGS_UP = auto()
    STALLS = auto()


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    """Its row in the report. Kinds may share one."""
    workload: Workload
    script: Script
    streamed: bool = True
    habit: Habit = Habit.READS
    alternatives: int = 0
    expected: Outcome = Outcome.WHOLE
    """What comes of it if no process is killed."""


@dataclass(frozen=True)
class Turn:
    kind: Kind
    repeated: bool = False
    """The harness sends it again as a retry, although the reply came."""
    discarded: bool = False
    """The harness leaves the reply out of its history, so the next turn starts a branch."""


Episode = tuple[Turn, ...]
Job = Kind | Episode


def _requests_in(job: Job) -> int:
    return 1 if isinstance(job, Kind) else len(job) + sum(turn.repeated for turn in job)


def _is_long(job: Job) -> bool:
    return isinstance(job, Kind) and (job.script.always_drops or job.habit in (Habit.STALLS, Habit.READS_SLOWLY))


class Kinds:
    def __init__(self, writer: Writer, hold_seconds: float) -> None:
        self._opening = list(writer.tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False))
        text, call = writer.workload("reasoning", 16), writer.workload("tool", 40)
        # If nothing stopped a generation of this, it would outlast the soak's patience.
        endless = writer.workload("plain", 50_000)
        trickle = Script(endless.ids, 0.05)

        self.held = Kind("Is held open", text, Script(text.ids, hold_seconds / len(text.ids)))
        self.stranded = Kind("Outlives the engine", endless, trickle, expected=Outcome.ERROR)
        hangs_up = Kind("Hangs up", endless, trickle, habit=Habit.HANGS_UP, expected=Outcome.ABANDONED)
        dropped = Kind("Is dropped by the engine once", text, Script(text.ids, 0.02, 2, drop_at=6))
        doomed = Script(text.ids, 0.02, 2, drop_at=6, always_drops=True)
        # Many alternatives fill the buffers on the way.
        long = writer.workload("reasoning", 400)
        slow = Kind("Reads slowly", long, Script(long.ids, 0, 8), habit=Habit.READS_SLOWLY, alternatives=20)
        stalls = Kind("Stops reading", endless, Script(endless.ids, 0.02, 8), True, Habit.STALLS, 100, Outcome.CUT_OFF)

        self._shares: list[tuple[Job, float]] = [
            (Kind("Streams text", text, Script(text.ids, 0.02)), 0.2),
            (Kind("Streams a call", call, Script(call.ids, 0.02, 5)), 0.1),
            (Kind("Is not streamed", call, Script(call.ids, 0.05, 20), streamed=False), 0.14),
            (slow, 0.0016),
            (stalls, 0.0004),
            *_both_ways(hangs_up, 0.1),
            *_both_ways(dropped, 0.054),
            *_both_ways(Kind("Is dropped on every try", text, doomed, expected=Outcome.ERROR), 0.004),
            *_episodes(writer, replace(hangs_up, name="Hangs up in an episode"), 0.4),
        ]
        """Each job's share of the requests."""
        self.episodes = [job for job, _ in self._shares if not isinstance(job, Kind)]
        kinds = [self.held, self.stranded]
        for job, _ in self._shares:
            kinds += [job] if isinstance(job, Kind) else [turn.kind for turn in job]
        self.all = list(dict.fromkeys(kinds))

    def playbook(self) -> Playbook:
        return Playbook(self._opening, [kind.script for kind in self.all])

    def seed(self, kind: Kind, number: int) -> int:
        """It differs with the number, and picks the kind's script."""
        return number * len(self.all) + self.all.index(kind)

    def shuffled(self, requests: int, chance: random.Random) -> list[Job]:
        """Every job comes at least once. Those that take long come early, so that a round does not wait for them."""
        jobs = [job for job, share in self._shares for _ in range(ceil(share * requests / _requests_in(job)))]
        return sorted(jobs, key=lambda job: chance.uniform(0, 0.6 if _is_long(job) else 1))


def _episodes(writer: Writer, hangs_up: Kind, share: float) -> list[tuple[Job, float]]:
    # The lengths differ, so each turn of an episode has tokens of its own.
    workloads = [writer.workload(*each) for each in [("tool", 36), ("tool", 38), ("reasoning", 14)]]
    workloads.append(writer.workload("plain", 8))
    jobs: list[tuple[Job, float]] = []
    for streamed in True, False:
        name = "Streams a turn of an episode" if streamed else "Is a turn of an episode, not streamed"
        first, second, answer, other = (
            Turn(Kind(name, each, Script(each.ids, 0.03, 7), streamed)) for each in workloads
        )
        episodes = [
            (first, second, answer),
            (first, Turn(replace(hangs_up, streamed=streamed)), second, answer),
            (first, replace(second, repeated=True), answer),
            (first, replace(other, discarded=True), second, answer),
        ]
        jobs += [(episode, share / 2 / len(episodes)) for episode in episodes]
    return jobs


def _both_ways(kind: Kind, share: float) -> list[tuple[Job, float]]:
    return [(kind, share * 0.75), (replace(kind, streamed=False), share * 0.25)]
