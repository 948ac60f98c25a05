"""A request to `/v1/chat/completions`."""

from functools import partial
from typing import Any

from ...core.conversation import Conversation
from ...core.messages import BY_ROLE, Image, ToolCall, from_chat, join_texts, without_nulls
from ...errors import bad_request
from ..body import Fields, check_depth, list_in, object_in, objects_in, string_in
from ..dialect import Request
from ..fields import TurnFields, View
from ..history import TOKEN_KEYS, Body, Item, read_history, read_tools, tokens_in
from ..images import chat_image, in_result
from ..toolset import Toolset, custom_arguments
from .reply import ChatReply

_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning", "refusal")


class ChatFields(TurnFields, kw_only=True):
    def check(self) -> None:
        super().check()
        if self.return_meta_info and self.stream:
            raise bad_request("return_meta_info", "this is not available in a stream")


FIELDS = frozenset([*ChatFields.__struct_fields__, "messages", "tools"])


def parse_chat(body: Body) -> Request:
    fields = ChatFields.of(body)
    conversation, toolset = read_conversation(body, fields)
    ask = fields.ask(conversation, body, toolset.choice(fields.tool_choice, parallel=fields.parallel_tool_calls))
    view = View.of(fields, prompt_ids=fields.return_prompt_token_ids)
    return Request(ask, partial(ChatReply, view=view, toolset=toolset), fields.check, toolset.echo)


def read_conversation(body: Body, fields: TurnFields) -> tuple[Conversation, Toolset]:
    toolset = read_tools(body, _add_tool, [])
    return fields.conversation(body, read_history(body, "messages", _read_message), toolset), toolset


def _add_tool(toolset: Toolset, tool: Fields, where: str) -> None:
    kind = tool.get("type", "function")
    if kind == "function":
        toolset.add_function(object_in(tool, "function", where), f"{where}.function", outer=tool)
    elif kind == "custom":
        toolset.add_custom(object_in(tool, "custom", where), f"{where}.custom")
    else:
        toolset.add(tool, where)


def _read_message(message: Fields, where: str) -> Item:
    """Read one message. Keys that we do not know are kept, since the chat template may use them."""
    check_depth(where, message, within=2)
    role = message.get("role")
    if not isinstance(role, str) or role not in BY_ROLE:
        raise bad_request(f"{where}.role", f"expected one of {', '.join(BY_ROLE)}")
    for key in _TEXT_FIELDS:
        string_in(message, key, where, default="")
    for key in "audio", "function_call", "tools":
        if message.get(key):
            raise bad_request(f"{where}.{key}", "this is not supported")
    calls, tokens = list_in(message, "tool_calls", where), tokens_in(message)
    for key in "tool_calls", *TOKEN_KEYS:
        message.pop(key, None)
    if role == "assistant":
        _gather_texts(message, where)
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
        return Item((from_chat(message, where),), tokens)
    if calls:
        raise bad_request(f"{where}.tool_calls", "only the assistant's messages have calls")
    if "content" not in message:
        raise bad_request(f"{where}.content", "this field is required")
    if role == "tool" and isinstance(message["content"], list):
        return _read_result(message, where)
    message["content"] = _content(message["content"], f"{where}.content", has_images=role == "user")
    return Item((from_chat(message, where),))


def _read_result(message: Fields, where: str) -> Item:
    parts, names = [], []
    for part, path in objects_in(message, "content", where):
        if part.get("type") == "tool_reference":  # SGLang's key is `name`; proxies keep Anthropic's `tool_name`.
            names.append(string_in(part, "tool_name" if "tool_name" in part else "name", path))
        else:
            parts.append(in_result(part, path, "image_url", chat_image) or _part(part, path, has_images=False))
    return Item((from_chat(message | {"content": parts}, where),), tool_references={0: names} if names else {})


def _gather_texts(message: Fields, where: str) -> None:
    """Leaves the assistant's words in `content` and its reasoning in `reasoning_content`, wherever they were."""
    content, thought = message.get("content", ""), ""
    if isinstance(content, list):
        read = [_assistants_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        content, thought = "".join(text for text, _ in read), join_texts(*(thinking for _, thinking in read))
    message["content"] = join_texts(_text(content, f"{where}.content"), message.pop("refusal", ""))
    spellings = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    reasoning = next((each for each in spellings if each and isinstance(each, str)), "")
    # Proxies may send the same reasoning both in a field and in a thinking part.
    message["reasoning_content"] = reasoning if thought in reasoning else join_texts(reasoning, thought)


def _assistants_part(part: Any, where: str) -> tuple[str, str]:
    """The text and the reasoning in one part of an assistant's content."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "thinking":  # Anthropic's holds a string, and Mistral's a list of text parts
        return "", _text(part.get("thinking"), f"{where}.thinking")
    if kind == "redacted_thinking":  # only the provider that wrote it can read it
        return "", ""
    if kind not in ("text", "refusal"):
        raise bad_request(where, f"only text, refusal and thinking parts are supported, not {kind!r}")
    return string_in(part, kind, where), ""


def _text(content: Any, where: str) -> str:
    return "".join(part for part in _content(content, where, has_images=False) if isinstance(part, str))


def _content(content: Any, where: str, *, has_images: bool) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise bad_request(where, "expected a string or a list of text parts")
    return [_part(part, f"{where}[{index}]", has_images=has_images) for index, part in enumerate(content)]


def _part(part: Any, where: str, *, has_images: bool) -> str | Image:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text":
        return string_in(part, "text", where)
    if kind == "image_url" and has_images:
        return chat_image(part, where)
    raise bad_request(where, f"only text parts are supported, not {kind!r}")


def _call(given: Any, where: str) -> Fields:
    call = without_nulls(given) if isinstance(given, dict) else {}
    if call.get("type") == "custom":
        custom = object_in(call, "custom", where)
        name, text = (string_in(custom, key, f"{where}.custom") for key in ("name", "input"))
        call = ToolCall(call.get("id", ""), name, custom_arguments(text)).as_chat()
    function = without_nulls(call["function"]) if isinstance(call.get("function"), dict) else {}
    if not function.get("name") or not isinstance(function["name"], str):
        raise bad_request(f"{where}.function.name", "expected the function's name")
    string_in(call, "id", where, default="")
    if function.get("arguments", "") == "":
        function["arguments"] = "{}"
    return call | {"type": "function", "function": function}
