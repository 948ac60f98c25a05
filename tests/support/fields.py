"""For every request field that SGLang or OpenAI has: a value that asks for something, or why it cannot matter."""

from support.frontend import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError
from tokenkeep import Step
from tokenkeep.steps import regroup

from .models import TOOLS
from .processes import HELLO

CANNOT_MATTER = {
    "a client's bookkeeping": "user metadata store safety_identifier access_programs storage_routing",
    "speed or price alone": "service_tier prediction prompt_cache_key prompt_cache_retention stream_reasoning",
    "for what is refused": (
        "max_tool_calls background_options return_flat_raw_top_logprobs_b64 image "
        "images_config video_config mm_processor_kwargs mm_hashes mm_content_hashes use_audio_in_video "
        "max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch encoder_urls "
        "doc_split_options encoder_handoff mm_routing_labels"
    ),
    "only beside return_routed_experts": "routed_experts_start_len",
    "ignored by SGLang's OpenAI routes too, and no token depends on them": (
        "custom_labels conversation_id log_metrics spaces_between_special_tokens"
    ),
    "set by SGLang itself": (
        "http_worker_ipc external_trace_header received_time need_wait_for_mm_inputs num_items_assigned "
        "stop_strs stop_regex_strs stop_str_max_len stop_regex_max_len is_normalized ebnf_full_assistant"
    ),
}
IGNORED = {name for names in CANNOT_MATTER.values() for name in names.split()}

SAMPLES = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"], 7),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "seed", "sampling_seed", "top_k", "n", "best_of"], 2),
    **dict.fromkeys(["priority", "routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"], 0),
    **dict.fromkeys(["bootstrap_port", "bootstrap_room", "logprob_start_len", "max_thinking_tokens"], 0),
    **dict.fromkeys(["top_logprobs", "top_logprobs_num", "beam_width", "stream_interval", "decode_tp_size"], 3),
    **dict.fromkeys(["temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"], 0.25),
    "repetition_penalty": 1.5,
    "bidir_prefix_len": 2,
    **dict.fromkeys(["decision_layout", "token_ids_logprob_rows"], [[1]]),
    **dict.fromkeys(["stream", "logprobs", "echo", "ignore_eos", "background", "no_logs", "require_reasoning"], True),
    **dict.fromkeys(["no_stop_trim", "continue_final_message"], True),
    **dict.fromkeys(["parallel_tool_calls", "separate_reasoning", "skip_special_tokens", "thinking"], False),
    **dict.fromkeys(["rid", "request_id", "cache_salt", "extra_key", "session_id", "routing_key", "lora_path"], "a"),
    **dict.fromkeys(["bootstrap_host", "bootstrap_pair_key", "lora_id", "previous_response_id", "conversation"], "a"),
    **dict.fromkeys(["regex", "ebnf", "stop_regex", "suffix", "instructions", "task", "custom_logit_processor"], "a"),
    **dict.fromkeys(["prompt", "input", "image_data", "audio_data", "video_data", "function_call"], "other"),
    **dict.fromkeys(["input_ids", "stop_token_ids", "token_ids_logprob", "token_indices_to_pool"], [5]),
    **dict.fromkeys(["input_embeds", "multi_item_delimiter_indices", "functions", "context_management"], [[1]]),
    **dict.fromkeys(["audio", "moderation", "web_search_options", "custom_params", "session_params"], {"a": 1}),
    **dict.fromkeys(["watermark", "sampling_params", "kv_hints", "positional_embed_overrides"], {"a": 1}),
    **dict.fromkeys(["json_schema", "structural_tag"], '{"type": "object"}'),
    "model": "base:adapter",
    "messages": [{"role": "user", "content": "other"}],
    "tools": [],
    "tool_choice": "required",
    "stop": " one",
    "logit_bias": {"5": 1},
    "modalities": ["text", "audio"],
    "verbosity": "low",
    "truncation": "auto",
    "sampling_logprobs_mode": "support",
    "reasoning_effort": "none",
    "reasoning": {"effort": "none"},
    "chat_template_kwargs": {"open_thinking": True},
    "response_format": {"type": "json_object"},
    "text": {"format": {"type": "json_object"}},
    "include": ["message.output_text.logprobs"],
    "stream_options": {"include_usage": True},
    "prompt_cache_options": {"prewarm": True},
}

BODIES = {
    CHAT: {"messages": HELLO, "tools": TOOLS, "stop": "END"},
    COMPLETIONS: {"prompt": "Hello", "stop": "END"},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "run"}], "stop": "END"},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "run", "input_schema": {}}], "max_tokens": 99, "stop": "END"},
}
# A response's stream always has its usage, and is never obfuscated.
# No prompt is ever truncated.
IGNORED_ON = {RESPONSES: {"stream_options", "truncation"}, MESSAGES: {"stream_options"}}


def fate(model, tokens, dialect, name):
    """What becomes of a field: refused, honoured, ignored, or unknown if there is no sample of it."""
    if name in IGNORED or name in IGNORED_ON.get(dialect, ()):
        return "cannot matter"
    if name not in SAMPLES and not name.startswith("return_"):
        return "unknown"
    body = BODIES[dialect] | ({"stream": True} if name == "stream_options" else {})
    value = 1 if (name, dialect) == ("logprobs", COMPLETIONS) else SAMPLES.get(name, True)
    try:
        changed = outcome(model, tokens, dialect, body | {name: value}) != outcome(model, tokens, dialect, body)
    except ApiError as error:
        return "refused" if error.status == 400 and error.param.partition(".")[0] == name else error.message
    return "honoured" if changed else "ignored"


def outcome(model, tokens, dialect, body):
    """What the engine would get, and the client."""
    (job, *_), sent = model.jobs(dialect, **body), model.sent(dialect, **body)
    asked = sent, job.routing.rid
    if job.fetch.has_extras:  # the step below has none
        return asked, None
    ids = tokens("<think>hm</think> one<|box|> END<|im_end|>")
    step = Step(ids, [-1.0] * len(ids) if job.fetch.logprobs else (), finish="stop")
    return asked, b"".join(model.answer(dialect, body, regroup([step], [])))
