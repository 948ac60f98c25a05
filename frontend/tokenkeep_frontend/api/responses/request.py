"""A request to `/v1/responses`, whose items are read as messages."""

from typing import Any

from ...errors import bad_request
from ...model.messages import Message, text_of, without_nulls
from ..choices import View
from ..decoding import parse
from ..dialect import Progress
from ..fields import TurnFields
from .reply import ResponsesReply

_LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_EARLIER_TOKENS = ("prompt_token_ids", "generation_token_ids")


class ResponsesRequest(TurnFields, kw_only=True):
    echoed: dict[str, Any] = {}
    """The fields that a response repeats."""

    def check(self) -> None:
        super().check()
        for name, only in ("n", 1), ("nvext", None), ("return_meta_info", False):
            if getattr(self, name) != only:
                raise bad_request(name, "this is not supported on this route")

    def reply(self, progress: Progress) -> ResponsesReply:
        return ResponsesReply(progress, View.of(self, prompt_ids=self.return_prompt_token_ids), self.echoed)


FIELDS = frozenset({*TurnFields.__struct_fields__, "input", "instructions", "text"} - {"messages"})


def parse_responses(body: dict[str, Any]) -> ResponsesRequest:
    fields = without_nulls(body)
    if "request_id" in fields:  # SGLang's name for it on this route
        fields.setdefault("rid", fields["request_id"])
    tools, include = _list(fields, "tools"), _list(fields, "include")
    fields["messages"] = _messages(fields)
    fields["tools"] = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    fields["logprobs"] = _LOGPROBS in include or bool(fields.get("top_logprobs")) or fields.get("logprobs", False)
    match fields.get("tool_choice"):
        case {"type": "function", "name": name}:
            fields["tool_choice"] = {"type": "function", "function": {"name": name}}
    match fields.get("text", {}):
        case {"format": {"type": "json_schema", "schema": dict(schema)}}:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"format": {"type": "text" | "json_object" as kind}}:
            fields["response_format"] = {"type": kind}
        case dict(text) if text.get("format") is None:
            pass
        case _:
            raise bad_request("text.format", "expected type text, json_object, or json_schema with its schema")
    defaults = {"tool_choice": "auto", "parallel_tool_calls": True, "tools": [], "text": {"format": {"type": "text"}}}
    names = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p", *defaults)
    fields["echoed"] = {name: (defaults | without_nulls(body)).get(name) for name in names}
    return parse(fields, ResponsesRequest)


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(value := fields.get(name, []), list):
        raise bad_request(name, "expected a list")
    return value


def _tool(tool: Any, where: str) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        kind = tool.get("type") if isinstance(tool, dict) else None
        raise bad_request(f"{where}.type", f"only function tools are supported, not {kind!r}")
    _string(tool, "name", where)
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _messages(fields: dict[str, Any]) -> list[Message]:
    items = fields.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise bad_request("input", "expected a string or a list of items")
    messages = [{"role": "system", "content": _string(fields, "instructions")}] if fields.get("instructions") else []
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise bad_request(f"input[{index}]", "expected an object")
        _add_item(messages, without_nulls(item), f"input[{index}]")
    return messages


def _add_item(messages: list[Message], item: dict[str, Any], where: str) -> None:
    kind, role = item.get("type", "message"), item.get("role")
    if kind == "function_call_output":
        call_id, output = _string(item, "call_id", where), _text(item.get("output"), f"{where}.output")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        return
    if kind == "message" and role in ("system", "developer", "user"):
        messages.append({"role": role, "content": _text(item.get("content"), f"{where}.content")})
        return
    # One turn of the assistant's comes as several items.
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    turn = messages[-1]
    if kind == "message" and role == "assistant":
        turn["content"] += _text(item.get("content"), f"{where}.content")
    elif kind == "reasoning":
        turn["reasoning_content"] += _text(item.get("content") or item.get("summary", ""), f"{where}.content")
    elif kind == "function_call":
        function = {"name": _string(item, "name", where), "arguments": _string(item, "arguments", where)}
        turn["tool_calls"].append({"id": _string(item, "call_id", where), "type": "function", "function": function})
    elif kind == "message":
        raise bad_request(f"{where}.role", "expected one of system, developer, user, assistant")
    else:
        raise bad_request(f"{where}.type", f"items of type {kind!r} are not supported")
    turn |= {key: item[key] for key in _EARLIER_TOKENS if key in item}


def _text(content: Any, where: str) -> str:
    return text_of(content, where, _TEXT_PARTS)


def _string(fields: dict[str, Any], name: str, where: str = "") -> str:
    if not isinstance(value := fields.get(name), str):
        raise bad_request(f"{where}.{name}".lstrip("."), "expected a string")
    return value
