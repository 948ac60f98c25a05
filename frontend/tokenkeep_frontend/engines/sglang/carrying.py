"""What SGLang's router carries to an engine. It parses a request into its own types, and drops the rest unsaid.

These lists say what is known to arrive, with sglang-router 0.3.2, so that a field which is new to us counts as dropped.
"""

from .request import Request

_FIELDS = {
    *("rid", "stream", "return_logprob", "top_logprobs_num", "logprob_start_len"),
    *("extra_key", "priority", "custom_labels"),
    "lora_path",
    "routing_key",  # it arrives as a header, which is what the router's own policy reads
}
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "sampling_seed", "stop_token_ids", "ignore_eos"),
    *("regex", "ebnf", "json_schema"),
}
_HEADERS = {b"traceparent", b"tracestate", b"x-smg-routing-key"}

_CAUSES = {
    "structural_tag": "structural_tag, which enforces tool_choice, strict tools, and response_format beside reasoning",
    "return_prompt_token_ids": "return_prompt_token_ids, by which an image's tokens are counted",
    "sampling_seed": "a negative seed",
    "max_new_tokens": "a request without max_tokens, while the context length is not known",
}


def dropped(request: Request) -> list[str]:
    """The parts of a request that would not arrive, in words for its client."""
    sampling = request.sampling
    names = [name for name in request.fields if name not in _FIELDS]
    names += [name for name, value in sampling.items() if name not in _SAMPLING or value is None]
    names += [name.decode() for name in request.headers if name not in _HEADERS]
    if sampling.get("sampling_seed", 0) < 0:
        names.append("sampling_seed")
    return [_CAUSES.get(name, name) for name in names]
