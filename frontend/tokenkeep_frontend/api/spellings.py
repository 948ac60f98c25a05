"""Other servers' ways of asking for, and of sending, what we have under names of our own."""

from typing import Any

from tokenkeep import Finish

from ..errors import bad_request
from ..turns.turn import Turn
from .pieces import long_array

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
        value = fields.pop(theirs, False)
        if value is not False:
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


def token_name(token: int, piece: bytes, *, by_id: bool) -> str:
    return f"token_id:{token}" if by_id else piece.decode(errors="backslashreplace")


def stop_fields(finish: Finish) -> dict[str, Any]:
    """SGLang's `matched_stop`, and vLLM's `stop_reason`, which is null for EOS."""
    by_eos = finish.stop is not None and finish.stop.kind == "eos"
    return {"matched_stop": finish.matched, "stop_reason": None if by_eos else finish.matched}


def dynamo_fields(
    asked: tuple[str, ...], prompt: list[int], ids: list[int] | None, finish: Finish | None
) -> dict[str, Any]:
    """The top-level fields for a chunk or a whole reply."""
    available: dict[str, Any] = {} if ids is None else {"completion_token_ids": ids}
    if finish:
        available |= {"prompt_token_ids": prompt, "stop_reason": stop_fields(finish)["stop_reason"]}
    nvext = {name: available[name] for name in asked if name in available}
    return {"nvext": nvext} if nvext else {}


def meta_info(turn: Turn) -> dict[str, Any]:
    """SGLang's own report, with what depends on where the output was cut put right."""
    output, report = turn.output, turn.report.meta_info
    finish, count = output.finish, len(output.ids)
    reason: dict[str, Any] = report.get("finish_reason") or {"type": finish.reason, "length": count}
    info: dict[str, Any] = {
        "prompt_tokens": len(turn.prompt_ids),
        **report,
        "completion_tokens": count,
        "reasoning_tokens": finish.reasoning_tokens,
        "finish_reason": {"type": "stop", "matched": finish.matched} if finish.stop else reason,
        "weight_versions": [
            {"version": each.version, "start": each.tokens[0], "end": each.tokens[1]} for each in finish.weight_versions
        ],
    }
    if len(output.logprobs) == count:
        pairs = zip(output.logprobs, output.ids, strict=True)
        info["output_token_logprobs"] = long_array((*pair, None) for pair in pairs)
        info["output_token_logprobs_length"] = count
    if output.alternatives:
        rows = ([(*pair, None) for pair in row] for row in output.alternatives)
        info["output_top_logprobs"] = long_array(rows, len(output.alternatives[0]))
    return info
