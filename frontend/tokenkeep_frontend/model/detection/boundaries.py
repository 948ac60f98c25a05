"""The markers that open or end a turn: those that a template writes between messages, and around a result."""

import re
from collections import Counter
from collections.abc import Collection

from ...core.conversation import NO_TOOLS, Conversation, Tools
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
    """Finds the boundary tokens, except `within_turn`: the markers of reasoning and calls, which may adjoin them."""
    on, off = (_boundaries(template, encoder, within_turn, thinking) for thinking in (True, False))
    return on & off or on | off  # a token that appears in only one mode switches thinking, and opens no turn


def _boundaries(template: Template, encoder: Encoder, within_turn: Collection[int | None], thinking: bool) -> set[int]:
    def render(*messages: Message, tools: Tools = NO_TOOLS) -> str:
        switch = {"enable_thinking": thinking}
        sample = Conversation(messages=messages, tools=tools, variables=switch, add_generation_prompt=False)
        try:
            return template.render(sample)
        except ApiError:
            return ""

    def count(text: str) -> Counter[int]:
        return Counter(token for token in encoder.encode(text) if token in encoder.vocabulary.added)

    def beside_messages(text: str) -> set[int]:
        """The added tokens at both ends of the text between two messages. Those amid prose are only mentions."""
        parts = _PROSE.split(text)
        return {*count(parts[0]), *count(parts[-1])}

    after_question = render(_USER, _ANSWER, _USER, _ANSWER).partition(_USER.text)[2]
    before_answer, *after_answers = after_question.split(_ANSWER.text)
    ends = {token for text in after_answers for token in beside_messages(text.partition(_USER.text)[0])}
    others = beside_messages(before_answer)

    calls = render(_USER, _CALLS, tools=SAMPLE_TOOLS).partition(_USER.text)[2]
    answered = render(_USER, _CALLS, *_RESULTS, tools=SAMPLE_TOOLS).partition(_USER.text)[2]
    if calls:
        # What opens a call's argument may also stand around a result's text.
        others |= set(count(answered) - count(calls)) - set(count(calls.partition(_WORD)[0]))
    else:
        others |= set(count(answered.rpartition(_WORD)[2]))
    for first in _SYSTEM, _DEVELOPER:
        for text in render(first, _USER).split(_WORD):
            others |= beside_messages(text) - set(count(calls))
    return ends | others.difference(within_turn)
