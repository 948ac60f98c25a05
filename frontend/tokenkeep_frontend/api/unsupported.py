"""Fields that would change the result and that we cannot honour. They are refused by name, and never ignored."""

from collections.abc import Collection
from typing import Any

from ..errors import bad_request
from .spellings import as_bool, thinking_switches

_FIELDS = {
    # OpenAI
    *("audio", "functions", "function_call", "web_search_options", "moderation", "context_management", "suffix"),
    *("previous_response_id", "conversation", "background", "modalities", "verbosity", "truncation"),
    # SGLang's OpenAI routes
    *("lora_path", "stop_regex", "custom_logit_processor", "custom_params", "session_params", "watermark", "task"),
    "sampling_logprobs_mode",
    # SGLang's /generate
    *("sampling_params", "top_logprobs_num", "token_ids_logprob", "logprob_start_len", "lora_id", "beam_width"),
    *("image_data", "audio_data", "video_data", "input_embeds", "positional_embed_overrides", "max_thinking_tokens"),
    *("require_reasoning", "multi_item_delimiter_indices", "token_indices_to_pool", "kv_hints", "stream_interval"),
    *("bootstrap_pair_key", "decode_tp_size", "no_logs", "token_ids_logprob_rows"),
    *("bidir_prefix_len", "decision_layout"),
    # vLLM
    *("chat_template", "documents", "truncate_prompt_tokens", "prompt_logprobs", "logprob_token_ids", "prompt_embeds"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "kv_transfer_params"),
    *("bad_words", "allowed_token_ids", "logits_processors", "use_beam_search", "vllm_xargs"),
    # Anthropic
    *("system", "stop_sequences"),
    # Ours, on a route that lacks them
    *("messages", "prompt", "input", "instructions", "text", "input_ids", "required_prefix_token_ids", "tools"),
    *("tool_choice", "top_logprobs", "echo", "best_of", "add_special_tokens", "continue_final_message"),
}

_FOR_IMAGES = {
    *("images_config", "mm_processor_kwargs", "mm_hashes", "mm_content_hashes", "media_io_kwargs"),
    *("max_dynamic_patch", "min_dynamic_patch", "image_max_dynamic_patch"),
}
"""Options for images. They are refused only in a request that has an image."""

_FIELDS_INSIDE = {
    "thinking": ("budget_tokens",),
    "reasoning": ("max_tokens", "budget_tokens", "mode", "experimental"),
    "output_config": ("task_budget",),
    "prompt_cache_options": ("prewarm",),
    "nvext": (
        *("ignore_eos", "top_k", "repetition_penalty", "greed_sampling", "use_raw_prompt", "token_data"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "max_thinking_tokens"),
    ),
}

_NEUTRAL: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "truncation": ["disabled"],
    "logprob_start_len": [-1],
    "bidir_prefix_len": [-1],
    "top_logprobs_num": [0],
    "top_logprobs": [0],
    "echo": [0],
    "best_of": [1],
    "beam_width": [1],
    "tool_choice": ["none", "auto"],
    "mode": ["standard"],
}
"""The values at which a field has no effect, and so is accepted.

Null, false and empty values are accepted for every field, but 0 only where it is listed here.
"""

_ONLY_A_FORMAT = "return_flat_raw_top_logprobs_b64"  # SGLang's default for this is true, and alone it has no effect.

_ADVICE = dict.fromkeys(["conversation", "background"], "this is not supported: send the whole conversation as input")


def refuse_unsupported(body: dict[str, Any], honoured: Collection[str]) -> None:
    for name, value in body.items():
        asks_for_more = (
            name.startswith("return_") and bool(value) and as_bool(value) is not False and name != _ONLY_A_FORMAT
        )
        is_known = name in _FIELDS or _is_thinking_budget(name)
        if name not in honoured and (asks_for_more or (is_known and _is_set(name, value))):
            raise bad_request(name, _ADVICE.get(name, "this is not supported on this route"))
        for key in _FIELDS_INSIDE.get(name, ()):
            path = f"{name}.{key}"
            if path not in honoured and isinstance(value, dict) and _is_set(key, value.get(key)):
                raise bad_request(path, "this is not supported")
    for where, value in thinking_switches(body).items():
        if as_bool(value) is None:
            raise bad_request(where, "this neither switches thinking on nor off")


def refuse_image_options(body: dict[str, Any]) -> None:
    """Refuse the fields in `_FOR_IMAGES`. Call this only for a request that has images."""
    for name in sorted(_FOR_IMAGES & body.keys()):
        if _is_set(name, body[name]):
            raise bad_request(name, "this is not supported: the engine's own settings apply to every image")


def _is_thinking_budget(name: str) -> bool:
    """Each server has a name of its own for this, such as `thinking_token_budget` or `reasoning_budget_tokens`."""
    return "budget" in name and ("think" in name or "reasoning" in name)


def _is_set(name: str, value: Any) -> bool:
    return value is not False and value not in (None, "", "false", [], {}, *_NEUTRAL.get(name, ()))
