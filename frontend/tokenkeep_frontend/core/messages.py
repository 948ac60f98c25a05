"""A request's messages and tools, checked and in one spelling."""

import json
from typing import Any

from ..errors import bad_request

Message = dict[str, Any]
Tool = dict[str, Any]

TOKEN_KEYS = ("prompt_token_ids", "generation_token_ids")
"""Under these, an assistant's message may have the exact tokens of its turn."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning", "refusal")
_OTHER_TEXTS = frozenset(("refusal", "reasoning", "thinking"))


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    if None not in fields.values():
        return dict(fields)
    return {key: value for key, value in fields.items() if value is not None}


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def clean_messages(messages: list[Message]) -> list[Message]:
    """Each has a string as `content`, its reasoning as `reasoning_content`, and no null or empty list of calls."""
    if not messages:
        raise bad_request("messages", "at least one message is needed")
    return [_clean(without_nulls(message), f"messages[{index}]") for index, message in enumerate(messages)]


def clean_tools(tools: list[Tool]) -> list[Tool]:
    cleaned = []
    for index, tool in enumerate(tools):
        if tool.get("type") not in ("function", None):
            raise bad_request(f"tools[{index}].type", f"only function tools are supported, not {tool['type']!r}")
        function = _function(tool, f"tools[{index}]")
        for key, kind, what in ("parameters", dict, "a JSON Schema object"), ("description", str, "a string"):
            if not isinstance(function.get(key, kind()), kind):
                raise bad_request(f"tools[{index}].function.{key}", f"expected {what}")
        cleaned.append({**without_nulls(tool), "type": "function", "function": function})
    return cleaned


def _clean(message: Message, where: str) -> Message:
    if message.get("role") not in _ROLES:
        raise bad_request(f"{where}.role", f"expected one of {', '.join(_ROLES)}")
    for key in _TEXT_FIELDS:
        if not isinstance(message.get(key, ""), str):
            raise bad_request(f"{where}.{key}", "expected a string")
    for key in "audio", "function_call", "tools":
        if message.get(key):
            raise bad_request(f"{where}.{key}", "this is not supported")
    if "content" not in message and message["role"] != "assistant":
        raise bad_request(f"{where}.content", "this field is required")
    if message["role"] == "assistant":
        _gather_texts(message, where)
    else:
        message["content"] = text_of(message["content"], f"{where}.content")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise bad_request(f"{where}.tool_calls", "expected a list")
    if calls and message["role"] != "assistant":
        raise bad_request(f"{where}.tool_calls", "only the assistant's messages have calls")
    if calls:
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _gather_texts(message: Message, where: str) -> None:
    """Leaves the assistant's words in `content` and its reasoning in `reasoning_content`, wherever they were."""
    content, thought = message.setdefault("content", ""), ""
    if isinstance(content, str) and message.get("reasoning_content") != "" and _OTHER_TEXTS.isdisjoint(message):
        return  # as nearly always
    if isinstance(content, list):
        read = [_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        content, thought = "".join(text for text, _ in read), join_texts(*(thinking for _, thinking in read))
    message["content"] = join_texts(text_of(content, f"{where}.content"), message.pop("refusal", ""))
    spellings = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    reasoning = next((each for each in spellings if each and isinstance(each, str)), "")
    if reasoning or thought:
        # Proxies send the same reasoning in both ways.
        message["reasoning_content"] = reasoning if thought in reasoning else join_texts(reasoning, thought)


def _read_part(part: Any, where: str) -> tuple[str, str]:
    """The text and the reasoning in a part of the assistant's content."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "thinking":  # Anthropic's holds a string, and Mistral's a list of text parts
        return "", text_of(part.get("thinking"), f"{where}.thinking")
    if kind == "redacted_thinking":  # only the provider that wrote it can read it
        return "", ""
    if kind not in ("text", "refusal"):
        raise bad_request(where, f"only text, refusal and thinking parts are supported, not {kind!r}")
    if not isinstance(part.get(kind), str):
        raise bad_request(f"{where}.{kind}", "expected a string")
    return part[kind], ""


def text_of(content: Any, where: str, kinds: tuple[str, ...] = ("text",)) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad_request(where, "expected a string or a list of text parts")
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in kinds:
            raise bad_request(f"{where}[{index}]", f"only text parts are supported, not {kind!r}")
        if not isinstance(part.get("text"), str):
            raise bad_request(f"{where}[{index}].text", "expected a string")
    return "".join(part["text"] for part in content)


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments", "")
    if not isinstance(arguments, str | dict):  # a client has parsed what the model wrote, and it was no object
        arguments = json.dumps(arguments, ensure_ascii=False)
    function["arguments"] = arguments or "{}"
    if not isinstance(call.get("id"), str | None):
        raise bad_request(f"{where}.id", "expected a string")
    return {**without_nulls(call), "type": "function", "function": function}


def _function(holder: Any, where: str) -> dict[str, Any]:
    function = holder.get("function") if isinstance(holder, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise bad_request(f"{where}.function.name", "expected the function's name")
    return without_nulls(function)
