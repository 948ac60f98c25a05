"""The conventions of OpenAI's API."""

from collections.abc import Mapping
from typing import Any

from msgspec.json import encode

from ..errors import ApiError
from .dialect import Conventions

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_fields(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def _error_body(error: ApiError) -> bytes:
    return encode({"error": error_fields(error)})


def _bearer_key(headers: Mapping[bytes, bytes]) -> list[bytes]:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return [key.strip()] if scheme.lower() == b"bearer" else []


OPENAI = Conventions(error_body=_error_body, keys_in=_bearer_key, key_header="Authorization: Bearer KEY")
