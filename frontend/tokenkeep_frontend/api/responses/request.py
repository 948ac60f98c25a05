"""A request to `/v1/responses`, read as chat's fields."""

from typing import Any, Self

from msgspec.structs import replace

from ...core.messages import Message, without_nulls
from ...errors import bad_request
from ..decoding import parse
from ..dialect import Progress
from ..fields import SingleTurnFields
from ..origins import own_names
from ..shapes import Fields, list_in, objects_in
from ..toolset import Toolset
from ..view import View
from .history import History
from .reply import ResponsesReply

_LOGPROBS = "message.output_text.logprobs"
_ECHOED: Fields = {
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p"]),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "tools": [],
    "text": {"format": {"type": "text"}},
}
"""The fields that a response repeats, with their defaults."""


class ResponsesRequest(SingleTurnFields, kw_only=True):
    echoed: dict[str, Any] = {}
    truncation: str = "disabled"
    previous_response_id: str | None = None

    @property
    def has_instructions(self) -> bool:
        return bool(self.echoed["instructions"])

    def after(self, earlier: list[Message]) -> Self:
        """With these messages between its instructions and its input."""
        start = 1 if self.has_instructions else 0
        origins = [self.origins[f"messages[{index}]"] for index in range(len(self.messages))]
        origins[start:start] = ["previous_response_id"] * len(earlier)
        return replace(
            self,
            messages=[*self.messages[:start], *earlier, *self.messages[start:]],
            origins=self.origins | {f"messages[{index}]": origin for index, origin in enumerate(origins)},
            echoed=self.echoed | {"previous_response_id": self.previous_response_id},
        )

    def check(self) -> None:
        super().check()
        # Cutting a history would lose messages without a word, so even under `auto` a long prompt is an error.
        if self.truncation not in ("auto", "disabled"):
            raise bad_request("truncation", "expected auto or disabled")

    def reply(self, progress: Progress) -> ResponsesReply:
        view = View.of(self, prompt_ids=self.return_prompt_token_ids)
        return ResponsesReply(progress, view, self.toolset, self.echoed)


FIELDS_WITH_STATE = frozenset(["previous_response_id"])
FIELDS = frozenset([*ResponsesRequest.__struct_fields__, "input", "instructions", "text"]) - {"messages"}
FIELDS -= FIELDS_WITH_STATE


def parse_responses(body: Fields) -> ResponsesRequest:
    fields = without_nulls(body)
    fields["echoed"] = {name: fields.get(name, default) for name, default in _ECHOED.items()}
    if "personality" in fields:
        raise bad_request("personality", "this is not supported")
    toolset = Toolset()
    for tool, where in objects_in(fields, "tools"):
        toolset.add(tool, where)
    history = History(fields, toolset)
    origins = {"messages": "input", "reasoning_effort": "reasoning.effort", **history.origins, **toolset.origins}
    fields |= {"messages": history.messages, "tools": toolset.functions, "toolset": toolset, "origins": origins}
    if "request_id" in fields and "rid" not in fields:  # SGLang's name for it on this route
        fields["rid"], origins["rid"] = fields["request_id"], "request_id"
    if _LOGPROBS in list_in(fields, "include") or fields.get("top_logprobs"):
        fields["logprobs"] = True
    if response_format := _response_format(fields.get("text", {})):
        fields["response_format"], origins["response_format"] = response_format, "text.format"
    if "max_output_tokens" in fields:
        origins["max_tokens"] = "max_output_tokens"
    with own_names(origins):
        return parse(fields, ResponsesRequest)


def _response_format(text: Any) -> Fields | None:
    match text:
        case {"format": {"type": "json_schema", "schema": dict(schema)}}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
        case {"format": {"type": "text" | "json_object" as kind}}:
            return {"type": kind}
        case dict() if text.get("format") is None:
            return None
    raise bad_request("text.format", "expected type text, json_object, or json_schema with its schema")
