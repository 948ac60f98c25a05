"""Checks a request against the model, and plans it. No value that would hurt an engine gets past here."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenkeep import Options

from .. import limits
from ..errors import bad_request, too_long
from ..prompts.builder import build_prompt, check_ids
from ..prompts.constraints import chat_grammar, plain_grammar
from ..prompts.messages import clean_messages, clean_tools
from . import spellings
from .plan import Plan
from .requests import ChatRequest, CompletionRequest, GenerationRequest

if TYPE_CHECKING:
    from ..model import Model

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")


def plan_request(model: "Model", request: GenerationRequest) -> Plan:
    if isinstance(request, CompletionRequest):
        return _plan_completion(model, request)
    assert isinstance(request, ChatRequest)
    return _plan_chat(model, request)


def _plan_chat(model: "Model", request: ChatRequest) -> Plan:
    if request.top_logprobs and not request.logprobs:
        raise bad_request("top_logprobs", "logprobs must be true as well")
    tools = clean_tools(request.tools)
    callable_tools = [] if request.tool_choice == "none" else tools
    if callable_tools and not model.options.tool_call_parser:
        raise bad_request("tools", "this model's tool-call format is not known: start with --tool-call-parser NAME")
    has_words = True
    if request.input_ids is None:
        messages = clean_messages(request.messages)
        prompt, has_words = build_prompt(model, request, messages, tools), bool(messages[-1]["content"].strip())
    elif request.required_prefix_token_ids:
        raise bad_request("required_prefix_token_ids", "this cannot be combined with input_ids")
    else:
        check_ids(model, "input_ids", prompt := request.input_ids)
    options = replace(
        model.options,
        tools=callable_tools,
        separate_reasoning=request.separate_reasoning,
        continue_final_message=request.continue_final_message and has_words,
    )
    plan = _plan(model, request, [prompt], options, "messages" if request.input_ids is None else "input_ids")
    try:
        plan.keeper(0)
    except ValueError as error:
        raise bad_request("continue_final_message" if request.continue_final_message else "tools", str(error)) from None
    plan.sampling |= chat_grammar(model, request, options, prompt)
    return plan


def _plan_completion(model: "Model", request: CompletionRequest) -> Plan:
    if request.best_of not in (None, request.n):
        raise bad_request("best_of", "only the value of n is supported")
    given = request.prompts
    if len(given) * request.n > limits.CHOICES:
        raise bad_request("prompt", f"prompts times n is {len(given) * request.n}, and at most {limits.CHOICES}")
    if len(given) > 1 and request.nvext and request.nvext.extra_fields:
        raise bad_request("nvext.extra_fields", "there must be only one prompt")
    prompts = []
    for prompt in given:
        if isinstance(prompt, str):
            prompts.append(model.encoder.encode(prompt, add_special_tokens=request.add_special_tokens))
        else:
            check_ids(model, "prompt", prompt)
            prompts.append(prompt)
    plan = _plan(model, request, prompts, Options(), "prompt")
    plan.sampling |= plain_grammar(request)
    return plan


def _plan(model: "Model", request: GenerationRequest, prompts: list[list[int]], options: Options, param: str) -> Plan:
    spellings.check(request)
    if request.model and request.model.startswith(f"{model.name}:"):
        raise bad_request("model", "LoRA adapters are not supported")
    if (request.alternatives or 0) > model.vocab_size:
        raise bad_request("top_logprobs", f"the model has only {model.vocab_size} tokens")
    for prompt in prompts:
        _check_prompt(model, request, prompt, param)
    stops = [stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop) if stop]
    if any(len(stop.encode()) > limits.STOP_BYTES for stop in stops):
        raise bad_request("stop", f"a stop string has at most {limits.STOP_BYTES} bytes")
    options = replace(
        options,
        stop=stops,
        stop_scope=request.stop_scope,
        stop_token_ids=request.stop_token_ids,
        include_stop_str_in_output=request.include_stop_str_in_output,
        skip_special_tokens=request.skip_special_tokens,
    )
    sampling = _sampling(model, request)
    return Plan(
        request=request,
        prompts=prompts,
        options=options,
        vocabulary=model.vocabulary,
        model=model.name,
        sampling=sampling,
    )


def _check_prompt(model: "Model", request: GenerationRequest, prompt: list[int], param: str) -> None:
    if not prompt:
        raise bad_request(param, "the prompt is empty")
    if max(prompt) >= model.vocab_size:  # some tokenizers have tokens that their model lacks
        check_ids(model, param, prompt)
    wanted = max(request.min_tokens or 0, 1 if request.max_tokens is None else request.max_tokens)
    if model.context_length and len(prompt) + wanted > model.context_length:
        raise too_long(f"{len(prompt)} tokens of prompt and {wanted} of output are more than {model.context_length}")


def _sampling(model: "Model", request: GenerationRequest) -> dict[str, Any]:
    """SGLang's `sampling_params`. Its `/generate` does not apply the model's defaults, so we do."""
    given = {name: value for name in _SAME_NAME if (value := getattr(request, name)) is not None}
    sampling = {**model.sampling_defaults, **given, "max_new_tokens": request.max_tokens}
    if sampling.get("top_k") == 0:  # vLLM's and transformers' way to say "all"
        sampling["top_k"] = -1
    if request.min_tokens:
        if request.max_tokens is not None and request.min_tokens > request.max_tokens:
            raise bad_request("min_tokens", "this is more than max_tokens")
        sampling["min_new_tokens"] = request.min_tokens
    if request.stop_token_ids:
        if request.ignore_eos:
            raise bad_request("stop_token_ids", "the engine ignores these under ignore_eos")
        check_ids(model, "stop_token_ids", request.stop_token_ids)
        sampling["stop_token_ids"] = request.stop_token_ids
    if request.ignore_eos:
        sampling["ignore_eos"] = True
    if request.logit_bias:
        check_ids(
            model, "logit_bias", (int(key) if key.isdecimal() and len(key) < 12 else key for key in request.logit_bias)
        )
        sampling["logit_bias"] = {str(int(key)): bias for key, bias in request.logit_bias.items()}
    return sampling
