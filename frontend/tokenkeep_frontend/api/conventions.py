"""How OpenAI's API and Anthropic's each word an error and send a key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from ..errors import TOO_LONG, ApiError, TooLong

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}
_ANTHROPIC_TYPES |= _OPENAI_TYPES


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What the routes of one API share."""

    error_body: Callable[[ApiError], bytes]
    keys_in: Callable[[Mapping[bytes, bytes]], list[bytes]]
    """Finds the API keys in a request's headers. The request is allowed if any of them is right."""
    key_header: str
    """An example of the header, for the error that tells a client how to send its key."""
    id_headers: tuple[bytes, ...] = (b"x-request-id",)
    """The response headers that carry the request's ID."""


def error_fields(error: ApiError) -> dict[str, Any]:
    """The error's fields, in OpenAI's format."""
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def _anthropic_error(error: ApiError) -> bytes:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    fields: dict[str, Any] = {"type": kind, "message": error.message}
    if error.code == TOO_LONG:
        fields["message"] = _full_context(error)
    # The SDK's tool runner asks for a thread, and goes on without one if it gets this code.
    if error.param == "thread":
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


def _bearer_key(headers: Mapping[bytes, bytes]) -> list[bytes]:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return [key.strip()] if scheme.lower() == b"bearer" else []


OPENAI = Conventions(
    error_body=lambda error: encode({"error": error_fields(error)}),
    keys_in=_bearer_key,
    key_header="Authorization: Bearer KEY",
)
ANTHROPIC = Conventions(
    error_body=_anthropic_error,
    keys_in=lambda headers: [headers.get(b"x-api-key", b""), *_bearer_key(headers)],
    key_header="x-api-key: KEY",
    id_headers=(b"x-request-id", b"request-id"),
)
