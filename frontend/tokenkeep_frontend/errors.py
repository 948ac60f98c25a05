"""Failures, in the two forms that people meet them."""

from typing import Any, Self

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class CommandError(Exception):
    """A command cannot go on. The message says why, and what to do."""


class ApiError(Exception):
    """A request failed. `code` is ours alone and safe to log; `message` may quote the request."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param

    @classmethod
    def from_fields(cls, status: int, fields: dict[str, Any]) -> Self:
        return cls(status, str(fields.get("code")), str(fields.get("message")), fields.get("param"))

    def fields(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def bad_request(param: str | None, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param}: {problem}" if param else problem, param)


def too_long(problem: str) -> ApiError:
    """Clients look for the words "context length", so no other error has them."""
    return ApiError(400, "context_length_exceeded", f"the model's context length is exceeded: {problem}")


def engine_fault(problem: str) -> ApiError:
    return ApiError(502, "engine_fault", f"the engine {problem}")
