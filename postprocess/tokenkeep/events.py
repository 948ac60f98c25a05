"""What goes into a `Keeper`, and what comes out."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Alternatives = Sequence[tuple[float, int]]
"""The likeliest tokens at one position, as (logprob, ID)."""

TextKind = Literal["content", "reasoning"]
SpanKind = Literal["content", "reasoning", "tool_call", "markup", "stop"]
FinishReason = Literal["stop", "tool_calls", "length", "abort"]
WarningCode = Literal[
    "malformed_call",
    "invalid_arguments",
    "unknown_tool",
    "truncated_call",
    "call_inside_reasoning",
    "prefix_mismatch",
    "tool_not_offered",
    "thinking_over_budget",
    "experts_recomputed",
    "repaired_call",
    "unclosed_reasoning",
    "text_withheld",
    "penalties_forgotten",
    "unknown_format",
    "call_rewritten",
    "unknown_call_id",
    "call_not_allowed",
    "hint_not_followed",
    "image_not_shown",
]


class TokenError(Exception):
    """The engine's tokens cannot be kept whole."""


class Step(Struct, omit_defaults=True, gc=False):
    """New tokens from an engine. With `finish="stop"`, the last of them is the EOS or stop token."""

    ids: Sequence[int]
    logprobs: Sequence[float] = ()
    alternatives: Sequence[Alternatives] = ()
    finish: Literal["stop", "length", "abort"] | None = None
    weight_versions: Sequence[tuple[int, str]] = ()
    """Pairs of (first token's position, version). They replace what was known from their first position on."""
    meta: dict[str, Any] | None = None
    """Whatever else the engine reported. A `Keeper` does not read it."""
    columns: Mapping[str, Sequence[Any]] = {}
    """Any other data with one value per token, under names that the caller chooses."""


def updated_versions(known: Sequence[tuple[int, str]], new: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    return [*(each for each in known if not new or each[0] < new[0][0]), *new]


class Text(Struct, gc=False):
    kind: TextKind
    text: str
    start: int
    end: int
    """The offsets in the raw output that `text` was decoded from."""


class CallPart(Struct, gc=False):
    """More of a tool call. Only a call's first part has the name; it is empty if the call began in resumed tokens."""

    index: int
    name: str | None
    arguments: str


class Notice(Struct, frozen=True):
    code: WarningCode
    message: str


class Span(Struct, frozen=True, omit_defaults=True):
    kind: SpanKind
    tokens: tuple[int, int]
    bytes: tuple[int, int]
    index: int | None = None


class Stop(Struct, frozen=True):
    """Where the match that ended the output begins: in which kept token, and how many bytes into it."""

    kind: Literal["eos", "token", "string"]
    token: int
    byte: int
    discarded_tokens: int


class WeightVersion(Struct, frozen=True):
    version: str
    tokens: tuple[int, int]


class Finish(Struct, frozen=True, kw_only=True):
    reason: FinishReason
    matched: str | int | None
    """The stop string, or the ID of the EOS or stop token."""
    stop: Stop | None
    spans: list[Span] | None
    """None on the `sglang` path, whose detectors do not say which bytes they consumed."""
    weight_versions: list[WeightVersion]
    warnings: list[Notice]
    tokens: int
    reasoning_tokens: int
    resumed_tokens: int = 0
    """How many tokens were passed to `resume`. No delta holds them, but every position and count includes them."""


class Delta(Struct, gc=False):
    """What one step settled: text and calls in order, and the tokens whose last byte they cover."""

    events: list[Text | CallPart]
    ids: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives]
    finish: Finish | None = None
    columns: dict[str, list[Any]] = {}
