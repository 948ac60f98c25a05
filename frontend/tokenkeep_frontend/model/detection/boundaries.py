"""The markers that open or end a turn: those that a template writes between messages, and around a result."""

import re
from collections import Counter
from collections.abc import Collection

from ...core.conversation import NO_TOOLS, Conversation
from ...core.messages import Assistant, Developer, Message, System, User
from ...encoding.encoder import Encoder
from ...errors import ApiError
from ...prompt.samples import SAMPLE_TOOLS, sample_call, sample_result
from ...prompt.template import Template

_WORD = "sampleword"
_SYSTEM, _DEVELOPER, _USER, _ANSWER = (kind(text=_WORD + kind.role) for kind in (System, Developer, User, Assistant))
_IDS = "sample123", "sample456"  # two, since a template may end a turn with calls by opening the first result
_CALLS = Assistant(calls=tuple(sample_call({"text": _WORD}, each).calls[0] for each in _IDS))
_RESULTS = [sample_result("A result.", each) for each in _IDS]
_PROSE = re.compile(r"(?:[A-Za-z]+ ){4}")


def find_boundaries(template: Template, encoder: Encoder, within_turn: Collection[int | None]) -> set[int]:
    """`within_turn` are the markers of reasoning and calls, which a template may put beside a turn's own."""
    on, off = (_Samples(template, encoder, thinking).boundaries(within_turn) for thinking in (True, False))
    return on & off or on | off  # what only switches thinking opens no turn


class _Samples:
    def __init__(self, template: Template, encoder: Encoder, thinking: bool) -> None:
        self._template = template
        self._encoder = encoder
        self._variables = {"enable_thinking": thinking}

    def boundaries(self, within_turn: Collection[int | None]) -> set[int]:
        after_question = self._render(_USER, _ANSWER, _USER, _ANSWER).partition(_USER.text)[2]
        before_answer, *after_answers = after_question.split(_ANSWER.text)
        ends = {token for text in after_answers for token in self._beside_messages(text.partition(_USER.text)[0])}
        others = self._beside_messages(before_answer)

        calls, answered = (
            self._render(_USER, _CALLS, *results, tools=True).partition(_USER.text)[2] for results in ([], _RESULTS)
        )
        if calls:
            # What opens a call's argument may also stand around a result's text.
            others |= set(self._count(answered) - self._count(calls)) - set(self._count(calls.partition(_WORD)[0]))
        else:
            others |= set(self._count(answered.rpartition(_WORD)[2]))
        for first in _SYSTEM, _DEVELOPER:
            for text in self._render(first, _USER).split(_WORD):
                others |= self._beside_messages(text) - set(self._count(calls))
        return ends | others.difference(within_turn)

    def _beside_messages(self, text: str) -> set[int]:
        """Of the text between two messages. Markers within a template's own instructions are only named there."""
        parts = _PROSE.split(text)
        return {*self._count(parts[0]), *self._count(parts[-1])}

    def _count(self, text: str) -> Counter[int]:
        return Counter(token for token in self._encoder.encode(text) if token in self._encoder.vocabulary.added)

    def _render(self, *messages: Message, tools: bool = False) -> str:
        offered = SAMPLE_TOOLS if tools else NO_TOOLS
        sample = Conversation(messages=messages, tools=offered, variables=self._variables, add_generation_prompt=False)
        try:
            return self._template.render(sample)
        except ApiError:
            return ""
