"""The two kinds of failure: `CommandError` ends a command, and `ApiError` fails a request."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

ABORTED = "engine_aborted"
FAULT = "engine_fault"
UNREACHABLE = "engine_unreachable"
TOO_LONG = "context_length_exceeded"
NO_ADAPTER = "adapter_not_found"

_Kinds = type[Exception] | tuple[type[Exception], ...]
_FINAL_CODES = ("engine_key", "engine_mismatch", "recording_ended", "recording_damaged")


class CommandError(Exception):
    """A command cannot go on. The message says why, and what to do."""


@contextmanager
def or_fail(problem: str = "", kind: _Kinds = OSError, advice: str = "") -> Iterator[None]:
    """Ends the command on an error of this kind, with its cause after the `problem`."""
    try:
        yield
    except kind as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise CommandError(": ".join(filter(None, (problem, cause))) + (advice and f". {advice}")) from None


class ApiError(Exception):
    """A request failed. `code` is ours alone and safe to log; `message` may quote the request.

    If it is `retryable`, the engine was at fault and the same job may succeed later.
    """

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, *, retryable: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retryable = retryable

    @property
    def is_final(self) -> bool:
        """Whether the client's request is bound to fail again."""
        return self.code in _FINAL_CODES or (self.status < 500 and self.status not in (408, 429))

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """The error under the client's own name for its field, if `names` maps `param` to one."""
        name = names.get(self.param or "")
        if name is None:
            return self
        problem = self.message.removeprefix(f"{self.param}: ")
        return ApiError(self.status, self.code, f"{name}: {problem}", name, retryable=self.retryable)

    def adding(self, sentence: str) -> "ApiError":
        kind = EngineDown if isinstance(self, EngineDown) else ApiError
        message = f"{self.message.rstrip('.')}. {sentence}"
        return kind(self.status, self.code, message, self.param, retryable=self.retryable)


class EngineDown(ApiError):
    """No request can be served now, whatever the last health check said."""


class TextOnly(ApiError):
    """A request has an image, and the model or its engine takes none."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(400, "invalid_request", f"{param}: {problem}", param)


class TooLong(ApiError):
    """The context is full. LiteLLM recognises this error by the words "context length", so no other error has them."""

    def __init__(self, prompt: int, limit: int, output: int = 0) -> None:
        """Where tokenizing stopped early, `prompt` is the count so far."""
        self.prompt, self.limit, self.output = prompt, limit, output
        asked = f"the prompt has {prompt}" + (f" and the output needs {output}" if output else "")
        super().__init__(400, TOO_LONG, f"this model's maximum context length is {limit} tokens, but {asked}")


def bad_request(param: str | None, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param}: {problem}" if param else problem, param)


def engine_fault(problem: str) -> ApiError:
    return ApiError(502, FAULT, f"the engine {problem}", retryable=True)


def images_miscounted(counted: int, made: int | None) -> ApiError:
    """This error is not retryable: the same job would fail again. A new request counts its images anew."""
    return ApiError(
        502, FAULT, f"the engine made {made} tokens of a prompt with images that it had counted as {counted}"
    )


def engine_aborted() -> ApiError:
    return ApiError(503, ABORTED, "the engine aborted the request; allow_partial keeps its tokens", retryable=True)


def engine_unreachable(cause: object) -> ApiError:
    return EngineDown(502, UNREACHABLE, f"the engine is unreachable: {cause}", retryable=True)


def engine_unavailable(message: str) -> ApiError:
    return ApiError(503, "engine_unavailable", message, retryable=True)


def engine_timeout(message: str = "the engine did not answer in time") -> ApiError:
    return ApiError(504, "engine_timeout", message, retryable=True)
