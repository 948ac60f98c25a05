"""The items of `input`, read as chat's messages."""

from typing import Any

from ...core.messages import TOKEN_KEYS, Message, text_of
from ...errors import bad_request
from ...model.images import Image
from ..image_parts import responses_image
from ..shapes import Fields, objects_in, string_in
from ..toolset import Toolset, custom_arguments, flat_name

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class History:
    def __init__(self, fields: Fields, toolset: Toolset) -> None:
        """Tools that stand among the items are added to `toolset`."""
        self.messages: list[Message] = []
        self.origins: dict[str, str] = {}
        self._toolset = toolset
        if instructions := string_in(fields, "instructions", default=""):
            self._append({"role": "system", "content": instructions}, "instructions")
        items = fields.get("input")
        if isinstance(items, str):
            self._append({"role": "user", "content": items}, "input")
            return
        if not isinstance(items, list) or not items:
            raise bad_request("input", "expected a string or a list of items")
        for item, where in objects_in(fields, "input"):
            self._add(item, where)

    def _add(self, item: Fields, where: str) -> None:
        kind, role = item.get("type", "message"), item.get("role")
        if kind in ("function_call_output", "custom_tool_call_output"):
            call_id, output = string_in(item, "call_id", where), _content(item.get("output"), f"{where}.output")
            self._append({"role": "tool", "tool_call_id": call_id, "content": output}, where)
        elif kind == "message" and role == "user":
            self._append({"role": role, "content": _content(item.get("content"), f"{where}.content")}, where)
        elif kind == "message" and role in ("system", "developer"):
            self._append({"role": role, "content": _text(item.get("content"), f"{where}.content")}, where)
        elif kind == "message" and role != "assistant":
            raise bad_request(f"{where}.role", "expected one of system, developer, user, assistant")
        elif kind == "additional_tools":
            for tool, path in objects_in(item, "tools", where):
                self._toolset.add(tool, path)
        else:
            self._add_to_turn(item, kind, where)

    def _add_to_turn(self, item: Fields, kind: Any, where: str) -> None:
        """One turn of the assistant's comes as several items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}, where)
        turn = self.messages[-1]
        if kind == "message":
            turn["content"] += _text(item.get("content"), f"{where}.content")
        elif kind == "reasoning":
            key = "content" if item.get("content") else "summary"
            turn["reasoning_content"] += _text(item.get(key, ""), f"{where}.{key}")
        elif kind == "function_call":
            turn["tool_calls"].append(_call(item, string_in(item, "arguments", where), where))
        elif kind == "custom_tool_call":
            turn["tool_calls"].append(_call(item, custom_arguments(string_in(item, "input", where)), where))
        else:
            raise bad_request(f"{where}.type", f"items of type {kind!r:.40} are not supported")
        turn |= {key: item[key] for key in TOKEN_KEYS if key in item}

    def _append(self, message: Message, where: str) -> None:
        self.origins[f"messages[{len(self.messages)}]"] = where
        self.messages.append(message)


def _call(item: Fields, arguments: str, where: str) -> Fields:
    name = flat_name(string_in(item, "name", where), string_in(item, "namespace", where, default=""))
    function = {"name": name, "arguments": arguments}
    return {"id": string_in(item, "call_id", where), "type": "function", "function": function}


def _content(content: Any, where: str) -> str | list[Fields | Image]:
    """Where images may stand among the text."""
    if not isinstance(content, list) or not any(map(_is_image, content)):
        return _text(content, where)
    # An empty text holds each image's place, so that an error names another part by its own index.
    _text([{"type": "text", "text": ""} if _is_image(part) else part for part in content], where)
    return [
        responses_image(part, f"{where}[{index}]")
        if _is_image(part)
        else {"type": "text", "text": _text([part], where)}
        for index, part in enumerate(content)
    ]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "input_image"


def _text(content: Any, where: str) -> str:
    if isinstance(content, list):
        content = [_refusal_as_text(part) for part in content]
    return text_of(content, where, _TEXT_PARTS)


def _refusal_as_text(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
    return part
