"""The parts of a chat reply or chunk that inspection reads, in every server's spelling. All else is read as this."""

from typing import Any

from msgspec import Struct, field

from tokenkeep.events import Span, Stop


class Entry(Struct):
    token: str | None = None
    token_id: int | None = None
    logprob: float | None = None
    raw: list[int] | None = field(default=None, name="bytes")
    top_logprobs: "list[Entry] | None" = None


class Logprobs(Struct):
    content: list[Entry | None] | None = None


class Function(Struct):
    name: str | None = None
    arguments: Any = None


class Custom(Struct):
    name: str | None = None
    input: str | None = None


class ToolCall(Struct):
    index: int | None = None
    function: Function | None = None
    custom: Custom | None = None


class Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None


class Ours(Struct):
    spans: list[Span] | None = None
    stop: Stop | None = None
    warnings: list[dict[str, str]] = []
    resumed_tokens: int = 0


class Choice(Struct):
    index: int = 0
    delta: Message | None = None
    message: Message | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None
    matched_stop: str | int | None = None
    stop_reason: str | int | None = None
    tokenkeep: Ours | None = None


class Usage(Struct):
    completion_tokens: int | None = None


class Nvext(Struct):
    completion_token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    nvext: Nvext | None = None
    error: Any = None
