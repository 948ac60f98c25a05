"""Reports a dataset's refused samples. If its first ones all fail alike, the fault is the run's, and is told once."""

import re
from collections.abc import Callable

from ..errors import ApiError, CommandError
from .dataset import Dataset

FIRST_SAMPLES = 20


class Refusals:
    def __init__(self, dataset: Dataset, say: Callable[[str], None], *, may_stop: bool) -> None:
        self._dataset = dataset
        self._say = say
        self._first = min(FIRST_SAMPLES, dataset.state.samples - dataset.rows - dataset.refused)
        self._is_holding = may_stop and not dataset.rows and self._first > 1
        self._held: list[tuple[int, int, ApiError]] = []
        """Until it is known whose fault they are. The next run tries those that were never released."""
        self._failed_of_first = 0
        self._last_said = ""

    def add(self, position: int, sample: int, choice: int, error: ApiError) -> None:
        """`position` is in the order of beginning, since a refusal comes back sooner than any answer."""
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
