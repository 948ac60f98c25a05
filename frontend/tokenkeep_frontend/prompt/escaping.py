"""Keeps a request's text from forging a turn, by deciding which markers are only text in each part of the request.

A marker in a text gets a seam: a secret word at which the encoder splits the marker, so that it is not one token. Part
of a marker at a text's edge gets a joint, another secret word, because the template or the next message may supply the
rest, as in `<function=NAME>`. In the rendered prompt, a joint inside a marker becomes a seam, and any other joint is
removed.
"""

import json
import re
import secrets
from collections.abc import Callable
from itertools import accumulate, chain, repeat
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from ..core.messages import Assistant, Message, ToolCall, ToolResult, calls_of
from ..encoding.markers import SEAM, Markers, any_of, secret_word, with_seams

INVISIBLE = f"v{secrets.token_hex(6)}"
"""Letters that the template sees and the prompt does not.

Inside a marker, they keep the template from cutting the text there or refusing it. As a message's whole text, they
pass a check that it is not empty.
"""

_JOINT = secret_word()
_TAG_START = re.compile(r"<(?=[^<>\s]{2,40}>)")
_NONE = Markers(())


class Escaper:
    def __init__(self, every: Markers = _NONE, of_turns: Markers = _NONE, *, strict: bool = False) -> None:
        """`of_turns` are the markers that open or end a turn. They are escaped everywhere.

        The rest of `every` are escaped in tool results and, if `strict`, in everything but the assistant's words.
        """
        self._every = every
        self._of_turns = of_turns
        self._in_instructions = every if strict else of_turns
        texts = of_turns.texts
        self._beginnings = {text[:length] for text in texts for length in range(1, len(text))}
        self._last_of_beginning = {text[-1] for text in self._beginnings}
        self._longest = max(map(len, texts), default=0)
        insides = [text[1:-1] for text in texts if len(text) > 2]
        self._lacks_bracket = re.compile(rf"\s*+(?=(?:{any_of(text[1:] for text in texts)}|{any_of(insides)}\Z)).")
        # In JSON, a quote stands where a string ends, and so where a marker lacks a bracket.
        spellings = ((f'"{text[1:]}', f'{text[:-1]}"', f'"{text[1:-1]}"') for text in texts)
        self._in_json = Markers(chain(every.texts, *spellings), every.form)
        codes = {character.encode("utf-16-be")[:2].hex() for character in "".join(every.texts)}
        self._escaped_character = re.compile(r"\\u" if every.form else rf"\\u(?i:{any_of(codes)})")

    def answer(self, text: str) -> str:
        """Escape the assistant's text or reasoning, once its own markup has been read."""
        return self._text(text, self._of_turns)

    def messages(self, messages: list[Message], *, parses_arguments: bool) -> list[Message]:
        """Escape linked messages, except for what `answer` covers.

        `parses_arguments` says that the template gets a call's arguments as an object.
        """
        if self._may_have_marker(list(map(_other_fields, messages))):
            messages = [self._fields(message, parses_arguments) for message in messages]
        return [message if isinstance(message, Assistant) else self._content(message) for message in messages]

    def instructions(self, value: Any) -> Any:
        """Escape tool definitions or template variables."""
        return self._value(value, self._in_instructions) if self._may_have_marker(value) else value

    def exempt(self, text: str) -> str:
        """Protect markers that we put into a message ourselves, such as an image's, from being escaped."""
        return self._every.escape(text).replace(SEAM, INVISIBLE)

    def settle(self, prompt: str) -> str:
        """Turn the joints that stand inside a marker into seams, and remove the others."""
        if _JOINT not in prompt:
            return prompt
        parts = prompt.split(_JOINT)
        prompt = "".join(parts)
        inside = {place for each in self._of_turns.find_all(prompt) for place in range(each.start() + 1, each.end())}
        return with_seams(prompt, inside.intersection(accumulate(map(len, parts))))

    def _markers_for(self, message: Message) -> Markers:
        if isinstance(message, ToolResult):
            return self._every
        return self._of_turns if isinstance(message, Assistant) else self._in_instructions

    def _content(self, message: Message) -> Message:
        return replace(message, text=self._text(message.text, self._markers_for(message)))

    def _fields(self, message: Message, parses_arguments: bool) -> Message:
        markers = self._markers_for(message)
        message = replace(message, name=self._value(message.name, markers), extra=self._json(message.extra, markers))
        if isinstance(message, ToolResult):
            return replace(message, call_id=self._text(message.call_id, markers))
        if isinstance(message, Assistant):
            return replace(message, calls=tuple(self._call(call, parses_arguments) for call in message.calls))
        return message

    def _call(self, call: ToolCall, parses_arguments: bool) -> ToolCall:
        markers = self._of_turns
        escape_arguments = self._json if parses_arguments and call.parsed_arguments() else self._text
        return ToolCall(
            id=self._text(call.id, self._every),  # a call's ID is escaped like its result's, so that the two stay equal
            name=self._text(call.name, markers),
            arguments=escape_arguments(call.arguments, markers),
            given=self._json(call.given, markers),
        )

    def _json(self, text: str, markers: Markers) -> str:
        return text and json.dumps(self._value(json.loads(text), markers), ensure_ascii=False)

    def _may_have_marker(self, value: Any) -> bool:
        """Search the value's JSON, which is far quicker than walking it.

        Arguments are nested JSON, and may have escapes.
        """
        data = encode(value).decode()
        if "\\" in data:
            if self._escaped_character.search(data):
                return True
            data = data.replace("\\", "")
        return self._in_json.are_in(data)

    def _value(self, value: Any, markers: Markers) -> Any:
        return map_strings(value, lambda text: self._text(text, markers))

    def _text(self, text: str, markers: Markers) -> str:
        if not text:
            return text
        text = markers.escape(text)
        if start := self._lacks_bracket.match(text):
            text = text[: start.end()] + _JOINT + text[start.end() :]
        kept = text.rstrip()  # templates often strip trailing white space
        ends = range(1, self._longest) if kept[-1:] in self._last_of_beginning else ()
        for length in ends:
            if kept[-length:] in self._beginnings:
                return kept + _JOINT + text[len(kept) :]
        return text


def _other_fields(message: Message) -> list[Any]:
    return [message.name, message.extra, message.call_id if isinstance(message, ToolResult) else calls_of(message)]


def hide_tags(text: str) -> str:
    """Hide tags from the template, so that it cannot act on them. The prompt still has them unchanged."""
    return _TAG_START.sub(f"<{INVISIBLE}", text)


def visible(text: str) -> str:
    return text.replace(INVISIBLE, "")


def as_written(value: Any) -> Any:
    """A text, or all the texts in a value, without seams, joints and invisible letters."""
    return map_strings(value, lambda text: visible(text).replace(SEAM, "").replace(_JOINT, ""))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return list(map(map_strings, value, repeat(change)))  # a comprehension would double the stack's depth
    if isinstance(value, dict):
        return dict(zip(map(change, value), map(map_strings, value.values(), repeat(change)), strict=True))
    return value
