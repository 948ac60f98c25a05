"""A sample, in any of the usual shapes, as the fields of a chat request."""

from contextlib import suppress
from typing import Any

import msgspec

from ..api.decoding import decode_body
from ..errors import bad_request
from ..files import standard_json
from ..model.messages import Message

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def read_sample(line: bytes) -> dict[str, Any]:
    if b"NaN" in line or b"Infinity" in line:
        with suppress(ValueError, RecursionError):
            line = standard_json(line)
    return decode_body(line, "sample")


def own_id(sample: dict[str, Any]) -> str | None:
    """Always a string, so that a column has one type."""
    given = next((sample[key] for key in ("sample_id", "id") if sample.get(key) is not None), None)
    return given if isinstance(given, str | None) else msgspec.json.encode(given).decode()


def chat_fields(sample: dict[str, Any]) -> dict[str, Any]:
    key = next((key for key in ("messages", "conversations", "prompt") if sample.get(key)), None)
    if key is None:
        raise bad_request(
            None, f"expected messages, conversations or prompt, not empty, but found: {', '.join(sample) or 'nothing'}"
        )
    turns = (
        [{"role": "user", "content": sample[key]}] if key == "prompt" and isinstance(sample[key], str) else sample[key]
    )
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise bad_request(key, "expected a list of objects")
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        messages.append(turn if "role" in turn else _from_sharegpt(turn, index, messages))
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if all(message.get("role") == "system" for message in messages):
        raise bad_request(key, "there is nothing for the assistant to answer")
    if sample.get("system") and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": sample["system"]})
    return {"messages": messages, "tools": _tools(sample.get("tools") or [])}


def _from_sharegpt(turn: dict[str, Any], index: int, earlier: list[Message]) -> Message:
    speaker, value = str(turn.get("from")).lower(), turn.get("value")
    if speaker == "function_call":
        called = _loaded(value, f"conversations[{index}].value")
        functions = called if isinstance(called, list) else [called]
        calls = [{"id": f"c{index:04}{n:04}", "type": "function", "function": each} for n, each in enumerate(functions)]
        return {"role": "assistant", "tool_calls": calls}
    message = {"role": _ROLES.get(speaker, speaker), "content": value}
    if message["role"] == "tool" and earlier and earlier[-1].get("tool_calls"):
        message["tool_call_id"] = f"c{index - 1:04}0000"
    return message


def _tools(given: Any) -> Any:
    tools = _loaded(given, "tools")
    if not isinstance(tools, list):
        return tools  # refused, by name, with the rest of the request
    return [
        {"type": "function", "function": _bare(tool)} if isinstance(tool, dict) and "name" in tool else tool
        for tool in tools
    ]


def _bare(function: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "type"}


def _loaded(value: Any, where: str) -> Any:
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise bad_request(where, f"this string is not JSON: {error}") from None
