"""A request to `/v1/messages`."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...core.conversation import ToolChoice
from ...core.messages import Assistant, Image, Message, System, ToolCall, ToolResult, User
from ...errors import bad_request
from ...prompt.efforts import EFFORT
from ..body import Fields, convert, list_in, object_in, objects_in, string_in
from ..dialect import Request
from ..fields import Count, Effort, Stops, TurnFields, View
from ..hints import Hint
from ..history import Body, Item, read_history, read_tools, tokens_in
from ..images import in_result, messages_image
from ..toolset import Toolset
from .reply import INVALID_JSON, MessagesReply

_BILLING = "x-anthropic-billing-header:"


class _Thinking(Struct):
    budget_tokens: Count | None = None


class _OutputConfig(Struct, frozen=True):
    effort: Effort | None = None
    format: Any = None


class MessagesFields(TurnFields, kw_only=True):
    stop_sequences: Stops | None = None
    thinking: _Thinking | bool | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Any = None

    def check(self) -> None:
        super().check()
        self.check_single_choice()
        if self.max_tokens is None:
            raise bad_request("max_tokens", "this field is required")


FIELDS = frozenset(
    [*MessagesFields.__struct_fields__, "messages", "tools", "system", "thinking.budget_tokens", "context_management"]
)


def parse_messages(body: Body) -> Request:
    _refuse_what_needs_state(body.fields)
    fields, first, names = MessagesFields.of(body), _system(body.fields), dict[str, str]()
    history = read_history(body, "messages", _read_message, Item(first), joins_turns=True)
    if len(history.messages) == len(first):
        raise bad_request("messages", "at least one message is needed")

    def take(ours: str, theirs: str, value: Any) -> None:
        """Set our field `ours` from Anthropic's field `theirs`. A client may send both only if they agree."""
        if body.fields.get(ours, value) != value:
            raise bad_request(ours, f"this cannot be combined with {theirs}")
        setattr(fields, ours, value)
        names[ours] = theirs

    if isinstance(history.messages[-1], Assistant) and fields.continue_final_message is None:
        take("continue_final_message", history.messages[-1].where, True)
    if fields.stop_sequences is not None:
        take("stop", "stop_sequences", fields.stop_sequences)
    if fields.output_config.effort is not None:
        take("reasoning_effort", "output_config.effort", fields.output_config.effort)
    for where, format in ("output_config.format", fields.output_config.format), ("output_format", fields.output_format):
        if format is not None:
            take("response_format", where, _response_format(format, where))
    if history.effort:
        names["reasoning_effort"] = history.effort.where
    toolset = read_tools(body, _add_tool, [])
    ask = fields.ask(fields.conversation(body, history, toolset), body, _tool_choice(body.fields, fields, toolset))
    budget = fields.thinking.budget_tokens if isinstance(fields.thinking, _Thinking) else None
    reply = partial(MessagesReply, view=View.of(fields, prompt_ids=fields.return_prompt_token_ids))
    return Request(replace(ask, reasoning_budget=budget, names=names), reply, fields.check)


def _system(fields: Fields) -> tuple[Message, ...]:
    # Claude Code's billing line is dropped. It changes with each request, so no two prompts would share a prefix.
    texts = [text for text in _texts(fields, "system", "") if not text.startswith(_BILLING) or "\n" in text]
    return (System(text="\n".join(texts), where="system"),) if any(texts) else ()


def _read_message(message: Fields, where: str) -> Item:
    """Read one message. Its nesting is not limited, since a client must be able to send back any call's arguments."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise bad_request(f"{where}.role", "expected one of user, assistant, system")
    if "content" not in message:
        raise bad_request(f"{where}.content", "this field is required")
    if message.get("clear_at", "never") != "never":
        raise bad_request(f"{where}.clear_at", "this is not supported")
    effort = _effort(message, where)
    if role == "assistant":
        return Item((_assistant(message, where),), tokens_in(message), effort=effort)
    if role == "system":
        text = "\n".join(_texts(message, "content", where))
        only_configures = "output_config" in message and not text
        return Item(() if only_configures else (System(text=text, where=where),), effort=effort)
    # Results come first, wherever they stand, since a template wants them right after their calls.
    messages: list[Message] = []
    parts, references = [], {}
    for block, path in _blocks(message, "content", where):
        if block.get("type") == "tool_result":
            result, names = _result(block, path)
            if names:
                references[len(messages)] = names
            messages.append(result)
        else:
            parts.append(_part(block, path))
    if parts or not messages:
        messages.append(User(where=where).with_parts(_in_lines(parts)))
    return Item(tuple(messages), tool_references=references, effort=effort)


def _effort(message: Fields, where: str) -> Hint | None:
    config, path = object_in(message, "output_config", where), f"{where}.output_config"
    if others := config.keys() - {"effort"}:  # Unlike a hint, a limit or a format must not be ignored.
        raise bad_request(f"{path}.{min(others)}", "this is not supported in a message")
    if not config:
        return None
    return Hint(f"{path}.effort", EFFORT, convert(config, _OutputConfig, lambda name: f"{path}.{name}").effort)


def _assistant(message: Fields, where: str) -> Assistant:
    texts, thoughts, calls = [], [], []
    for block, path in _blocks(message, "content", where):
        if block.get("type") == "thinking":
            thoughts.append(string_in(block, "thinking", path))
        elif block.get("type") == "tool_use":
            calls.append(_call(block, path))
        elif block.get("type") != "redacted_thinking":  # only the provider that wrote it can read it
            texts.append(_text(block, path))
    return Assistant(text="".join(texts), reasoning="".join(thoughts), calls=tuple(calls), where=where)


def _call(block: Fields, where: str) -> ToolCall:
    object_in(block, "input", where)
    given = block.get("input", {})  # `object_in` drops nulls, but a null is an argument like any other.
    is_wrapped = list(given) == [INVALID_JSON] and isinstance(given[INVALID_JSON], str)
    try:
        arguments = given[INVALID_JSON] if is_wrapped else json.dumps(given, ensure_ascii=False)
    except RecursionError:
        raise bad_request(f"{where}.input", "this is nested too deep") from None
    if not string_in(block, "name", where):
        raise bad_request(f"{where}.name", "expected the tool's name")
    return ToolCall(string_in(block, "id", where), block["name"], arguments or "{}")


def _result(block: Fields, where: str) -> tuple[ToolResult, list[str]]:
    """The tool result, and the names of the tools that it refers to."""
    parts, names = [], []
    for part, path in _blocks(block, "content", where):
        if part.get("type") == "tool_reference":
            names.append(string_in(part, "tool_name", path))
        else:
            parts += _text_document(part, path) or [_part_of_result(part, path)]
    parts = _in_lines(parts)
    result = ToolResult(call_id=string_in(block, "tool_use_id", where), where=where).with_parts(parts)
    has_failed = block.get("is_error") or block.get("status") == "failed"
    if has_failed and "error" not in result.text[:20].lower():  # no template has a place for the flag
        result = result.with_parts(["Error: ", *parts])
    return result, names


def _text_document(block: Fields, where: str) -> list[str | Image]:
    """A text document's title, context and parts. The list is empty for any other block, a PDF included."""
    match block:
        case {"type": "document", "source": {"type": "text"} as source}:
            parts: list[str | Image] = [string_in(source, "data", f"{where}.source")]
        case {"type": "document", "source": {"type": "content"} as source}:
            parts = [_part_of_result(*each) for each in _blocks(source, "content", f"{where}.source")]
        case _:
            return []
    headings = [string_in(block, key, where) for key in ("title", "context") if block.get(key)]
    return [*headings, *parts]


