"""What a template needs of a history, found by trying it on samples."""

import dataclasses
import re
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from tokenkeep.declarations import Block

from ...core.messages import BY_ROLE, Assistant, Developer, Message, System, ToolCall, ToolResult, User
from ..samples import (
    SAMPLE_ARGUMENTS,
    SAMPLE_ID,
    SAMPLE_NAME,
    SAMPLE_QUESTION,
    SAMPLE_TOOL,
    Attempt,
    TemplateMessage,
    sample_call,
    sample_result,
)
from ..spelling import AS_PART, Spelling
from .shapes import sample_of

_PROBE = "probe text"
_OTHER = "other words"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thoughts", "tool_plan", AS_PART)
_CALL = sample_call()
_RESULT = sample_result("A sample result.")
_ANSWER = Assistant(text="A sample answer.")


class Needs:
    def __init__(self, attempt: Attempt, source: str) -> None:
        """`attempt` has thinking switched on."""
        self._attempt = attempt
        self.spelling = self._spelling_of_calls()
        self.shows_reasoning = self._learn_reasoning()
        self.spelling = dataclasses.replace(self.spelling, never_empty=self._roles_never_empty())

        self.shows_calls = "sample value" in self._try(_CALL)
        self.shows_several_calls = self._shows_several_calls()
        spoken = sample_call(text=_PROBE)
        with_text = self._try(spoken, _RESULT)
        self.shows_text_beside_calls = _PROBE in with_text
        self.puts_text_after_results = 0 <= with_text.find(_RESULT.text) < with_text.find(_PROBE)
        self.shows_text_beside_later_calls = _PROBE in self._try(_CALL, _RESULT, spoken, _RESULT)
        self.keeps_text_beside_calls = _PROBE in self._try(spoken, _RESULT, _ANSWER)
        """Whether text beside calls is still shown once an answer has followed."""

        self.shows_ids = SAMPLE_ID in self._try(_CALL, _RESULT)
        self.writes_own_ids = SAMPLE_ID not in self._try(_CALL)
        """Whether the template omits a call's given ID from the call, whatever it shows in the result."""
        self.wants_short_ids = self.shows_calls and not self._try(sample_call(call_id="call_" + "0" * 24))
        self.wants_result_names = self._wants_result_names()
        self.wants_results_at_once = self._wants_results_at_once()

        system = System(text=_PROBE)
        # Some templates put the system text into the final message, and only if that message is the user's.
        self.system_needs_final_user = _PROBE in self._try(first=system) and _PROBE not in self._try(
            _ANSWER, first=system
        )
        # Check the source too: a template that prints any role's name would show this role to a model that has never
        # seen it.
        self.knows_developer = "developer" in source and _PROBE in self._try(first=Developer(text=_PROBE))
        twice = self._try(Assistant(text=_PROBE), Assistant(text=_OTHER))
        self.joins_answers = re.search(rf"{_PROBE}\s*{_OTHER}", twice) is not None
        self._describes_tools = SAMPLE_TOOL["function"]["description"] in self._try()

        # There are too many shapes to try at the start, and the format is not known yet, so these run on first use.
        self._places = lru_cache(4096)(self._find_places)
        self.reads_markup = lru_cache(self._reads_markup)
        self.opens_block = lru_cache(self._opens_block)

    def takes(self, shape: str, with_tools: bool) -> bool:
        """Whether all of a conversation of this shape is shown."""
        return -1 not in self._places(shape, with_tools)

    def keeps_last(self, shape: str, with_tools: bool) -> bool:
        """Whether the last message is rendered last. Some templates gather all system messages at the top."""
        places = self._places(shape, with_tools)
        return places[-1] == max(places)

    def _find_places(self, shape: str, with_tools: bool) -> list[int]:
        """Where each message of a sample is in its prompt, or -1."""
        messages, words = sample_of(shape)
        if self.wants_result_names:
            messages = [replace(each, name=SAMPLE_NAME) if isinstance(each, ToolResult) else each for each in messages]
        tools = [SAMPLE_TOOL] if with_tools else []
        text = self._attempt([self.spelling.of(each) for each in messages], tools, add_generation_prompt=True)
        if with_tools and self._describes_tools and SAMPLE_TOOL["function"]["description"] not in text:
            return [-1]  # some templates put the tools into a user message, and lose them without one
        places = [text.find(word) for word in words]
        if text and self.system_needs_final_user and shape.startswith("s") and not shape.endswith("u"):
            places[0] = 0  # `arrange` moves this system message into a question
        return places

    def _reads_markup(self, block: Block) -> bool:
        """Whether reasoning written between its markers in the content renders the same as separate reasoning."""
        apart = Assistant(reasoning=_PROBE, text=_OTHER)
        raw = Assistant(text=f"{block.open}{_PROBE}{block.close}{_OTHER}")
        return self._try(raw) == self._try(apart)

    def _opens_block(self, block: Block) -> bool:
        """Whether a prompt can end inside the block, so that the output has only its closer."""
        return self._try(add_generation_prompt=True).rstrip().endswith(block.open)

    def _try(self, *turns: Message, first: Message | None = None, **variables: Any) -> str:
        """Render these turns after a sample question. Returns "" if the template refuses."""
        messages = [*([first] if first else []), SAMPLE_QUESTION, *turns]
        return self._attempt([self.spelling.of(each) for each in messages], [SAMPLE_TOOL], **variables)

    def _try_spelled(self, spelling: Spelling, message: Message) -> str:
        return self._attempt([spelling.of(SAMPLE_QUESTION), spelling.of(message)], [SAMPLE_TOOL])

    def _spelling_of_calls(self) -> Spelling:
        verbatim = Spelling(no_reasoning=self._no_reasoning())
        from_object = self._try_spelled(verbatim, _CALL)
        cut_short = ToolCall(SAMPLE_ID, SAMPLE_NAME, _CALL.calls[0].arguments[:-1])
        found = dataclasses.replace(
            verbatim,
            takes_objects="sample value" in from_object and str(SAMPLE_ARGUMENTS) not in from_object,
            takes_text=cut_short.arguments in self._try_spelled(verbatim, Assistant(calls=(cut_short,))),
        )
        # The wrong spelling of "no content" raises, prints None, or adds an empty turn.
        absences: list[TemplateMessage] = [{"content": ""}, {}, {"content": None}]
        spellings = [dataclasses.replace(found, no_content=each) for each in absences]
        return min(spellings, key=lambda each: len(self._try_spelled(each, _CALL)) or 1e9)

    def _no_reasoning(self) -> TemplateMessage:
        """The fields for an answer without reasoning. Some templates refuse an answer that lacks the reasoning key."""
        absences: list[TemplateMessage] = [{}, *({key: ""} for key in _REASONING_KEYS)]
        return next((each for each in absences if self._try_spelled(Spelling(no_reasoning=each), _ANSWER)), {})

    def _learn_reasoning(self) -> bool:
        """Store the template's reasoning key in `spelling`. Returns whether the template shows reasoning at all."""
        for key in _REASONING_KEYS:
            spelling = dataclasses.replace(self.spelling, reasoning_key=key)
            text = "".join(self._try_spelled(spelling, replace(each, reasoning=_PROBE)) for each in (_CALL, _ANSWER))
            # A probe in quotes means only that the template printed a structure that it does not know.
            if re.search(f"(?<!['\"]){_PROBE}", text):
                both = self._try_spelled(spelling, sample_call(text=_OTHER, reasoning=_PROBE))
                self.spelling = dataclasses.replace(spelling, one_text_beside_calls=not both)
                return True
        return False

    def _roles_never_empty(self) -> frozenset[str]:
        def render(role: str, text: str) -> str:
            message = sample_result(text) if role == "tool" else BY_ROLE[role](text=text)
            if role == "system":
                return self._try(first=message)
            before = {"user": [_ANSWER], "assistant": [], "tool": [_CALL]}[role]
            return self._try(*before, message)

        roles = ("system", "user", "assistant", "tool")
        return frozenset(role for role in roles if not render(role, "") and render(role, _PROBE))

    def _shows_several_calls(self) -> bool:
        second = sample_call({"text": _PROBE}, "sample456")
        text = self._try(Assistant(calls=_CALL.calls + second.calls))
        return "sample value" in text and _PROBE in text

    def _wants_results_at_once(self) -> bool:
        """Whether a message before a result makes the template refuse it, drop it, or end the prompt otherwise."""

        def ending(*between: Message) -> tuple[str, ...]:
            result = replace(_RESULT, name=SAMPLE_NAME)
            return self._try(_CALL, *between, result, add_generation_prompt=True).partition(result.text)[1:]

        usual, after_system = ending(), ending(System(text=_PROBE))
        # If the template refuses a system message there, it becomes a user message, so that refusal does not count.
        is_wrong = ending(User(text=_PROBE)) != usual or (any(after_system) and after_system != usual)
        return self.shows_calls and any(usual) and is_wrong

    def _wants_result_names(self) -> bool:
        """Whether results need a name. They do not if the template has a good substitute, such as the role."""
        named, nameless = self._try(_CALL, replace(_RESULT, name=_PROBE)), self._try(_CALL, _RESULT)
        if _RESULT.text not in nameless:
            return _RESULT.text in named
        return _PROBE in named and nameless in (named.replace(_PROBE, gap) for gap in ("", "None", "null", "unknown"))
