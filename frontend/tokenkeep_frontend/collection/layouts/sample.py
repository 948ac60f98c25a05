"""A row as a conversation, its tools and its own request fields."""

import re
from typing import Any, NamedTuple

from msgspec import Struct

from ...api.chat import CHAT
from ...core import limits
from ...errors import bad_request
from .columns import ChatMessage, RowColumns, as_text, maybe_json
from .conversations import is_transcript
from .prompts import PROMPT_COLUMNS, PromptTemplate, find_conversation, read_prompt
from .tools import tools_in, tools_of, with_tags_read, without_listing

_IDS = ("sample_id", "id", "custom_id")
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_TOOLS = ("tools", "functions")
_MEDIA = ("image", "images", "audio", "video", "videos")
_FIELDS = (
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "ignore_eos", "stop"),
    *("stop_token_ids", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs"),
    *("reasoning_effort", "enable_thinking"),
)
"""The columns that are read as request fields. Others, such as `regex` or `reasoning`, more likely hold the answer."""

_FIELDS_OF_THE_RUN = {"model", "lora_path", "stream", "stream_options", "logprobs", "top_logprobs", "n", "seed"}
"""The fields that are not copied from a batch request, because all rows must have one model and the same columns."""

_NOT_A_NEW_TURN = ("continue_final_message", "resume_token_ids", "required_prefix_token_ids", "allow_partial")


class Layout(Struct, frozen=True, kw_only=True):
    """How to read a dataset's rows."""

    field: str | None = None
    template: PromptTemplate | None = None

    def prompt_columns(self) -> set[str]:
        """The names of the columns that may hold a prompt, in lower case."""
        if self.template:
            paths = self.template.fields
        elif self.field:
            paths = [self.field]
        else:
            return {*PROMPT_COLUMNS, "body"}
        return {name.lower() for path in paths for name in (path, re.split(r"[.\[]", path)[0])}

    def own_id(self, row: dict[str, Any]) -> str | None:
        """The row's own ID, if it has one. It is always a string, so that the ID column has one type."""
        row = {name.lower(): value for name, value in row.items()} | row
        return next((as_text(row[key]) for key in _IDS if row.get(key) not in (None, "")), None)

    def own_n(self, row: dict[str, Any]) -> int | None:
        """The row's own `n`, if it is a count of choices."""
        if "n" in (self.template.fields if self.template else [self.field]):
            return None
        n = _whole_number((_batch_body(row) or row).get("n"))
        return n if n and 1 <= n <= limits.CHOICES else None


class Example(NamedTuple):
    messages: list[ChatMessage]
    """The whole conversation, including the dataset's old answers."""
    fields: dict[str, Any]
    """The rest of a chat request."""
    unused: list[str]
    """Columns that have a value, and had no effect."""
    notes: list[str]
    """Notes for the user on how the row was read."""


def read_example(row: dict[str, Any], layout: Layout) -> Example:
    body = None if layout.field or layout.template else _batch_body(row)
    if body and not str(row.get("url") or CHAT.route).endswith("/chat/completions"):
        raise bad_request("url", f"only requests to {CHAT.route} are collected, not to {row['url']}")
    columns = RowColumns(body or row)
    if layout.template:
        messages = layout.template.fill(columns)
    elif layout.field:
        messages = read_prompt(columns.take_path(layout.field), layout.field)
    else:
        messages = find_conversation(columns)
        for name in columns.among(*_MEDIA):
            raise bad_request(name, "collect takes text alone. To ask without this, name the text with --prompt-field")
    add_system(messages, columns)
    tools: Any = next((tools_of(columns.take(name)) for name in columns.among(*_TOOLS)), [])
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    if isinstance(system, str) and is_transcript(columns.get("chat")):  # Glaive lists its tools only in the system text
        system = messages[0]["content"] = system.removeprefix("SYSTEM: ")
        tools = tools or tools_in(system)
    notes = []
    if tools and isinstance(tools, list):
        messages = with_tags_read(messages)
        if isinstance(system, str) and (shorter := without_listing(system, tools)) != system:
            messages[0]["content"] = shorter.strip()
            notes.append("the list of tools is taken out of the system prompt, since the chat template writes one")
    fields = _request_fields(columns, is_request=bool(body))
    notes += [f"a row's own {name} is used" for name in fields]
    if layout.own_n(columns.row):
        columns.take("n")
        notes.append("a row's own n is used")
    unused = [name for name in columns.unused() if name.lower() not in _IDS]
    return Example(messages, fields | {"tools": tools}, unused, notes)


def _batch_body(row: dict[str, Any]) -> dict[str, Any] | None:
    """The request in a line of OpenAI's batch format."""
    body = maybe_json(row.get("body"))
    return body if isinstance(body, dict) and ("url" in row or "custom_id" in row or "messages" in body) else None


def _request_fields(columns: RowColumns, *, is_request: bool) -> dict[str, Any]:
    """The row's own request fields. Call this last, because every unused key of a batch request counts as a field."""
    for name in columns.among(*_NOT_A_NEW_TURN):
        if columns.take(name):
            raise bad_request(name, "this is not supported by collect")
    left = {name.lower() for name in columns.unused()}  # a prompt template may have used a `temperature` column as text
    fields = {name: maybe_json(columns.take(name)) for name in _FIELDS if name in left}
    for name, value in fields.items():
        if name.endswith("_tokens") and isinstance(value, str) and re.fullmatch(r"\d+\.000", value.strip()):
            raise bad_request(name, f"the point in {value} may mark thousands: write the number without it")
    seed = _whole_number(columns.get("seed"))  # some datasets' `seed` is a text
    if "seed" in left and seed is not None:
        fields["seed"] = seed
        columns.take("seed")
    if is_request:
        rest = [name for name in columns.unused() if name not in _FIELDS_OF_THE_RUN and not name.startswith("return_")]
        fields |= {name: columns.take(name.lower()) for name in rest}
    return fields


def _whole_number(value: Any) -> int | None:
    """CSV has every number as text, and pandas writes 3.0 in a column that has gaps."""
    text = str(value).removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() and len(text) <= 20 else None


def add_system(messages: list[ChatMessage], columns: RowColumns) -> None:
    if all(message["role"] in ("system", "developer", "assistant") for message in messages):
        raise bad_request(None, "there is nothing for the assistant to answer")
    for name in columns.among(*_SYSTEM):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": columns.get(name)})
        if messages[0]["content"] == columns.get(name):
            columns.take(name)
