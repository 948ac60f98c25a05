"""Stops a run whose rows are of no use, or whose first samples are all refused alike, before it costs days."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tokenkeep.formats import Format
from tokenkeep.parsing.start import find_start

from ..errors import ApiError, CommandError
from ..generation.plan import Plan
from ..model.model import Model
from .dataset import Dataset
from .task import Task

SAMPLES = 50

FIRST_SAMPLES = 20


@dataclass
class Verdict:
    """The outcome of one sample.

    Verdicts are counted in the order that their samples began. In finishing order, truncated samples would cluster.
    """

    dataset: str
    is_open: bool = True
    rows: int = 0
    lacks_reasoning: str | None = None
    """If the sample has no reasoning but should have had some, the reason to expect it."""
    is_truncated: bool = False


class Guard:
    def __init__(self, task: Task, model: Model) -> None:
        self._task = task
        self._model = model
        self._parser = model.options.reasoning_parser or model.parsers.own_reasoning.name
        """The reasoning parser in use or, if that is switched off, the model's own."""
        self._verdicts: deque[Verdict] = deque()
        self._resumed: set[str] = set()
        self._rows = self._without_reasoning = self._truncated = 0

    def begin(self, dataset: Dataset, plan: Plan) -> Verdict:
        """Open a sample's verdict.

        Earlier rows count too if all have one fault, so that a rerun cannot evade the guard.
        """
        if dataset.name not in self._resumed:
            self._resumed.add(dataset.name)
            earlier = Verdict(dataset.name, is_open=False, rows=dataset.rows)
            earlier.lacks_reasoning = None if dataset.rows_with_reasoning else self._why_it_should_reason(plan)
            earlier.is_truncated = dataset.truncated == dataset.rows
            self._verdicts.append(earlier)
            self._check()
        self._verdicts.append(Verdict(dataset.name))
        return self._verdicts[-1]

    def end(self, verdict: Verdict, plan: Plan, reasoning: str, finish_reason: str) -> None:
        verdict.rows, verdict.is_truncated = 1, finish_reason == "length"
        verdict.lacks_reasoning = None if reasoning.strip() else self._why_it_should_reason(plan)
        self.skip(verdict)

    def skip(self, verdict: Verdict) -> None:
        verdict.is_open = False
        self._check()

    def _check(self) -> None:
        while self._verdicts and not self._verdicts[0].is_open:
            verdict = self._verdicts.popleft()
            if not verdict.rows:
                continue
            self._rows += verdict.rows
            self._without_reasoning = self._without_reasoning + verdict.rows if verdict.lacks_reasoning else 0
            self._truncated = self._truncated + verdict.rows if verdict.is_truncated else 0
            if self._without_reasoning >= SAMPLES and not self._task.allow_empty_reasoning:
                raise CommandError(
                    f"{verdict.dataset}: none of {self._latest(self._without_reasoning)} has any reasoning, though "
                    f"{verdict.lacks_reasoning}. The reasoning parser is "
                    f"{self._model.options.reasoning_parser or 'none'}. If the reasoning is in `content`, set "
                    "--reasoning-parser or --markers text; if there is none, check --chat-template-kwargs. Then "
                    "collect into a new folder. If this is as it should be, pass --allow-empty-reasoning."
                )
            if self._truncated >= SAMPLES and not self._task.allow_truncated:
                raise CommandError(
                    f"{verdict.dataset}: each of {self._latest(self._truncated)} was cut off before the model had "
                    "finished. Raise --max-tokens or the context length, and collect into a new folder. If this is "
                    "as it should be, pass --allow-truncated."
                )

    def _latest(self, count: int) -> str:
        return f"the {'first' if count == self._rows else 'last'} {count} samples"

    def _why_it_should_reason(self, plan: Plan) -> str | None:
        model = self._model
        format = Format.named(self._parser, plan.options.tool_call_parser)
        if format.block:
            start = find_start(model.vocabulary, plan.options, format, plan.prompts[0].ids)
            if start.place == "reasoning":
                return "the prompt opens a reasoning block"
            if start.after_block:
                return None
        if model.settings.reasoning_parser not in (None, "none"):
            return "--reasoning-parser is given"
        return "the chat template is a reasoning model's" if self._parser and model.template.shows_reasoning else None


class Refusals:
    def __init__(self, dataset: Dataset, say: Callable[[str], None], *, may_stop: bool) -> None:
        self._dataset = dataset
        self._say = say
        self._first = min(FIRST_SAMPLES, dataset.state.samples - dataset.rows - dataset.refused)
        self._is_holding = may_stop and not dataset.rows and self._first > 1
        self._held: list[tuple[int, int, ApiError]] = []
        """Refusals wait here until it is clear that the samples are at fault. The next run retries any left here."""
        self._failed_of_first = 0
        self._last_said = ""

    def add(self, position: int, sample: int, choice: int, error: ApiError) -> None:
        """Add a refusal.

        `position` is the sample's place in starting order, since refusals return sooner than answers.
        """
        self._held.append((sample, choice, error))
        if not self._is_holding or _kind(error) != _kind(self._held[0][2]):
            self.release()
            return
        self._failed_of_first += position < self._first
        if self._failed_of_first == self._first:
            raise CommandError(
                f"the first {self._first} samples of {self._dataset.name} all failed as this one did, so the run "
                f"stops. (--retry-refused goes on regardless.)\n{self._dataset.source.where(sample)}: {error.message}"
            )

    def release(self) -> None:
        self._is_holding = False
        for sample, choice, error in self._held:
            self._dataset.refuse(sample, choice, error)
            line = f"{self._dataset.source.where(sample)}: {error.message}"
            if line != self._last_said:  # once for all of a sample's choices
                self._say(line)
            self._last_said = line
        self._held.clear()


def _kind(error: ApiError) -> str:
    return re.sub(r"\d+", "", error.message)
