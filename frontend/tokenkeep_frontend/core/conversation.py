"""What a prompt and its grammar are made from, whichever dialect asked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from tokenkeep.events import Notice, WarningCode

from .messages import Image, Message

Tool = dict[str, Any]
"""A tool's definition in the shape of OpenAI's chat API, which templates and parsers read."""

_NOT_SHOWN: WarningCode = "image_not_shown"


@dataclass(frozen=True)
class Tools:
    definitions: list[Tool] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """Where each definition is in the client's body, for error messages."""

    @cached_property
    def json(self) -> bytes:
        """The definitions as JSON, which is their key in caches."""
        return encode(self.definitions)

    def __bool__(self) -> bool:
        return bool(self.definitions)


NO_TOOLS = Tools()


class Prefix(Struct, frozen=True):
    """Exact tokens with which a prompt is to begin."""

    ids: Sequence[int]
    message: int | None
    """The index of the assistant's message that the tokens end with. None if they are the whole prompt."""
    where: str = ""
    """The request field that holds the tokens. It is empty if they come from an episode or an earlier turn."""

    @property
    def from_client(self) -> bool:
        return bool(self.where)


class Conversation(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    tools: Tools = NO_TOOLS
    deferred_tools: Tools = NO_TOOLS
    """More tools that the model may call. Only tool results show them, so they are not in the prompt's beginning."""
    variables: dict[str, Any] = {}
    """The variables for the chat template."""
    hints: dict[str, str] = {}
    """The request fields that the prompt need not follow, each with the template variable that it concerns."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prefix: Prefix | None = None
    previous_turn: str | None = None
    """The ID of an earlier request, whose messages and reply an episode is to put after the instructions."""
    has_references: bool = False
    """Whether any of the messages is a `Reference`."""
    has_instructions: bool = False
    """Whether the first message holds instructions for this request alone, which a later turn does not inherit."""
    image_tokens: Mapping[str, int] = {}
    """How many tokens the engine makes of each image, by `Image.identity`. This is empty until the engine is asked."""
    warnings: list[Notice] = []
    """Warnings about what the client sent but the model is not shown."""

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages if message.images for image in message.images]

    @property
    def callable_tools(self) -> list[Tool]:
        return self.tools.definitions + self.deferred_tools.definitions

    @property
    def is_given_whole(self) -> bool:
        """Whether the client sent the prompt's IDs. Its messages then only bring their images."""
        return self.prefix is not None and self.prefix.from_client and self.prefix.message is None

    def with_images_as_text(self, text_for: Callable[[Image], str]) -> tuple[Message, ...]:
        def as_text(message: Message) -> Message:
            return message.with_parts(text_for(part) if isinstance(part, Image) else part for part in message.parts())

        return tuple([as_text(message) if message.images else message for message in self.messages])

    def with_notes_for(self, unshown: list[Image]) -> Self:
        """A copy with a short note in place of each unshown image, and one warning that covers them all."""
        notes = {image: f"\n[The {image.kind} here cannot be shown to you.]\n" for image in unshown}

        def noted(message: Message) -> Message:
            return message.with_parts(
                notes.get(part, part) if isinstance(part, Image) else part for part in message.parts()
            )

        problem = f"the model has a note in place of the {unshown[-1].kind} at {unshown[-1].where}"
        if len(unshown) > 1:
            problem += f", and of {len(unshown) - 1} before it"
        earlier = [each.message for each in self.warnings if each.code == _NOT_SHOWN]
        others = [each for each in self.warnings if each.code != _NOT_SHOWN]
        return replace(
            self,
            messages=tuple([noted(message) if message.images else message for message in self.messages]),
            warnings=[*others, Notice(_NOT_SHOWN, "; ".join([*earlier, problem]))],
        )


class ToolChoice(Struct, frozen=True, kw_only=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    """If any names are given, only those tools may be called. The prompt still lists every tool."""
    parallel: bool = True


class Grammar(Struct, frozen=True):
    kind: Literal["regex", "ebnf", "json_schema", "structural_tag"]
    source: str
    where: str = ""
    """The client's field that asked for it."""
