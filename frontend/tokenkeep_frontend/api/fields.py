"""The request fields that the dialects share, with the ranges that are safe to give an engine."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenkeep import Options

from ..core import limits
from ..core.conversation import Conversation, Grammar, ToolChoice
from ..core.messages import clean_messages, clean_tools
from ..engines.base import Fetch, Sampling
from ..errors import bad_request
from ..model.images import without_images
from ..turns.ask import Ask, RawPrompts
from .decoding import check_depth
from .extra_fields import AlternativeCount, ExtraFields
from .image_parts import images_of
from .routing import Name
from .spellings import with_thinking
from .toolset import Toolset

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=0, le=2**30)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Nvext(Struct):
    extra_fields: list[Literal["completion_token_ids", "prompt_token_ids", "stop_reason"]] | None = None


class GenerationFields(ExtraFields, kw_only=True):
    model: str | None = None
    lora_path: Name | list[Name | None] | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None

    max_tokens: Count | None = None
    min_tokens: Count = 0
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
    resume_token_ids: list[int] = []

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    nvext: Nvext | None = None

    origins: dict[str, str] = {}
    """Set by the dialect's reader, as is `toolset`."""

    @property
    def nvext_fields(self) -> tuple[str, ...]:
        return tuple(self.nvext.extra_fields or ()) if self.nvext else ()

    def check(self) -> None:
        if self.nvext_fields and self.n != 1:
            raise bad_request("nvext.extra_fields", "n must be 1")
        for name in "json_schema", "structural_tag":
            if isinstance(text := getattr(self, name), str):
                check_depth(name, text)

    def ask_for(
        self,
        source: Conversation | RawPrompts,
        fetch: Fetch,
        headers: Mapping[bytes, bytes] | None,
        tool_choice: ToolChoice | None = None,
        *,
        separate_reasoning: bool = True,
    ) -> Ask:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        reading = Options(
            stop=[stop for stop in stops if stop],
            stop_scope=self.stop_scope,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            separate_reasoning=separate_reasoning,
        )
        fetch = self.with_extras(fetch)
        if self.resume_token_ids:  # the client has what there is to say of the prompt
            fetch = replace(fetch, prompt_scores=False)
        return Ask(
            source=source,
            n=self.n,
            model=self.model,
            lora_path=self.lora_path,
            sampling=self._sampling(),
            tool_choice=tool_choice or ToolChoice(),
            reading=reading,
            fetch=fetch,
            routing=self.routing(len(source.prompts) if isinstance(source, RawPrompts) else 1, self.n, headers or {}),
            stream=self.stream,
            allow_partial=self.allow_partial,
            resume_ids=self.resume_token_ids,
        )

    def _sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            seed=self.seed,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            grammar=self._grammar(),
        )

    def _grammar(self) -> Grammar | None:
        given: dict[str, Grammar] = {}
        for kind in ("regex", "ebnf", "json_schema", "structural_tag"):
            if value := getattr(self, kind):
                given[kind] = Grammar(kind, value if isinstance(value, str) else json.dumps(value))
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                given["response_format"] = Grammar("json_schema", '{"type": "object"}')
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
                "type": "json_schema",
                "schema": dict(schema),
            }:
                given["response_format"] = Grammar("json_schema", json.dumps(schema))
            case {"type": "structural_tag"}:
                given["response_format"] = Grammar("structural_tag", json.dumps(self.response_format))
            case _:
                raise bad_request("response_format", "expected type text, json_object, or json_schema with its schema")
        if len(given) > 1:
            raise bad_request(min(given), f"only one of {' and '.join(given)} can be enforced")
        return next(iter(given.values()), None)


class ConversationFields(GenerationFields, kw_only=True):
    """What a prompt is built from, whether in `messages` or in a dialect's own items."""

    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    toolset: Toolset = field(default_factory=Toolset)
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | Annotated[float, Meta(ge=0, le=1)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    required_prefix_token_ids: list[int] = []

    def conversation(self, prompt_ids: list[int] | None = None) -> Conversation:
        if prompt_ids is not None and self.required_prefix_token_ids:
            raise bad_request("required_prefix_token_ids", "this cannot be combined with input_ids")
        calls = (message.get("tool_calls") for message in self.messages)
        images = images_of(self.messages)
        return Conversation(
            tools=clean_tools(self.tools),
            messages=clean_messages(without_images(self.messages, images)) if prompt_ids is None else [],
            images=images,
            variables=self._variables(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            prefix_ids=self.required_prefix_token_ids,
            prompt_ids=prompt_ids,
            warnings=self.toolset.warnings,
            earlier_calls=sum(len(made) for made in calls if isinstance(made, list)),
        )

    def _variables(self) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        variables = {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        return with_thinking(variables, variables["reasoning_effort"] != "none")


class TurnFields(ConversationFields, kw_only=True):
    """A request for the assistant's next turn."""

    input_ids: list[int] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False

    def ask(self, headers: Mapping[bytes, bytes] | None = None) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise bad_request("top_logprobs", "logprobs must be true as well")
        fetch = Fetch(logprobs=self.logprobs, alternatives=self.top_logprobs, meta_info=self.return_meta_info)
        conversation = self.conversation(self.input_ids)
        choice = self.toolset.choice(self.tool_choice, parallel=self.parallel_tool_calls)
        return self.ask_for(conversation, fetch, headers, choice, separate_reasoning=self.separate_reasoning)


class SingleTurnFields(TurnFields, kw_only=True):
    """For a reply that has no `choices`."""

    def check(self) -> None:
        super().check()
        for name, only in ("n", 1), ("nvext", None), ("return_meta_info", False):
            if getattr(self, name) != only:
                raise bad_request(name, "this is not supported on this route")


def _token_id(key: str) -> int:
    if not key.isdecimal() or len(key) > 11:
        raise bad_request("logit_bias", f"{key!r:.40} is not a token ID")
    return int(key)
