"""A conversation as chat messages, from a list of turns in any spelling, or from a transcript with labels."""

import re
from typing import Any

from ...core.messages import without_nulls
from ...errors import bad_request
from .columns import ChatMessage, as_text, from_json, maybe_json

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bing", "bard", "bot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_CALLERS = ("function_call", "tool_call")
_SPEAKER_KEYS = ("role", "from", "speaker")
_TEXT_KEYS = ("content", "value", "text")
_PAIRS = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("question", "answer"))
_PYTHON_TURNS = re.compile(r"\s*\[\{'(role|content|from|value)':")

_LABELS = (
    re.compile(r"\n\n(Human|Assistant): ?"),  # Anthropic's HH
    re.compile(r"### (Human|Assistant): ?"),  # Guanaco
    re.compile(r"(?:^\s*|\n)(USER|ASSISTANT|FUNCTION RESPONSE): ?"),  # Glaive
)
_CALL = "<functioncall>"
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})$""", re.DOTALL)


def is_conversation(value: Any) -> bool:
    """Whether a value holds a list of turns, in a column that could also hold a plain question."""
    if isinstance(value, str) and _PYTHON_TURNS.match(value):
        return True  # a Python repr of turns must be refused as bad JSON, and not sent as a question
    value = maybe_json(value)
    first = maybe_json(value[0]) if isinstance(value, list) and value else value
    return isinstance(first, dict) and all(first.keys() & keys for keys in (_SPEAKER_KEYS, _TEXT_KEYS))


def messages_of(value: Any, column: str) -> list[ChatMessage]:
    if is_transcript(value):
        return _transcript_messages(value, column)
    turns = from_json(value, column)
    if isinstance(turns, dict):
        turns = _transposed(turns, column)
    if not isinstance(turns, list):
        raise bad_request(column, "expected a list of turns")
    if is_conversation(turns):
        turns = [maybe_json(turn) for turn in turns]
    if all(isinstance(turn, str) for turn in turns):
        return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    messages: list[ChatMessage] = []
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict):
            raise bad_request(f"{column}[{index}]", "expected an object")
        messages += _read_turn(without_nulls(turn), index, f"{column}[{index}]")
    return messages


def assistant_calls(functions: list[Any], index: int, content: str = "") -> ChatMessage:
    """An assistant's message with these calls. The IDs have the nine characters that Mistral's templates want."""
    calls = [{"id": f"c{index:04}{n:04}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _read_turn(turn: dict[str, Any], index: int, where: str) -> list[ChatMessage]:
    speaker = next((str(turn.pop(key)).lower() for key in _SPEAKER_KEYS if key in turn), None)
    if speaker is None:
        for question, answer in _PAIRS:
            if question in turn:
                asked = {"role": "user", "content": turn[question]}
                return [asked, {"role": "assistant", "content": turn.get(answer, "")}]
        raise bad_request(where, f"expected a role, but found: {', '.join(turn) or 'nothing'}")
    content = next((turn.pop(key) for key in (*_TEXT_KEYS, "system_prompt") if key in turn), None)
    if speaker in _CALLERS:
        called = from_json(content, where)
        return [assistant_calls(called if isinstance(called, list) else [called], index)]
    message = turn | {"role": _ROLES.get(speaker, speaker), "content": content}
    if message["role"] == "tool" and isinstance(content, dict):
        message["content"] = as_text(content)
    if call := message.pop("function_call", None):  # OpenAI's older spelling
        message["tool_calls"] = assistant_calls([from_json(call, where)], index)["tool_calls"]
    calls = from_json(message.pop("tool_calls", None) or [], f"{where}.tool_calls")
    if calls:
        message["tool_calls"] = [with_function(call) for call in calls] if isinstance(calls, list) else calls
    return [message]


def with_function(given: Any) -> Any:
    """Wrap a bare function as a chat tool or call. A malformed value is passed on, to be refused later."""
    given = maybe_json(given)
    if not isinstance(given, dict) or "name" not in given or "function" in given:
        return given
    function = {key: value for key, value in given.items() if key not in ("type", "id")}
    return without_nulls({"id": given.get("id"), "type": "function", "function": function})


def _transposed(columns: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """`datasets` stores a sequence of objects as an object of lists."""
    if not all(isinstance(column, list) for column in columns.values()) or len({*map(len, columns.values())}) > 1:
        raise bad_request(where, "expected a list of turns, or lists of one length under the turns' keys")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and any(labels.match(value) for labels in _LABELS)


def _transcript_messages(text: str, column: str) -> list[ChatMessage]:
    _, *pieces = next(labels for labels in _LABELS if labels.match(text)).split(text)
    messages = []
    for index, (label, said) in enumerate(zip(pieces[::2], pieces[1::2], strict=True)):
        speaker = label.lower().replace(" ", "_")
        role, content = _ROLES.get(speaker, speaker), said.strip().removesuffix("<|endoftext|>").rstrip()
        words, has_call, call = content.partition(_CALL)
        if role == "assistant" and has_call:
            function = from_json(_QUOTED_ARGUMENTS.sub(r"\1\2\3", call), f"{column}, after {_CALL}")
            messages.append(assistant_calls([function], index, words.strip()))
        else:
            messages.append({"role": role, "content": content})
    return messages
