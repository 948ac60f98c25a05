"""A request to `/v1/responses`."""

import re
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from ...core.messages import Assistant, Developer, Image, Message, Reference, System, ToolCall, ToolResult, User
from ...errors import bad_request
from ..body import Fields, check_depth, objects_in, string_in
from ..dialect import Request
from ..fields import Name, TurnFields, View
from ..history import Body, History, Item, read_history, read_tools, tokens_in
from ..images import in_result, responses_image
from ..toolset import Toolset, custom_arguments, flat_name
from .reply import ResponsesReply

_LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ITEM_ID = re.compile("(rs|msg|fc|ctc)_([0-9a-f]{32})([0-9]{2,9})")
_PART_KINDS = {"rs": "reasoning", "msg": "content", "fc": "call", "ctc": "call"}
_NAMES = {"messages": "input", "reasoning_effort": "reasoning.effort", "previous_turn": "previous_response_id"}
_ECHOED: Fields = {
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"]),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
}
"""The fields that a response repeats beside the tools, with their defaults."""


class ResponsesFields(TurnFields, kw_only=True):
    instructions: str = ""
    include: list[Any] = []
    text: Any = None
    truncation: str = "disabled"
    previous_response_id: str = ""
    request_id: Name | None = None
    """SGLang's name for `rid` on this route."""

    def check(self) -> None:
        super().check()
        self.check_single_choice()
        # Cutting a history would lose messages without a word, so even under `auto` a long prompt is an error.
        if self.truncation not in ("auto", "disabled"):
            raise bad_request("truncation", "expected auto or disabled")


FIELDS = frozenset([*ResponsesFields.__struct_fields__, "input", "tools"])


def parse_responses(body: Body) -> Request:
    if "personality" in body.fields:
        raise bad_request("personality", "this is not supported")
    fields, names = ResponsesFields.of(body), dict(_NAMES)
    if _LOGPROBS in fields.include or fields.top_logprobs:
        fields.logprobs = True
    if fields.rid is None and fields.request_id is not None:
        fields.rid, names["rid"] = fields.request_id, "request_id"
    if response_format := _response_format(fields.text):
        fields.response_format, names["response_format"] = response_format, "text.format"
    history = _history(body, fields.instructions)
    toolset = read_tools(body, Toolset.add, history.tools, defers=False)
    conversation = replace(
        fields.conversation(body, history, toolset),
        previous_turn=fields.previous_response_id.removeprefix("resp_") if fields.previous_response_id else None,
        has_references=Reference in map(type, history.messages),
        has_instructions=bool(fields.instructions),
    )
    ask = fields.ask(conversation, body, toolset.choice(fields.tool_choice, parallel=fields.parallel_tool_calls))
    echoed = {name: body.fields.get(name, default) for name, default in _ECHOED.items()} | {"tools": Raw(toolset.given)}
    if fields.previous_response_id:
        echoed["previous_response_id"] = fields.previous_response_id
    view = View.of(fields, prompt_ids=fields.return_prompt_token_ids)
    reply = partial(ResponsesReply, view=view, toolset=toolset, echoed=echoed)
    return Request(replace(ask, names=names), reply, fields.check, toolset.echo)


def _history(body: Body, instructions: str) -> History:
    first = (System(text=instructions, where="instructions"),) if instructions else ()
    given = body.fields.get("input")
    if isinstance(given, str):
        return History((*first, User(text=given, where="input")), {}, [])
    history = (
        read_history(body, "input", _read_item, Item(first), joins_turns=True)
        if isinstance(given, list | Raw)
        else None
    )
    if history is None or (len(history.messages) == len(first) and not history.tools):
        raise bad_request("input", "expected a string or a list of items")
    return history


def _read_item(item: Fields, where: str) -> Item:
    check_depth(where, item, within=2)
    kind, role = item.get("type", "message"), item.get("role")
    message: Message
    if kind == "additional_tools":
        return Item(tools=list(objects_in(item, "tools", where)))
    if kind == "item_reference" or item.keys() == {"id"}:
        return Item((_reference(string_in(item, "id", where), where),))
    if kind in ("function_call_output", "custom_tool_call_output"):
        message = ToolResult(call_id=string_in(item, "call_id", where), where=where)
        return Item((message.with_parts(_content(item, "output", where, "tool")),))
    if kind == "agent_message":  # from one of Codex's agents to another
        return Item((User(where=where).with_parts(_content(item, "content", where, "agent")),))
    if kind != "message" or role == "assistant":
        return Item((_part_of_turn(item, kind, where),), tokens_in(item))
    if role not in ("system", "developer", "user"):
        raise bad_request(f"{where}.role", "expected one of system, developer, user, assistant")
    message = {"system": System, "developer": Developer, "user": User}[role](where=where)
    return Item((message.with_parts(_content(item, "content", where, role)),))


def _reference(item_id: str, where: str) -> Reference:
    """An item's ID has its kind, its request's ID and its index in the output."""
    found = _ITEM_ID.fullmatch(item_id)
    if not found:
        return Reference(where=where)
    return Reference(request_id=found[2], part=(_PART_KINDS[found[1]], int(found[3])), where=where)


def _part_of_turn(item: Fields, kind: Any, where: str) -> Assistant:
    """Read an item that is part of an assistant's turn: its reasoning, its text or one of its calls."""
    if kind == "message":
        return Assistant(text=_text(item, "content", where), where=where)
    if kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        return Assistant(reasoning=_text(item, key, where) if key in item else "", where=where)
    if kind == "function_call":
        arguments = string_in(item, "arguments", where) or "{}"
    elif kind == "custom_tool_call":
        arguments = custom_arguments(string_in(item, "input", where))
    else:
        raise bad_request(f"{where}.type", f"items of type {kind!r:.40} are not supported")
    if not string_in(item, "name", where):
        raise bad_request(f"{where}.name", "expected the function's name")
    name = flat_name(item["name"], string_in(item, "namespace", where, default=""))
    return Assistant(calls=(ToolCall(string_in(item, "call_id", where), name, arguments),), where=where)


def _text(item: Fields, name: str, where: str) -> str:
    return "".join(part for part in _content(item, name, where, "assistant") if isinstance(part, str))


def _content(item: Fields, name: str, where: str, role: str) -> list[str | Image]:
    if isinstance(item.get(name), str):
        return [item[name]]
    if not isinstance(item.get(name), list):
        raise bad_request(f"{where}.{name}", "expected a string or a list of text parts")
    parts: list[str | Image] = []
    for part, path in objects_in(item, name, where):
        kind = part.get("type")
        if kind in _TEXT_PARTS:
            parts.append(string_in(part, "text", path))
        elif kind == "refusal":
            parts.append(string_in(part, "refusal", path))
        elif kind == "encrypted_content" and role == "agent":
            # Only OpenAI encrypts this field. Here it holds the plain text that our model wrote.
            parts.append(string_in(part, "encrypted_content", path))
        elif kind == "input_image" and role in ("user", "agent"):
            parts.append(responses_image(part, path))
        elif role == "tool" and (medium := in_result(part, path, "input_image", responses_image)):
            parts.append(medium)
        else:
            raise bad_request(path, f"only text parts are supported, not {kind!r}")
    return parts


def _response_format(text: Any) -> Fields | None:
    match text:
        case {"format": {"type": "json_schema", "schema": dict(schema)}}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"format": {"type": "text" | "json_object" as kind}}:
            return {"type": kind}
        case None:
            return None
        case dict() if text.get("format") is None:
            return None
    raise bad_request("text.format", "expected type text, json_object, or json_schema with its schema")
