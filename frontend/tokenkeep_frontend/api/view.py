"""What a reply is to show. That is each dialect's own affair, and no part of an `Ask`."""

from typing import Self

from msgspec import Struct

from .fields import GenerationFields, StreamOptions


class View(Struct, frozen=True, kw_only=True):
    token_ids: bool = False
    prompt_ids: bool = False
    prompt_logprobs: int | None = None
    """In vLLM's shape, with so many alternatives."""
    input_logprobs: bool = False
    """The same in SGLang's shape, if no other shows them."""
    names_by_id: bool = False
    usage_at_end: bool = False
    usage_throughout: bool = False
    nvext_fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, request: GenerationFields, *, prompt_ids: bool = False, echoes_scores: bool = False) -> Self:
        options = request.stream_options or StreamOptions()
        return cls(
            token_ids=request.return_token_ids,
            prompt_ids=prompt_ids or request.return_token_ids,
            prompt_logprobs=request.prompt_logprobs,
            input_logprobs=request.prompt_logprobs is None and not echoes_scores,
            names_by_id=request.return_tokens_as_token_ids,
            usage_at_end=bool(options.include_usage),
            usage_throughout=bool(options.continuous_usage_stats),
            nvext_fields=request.nvext_fields,
        )
