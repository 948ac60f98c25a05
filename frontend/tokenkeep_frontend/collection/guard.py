"""Stops a run whose rows are of no use, before it costs days."""

from collections import deque
from dataclasses import dataclass

from tokenkeep.formats import Format
from tokenkeep.parsing.start import find_start

from ..errors import CommandError
from ..model.model import Model
from ..turns.plan import Plan
from .dataset import Dataset
from .task import Task

SAMPLES = 50


@dataclass
class Place:
    """A sample's, in the order that they began. In the order of finishing, the short and the cut off come in runs."""

    dataset: str
    is_open: bool = True
    rows: int = 0
    lacks_reasoning: str | None = None
    """Why it should have had some."""
    is_truncated: bool = False


class Guard:
    def __init__(self, task: Task, model: Model) -> None:
        self._task = task
        self._model = model
        self._parser = model.options.reasoning_parser or model.parsers.own_reasoning.name
        """The model's own, even if it is switched off."""
        self._places: deque[Place] = deque()
        self._resumed: set[str] = set()
        self._rows = self._without_reasoning = self._truncated = 0

    def begin(self, dataset: Dataset, plan: Plan) -> Place:
        """Earlier runs' rows count if all have the same fault, so that running again is no way around."""
        if dataset.name not in self._resumed:
            self._resumed.add(dataset.name)
            earlier = Place(dataset.name, is_open=False, rows=dataset.rows)
            earlier.lacks_reasoning = None if dataset.rows_with_reasoning else self._why_it_should_reason(plan)
            earlier.is_truncated = dataset.truncated == dataset.rows
            self._places.append(earlier)
            self._check()
        self._places.append(Place(dataset.name))
        return self._places[-1]

    def end(self, place: Place, plan: Plan, reasoning: str, finish_reason: str) -> None:
        place.rows, place.is_truncated = 1, finish_reason == "length"
        place.lacks_reasoning = None if reasoning.strip() else self._why_it_should_reason(plan)
        self.skip(place)

    def skip(self, place: Place) -> None:
        place.is_open = False
        self._check()

    def _check(self) -> None:
        while self._places and not self._places[0].is_open:
            place = self._places.popleft()
            if not place.rows:
                continue
            self._rows += place.rows
            self._without_reasoning = self._without_reasoning + place.rows if place.lacks_reasoning else 0
            self._truncated = self._truncated + place.rows if place.is_truncated else 0
            if self._without_reasoning >= SAMPLES and not self._task.allow_empty_reasoning:
                raise CommandError(
                    f"{place.dataset}: none of {self._latest(self._without_reasoning)} has any reasoning, though "
                    f"{place.lacks_reasoning}. The reasoning parser is "
                    f"{self._model.options.reasoning_parser or 'none'}. If the reasoning is in `content`, set "
                    "--reasoning-parser or --markers text; if there is none, check --chat-template-kwargs. Then "
                    "collect into a new folder. If this is as it should be, pass --allow-empty-reasoning."
                )
            if self._truncated >= SAMPLES and not self._task.allow_truncated:
                raise CommandError(
                    f"{place.dataset}: each of {self._latest(self._truncated)} was cut off before the model had "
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
