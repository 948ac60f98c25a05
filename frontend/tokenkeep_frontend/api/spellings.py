"""Other servers' ways of asking for, and of sending, what we have under names of our own."""

from typing import Any

from tokenkeep import Completion, Finish

from ..errors import bad_request
from .requests import ChatRequest, GenerationRequest

_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}

UNSUPPORTED = frozenset(
    {
        # OpenAI
        *("audio", "functions", "function_call", "web_search_options", "suffix", "echo", "tools"),
        # SGLang
        *("lora_path", "stop_regex", "custom_logit_processor", "custom_params", "session_params", "watermark"),
        *("image_data", "audio_data", "video_data", "input_embeds", "input_ids", "beam_width"),
        "required_prefix_token_ids",
        # vLLM
        *("chat_template", "documents", "add_special_tokens", "truncate_prompt_tokens", "prompt_logprobs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "prompt_embeds"),
        *("bad_words", "allowed_token_ids", "logits_processors", "use_beam_search", "thinking_token_budget"),
    }
)
"""Fields that change the result. Set, on a route that lacks them, they are refused and not ignored."""

_UNSUPPORTED_INSIDE = {
    "thinking": ("budget_tokens",),
    "reasoning": ("max_tokens",),
    "nvext": (
        *("ignore_eos", "top_k", "repetition_penalty", "greed_sampling", "use_raw_prompt", "token_data"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "max_thinking_tokens"),
    ),
}

EMPTY_DELTA: dict[str, Any] = {"provider_specific_fields": {}}
"""LiteLLM drops a chunk whose delta is `{}`, logprobs and all. It lets this through, and other clients ignore it."""


def respell(fields: dict[str, Any]) -> dict[str, Any]:
    for theirs, ours in _ALIASES.items():
        if (value := fields.pop(theirs, False)) is not False:
            fields[ours] = value
    for name, keys in _UNSUPPORTED_INSIDE.items():
        for key in keys:
            if isinstance(fields.get(name), dict) and fields[name].get(key) not in (None, False):
                raise bad_request(f"{name}.{key}", "this is not supported")
    on: bool | None = None
    match fields.get("reasoning"):
        case {"effort": str(effort)}:
            fields.setdefault("reasoning_effort", effort)
        case {"enabled": bool(enabled)}:
            on = enabled
    match fields.get("thinking"):
        case {"type": "enabled" | "disabled" as switch}:
            on = switch == "enabled"
    if on is not None and isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = {"thinking": on, "enable_thinking": on, **variables}
    if fields.get("modalities", ["text"]) != ["text"]:
        raise bad_request("modalities", "only text is supported")
    return fields


def spelled_as(field: str, body: dict[str, Any]) -> str:
    """The name under which a request gave one of our fields."""
    return next((theirs for theirs, ours in _ALIASES.items() if ours == field and theirs in body), field)


def check(request: GenerationRequest) -> None:
    if request.nvext and request.nvext.extra_fields and request.n != 1:
        raise bad_request("nvext.extra_fields", "n must be 1")
    if isinstance(request, ChatRequest) and request.return_meta_info and request.stream:
        raise bad_request("return_meta_info", "this is not available in a stream")


def token_name(token: int, piece: bytes, *, by_id: bool) -> str:
    return f"token_id:{token}" if by_id else piece.decode(errors="backslashreplace")


def stop_fields(finish: Finish) -> dict[str, Any]:
    """SGLang's `matched_stop`, and vLLM's `stop_reason`, which is null for EOS."""
    by_eos = finish.stop is not None and finish.stop.kind == "eos"
    return {"matched_stop": finish.matched, "stop_reason": None if by_eos else finish.matched}


def dynamo_fields(
    request: GenerationRequest, prompt: list[int], ids: list[int], finish: Finish | None
) -> dict[str, Any]:
    """The top-level fields for a chunk or a whole reply."""
    available: dict[str, Any] = {"completion_token_ids": ids} if ids or not request.stream else {}
    if finish:
        available |= {"prompt_token_ids": prompt, "stop_reason": stop_fields(finish)["stop_reason"]}
    asked = (request.nvext and request.nvext.extra_fields) or ()
    nvext = {name: available[name] for name in asked if name in available}
    return {"nvext": nvext} if nvext else {}


def sglang_fields(request: ChatRequest, prompt: list[int], read: Completion, report: dict[str, Any]) -> dict[str, Any]:
    """The fields for a choice of a chat reply that is not streamed."""
    fields: dict[str, Any] = {}
    if prompt and (request.return_token_ids or request.return_prompt_token_ids):
        fields["prompt_token_ids"] = prompt
    if request.return_token_ids:
        fields["response_token_ids"] = read.ids
    if request.return_meta_info:
        fields["meta_info"] = {"prompt_tokens": len(prompt), **report, **_kept_part(read, report)}
    return fields


def _kept_part(read: Completion, report: dict[str, Any]) -> dict[str, Any]:
    """What in SGLang's `meta_info` depends on where the output was cut."""
    finish, count = read.finish, len(read.ids)
    reason: dict[str, Any] = report.get("finish_reason") or {"type": finish.reason, "length": count}
    kept: dict[str, Any] = {
        "completion_tokens": count,
        "reasoning_tokens": finish.reasoning_tokens,
        "finish_reason": {"type": "stop", "matched": finish.matched} if finish.stop else reason,
        "weight_versions": [
            {"version": each.version, "start": each.tokens[0], "end": each.tokens[1]} for each in finish.weight_versions
        ],
    }
    if len(read.logprobs) == count:
        kept["output_token_logprobs"] = [(*pair, None) for pair in zip(read.logprobs, read.ids, strict=True)]
        kept["output_token_logprobs_length"] = count
    if read.alternatives:
        kept["output_top_logprobs"] = [[(*pair, None) for pair in row] for row in read.alternatives]
    return kept
