"""Chat's tools and earlier calls that are not functions, read as functions, and its image parts as images."""

from typing import Any

from ..core.messages import without_nulls
from .image_parts import with_chat_images
from .shapes import Fields, object_in, objects_in, string_in
from .toolset import Toolset, custom_arguments


def with_functions_only(body: Fields) -> Fields:
    fields, toolset = without_nulls(body), Toolset()
    if isinstance(tools := fields.get("tools"), list) and not all(map(_is_function, tools)):
        for tool, where in objects_in(fields, "tools"):
            if _is_function(tool):
                toolset.add_function(object_in(tool, "function", where), f"{where}.function")
            elif tool["type"] == "custom":
                toolset.add_custom(object_in(tool, "custom", where), f"{where}.custom")
            else:
                toolset.add(tool, where)
        fields["tools"] = toolset.functions
    if isinstance(messages := fields.get("messages"), list):
        fields["messages"] = [with_chat_images(_message(each, index), index) for index, each in enumerate(messages)]
    return fields | {"toolset": toolset, "origins": toolset.origins}


def _is_function(entry: Any) -> bool:
    """What is malformed counts as one, and is refused where functions are checked."""
    return not isinstance(entry, dict) or entry.get("type") in ("function", None)


def _message(message: Any, index: int) -> Any:
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    if not isinstance(calls, list) or all(map(_is_function, calls)):
        return message
    return message | {"tool_calls": [_call(*each) for each in objects_in(message, "tool_calls", f"messages[{index}]")]}


def _call(call: Fields, where: str) -> Fields:
    if call.get("type") != "custom":
        return call
    custom = object_in(call, "custom", where)
    name, text = (string_in(custom, key, f"{where}.custom") for key in ("name", "input"))
    return {"id": call.get("id"), "function": {"name": name, "arguments": custom_arguments(text)}}
