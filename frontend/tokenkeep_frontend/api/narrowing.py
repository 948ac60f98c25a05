"""Hides from a reply what its client did not ask for, such as logprobs that were fetched only for an episode."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tokenkeep import Completion, Delta

from ..engines.base import Fetch
from ..errors import ApiError
from ..generation.plan import Plan
from ..generation.turn import Report, Turn, Usage
from ..pacing.pieces import Encoded
from .dialect import Progress, Reply

Output = TypeVar("Output", Delta, Completion)


def narrowed(new_reply: Callable[[Progress], Reply], asked: Fetch) -> Callable[[Progress], Reply]:
    return partial(_NarrowedReply, new_reply, asked)


class _NarrowedReply(Reply):
    def __init__(self, new_reply: Callable[[Progress], Reply], asked: Fetch, progress: Progress) -> None:
        self._asked = asked
        self._reply = new_reply(_AsAsked(progress, asked))

    def whole(self, turns: list[Turn]) -> Encoded:
        return self._reply.whole(self._turns(turns))

    def opening(self) -> Encoded:
        return self._reply.opening()

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        return self._reply.chunks(choice, self._narrow(delta))

    def ping(self, choice: int) -> Encoded:
        return self._reply.ping(choice)

    def take_over(self, early: Reply) -> None:
        self._reply.take_over(early)

    def closing(self, turns: list[Turn]) -> Encoded:
        return self._reply.closing(self._turns(turns))

    def failure(self, error: ApiError) -> Encoded:
        return self._reply.failure(error)

    def _turns(self, turns: list[Turn]) -> list[Turn]:
        return [
            replace(turn, output=self._narrow(turn.output), report=_narrow_report(turn.report, self._asked))
            for turn in turns
        ]

    def _narrow(self, tokens: Output) -> Output:
        width = self._asked.alternatives
        return replace(
            tokens,
            logprobs=tokens.logprobs if self._asked.logprobs else [],
            alternatives=[row[:width] for row in tokens.alternatives] if width else [],
        )


class _AsAsked:
    def __init__(self, progress: Progress, asked: Fetch) -> None:
        self._progress = progress
        self.plan: Plan = dataclasses.replace(progress.plan, ask=replace(progress.plan.ask, fetch=asked))

    def usage(self) -> Usage:
        return self._progress.usage()

    def report(self, choice: int) -> Report:
        return _narrow_report(self._progress.report(choice), self.plan.ask.fetch)


def _narrow_report(report: Report, asked: Fetch) -> Report:
    if not report.routed_experts:
        return report
    start = asked.experts_start
    return replace(report, routed_experts=None if start is None else report.routed_experts.since(start))
