"""What a row says beside its prompt: its ID, and fields of the request."""

import re
from typing import Any

from ...api.chat import CHAT
from ...core import limits
from ...errors import bad_request
from .columns import RowColumns, maybe_json

_FIELDS = (
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "ignore_eos", "stop"),
    *("stop_token_ids", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs"),
    *("reasoning_effort", "enable_thinking"),
)
"""Names that mean the same in any dataset. A column `regex` or `reasoning`, say, is more likely the answer."""

_FIELDS_OF_THE_RUN = {"model", "lora_path", "stream", "stream_options", "logprobs", "top_logprobs", "n", "seed"}
"""A batch request does not decide these, or not by itself: all rows have one model and the same columns."""

_NOT_A_NEW_TURN = ("continue_final_message", "resume_token_ids", "required_prefix_token_ids", "allow_partial")


def choices_of(row: dict[str, Any]) -> int | None:
    """The row's own `n`, if it is a count of choices."""
    n = _whole_number((batch_body(row) or row).get("n"))
    return n if n and 1 <= n <= limits.CHOICES else None


def batch_body(row: dict[str, Any]) -> dict[str, Any] | None:
    """The request in a line of OpenAI's batch format."""
    body = maybe_json(row.get("body"))
    return body if isinstance(body, dict) and ("url" in row or "custom_id" in row or "messages" in body) else None


def check_batch_route(row: dict[str, Any]) -> None:
    if not str(row.get("url") or CHAT.route).endswith("/chat/completions"):
        raise bad_request("url", f"only requests to {CHAT.route} are collected, not to {row['url']}")


def request_fields(columns: RowColumns, *, is_request: bool) -> dict[str, Any]:
    """Call this last: whatever is left of a real request is one of its fields."""
    for name in columns.among(*_NOT_A_NEW_TURN):
        if columns.take(name):
            raise bad_request(name, "this is not supported by collect")
    left = {name.lower() for name in columns.unused()}  # a template may ask about a `temperature`
    fields = {name: maybe_json(columns.take(name)) for name in _FIELDS if name in left}
    for name, value in fields.items():
        if name.endswith("_tokens") and isinstance(value, str) and re.fullmatch(r"\d+\.000", value.strip()):
            raise bad_request(name, f"the point in {value} may mark thousands: write the number without it")
    if choices_of(columns.row):
        columns.take("n")
    seed = _whole_number(columns.get("seed"))  # some datasets' `seed` is a text
    if "seed" in left and seed is not None:
        fields["seed"] = seed
        columns.take("seed")
    if is_request:
        rest = [name for name in columns.unused() if name not in _FIELDS_OF_THE_RUN and not name.startswith("return_")]
        fields |= {name: columns.take(name.lower()) for name in rest}
    return fields


def _whole_number(value: Any) -> int | None:
    """CSV has every number as text, and pandas writes 3.0 in a column that has gaps."""
    text = str(value).removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() and len(text) <= 20 else None
