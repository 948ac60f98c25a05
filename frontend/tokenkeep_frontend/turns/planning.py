"""Checks an `Ask` against the model, and plans it. No value that would hurt an engine gets past here."""

import time

from msgspec.structs import replace

from tokenkeep import Options
from tokenkeep.events import Notice

from ..engines.base import Prompt, Sampling, new_id
from ..errors import ApiError, bad_request, too_long
from ..model.constraints import chat_grammar
from ..model.conversation import Conversation
from ..model.model import Model
from ..model.prompt import build_prompt
from . import limits
from .ask import Ask, RawPrompts
from .plan import Plan


def make_plan(model: Model, ask: Ask, plan_id: str | None = None, created: int | None = None) -> Plan:
    _check(model, ask)
    sampling = _with_defaults(model, ask.sampling)
    warnings: list[Notice] = []
    if isinstance(ask.source, RawPrompts):
        prompts, options = _encode(model, ask, ask.source), ask.reading
    else:
        options = _chat_options(model, ask, ask.source)
        prompt, warnings = build_prompt(model, ask.source, model.capacity)
        _check_prompt(model, ask, prompt, "messages" if ask.source.prompt_ids is None else "input_ids")
        try:
            grammar = chat_grammar(model, sampling.grammar, ask.tool_choice, options, prompt)
        except ValueError as error:
            raise _unreadable(options, error) from None
        prompts, sampling = [prompt], replace(sampling, grammar=grammar)
        if sampling.max_tokens is None and model.settings.max_model_len and model.capacity:
            sampling = replace(
                sampling, max_tokens=model.capacity - len(prompt)
            )  # the engine's own context may be longer
    plan = Plan(
        ask=ask,
        prompts=[Prompt(ids) for ids in prompts],
        options=options,
        vocabulary=model.vocabulary,
        model=model.name,
        sampling=sampling,
        capacity=model.capacity,
        warnings=tuple(warnings),
        id=plan_id or new_id(),
        created=created or int(time.time()),
    )
    try:
        plan.keeper(0)  # reads the prompts now, off the event loop
    except ValueError as error:
        raise _unreadable(options, error) from None
    return plan


def _check(model: Model, ask: Ask) -> None:
    sampling = ask.sampling
    if ask.model and ask.model not in (model.name, model.source) and ask.model.partition(":")[2].strip():
        raise bad_request("model", "what follows a colon names a LoRA adapter, and those are not supported")
    if ask.fetch.alternatives > model.vocab_size:
        raise bad_request("top_logprobs", f"the model has only {model.vocab_size} tokens")
    if any(len(stop.encode()) > limits.STOP_BYTES for stop in ask.reading.stop):
        raise bad_request("stop", f"a stop string has at most {limits.STOP_BYTES} bytes")
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise bad_request("min_tokens", "this is more than max_tokens")
    if sampling.stop_token_ids and sampling.ignore_eos:
        raise bad_request("stop_token_ids", "the engine ignores these under ignore_eos")
    model.check_ids("stop_token_ids", sampling.stop_token_ids)
    model.check_ids("logit_bias", sampling.logit_bias)


def _with_defaults(model: Model, given: Sampling) -> Sampling:
    """SGLang's `/generate` does not apply the model's defaults, so we do."""
    values = model.sampling_defaults | given.distribution()
    if values.get("top_k") == 0:  # vLLM's and transformers' way to say "all"
        values["top_k"] = -1
    return replace(given, **values)


def _chat_options(model: Model, ask: Ask, conversation: Conversation) -> Options:
    tools = [] if ask.tool_choice.mode == "none" else conversation.tools
    if tools and not model.options.tool_call_parser:
        raise bad_request("tools", "this model's tool-call format is not known: start with --tool-call-parser NAME")
    # To continue a message that has no words yet is to start a turn.
    has_words = not conversation.messages or bool(conversation.messages[-1]["content"].strip())
    return replace(
        ask.reading,
        reasoning_parser=model.options.reasoning_parser,
        tool_call_parser=model.options.tool_call_parser,
        parser_path=model.options.parser_path,
        markers=model.options.markers,
        tools=tools,
        continue_final_message=conversation.continue_final_message and has_words,
    )


def _encode(model: Model, ask: Ask, source: RawPrompts) -> list[list[int]]:
    choices = len(source.prompts) * ask.n
    if choices > limits.CHOICES:
        raise bad_request("prompt", f"prompts times n is {choices}, and at most {limits.CHOICES}")
    prompts = []
    for given in source.prompts:
        if isinstance(given, str):
            prompts.append(
                model.encoder.encode(given, add_special_tokens=source.add_special_tokens, most=model.capacity)
            )
        else:
            model.check_ids("prompt", given)
            prompts.append(given)
        _check_prompt(model, ask, prompts[-1], "prompt")
    return prompts


def _check_prompt(model: Model, ask: Ask, prompt: list[int], param: str) -> None:
    if not prompt:
        raise bad_request(param, "the prompt is empty")
    if max(prompt) >= model.vocab_size:  # some tokenizers have tokens that their model lacks
        model.check_ids(param, prompt)
    max_tokens = ask.sampling.max_tokens
    wanted = max(ask.sampling.min_tokens, 1 if max_tokens is None else max_tokens)
    # Behind a router, the engine's own refusals would open the circuit for everyone.
    if model.capacity and len(prompt) + wanted > model.capacity:
        raise too_long(f"{len(prompt)} tokens of prompt and {wanted} of output are more than {model.capacity}")
    if model.longest_prompt and len(prompt) > model.longest_prompt:
        raise too_long(f"the prompt has {len(prompt)} tokens, and the engine takes at most {model.longest_prompt}")


def _unreadable(options: Options, error: ValueError) -> ApiError:
    return bad_request("continue_final_message" if options.continue_final_message else "tools", str(error))