def _part_of_result(block: Fields, where: str) -> str | Image:
    return in_result(block, where, "image", messages_image) or _text(block, where)


def _part(block: Fields, where: str) -> str | Image:
    return messages_image(block, where) if block.get("type") == "image" else _text(block, where)


def _in_lines(parts: list[str | Image]) -> list[str | Image]:
    """Put a line break between neighbouring texts, but none beside an image."""
    lines: list[str | Image] = []
    for part in parts:
        if lines and isinstance(lines[-1], str) and isinstance(part, str):
            lines.append("\n")
        lines.append(part)
    return lines


def _blocks(holder: Fields, name: str, where: str) -> Iterator[tuple[Fields, str]]:
    if isinstance(holder.get(name), str):
        return iter([({"type": "text", "text": holder[name]}, where)])
    return objects_in(holder, name, where)


def _texts(holder: Fields, name: str, where: str) -> list[str]:
    return [_text(block, path) for block, path in _blocks(holder, name, where)]


def _text(block: Fields, where: str) -> str:
    if block.get("type") != "text":
        raise bad_request(where, f"blocks of type {block.get('type')!r:.40} are not supported here")
    return string_in(block, "text", where)


def _add_tool(toolset: Toolset, tool: Fields, where: str) -> None:
    kind = string_in(tool, "type", where, default="custom")
    if kind == "function":
        raise bad_request(f"{where}.type", "a tool of this API has a name and an input_schema, and no type")
    if kind != "custom":  # `bash_20250124` and its like: only Anthropic has their schemas
        toolset.add_hosted(string_in(tool, "name", where, default=kind))
        return
    if "input_schema" not in tool:
        raise bad_request(f"{where}.input_schema", "this field is required")
    function: Fields = {key: tool[key] for key in ("name", "description") if key in tool}
    function["parameters"] = object_in(tool, "input_schema", where)
    if examples := list_in(tool, "input_examples", where):
        function["parameters"]["examples"] = examples
    if "strict" in tool:
        function["strict"] = tool["strict"]
    toolset.add_function(function, where, outer={"defer_loading": True} if tool.get("defer_loading") is True else {})


def _tool_choice(given: Fields, fields: TurnFields, toolset: Toolset) -> ToolChoice:
    choice = object_in(given, "tool_choice") if "tool_choice" in given else {"type": "auto"}
    single = choice.get("disable_parallel_tool_use", False)
    if not isinstance(single, bool):
        raise bad_request("tool_choice.disable_parallel_tool_use", "expected true or false")
    parallel = fields.parallel_tool_calls and not single
    match choice:
        case {"type": "auto" | "none" as mode}:
            return ToolChoice(mode=mode, parallel=parallel)
        case {"type": "any"}:
            return ToolChoice(mode="required", parallel=parallel)
        case {"type": "tool", "name": str()}:
            return ToolChoice(mode="required", names=toolset.chosen(choice, "tool_choice"), parallel=parallel)
    raise bad_request("tool_choice", "expected type auto, any, none, or tool with its name")


def _response_format(format: Any, where: str) -> Fields:
    match format:
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "schema": schema}
    raise bad_request(where, "expected type json_schema with its schema")


def _refuse_what_needs_state(fields: Fields) -> None:
    for name in "container", "mcp_servers", "compaction", "thread", "resumption":
        if fields.get(name) not in (None, [], {"type": "disabled"}):
            raise bad_request(name, "this is not supported")
    # Claude Code sends an edit that keeps everything, and so asks for nothing.
    for edit, where in objects_in(object_in(fields, "context_management"), "edits", "context_management"):
        if edit.get("keep") not in ("all", {"type": "all"}):
            raise bad_request(where, "this server does not edit a history: send the messages that are to be kept")
