"""Hints are a request's wishes for its prompt, which a template may be unable to follow. Each hint is a variable."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from ..core.messages import Assistant, Message
from .samples import SAMPLE_QUESTION, sample_call, sample_result

VERBOSITY = "verbosity"
KEEPS_REASONING = "keep_earlier_reasoning"
"""Whether the reasoning before the user's last message is shown. Each template has a name of its own for this."""

_NAME = re.compile(r"\w*(?:think|reason)\w*")
_THOUGHT = "A sample thought."
_ANSWER = Assistant(text="A sample answer.")
_BEFORE_ANSWER = SAMPLE_QUESTION, replace(_ANSWER, reasoning=_THOUGHT), SAMPLE_QUESTION
_BEFORE_CALL = SAMPLE_QUESTION, sample_call(reasoning=_THOUGHT), sample_result("A result."), _ANSWER, SAMPLE_QUESTION

Render = Callable[[Sequence[Message], bool, dict[str, Any]], str]
"""Renders messages, with or without tools, under the template's own variables. It returns "" on a refusal."""


class Hints:
    def __init__(self, render: Render, source: str, thinking_on: dict[str, Any]) -> None:
        self._render = render
        self._source = source
        self._thinking_on = thinking_on

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The variables, with `KEEPS_REASONING` also set under the template's own name for it."""
        if KEEPS_REASONING not in variables or self._switch is None:
            return variables
        name, keeps = self._switch
        return {name: keeps if variables[KEEPS_REASONING] else not keeps} | variables

    def is_followed(self, name: str, variables: dict[str, Any], with_tools: bool) -> bool:
        """Whether the template follows this hint. `variables` must have been through `translate`."""
        if name == KEEPS_REASONING:
            samples = [_BEFORE_ANSWER, _BEFORE_CALL] if with_tools else [_BEFORE_ANSWER]
            return all((_THOUGHT in self._render(each, with_tools, variables)) == variables[name] for each in samples)
        other = variables | {name: "high" if variables[name] == "low" else "low"}
        return self._opening(variables) != self._opening(other)

    @cached_property
    def _switch(self) -> tuple[str, bool] | None:
        """The template's variable that only keeps or drops earlier reasoning, and the value that keeps it."""
        for name in dict.fromkeys(_NAME.findall(self._source)):
            on, off = self._thinking_on | {name: True}, self._thinking_on | {name: False}
            if self._opening(on) != self._opening(off):
                continue
            for sample, with_tools in (_BEFORE_ANSWER, False), (_BEFORE_CALL, True):
                keeps = _THOUGHT in self._render(sample, with_tools, on)
                if keeps != (_THOUGHT in self._render(sample, with_tools, off)):
                    return name, keeps
        return None

    def _opening(self, variables: dict[str, Any]) -> str:
        return self._render([SAMPLE_QUESTION], False, variables)
