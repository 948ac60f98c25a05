"""Checks an `Ask` against the model, and plans it. No value that would hurt an engine gets past here."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from tokenkeep import Options
from tokenkeep.events import Notice
from tokenkeep.parsing import ends_in_call

from ..core import limits
from ..core.conversation import Conversation, Grammar, ToolChoice
from ..core.messages import ImageSpan
from ..engines.base import GRAMMAR_FIELDS, Fetch, Prompt, Sampling, new_id
from ..engines.columns.token_scores import scored_ids
from ..errors import ApiError, TooLong, bad_request
from ..model.grammars.constraints import chat_grammar
from ..model.model import Model
from .adapters import adapters_of, name_in_reply
from .ask import Ask, RawPrompts
from .plan import Plan, forgotten, penalties_in


def make_plan(model: Model, ask: Ask, plan_id: str | None = None, created: int | None = None) -> Plan:
    _check(model, ask)
    adapters = adapters_of(model, ask)
    sampling = _with_defaults(model, ask.sampling)
    warnings: list[Notice] = []
    images: tuple[ImageSpan, ...] = ()
    is_cut_to_context = False
    if isinstance(ask.source, RawPrompts):
        prompts, options = _encode(model, ask, ask.source), ask.reading
    else:
        options = _chat_options(model, ask, ask.source)
        prompt, warnings, images = model.prompts.build(ask.source, model.capacity)
        warnings = [*warnings, *ask.source.warnings, *_unknown_formats(model, ask.source)]
        if ask.context_limit and len(prompt) >= ask.context_limit:
            raise TooLong(len(prompt), ask.context_limit, 1)
        if ask.context_limit:
            sampling = sampling.at_most(ask.context_limit - len(prompt))
        if ask.lowers_max_tokens and sampling.max_tokens and model.capacity:
            is_cut_to_context = len(prompt) + sampling.max_tokens > model.capacity
            sampling = replace(sampling, max_tokens=max(1, min(sampling.max_tokens, model.capacity - len(prompt))))
        _check_prompt(model, sampling, prompt, "input_ids" if ask.source.is_given_whole else "messages")
        if ask.source.is_given_whole and ends_in_call(model.vocabulary, options, prompt):
            problem = "these end inside a tool call: send the prompt alone, and the output so far as resume_token_ids"
            raise bad_request("input_ids", problem)
        try:
            grammar = _grammar(model, ask, options, prompt)
        except ValueError as error:
            raise _unreadable(options, error) from None
        prompts, sampling = [prompt], replace(sampling, grammar=grammar)
        if sampling.max_tokens is None and model.settings.max_model_len and model.capacity:
            # The engine's own context may be longer.
            sampling = replace(sampling, max_tokens=model.capacity - len(prompt))
    _check_starts(ask.fetch, min(map(len, prompts)))
    if ask.resume_ids and (penalties := penalties_in(sampling)):
        warnings.append(forgotten(penalties))
    plan = Plan(
        ask=ask,
        prompts=[Prompt(ids, images) for ids in prompts],
        options=options,
        vocabulary=model.vocabulary,
        model=name_in_reply(model, adapters),
        adapters=adapters,
        sampling=sampling,
        capacity=model.capacity,
        longest_prompt=model.longest_prompt,
        is_cut_to_context=is_cut_to_context,
        experts_shape=model.experts_shape,
        warnings=tuple(warnings),
        id=plan_id or new_id(),
        created=created or int(time.time()),
    )
    try:
        if ask.resume_ids:
            _check_resumed(model, plan)
        else:
            plan.keeper(0)  # reads the prompts now, off the event loop
    except ValueError as error:
        raise _unreadable(options, error) from None
    return plan


def check_fetch(model: Model, fetch: Fetch) -> None:
    for name, count in ("top_logprobs", fetch.alternatives), ("prompt_logprobs", fetch.prompt_alternatives):
        if count > model.vocab_size:
            raise bad_request(name, f"the model has only {model.vocab_size} tokens")
    if fetch.experts_start is not None and not model.experts_shape:
        raise bad_request("return_routed_experts", "this model has no experts, according to its config.json")
    model.prompts.check_ids("token_ids_logprob", scored_ids(fetch))


def _check(model: Model, ask: Ask) -> None:
    sampling = ask.sampling
    check_fetch(model, ask.fetch)
    if any(len(stop.encode()) > limits.STOP_BYTES for stop in ask.reading.stop):
        raise bad_request("stop", f"a stop string has at most {limits.STOP_BYTES} bytes")
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise bad_request("min_tokens", "this is more than max_tokens")
    if scored_ids(ask.fetch) and sampling.max_tokens == 0 and not ask.fetch.prompt_scores:
        raise bad_request("token_ids_logprob", "nothing would be scored: for the next token, set max_tokens to 1")
    if sampling.stop_token_ids and sampling.ignore_eos:
        raise bad_request("stop_token_ids", "the engine ignores these under ignore_eos")
    model.prompts.check_ids("stop_token_ids", sampling.stop_token_ids)
    model.prompts.check_ids("logit_bias", sampling.logit_bias)


def _check_starts(fetch: Fetch, prompt_tokens: int) -> None:
    for name, start in ("logprob_start_len", fetch.scores_start), ("routed_experts_start_len", fetch.experts_start):
        if start and start > prompt_tokens:
            raise bad_request(name, f"the prompt has only {prompt_tokens} tokens")


def _with_defaults(model: Model, given: Sampling) -> Sampling:
    """SGLang's `/generate` does not apply the model's defaults, so we do."""
    values = model.sampling_defaults | given.distribution()
    if values.get("top_k") == 0:  # vLLM's and transformers' way to say "all"
        values["top_k"] = -1
    return replace(given, **values)


def _chat_options(model: Model, ask: Ask, conversation: Conversation) -> Options:
    tools = [] if ask.tool_choice.mode == "none" else conversation.callable_tools
    calls = model.parsers.calls
    if tools and not calls.name:
        # If the template shows calls in a format that we cannot parse, they come back as text with a warning. Such a
        # call cannot be forced.
        if not calls.unknown or ask.tool_choice.mode != "auto":
            raise bad_request("tools", "this model's tool-call format is not known: start with --tool-call-parser NAME")
        tools = []
    shows_special_tokens = not model.options.skip_special_tokens or (calls.unknown and conversation.tools)
    # To continue a message that has no words yet is to start a turn.
    has_words = conversation.is_given_whole or bool(conversation.messages[-1].text.strip())
    return replace(
        ask.reading,
        reasoning_parser=model.options.reasoning_parser,
        tool_call_parser=model.options.tool_call_parser,
        parser_path=model.options.parser_path,
        markers=model.options.markers,
        repairs=model.options.repairs,
        tools=tools,
        skip_special_tokens=ask.reading.skip_special_tokens and not shows_special_tokens,
        continue_final_message=conversation.continue_final_message and has_words,
    )


def _grammar(model: Model, ask: Ask, options: Options, prompt: Sequence[int]) -> Grammar | None:
    choice = ask.tool_choice
    if not ask.constrains_free_calls:
        is_forced = choice.mode == "required"
        if not is_forced and not ask.sampling.grammar:
            return None
        choice = ToolChoice(mode=choice.mode, names=choice.names if is_forced else ())
    tools_json = ask.conversation.tools.json + ask.conversation.deferred_tools.json
    return chat_grammar(model, ask.sampling.grammar, choice, options, prompt, tools_json)


def _unknown_formats(model: Model, conversation: Conversation) -> list[Notice]:
    unread = ["reasoning"] if model.parsers.reasoning.unknown else []
    if model.parsers.calls.unknown and conversation.tools:
        unread.append("tool calls")
    if not unread:
        return []
    what = " and ".join(unread)
    return [Notice("unknown_format", f"no parser in use reads this model's {what} exactly: the content may hold some")]


def _encode(model: Model, ask: Ask, source: RawPrompts) -> list[Sequence[int]]:
    choices = len(source.prompts) * ask.n
    if choices > limits.CHOICES:
        raise bad_request("prompt", f"prompts times n is {choices}, and at most {limits.CHOICES}")
    prompts: list[Sequence[int]] = []
    for given in source.prompts:
        if isinstance(given, str):
            prompts.append(
                model.encoder.encode_packed(given, add_special_tokens=source.add_special_tokens, most=model.capacity)
            )
        else:
            model.prompts.check_ids("prompt", given)
            prompts.append(given)
        _check_prompt(model, ask.sampling, prompts[-1], "prompt")
    return prompts


def _check_prompt(model: Model, sampling: Sampling, prompt: Sequence[int], param: str) -> None:
    if not prompt:
        raise bad_request(param, "the prompt is empty")
    if model.lacks_tokens and max(prompt) >= model.vocab_size:
        model.prompts.check_ids(param, prompt)
    wanted = max(sampling.min_tokens, 1 if sampling.max_tokens is None else sampling.max_tokens)
    # We refuse these ourselves, since refusals by the engine would open a router's circuit breaker for everyone.
    if model.longest_prompt and len(prompt) > model.longest_prompt:
        raise TooLong(len(prompt), model.longest_prompt)
    if model.capacity and len(prompt) + wanted > model.capacity:
        raise TooLong(len(prompt), model.capacity, wanted)


def _check_resumed(model: Model, plan: Plan) -> None:
    param, ids, max_tokens = "resume_token_ids", plan.ask.resume_ids, plan.ask.sampling.max_tokens
    if len(plan.choices) > 1:
        raise bad_request(param, "these are the tokens of one choice, so there must be one prompt, and n must be 1")
    if plan.sampling.grammar:
        problem = f"a grammar ({GRAMMAR_FIELDS}) cannot start in mid-output"
        raise bad_request(param, f"{problem}: send the request again without these tokens")
    if max_tokens is not None and len(ids) > max_tokens:
        raise bad_request(param, f"there are {len(ids)}, and they count against a limit of {max_tokens} tokens")
    prompt = plan.prompts[0].ids
    if model.capacity and len(prompt) + len(ids) > model.capacity:
        raise TooLong(len(prompt), model.capacity, len(ids))
    model.prompts.check_ids(param, ids)
    if plan.prompts[0].has_pad_in(ids):
        raise bad_request(param, "these hold an image's pad token, which the engine would take for one more image")
    if ending := [token for token in set(ids) if plan.stops_on(token)]:
        raise bad_request(param, f"the output has ended: {ending[0]} is an EOS or a stop token")
    if plan.resumed and plan.resumed.finish.stop:
        raise bad_request(param, "the output has ended: these tokens hold a stop string")


def _unreadable(options: Options, error: ValueError) -> ApiError:
    return bad_request("continue_final_message" if options.continue_final_message else "tools", str(error))
