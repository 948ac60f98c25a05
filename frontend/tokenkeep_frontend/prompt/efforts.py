"""Finds the reasoning efforts that a template supports, and maps any other effort to the nearest of them."""

import re
from collections.abc import Callable
from typing import Any

EFFORT = "reasoning_effort"
"""The variable in which a request gives its reasoning effort."""

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_NAME = re.compile(r"\w+_(?:effort|strength|level)\b")


class Efforts:
    def __init__(self, render: Callable[[dict[str, Any]], str], source: str) -> None:
        """`render` gives a prompt under these variables with thinking on, or nothing if the template refuses."""
        self.name: str | None = None
        """The variable that the template reads. None if no effort changes its prompt."""
        self._levels: list[str] = []
        self._takes_fractions = False
        for name in dict.fromkeys([EFFORT, *_NAME.findall(source)]):
            prompts = {level: render({name: level}) for level in _LEVELS}
            if len(set(prompts.values())) > 1:
                self.name = name
                self._levels = _known(prompts, render({name: "unheard of"}), source)
                self._takes_fractions = render({name: 0.25}) != render({name: 0.75})
                break

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The variables with the nearest effort that the template supports, also under the template's name for it."""
        if self.name is None or variables.get(EFFORT) is None:
            return variables
        nearest = self._nearest(variables[EFFORT])
        return {self.name: nearest} | variables | {EFFORT: nearest}

    def _nearest(self, effort: Any) -> Any:
        """The nearest supported level, or the higher in a tie. An unknown value is left for the template to judge."""
        if effort == "none":
            rank = 0.0
        elif effort in _LEVELS:
            rank = _LEVELS.index(effort)
        elif isinstance(effort, float) and 0 <= effort <= 1 and not self._takes_fractions:
            rank = effort * (len(_LEVELS) - 1)
        else:
            return effort
        return min(reversed(self._levels), key=lambda level: abs(_LEVELS.index(level) - rank))


def _known(prompts: dict[str, str], fallback: str, source: str) -> list[str]:
    """The levels that a template supports. It refuses any other, or renders it as `fallback`, its default level."""
    taken = [level for level in _LEVELS if prompts[level]]
    alike = [level for level in taken if prompts[level] == fallback]
    defaults = [level for level in alike if f'"{level}"' in source.replace("'", '"')]
    if not defaults:  # the default level is not named, so it may be any of the usual three
        defaults = ["low", "medium", "high"]
    return [level for level in taken if level in defaults or level not in alike]
