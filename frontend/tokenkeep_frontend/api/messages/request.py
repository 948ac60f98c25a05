"""A request to `/v1/messages`, read as chat's fields."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...core.messages import without_nulls
from ...errors import bad_request
from ...turns.ask import Ask
from ..decoding import parse
from ..dialect import Progress
from ..fields import Count, SingleTurnFields
from ..origins import own_names
from ..shapes import Fields, list_in, object_in, objects_in, string_in
from ..toolset import Toolset
from ..view import View
from .history import History
from .reply import MessagesReply


class MessagesRequest(SingleTurnFields, kw_only=True):
    reasoning_budget: Count | None = None

    def check(self) -> None:
        super().check()
        if self.max_tokens is None:
            raise bad_request("max_tokens", "this field is required")

    def ask(self, headers: Mapping[bytes, bytes] | None = None) -> Ask:
        return replace(super().ask(headers), reasoning_budget=self.reasoning_budget)

    def reply(self, progress: Progress) -> MessagesReply:
        return MessagesReply(progress, View.of(self, prompt_ids=self.return_prompt_token_ids))


FIELDS = frozenset(MessagesRequest.__struct_fields__) - {"reasoning_budget"} | {
    *("system", "stop_sequences", "thinking.budget_tokens", "context_management")
}


def parse_messages(body: Fields) -> MessagesRequest:
    fields = without_nulls(body)
    _refuse_what_needs_state(fields)
    history, toolset = History(fields), _toolset(fields)
    origins = {"reasoning_budget": "thinking.budget_tokens", **history.origins, **toolset.origins}
    fields |= {"messages": history.messages, "tools": toolset.functions, "toolset": toolset, "origins": origins}
    fields |= _tool_choice(fields)
    thinking = fields.get("thinking")
    fields["reasoning_budget"] = thinking.get("budget_tokens") if isinstance(thinking, dict) else None

    def read_as(ours: str, theirs: str, value: Any) -> None:
        if ours in body and body[ours] not in (None, value):
            raise bad_request(ours, f"this cannot be combined with {theirs}")
        fields[ours], origins[ours] = value, theirs

    if history.ends_in_prefill and "continue_final_message" not in fields:
        read_as("continue_final_message", f"messages[{len(body['messages']) - 1}]", True)
    if "stop_sequences" in fields:
        read_as("stop", "stop_sequences", list_in(fields, "stop_sequences"))
    config = object_in(fields, "output_config")
    if "effort" in config:
        read_as("reasoning_effort", "output_config.effort", config["effort"])
    for where, format in ("output_config.format", config.get("format")), ("output_format", fields.get("output_format")):
        if format is not None:
            read_as("response_format", where, _response_format(format, where))
    with own_names(origins):
        return parse(fields, MessagesRequest)


def _toolset(fields: Fields) -> Toolset:
    toolset = Toolset()
    for tool, where in objects_in(fields, "tools"):
        kind = string_in(tool, "type", where, default="custom")
        if kind == "function":
            raise bad_request(f"{where}.type", "a tool of this API has a name and an input_schema, and no type")
        if kind != "custom":  # `bash_20250124` and its like: only Anthropic has their schemas
            toolset.add_hosted(string_in(tool, "name", where, default=kind))
            continue
        if "input_schema" not in tool:
            raise bad_request(f"{where}.input_schema", "this field is required")
        function: Fields = {key: tool[key] for key in ("name", "description") if key in tool}
        function["parameters"] = object_in(tool, "input_schema", where)
        if examples := list_in(tool, "input_examples", where):
            function["parameters"]["examples"] = examples
        if "strict" in tool:
            function["strict"] = tool["strict"]
        toolset.add_function(function, where)
    return toolset


def _tool_choice(fields: Fields) -> Fields:
    given = object_in(fields, "tool_choice")
    choice: str | Fields
    match given:
        case {"type": "auto" | "none" as mode}:
            choice = mode
        case {"type": "any"}:
            choice = "required"
        case {"type": "tool", "name": str(name)}:
            choice = {"type": "function", "name": name}
        case _ if "tool_choice" in fields:
            raise bad_request("tool_choice", "expected type auto, any, none, or tool with its name")
        case _:
            return {}
    single = given.get("disable_parallel_tool_use", False)
    if not isinstance(single, bool):
        raise bad_request("tool_choice.disable_parallel_tool_use", "expected true or false")
    return {"tool_choice": choice, "parallel_tool_calls": False} if single else {"tool_choice": choice}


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
