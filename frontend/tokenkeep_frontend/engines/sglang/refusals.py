"""An engine's errors, as the client should see them."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from ...errors import TOO_LONG, ApiError, EngineDown, TooLong, engine_fault, engine_timeout, engine_unavailable
from ..base import Load

ABORTED_STATUS = 499
"""The status with which SGLang's Rust server ends a request at a pause, in place of a last event."""

_OVERFLOWS = (
    re.compile(
        r"length (?:of|is) (?P<limit>\d+) tokens.*: (?P<prompt>\d+) tokens from the input.* (?P<output>\d+) tokens"
    ),
    re.compile(r"\((?P<prompt>\d+) tokens\).* length \((?P<limit>\d+) tokens\)"),
)


def refusal(status: Any, message: Any) -> ApiError:
    text = str(message)[:2000]
    if status in (400, 413, 422):
        if any(words in text for words in ("context length", "maximum allowed length")):
            return _too_long(text)
        return ApiError(400, "engine_refused", f"the engine refused the request: {text}")
    if status in (429, 503):
        return engine_unavailable(f"the engine is unavailable: {text}")
    if status in (401, 403):
        return ApiError(502, "engine_key", "the engine refused our key: check --backend-api-key")
    if status in (408, 504):
        return engine_timeout(f"the engine timed out: {text}")
    return engine_fault(f"failed with status {status}: {text}")


def _too_long(text: str) -> ApiError:
    for pattern in _OVERFLOWS:
        if found := pattern.search(text):
            return TooLong(**{name: int(count) for name, count in found.groupdict().items()})
    return ApiError(400, TOO_LONG, f"this model's maximum context length is exceeded: {text}")


def refusal_in_body(status: int, body: bytes) -> ApiError:
    if status == 503 and b"no_available_workers" in body:
        problem = "the router has no engine to send to: they are unhealthy, or its circuit breakers are open"
        return EngineDown(503, "engine_unavailable", problem, retryable=True)
    message: Any = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        message = msgspec.json.decode(message)["error"]["message"]
    return refusal(status, message)


def load_of(engine: str, status: int, body: bytes) -> Load:
    """The `Load` that an engine's answer to `/update_weights_from_disk` stands for."""
    said: dict[str, Any] = {}
    with suppress(msgspec.DecodeError, UnicodeError):
        said = msgspec.json.decode(body, type=dict[str, Any])
    if status == 200 and said.get("success", True):
        return Load(engine, "loaded")
    if status in (401, 403):
        return Load(engine, "refused", "it refused our key: give its --admin-api-key as --backend-admin-key")
    message = str(said.get("message") or f"status {status}: {body.decode(errors='replace')}")[:1000]
    # SGLang rolls back by reading the new path again, so its old weights are gone.
    is_untouched = status < 500 and "Rolling back" not in message
    return Load(engine, "refused" if is_untouched else "unknown", message)
