"""The conventions of Anthropic's API."""

from collections.abc import Mapping
from typing import Any

from msgspec.json import encode

from ...errors import TOO_LONG, ApiError, TooLong
from ..dialect import Conventions
from ..openai import OPENAI

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _error_body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    fields: dict[str, Any] = {"type": kind, "message": error.message}
    if error.code == TOO_LONG:
        fields["message"] = _full_context(error)
    if error.param == "thread":  # the SDK's tool runner asks for one, and on this code goes on without
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return encode({"type": "error", "error": fields})


def _full_context(error: ApiError) -> str:
    """Claude Code reads the counts out of these very words, and then compacts or lowers its `max_tokens`."""
    if not isinstance(error, TooLong):
        return f"prompt is too long: {error.message}"
    if error.prompt < error.limit:
        return f"input length and `max_tokens` exceed context limit: {error.prompt} + {error.output} > {error.limit}"
    longest = min(error.limit, error.prompt - 1)  # a prompt that fills the context leaves no room for a reply
    return f"prompt is too long: {error.prompt} tokens > {longest} maximum"


def _keys(headers: Mapping[bytes, bytes]) -> list[bytes]:
    return [headers.get(b"x-api-key", b""), *OPENAI.keys_in(headers)]


ANTHROPIC = Conventions(
    error_body=_error_body, keys_in=_keys, key_header="x-api-key: KEY", id_headers=(b"x-request-id", b"request-id")
)
