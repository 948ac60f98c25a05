"""Sample turns, as the template shows that a model writes them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenkeep.declarations import Calls, Series
from tokenkeep.formats import name_of

from ...core.conversation import Conversation, Tool, Tools
from ...core.messages import Assistant, Message, ToolCall, User, calls_of
from ...encoding.encoder import Encoder
from ...errors import ApiError
from ...prompt.samples import SAMPLE_QUESTION, sample_result
from ...prompt.template import Template
from .phrases import Phrases, shared_end, without_end


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


THOUGHT = "Is 1 < 2?\n\nIt is, I suppose"
# A format that opens its calls with anything as common as this would take prose for a call.
ANSWER = 'Well: [1], {"a": 2}, <b> and f(x=3).\n```json\n[{"b": 4}]\n```\n>>> That is all'
WORDS = "Let me look"
AWKWARD = "\n  echo \"a<b\" && 'é' \\n {x}\n\tdone \n"
# Keys are in alphabetical order, since some templates sort them.
PLAIN_CALLS = (
    Call("first_probe", {"key_a": "value_a", "key_b": "value_b"}),
    Call("second_probe", {"key_c": "value_c", "key_d": "value_d"}),
)
_TYPED = {"code": "12", "count": 3, "dry": True, "env": {"k": [1, False, "v"]}, "list": ["x", "y"], "ratio": 0.5}
_AWKWARD_CALL = Call("run", {"cmd": AWKWARD, **_TYPED, "zone": "north"})
_ODD_CALLS = (Call("fs.read-file", {"path": "notes"}), Call("tell_time", {}))
_TYPES = {str: "string", int: "integer", bool: "boolean", float: "number", dict: "object", list: "array"}
_Switch = dict[str, bool]
_ON = {"thinking": True, "enable_thinking": True}
_SWITCHES: tuple[_Switch, ...] = (_ON, dict.fromkeys(_ON, False), {})
_FOLLOW_UP = User(text="What came next")
NUMBERED = "functions."
OF_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


def _tool(call: Call) -> Tool:
    properties = {key: {"type": _TYPES[type(value)], "description": "Any."} for key, value in call.arguments.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": call.name, "description": "A probe.", "parameters": parameters}}


TOOLS = [_tool(call) for call in (*PLAIN_CALLS, _AWKWARD_CALL, *_ODD_CALLS)]


def call_id(index: int) -> str:
    return f"probeid0{index}"  # some templates want nine letters and digits


def has_sample_words(declaration: Calls | Series) -> bool:
    """Whether a sample's ID or name was mistaken for markup, so that the declaration would read no other call."""
    return re.search("probeid|_probe", name_of(declaration)) is not None


class WrittenTurn(NamedTuple):
    prompt: str
    """The prompt, from the end of the sample question on."""
    output: str
    """What the model writes, without the EOS."""
    reasoning: str
    content: str
    calls: Sequence[Call]
    eos: str
    """The EOS that the template writes after the turn, or empty if it writes none."""


