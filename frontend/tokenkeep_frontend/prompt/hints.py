"""What a request would like of its prompt, and a template may have no way to give. Each hint is a variable."""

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
"""The prompt for these messages, with tools or without, under the template's own variables; or nothing."""


class Hints:
    def __init__(self, render: Render, source: str, thinking_on: dict[str, Any]) -> None:
        self._render = render
        self._source = source
        self._thinking_on = thinking_on

    def translate(self, variables: dict[str, Any]) -> dict[str, Any]:
        """With what they say of earlier reasoning under the template's own name too."""
        if KEEPS_REASONING not in variables or self._switch is None:
            return variables
        name, keeps = self._switch
        return {name: keeps if variables[KEEPS_REASONING] else not keeps} | variables

    def is_followed(self, name: str, variables: dict[str, Any], with_tools: bool) -> bool:
        """For variables that are translated."""
        if name == KEEPS_REASONING:
            samples = [_BEFORE_ANSWER, _BEFORE_CALL] if with_tools else [_BEFORE_ANSWER]
            return all((_THOUGHT in self._render(each, with_tools, variables)) == variables[name] for each in samples)
        other = variables | {name: "high" if variables[name] == "low" else "low"}
        return self._opening(variables) != self._opening(other)

    @cached_property
    def _switch(self) -> tuple[str, bool] | None:
        """A variable that keeps or drops earlier reasoning and does no more, and its value that keeps."""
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
