"""What a prompt and its grammar are made from, whichever dialect asked."""

from typing import Any, Literal

from msgspec import Struct

from .messages import Message, Tool


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    """From `clean_messages`."""
    tools: list[Tool] = []
    """From `clean_tools`."""
    variables: dict[str, Any] = {}
    """For the template."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prefix_ids: list[int] = []
    """The exact tokens through the assistant's last turn, if the client has them."""
    prompt_ids: list[int] | None = None
    """The whole prompt, if the client has rendered it. There are no `messages` then."""
    earlier_calls: int = 0
    """Some families number calls over the whole conversation."""


class ToolChoice(Struct, frozen=True, kw_only=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    """The one tool that is required."""
    parallel: bool = True


class Grammar(Struct, frozen=True):
    kind: Literal["regex", "ebnf", "json_schema", "structural_tag"]
    source: str
