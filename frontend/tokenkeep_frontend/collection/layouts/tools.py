"""Tools, calls and results that a dataset has written into its text, in the format of the model that made it.

The new model's template writes them in its own format, so they are taken out of the text.
"""

import json
import re
from contextlib import suppress
from typing import Any

from .columns import ChatMessage, from_json, maybe_json
from .conversations import assistant_calls, with_function

_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_LISTING = re.compile(r"<tools>(?:(?!<tools>).)*?</tools>", re.DOTALL)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)


def tools_of(value: Any) -> Any:
    """A row's tools in the chat API's shape.

    A value that is not a list is passed on, for the request check to refuse.
    """
    tools = from_json(value or [], "tools")
    return [with_function(tool) for tool in tools] if isinstance(tools, list) else tools


def tools_in(text: str) -> list[Any]:
    return [tool for _, tools in _definitions(text) for tool in tools]


def without_listing(text: str, tools: list[Any]) -> str:
    """A system prompt, less its own definitions of these tools."""
    names = {name for name in map(_name, tools) if name}
    for listing in _LISTING.findall(text):
        if names and all(name in listing for name in names):
            text = text.replace(listing, "")
    for written, defined in _definitions(text):
        if names.issuperset(map(_name, defined)):
            text = text.replace(written, "")
    return text


def with_tags_read(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Hermes' tags become calls and results."""
    read: list[ChatMessage] = []
    for index, message in enumerate(messages):
        text = message["content"] if isinstance(message["content"], str) else ""
        functions = [maybe_json(call) for call in _CALL.findall(text)]
        has_calls = bool(functions) and all(isinstance(each, dict) and "name" in each for each in functions)
        is_results = bool(text.strip()) and not _RESULT.sub("", text).strip()
        if message["role"] == "assistant" and has_calls and "tool_calls" not in message:
            read.append(message | assistant_calls(functions, index, _CALL.sub("", text).strip()))
        elif message["role"] in ("tool", "user") and is_results and read and read[-1]["role"] != "system":
            read += [message | {"role": "tool", "content": result} for result in _RESULT.findall(text)]
        else:
            read.append(message)
    return read


def _definitions(text: str) -> list[tuple[str, list[Any]]]:
    """Each piece of JSON in the text that defines tools, and those tools."""
    found, position = [], 0
    while start := _JSON_START.search(text, position):
        position = start.end()
        with suppress(ValueError, RecursionError):
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            tools = tools_of(value if isinstance(value, list) else [value])
            if all(_name(tool) and tool["function"].keys() & {"description", "parameters"} for tool in tools):
                found.append((text[start.start() : position], tools))
    return found


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