class Turns:
    """The sample turns of one template. Each list has only the turns that the template can render."""

    def __init__(self, template: Template, encoder: Encoder) -> None:
        self._template, self._encoder = template, encoder
        vocabulary = encoder.vocabulary
        ends = [vocabulary.pieces[token].decode(errors="replace") for token in sorted(vocabulary.eos)]
        self._eos = re.compile("|".join(map(re.escape, filter(None, ends))) or "(?!)")
        self._numbered = False

        self.prompts = [self._render([], [], switch) for switch in _SWITCHES]
        final, earlier = (self._render([_message("", ANSWER), *more], []) for more in ([], [_FOLLOW_UP]))
        # Some templates write a final turn as a prefill: after the prompt, even if that has opened a block.
        prefill = self.prompts[0] + ANSWER
        self._from_history = final.startswith(prefill) and ANSWER in earlier and not earlier.startswith(prefill)
        self.answered = self._closed(_message("", ANSWER), [])
        """A history with one plain answer, rendered from the end of the question on."""
        self.answers = _present(
            self._turn(THOUGHT, ANSWER), *(self._turn("", ANSWER, switch=switch) for switch in _SWITCHES)
        )
        self.plain_calls: list[WrittenTurn] = []
        self.awkward_calls: list[WrittenTurn] = []
        if template.needs.shows_calls:  # otherwise the calls would be rendered in our own fallback format
            self._add_calls()
        self.all = [*self.answers, *self.plain_calls, *self.awkward_calls]
        self.phrases = self._phrases(*(turn.prompt + turn.output for turn in self.all))
        self.shows_reasoning = any(turn.reasoning for turn in self.all)

    @property
    def leaves_quotes_unescaped(self) -> bool:
        """Whether the template prints strings without escaping quotes, so that some strings cannot be read back."""
        return any(f"{quote}{AWKWARD}{quote}" in turn.output for turn in self.awkward_calls for quote in "\"'")

    def _add_calls(self) -> None:
        count = 2 if self._template.needs.shows_several_calls else 1
        first = PLAIN_CALLS[:1]
        # Some templates print the ID where the others print the name.
        self._numbered = first[0].name not in self._closed(_message("", "", first), TOOLS[:1])
        self.plain_calls = _present(self._turn("", "", PLAIN_CALLS[:count]), self._turn(THOUGHT, "", first))
        spoken = self._turn("", WORDS, first) if self._template.needs.shows_text_beside_calls else None
        # Some move the text to after the calls, where the model did not write it.
        if self.plain_calls and spoken and 0 <= spoken.output.find(WORDS) < spoken.output.find(first[0].name):
            self.plain_calls.append(spoken)

        trimmed = Call(_AWKWARD_CALL.name, _AWKWARD_CALL.arguments | {"cmd": AWKWARD.strip()})
        exact, lenient = (self._turn("", "", (call, *first)[:count]) for call in (_AWKWARD_CALL, trimmed))
        if exact and lenient and exact.output == lenient.output:  # the template trims values
            exact = lenient
        self.awkward_calls = _present(exact, *(self._turn("", "", [call]) for call in _ODD_CALLS))

    def _turn(
        self, reasoning: str, content: str, calls: Sequence[Call] = (), switch: _Switch = _ON
    ) -> WrittenTurn | None:
        tools = [_tool(call) for call in calls]  # no others, since a template may refuse an odd name
        message = _message(reasoning, content, calls, numbered=self._numbered)
        prompt, closed = self._render([], tools, switch), self._closed(message, tools, switch)
        shown = [*filter(None, (reasoning, content)), *(call.name for call in calls)]
        if not all(text in closed for text in shown):
            return None
        last_words = max(closed.rfind(text) + len(text) for text in shown)
        start = self._start(prompt, closed, tools, switch)
        end = self._end(closed, last_words)
        # A template may open the reasoning in its prompts only.
        if not (reasoning and closed.startswith(reasoning, start) and prompt.startswith(closed[:start])):
            prompt = closed[:start]
        eos = self._eos.match(closed, end)
        return WrittenTurn(prompt, closed[start:end], reasoning, content, calls, eos[0] if eos else "")

    def _start(self, prompt: str, closed: str, tools: list[Tool], switch: _Switch) -> int:
        if closed.startswith(prompt):
            return len(prompt)
        # The template renders a past turn differently from a prompt. Whatever it puts before a plain answer is then a
        # header, which the model does not write.
        header = self._closed(_message("", ANSWER), tools, switch).partition(ANSWER)[0]
        phrases = self._phrases(prompt, closed)
        start = 0
        for mine, theirs in zip(phrases.of(prompt), phrases.of(closed), strict=False):
            if mine != theirs:
                break
            start += len(mine)
        return max(start, len(header)) if closed.startswith(header) and THOUGHT not in closed else start

    def _end(self, closed: str, last_words: int) -> int:
        if eos := self._eos.search(closed, last_words):
            return eos.start()
        # No EOS follows: either the next message's marker ends the turn, or the template's end marker is not an EOS.
        # Find the end by comparing with what follows a plain answer.
        after_answer = self.answered.partition(ANSWER)[2]
        phrases = self._phrases(closed, after_answer)
        marker = "".join(phrases.of(after_answer.strip())[:1])
        if phrases.is_marker(marker) and marker in closed[last_words:]:
            return closed.index(marker, last_words)
        rest = phrases.of(closed[last_words:].rstrip())
        return last_words + len("".join(without_end(rest, shared_end(rest, phrases.of(after_answer.rstrip())))))

    def _closed(self, message: Message, tools: list[Tool], switch: _Switch = _ON) -> str:
        """The rendered text from the end of the question through this message."""
        if not self._from_history:
            return self._render([message], tools, switch)
        results: list[Message] = [sample_result(_FOLLOW_UP.text, call.id) for call in calls_of(message)]
        return self._render([message, *(results or [_FOLLOW_UP])], tools, switch).partition(_FOLLOW_UP.text)[0]

    def _render(self, turns: list[Message], tools: list[Tool], switch: _Switch = _ON) -> str:
        """What follows the question, or nothing if the template refuses."""
        messages = SAMPLE_QUESTION, *turns
        sample = Conversation(messages=messages, tools=Tools(tools), variables=switch, add_generation_prompt=not turns)
        try:
            text = self._template.render(sample)
        except ApiError:
            return ""
        return text.rpartition(SAMPLE_QUESTION.text)[2]

    def _phrases(self, *texts: str) -> Phrases:
        vocabulary = self._encoder.vocabulary
        added = vocabulary.added.intersection(self._encoder.encode(" ".join(texts)))
        return Phrases(vocabulary.pieces[token].decode() for token in added)


def _message(reasoning: str, content: str, calls: Sequence[Call] = (), *, numbered: bool = False) -> Message:
    made = []
    for index, (name, arguments) in enumerate(calls):
        own_id = f"{NUMBERED}{name}:{index}" if numbered else call_id(index)
        made.append(ToolCall(own_id, name, json.dumps(arguments, ensure_ascii=False)))
    return Assistant(text=content, reasoning=reasoning, calls=tuple(made))


def _present(*turns: WrittenTurn | None) -> list[WrittenTurn]:
    return [turn for turn in turns if turn]
