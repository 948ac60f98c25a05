"""The parts of an event of `/generate` that we read."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from .scores import Scored, TokenId

NULL = Raw(b"null")


class FinishReason(Struct):
    type: str
    matched: Any = None
    status_code: int | None = None
    message: str | None = None


class _WeightSpan(Struct):
    version: str
    start: int


class MetaInfo(Struct, gc=False):
    completion_tokens: int
    id: Any = None
    prompt_tokens: int | None = None
    finish_reason: FinishReason | None = None
    output_token_logprobs: list[Scored] | None = None
    output_top_logprobs: list[list[Scored]] | None = None
    weight_version: str | None = None
    weight_versions: list[_WeightSpan] | None = None
    cached_tokens: int | None = None
    # Every event repeats these, and only the first needs reading.
    input_token_logprobs: Raw = NULL
    input_top_logprobs: Raw = NULL
    input_token_ids_logprobs: Raw = NULL
    # Few requests ask for these.
    output_token_ids_logprobs: Raw = NULL
    output_token_sampling_mask: Raw = NULL
    output_token_sampling_logprobs: Raw = NULL
    routed_experts: str | None = None


class _Event(Struct, gc=False):
    output_ids: list[TokenId] = []
    meta_info: MetaInfo | None = None
    error: Any = None


class _TokenInfo(Struct, gc=False):
    completion_tokens: int
    id: Any = None
    weight_version: str | None = None
    output_token_logprobs: tuple[tuple[float, TokenId, None]] = ((0.0, -1, None),)  # the default is of no token
    finish_reason: None = None
    weight_versions: None = None


class _TokenEvent(Struct, gc=False):
    """The usual event: one token, and no end. The types refuse any other."""

    output_ids: tuple[TokenId]
    meta_info: _TokenInfo


decode_event = msgspec.json.Decoder(_Event).decode
decode_token = msgspec.json.Decoder(_TokenEvent).decode
