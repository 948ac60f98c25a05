"""The fields of a chat reply or chunk that inspection reads, in any server's spelling. Other APIs are converted."""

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


class ChunkMessage(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None


class TokenkeepObject(Struct):
    spans: list[Span] | None = None
    stop: Stop | None = None
    warnings: list[dict[str, str]] = []
    resumed_tokens: int = 0


class ChunkChoice(Struct):
    index: int = 0
    delta: ChunkMessage | None = None
    message: ChunkMessage | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None
    matched_stop: str | int | None = None
    stop_reason: str | int | None = None
    tokenkeep: TokenkeepObject | None = None


class ChunkUsage(Struct):
    completion_tokens: int | None = None
    output_tokens: int | None = None
    """The same, on Messages and Responses."""


class ChunkNvext(Struct):
    completion_token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Chunk(Struct):
    choices: list[ChunkChoice] | None = None
    usage: ChunkUsage | None = None
    prompt_token_ids: list[int] | None = None
    nvext: ChunkNvext | None = None
    error: Any = None


class TopLevel(Struct):
    """What a reply of Messages or Responses has at its top, for lack of choices."""

    usage: ChunkUsage | None = None
    error: Any = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[Entry | None] | None = None
    tokenkeep: TokenkeepObject | None = None

    def chunk(self, *choices: ChunkChoice) -> Chunk:
        """The last choice gets the tokens."""
        last = choices[-1]
        last.logprobs, last.token_ids, last.tokenkeep = Logprobs(self.logprobs), self.token_ids, self.tokenkeep
        usage = self.usage and ChunkUsage(self.usage.output_tokens)
        return Chunk(list(choices), usage, self.prompt_token_ids, error=self.error)
