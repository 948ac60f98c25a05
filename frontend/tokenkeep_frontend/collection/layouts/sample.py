"""A row as a conversation, its tools and its own request fields."""

import re
from typing import Any, NamedTuple

from msgspec import Struct

from ...errors import bad_request
from .columns import ChatMessage, RowColumns, as_text
from .conversations import is_transcript
from .prompts import PROMPT_COLUMNS, PromptTemplate, find_conversation, read_prompt
from .request import batch_body, check_batch_route, choices_of, request_fields
from .tools import tools_in, tools_of, with_tags_read, without_listing

_IDS = ("sample_id", "id", "custom_id")
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_TOOLS = ("tools", "functions")
_MEDIA = ("image", "images", "audio", "video", "videos")


class Layout(Struct, frozen=True, kw_only=True):
    """How to read a dataset's rows."""

    field: str | None = None
    template: PromptTemplate | None = None

    def prompt_columns(self) -> set[str]:
        """The names of those that may hold a prompt, in lower case."""
        if self.template:
            paths = self.template.fields
        elif self.field:
            paths = [self.field]
        else:
            return {*PROMPT_COLUMNS, "body"}
        return {name.lower() for path in paths for name in (path, re.split(r"[.\[]", path)[0])}

    def own_id(self, row: dict[str, Any]) -> str | None:
        """Always a string, so that a column has one type."""
        row = {name.lower(): value for name, value in row.items()} | row
        return next((as_text(row[key]) for key in _IDS if row.get(key) not in (None, "")), None)

    def own_n(self, row: dict[str, Any]) -> int | None:
        is_in_prompt = "n" in (self.template.fields if self.template else [self.field])
        return None if is_in_prompt else choices_of(row)


class Example(NamedTuple):
    messages: list[ChatMessage]
    """All of them, the old answers too."""
    fields: dict[str, Any]
    """The rest of a chat request."""
    unused: list[str]
    """RowColumns that have a value, and had no effect."""
    notes: list[str]
    """What else the user should know of how it was read."""


def read_example(row: dict[str, Any], layout: Layout) -> Example:
    if layout.field or layout.template or not (body := batch_body(row)):
        return _read(RowColumns(row), layout, is_request=False)
    check_batch_route(row)
    return _read(RowColumns(body), layout, is_request=True)


def _read(columns: RowColumns, layout: Layout, *, is_request: bool) -> Example:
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
    if isinstance(system, str) and is_transcript(columns.get("chat")):  # Glaive's tools are in this text alone
        system = messages[0]["content"] = system.removeprefix("SYSTEM: ")
        tools = tools or tools_in(system)
    notes = []
    if tools and isinstance(tools, list):
        messages = with_tags_read(messages)
        if isinstance(system, str) and (shorter := without_listing(system, tools)) != system:
            messages[0]["content"] = shorter.strip()
            notes.append("the list of tools is taken out of the system prompt, since the chat template writes one")
    fields = request_fields(columns, is_request=is_request)
    own = [*fields, "n"] if layout.own_n(columns.row) else list(fields)
    notes += [f"a row's own {name} is used" for name in own]
    return Example(
        messages, fields | {"tools": tools}, [name for name in columns.unused() if name.lower() not in _IDS], notes
    )


def add_system(messages: list[ChatMessage], columns: RowColumns) -> None:
    if all(message["role"] in ("system", "developer", "assistant") for message in messages):
        raise bad_request(None, "there is nothing for the assistant to answer")
    for name in columns.among(*_SYSTEM):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": columns.get(name)})
        if messages[0]["content"] == columns.get(name):
            columns.take(name)
