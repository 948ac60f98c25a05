"""The request fields that every dialect has, with the ranges that are safe to give an engine."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenkeep import Options

from ..core import limits
from ..core.conversation import Conversation, Grammar, Prefix, ToolChoice
from ..engines.base import DISTRIBUTION, Column, Fetch, Routing, Sampling
from ..engines.columns.sampling_mask import SamplingMask
from ..engines.columns.token_scores import TokenScores
from ..errors import bad_request
from ..generation.ask import Ask, RawPrompts
from .body import check_depth_of_text, convert
from .hints import hints_in
from .history import Body, History
from .spellings import respell, spelled_as, with_thinking
from .toolset import Toolset

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=0, le=2**30)]
AlternativeCount = Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)]
Effort = str | Annotated[float, Meta(ge=0, le=1)]
Stops = Annotated[list[str], Meta(max_length=limits.STOPS)]
Name = Annotated[str, Meta(max_length=1024)]
Rank = Annotated[int, Meta(ge=0, lt=2**31)]
Port = Annotated[int, Meta(ge=0, lt=2**16)]
Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class RoutingFields(Struct, kw_only=True):
    """The fields that fill a `Routing`. A field that is given as a list has one value for each prompt."""

    rid: Name | list[Name] | None = None
    cache_salt: Name | list[Name] | None = None
    extra_key: Name | list[Name] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] | None = None
    session_id: Name | None = None
    routing_key: Name | None = None
    routed_dp_rank: Rank | None = None
    disagg_prefill_dp_rank: Rank | None = None
    bootstrap_host: Name | list[Name] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: Room | list[Room] | None = None

    def routing(self, prompts: int, n: int, headers: Mapping[bytes, bytes]) -> list[Routing]:
        """A `Routing` for each prompt. A header wins over the field that says the same."""
        fields = {name: getattr(self, name) for name in RoutingFields.__struct_fields__}
        fields["routing_key"] = headers.get(b"x-smg-routing-key", b"").decode("latin-1") or self.routing_key
        if fields["routing_key"] and not (fields["routing_key"].isascii() and fields["routing_key"].isprintable()):
            raise bad_request("routing_key", "this goes into a header, so it must be printable ASCII")
        if rank := headers.get(b"x-data-parallel-rank"):
            if not rank.isdigit() or len(rank) > 9:
                raise bad_request("x-data-parallel-rank", "this header must be a number")
            fields["routed_dp_rank"] = int(rank)
        rooms = len(self.bootstrap_room) if isinstance(self.bootstrap_room, list) else 1
        if self.bootstrap_room is not None and rooms != prompts * n:
            raise bad_request("bootstrap_room", "each choice needs a room of its own")
        for name, value in fields.items():
            if isinstance(value, list) and len(value) != prompts:
                raise bad_request(name, f"this list has {len(value)} values for {prompts} prompts")
        return [Routing(**_for_prompt(fields, index), headers=dict(headers)) for index in range(prompts)]


class ExtraFields(RoutingFields, kw_only=True):
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=0)] = 0
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    prompt_logprobs: AlternativeCount | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    token_ids_logprob: Annotated[list[int], Meta(max_length=limits.SCORED_TOKENS)] = []

    def with_extras(self, fetch: Fetch) -> Fetch:
        if self.sampling_logprobs_mode and not self.return_sampling_mask:
            raise bad_request("sampling_logprobs_mode", "return_sampling_mask must be true as well")
        if self.prompt_logprobs is not None:
            width = max(fetch.prompt_alternatives, self.prompt_logprobs)
            fetch = replace(fetch, prompt_scores=True, prompt_alternatives=width)
        elif self.logprob_start_len >= 0:
            fetch = replace(fetch, prompt_scores=True, prompt_alternatives=fetch.alternatives)
        columns: list[Column] = []
        if self.return_sampling_mask:
            columns.append(SamplingMask(self.sampling_logprobs_mode or "selected"))
        if self.token_ids_logprob:
            columns.append(TokenScores(tuple(self.token_ids_logprob)))
        return replace(
            fetch,
            columns=tuple(columns),
            scores_start=max(0, self.logprob_start_len),
            experts_start=self.routed_experts_start_len if self.return_routed_experts else None,
        )


EXTRA_FIELDS = frozenset(ExtraFields.__struct_fields__) - set(RoutingFields.__struct_fields__)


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

    stop: str | Stops = []
    stop_scope: Literal["content", "all"] = "content"
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allow_partial: bool = False
    resume_token_ids: list[int] = []

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    nvext: Nvext | None = None

    @classmethod
    def of(cls, body: Body) -> Self:
        return convert(respell(dict(body.fields)), cls, lambda field: spelled_as(field, body.fields))

    @property
    def nvext_fields(self) -> tuple[str, ...]:
        return tuple(self.nvext.extra_fields or ()) if self.nvext else ()

    def check(self) -> None:
        if self.nvext_fields and self.n != 1:
            raise bad_request("nvext.extra_fields", "n must be 1")
        for name in "json_schema", "structural_tag":
            if isinstance(text := getattr(self, name), str):
                check_depth_of_text(name, text)

    def ask_for(self, source: Conversation | RawPrompts, fetch: Fetch, headers: Mapping[bytes, bytes]) -> Ask:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        reading = Options(
            stop=[stop for stop in stops if stop],
            stop_scope=self.stop_scope,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )
        fetch = self.with_extras(fetch)
        if self.resume_token_ids:  # The client got the prompt's scores with the reply that it is resuming.
            fetch = replace(fetch, prompt_scores=False)
        return Ask(
            source=source,
            n=self.n,
            model=self.model,
            lora_path=self.lora_path,
            sampling=self._sampling(),
            reading=reading,
            fetch=fetch,
            routing=self.routing(len(source.prompts) if isinstance(source, RawPrompts) else 1, self.n, headers),
            stream=self.stream,
            allow_partial=self.allow_partial,
            resume_ids=self.resume_token_ids,
        )

    def _sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            **{name: getattr(self, name) for name in DISTRIBUTION},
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
                given[kind] = Grammar(kind, value if isinstance(value, str) else json.dumps(value), kind)
        where = "response_format"
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                given[where] = Grammar("json_schema", '{"type": "object"}', where)
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
                "type": "json_schema",
                "schema": dict(schema),
            }:
                given[where] = Grammar("json_schema", json.dumps(schema), where)
            case {"type": "structural_tag"}:
                given[where] = Grammar("structural_tag", json.dumps(self.response_format), where)
            case _:
                raise bad_request(where, "expected type text, json_object, or json_schema with its schema")
        if len(given) > 1:
            raise bad_request(min(given), f"only one of {' and '.join(given)} can be enforced")
        return next(iter(given.values()), None)


class TurnFields(GenerationFields, kw_only=True):
    """The fields of a request for the assistant's next turn. Each dialect reads the history and tools itself."""

    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    verbosity: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    required_prefix_token_ids: list[int] = []
    input_ids: list[int] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False

    def ask(self, conversation: Conversation, body: Body, tool_choice: ToolChoice) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise bad_request("top_logprobs", "logprobs must be true as well")
        fetch = Fetch(logprobs=self.logprobs, alternatives=self.top_logprobs, meta_info=self.return_meta_info)
        ask = self.ask_for(conversation, fetch, body.headers)
        reading = replace(ask.reading, separate_reasoning=self.separate_reasoning)
        return replace(ask, tool_choice=tool_choice, reading=reading)

    def conversation(self, body: Body, history: History, toolset: Toolset) -> Conversation:
        continued = bool(self.continue_final_message)
        if self.input_ids is not None and self.required_prefix_token_ids:
            raise bad_request("required_prefix_token_ids", "this cannot be combined with input_ids")
        if self.input_ids is None and not history.messages:
            raise bad_request("messages", "at least one message is needed")
        if self.input_ids is None:
            prefix = history.prefix(self.required_prefix_token_ids, continued=continued)
        else:
            prefix = Prefix(self.input_ids, None, "input_ids")
        hints = list(hints_in(body.fields))
        if history.effort:
            self.reasoning_effort = history.effort.value
            hints.append(history.effort)
        conversation = Conversation(
            messages=toolset.with_definitions(history.messages, history.tool_references),
            tools=toolset.tools,
            deferred_tools=toolset.deferred,
            variables={hint.variable: hint.value for hint in hints if hint.value is not None} | self.variables(),
            hints={hint.where: hint.variable for hint in hints},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=continued,
            prefix=prefix,
            warnings=toolset.warnings,
        )
        other_media = [each for each in conversation.images if each.kind != "image"]
        return conversation.with_notes_for(other_media) if other_media else conversation

    def variables(self) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        variables = {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        return with_thinking(variables, variables["reasoning_effort"] != "none")

    def check_single_choice(self) -> None:
        """Refuse the fields that need a list of `choices`, for a dialect whose reply has none."""
        for name, only in ("n", 1), ("nvext", None), ("return_meta_info", False):
            if getattr(self, name) != only:
                raise bad_request(name, "this is not supported on this route")


class View(Struct, frozen=True, kw_only=True):
    """What a reply is to show. This does not affect generation, so it is no part of an `Ask`."""

    token_ids: bool = False
    prompt_ids: bool = False
    prompt_logprobs: int | None = None
    """Show the prompt's logprobs in vLLM's format, with this many alternatives."""
    input_logprobs: bool = False
    """Show the prompt's logprobs in SGLang's format. This is off if `prompt_logprobs` or `echo` shows them."""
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


def _for_prompt(fields: dict[str, Any], index: int) -> dict[str, Any]:
    return {name: value[index] if isinstance(value, list) else value for name, value in fields.items()}


def _token_id(key: str) -> int:
    if not key.isdecimal() or len(key) > 11:
        raise bad_request("logit_bias", f"{key!r:.40} is not a token ID")
    return int(key)
