"""What a prompt and its grammar are made from, whichever dialect asked."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tokenkeep.events import Notice

from ..model.images import PlacedImage
from .messages import Message, Tool


class Past(NamedTuple):
    """The exact tokens through the assistant's message at index `turn`."""

    turn: int
    ids: Sequence[int]


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    """From `clean_messages`."""
    images: list[PlacedImage] = []
    """In the order of the messages."""
    tools: list[Tool] = []
    """From `clean_tools`."""
    variables: dict[str, Any] = {}
    """For the template."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prefix_ids: list[int] = []
    """The exact tokens through the assistant's last turn, if the client has them."""
    past: Past | None = None
    """From an episode. Unlike a client's tokens, these need no check."""
    prompt_ids: list[int] | None = None
    """The whole prompt, if it is rendered already. A client that gives it has no `messages`."""
    earlier_calls: int = 0
    """Some families number calls over the whole conversation."""
    warnings: list[Notice] = []
    """About what the client sent and the model is not shown."""


class ToolChoice(Struct, frozen=True, kw_only=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] = []
    """If there are any, only these tools may be called. The prompt has all of them still."""
    parallel: bool = True


class Grammar(Struct, frozen=True):
    kind: Literal["regex", "ebnf", "json_schema", "structural_tag"]
    source: str
