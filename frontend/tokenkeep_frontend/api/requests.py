"""The fields of each route's request, with the ranges that are safe to give an engine."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .. import limits

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=0, le=2**30)]
AlternativeCount = Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Nvext(Struct):
    extra_fields: list[Literal["completion_token_ids", "prompt_token_ids", "stop_reason"]] | None = None


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**30)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=2)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    ignore_eos: bool = False

    response_format: dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    json_schema: str | dict[str, Any] | None = None
    structural_tag: str | dict[str, Any] | None = None

    stop: str | Annotated[list[str], Meta(max_length=limits.STOPS)] = []
    stop_scope: Literal["content", "all"] = "content"
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allow_partial: bool = False

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    nvext: Nvext | None = None

    @property
    def alternatives(self) -> int | None:
        """How many alternatives each token is to have; None if no logprobs are asked for."""
        return None


class Conversation(GenerationRequest, kw_only=True):
    """What a prompt is built from."""

    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    required_prefix_token_ids: list[int] = []


class ChatRequest(Conversation, kw_only=True):
    input_ids: list[int] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Count | None = 16
    logprobs: AlternativeCount | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[Any]]:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt)
        return list(prompt) if is_batch else [prompt]


class TokenizeRequest(Conversation, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Struct):
    tokens: list[int]
    skip_special_tokens: bool = False
