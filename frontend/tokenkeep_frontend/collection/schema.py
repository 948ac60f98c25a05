"""The rows' columns and their types, for `datasets`. Without them it guesses from the first 10 MB, and fails on a kept
column that has only nulls there."""

from typing import Any, TypeAlias

import msgspec

Type: TypeAlias = str | list["Type"] | dict[str, "Type"]
"""One of Arrow's by name, a list of one type, or an object."""

MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")

COLUMNS: dict[str, Type] = {
    "sample_id": "string",
    "input_ids": ["int64"],
    "loss_mask": ["int64"],
    "output_ids": ["int64"],
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "finish_reason": "string",
    "reasoning": "string",
    "content": "string",
    "logprobs": ["float64"],
    "top_token_ids": [["int64"]],
    "top_logprobs": [["float64"]],
    "sampling_mask": [["int64"]],
    "sampling_logprobs": ["float64"],
    "routed_experts": [[["int64"]]],
    "tool_calls": "string",
    "labels": ["int64"],
    "conversations": [dict.fromkeys(MESSAGE_KEYS, "string")],
    "tools": "string",
    "choice": "int64",
    "end_reason": "string",
    "tokenkeep": "string",
}
_ASKED_FOR_BY = {
    "logprobs": "logprobs",
    "top_token_ids": "top_logprobs",
    "top_logprobs": "top_logprobs",
    "sampling_mask": "return_sampling_mask",
    "sampling_logprobs": "return_sampling_mask",
    "routed_experts": "return_routed_experts",
}


def dataset_card(request: dict[str, Any], kept: dict[str, Type]) -> bytes:
    """YAML, of the kind that is also JSON."""
    ours = {
        name: each for name, each in COLUMNS.items() if name not in _ASKED_FOR_BY or request.get(_ASKED_FOR_BY[name])
    }
    return msgspec.json.format(msgspec.json.encode({"dataset_info": {"features": _fields(ours | kept)}}))


def _fields(types: dict[str, Type]) -> list[dict[str, Any]]:
    return [{"name": name, **_feature(each)} for name, each in types.items()]


def _feature(given: Type) -> dict[str, Any]:
    if isinstance(given, list):
        return {"list": _feature(given[0])}
    if isinstance(given, dict):
        return {"struct": _fields(given)}
    return {"dtype": given}
