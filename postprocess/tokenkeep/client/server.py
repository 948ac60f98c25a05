"""Where the server is, and the rules for sending it a call: time-outs, errors, and when to try again."""

import json
import math
import os
import random
import socket
import time
from dataclasses import dataclass
from typing import Any, Generic

import httpx
from msgspec import DecodeError

from .calls import Call, Result
from .errors import ClientError
from .tensors import header_end

DEFAULT_URL = "http://127.0.0.1:8000"
STILL_PAUSED = "If generation is paused, it stays paused until a `paused()` block or an update succeeds."
AT_ONCE = 16
"""At most this many calls are in flight. The rest wait in our own queue, because httpx's takes quadratic time."""

_KEY_VARIABLE = "TOKENKEEP_TRAINER_KEY"
_CONNECT_SECONDS = 10
_HURRIED_SECONDS = 3
_CHEAP_BYTES = 1 << 16  # reading this many needless bytes is cheaper than hanging up and reconnecting
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_PASSING_STATUSES = (408, 429, 502, 503, 504)


def transport_options() -> dict[str, Any]:
    """With a transport of its own, httpx takes no proxy from the environment."""
    # An update has no time-out, so the kernel's probes must find out if the host has died meanwhile.
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    for name in "TCP_KEEPIDLE", "TCP_KEEPINTVL":
        if hasattr(socket, name):
            options.append((socket.IPPROTO_TCP, getattr(socket, name), 15))
    return {"limits": httpx.Limits(max_connections=None, max_keepalive_connections=None), "socket_options": options}


class Server:
    def __init__(self, url: str, key: str | None, timeout: float, retry_for: float) -> None:
        self.url = _root_of(url)
        self.key = _checked_key(key)
        self.timeout = timeout
        self.retry_for = retry_for
        self.has_answered = False


def _root_of(url: str) -> str:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.userinfo or parts.query or parts.fragment:
        raise ValueError("the server's URL cannot have a user, a password, a query or a fragment")
    if parts.scheme not in ("http", "https") or not parts.host:
        raise ValueError(f"the server's URL must be like {DEFAULT_URL}")
    return str(parts).rstrip("/").removesuffix("/v1")


def _checked_key(key: str | None) -> str:
    if key is None:
        key = os.environ.get(_KEY_VARIABLE, "")
    if not isinstance(key, str):
        raise TypeError(f"key must be a string, not {type(key).__name__}")
    key = key.strip()
    if not key:
        raise ValueError(
            f"give the trainer's key as key= or in ${_KEY_VARIABLE}. "
            "It is the server's --trainer-key, or else is in the file PATH.key beside its --episodes PATH"
        )
    if not key.isascii() or not key.isprintable():  # httpx's own error would quote it
        raise ValueError("the trainer's key must be one line of ASCII")
    return key


@dataclass
class Answer:
    status: int
    data: bytearray


class Attempts(Generic[Result]):
    """One call, from its first attempt to its result."""

    def __init__(self, server: Server, call: Call[Result]) -> None:
        self._server, self._call = server, call
        self._timeout, self._retry_for = server.timeout + (call.wait or 0), server.retry_for
        if call.is_hurried:
            self._timeout = min(self._timeout, _HURRIED_SECONDS)
            self._retry_for = min(self._retry_for, _HURRIED_SECONDS)
        self._first_failure: float | None = None
        self._delay = _FIRST_DELAY

    def request(self) -> httpx.Request:
        call = self._call
        headers = {"authorization": f"Bearer {self._server.key}", "content-type": "application/json"}
        silence = None if math.isinf(self._timeout) else self._timeout
        timeout = httpx.Timeout(silence, connect=min(self._timeout, _CONNECT_SECONDS))
        return httpx.Request(
            call.method,
            self._server.url + call.path,
            params=call.query or None,
            headers=headers,
            content=call.body,
            extensions={"timeout": timeout.as_dict()},
        )

    def has_enough(self, answer: Answer) -> bool:
        if self._call.reads_tensors or answer.status != 200:
            return False
        return len(answer.data) > header_end(answer.data) + _CHEAP_BYTES

    def result(self, answer: Answer) -> Result:
        self._server.has_answered = True
        if answer.status != 200:
            error = self._refusal(answer)
            was_deleted = self._call.method == "DELETE" and error.code == "episode_not_found"
            if not (was_deleted and self._first_failure is not None):  # an earlier attempt may have deleted it
                raise error
        try:
            return self._call.read(answer.data)
        except (DecodeError, ValueError, LookupError, TypeError) as error:
            problem = f"the answer to {self._name} is not one of this version of tokenkeep"
            raise ClientError(problem, answer.status) from error

    def delay_after(self, failure: ClientError | httpx.RequestError) -> float:
        """The seconds until the next attempt. If there is to be none, it raises the call's error."""
        now = time.monotonic()
        if self._first_failure is None:
            self._first_failure = now
        if self._may_repeat(failure) and now - self._first_failure < self._retry_for:
            self._delay = min(2 * self._delay, _LONGEST_DELAY)
            return self._delay * random.uniform(0.5, 1)
        if isinstance(failure, ClientError):
            raise failure
        problem = f"{self._name} got no answer: {type(failure).__name__}: {failure}".rstrip(": .")
        if not _is_unsent(failure):
            problem += ". The server may have carried it out"
        raise ClientError(self._without_key(problem)) from failure

    @property
    def _name(self) -> str:
        return f"{self._call.method} {self._server.url}{self._call.path}"

    def _may_repeat(self, failure: ClientError | httpx.RequestError) -> bool:
        repeat = self._call.repeat
        if _is_unsent(failure):
            return self._server.has_answered  # if the server has never answered, the URL is probably wrong
        if not isinstance(failure, ClientError):
            return repeat == "always"
        if repeat == "if_unavailable":
            return failure.status in (429, 503)
        return repeat == "always" and failure.status in _PASSING_STATUSES

    def _refusal(self, answer: Answer) -> ClientError:
        try:
            error = json.loads(answer.data)["error"]
            return ClientError(self._without_key(error["message"]), answer.status, error["code"])
        except (ValueError, LookupError, TypeError, AttributeError):  # a proxy's page, or another server's
            text = " ".join(self._without_key(answer.data.decode(errors="replace")).split())
            return ClientError(f"{self._name} failed: {text[:300] or 'no reason was given'}", answer.status)

    def _without_key(self, text: str) -> str:
        """Redact the key, which a proxy may quote.

        A short key could occur in words, so it is hidden only after `Bearer`.
        """
        key = self._server.key
        if len(key) < 8:
            return text.replace(f"Bearer {key}", "Bearer [key]")
        return text.replace(key, "[key]")


def _is_unsent(failure: Exception) -> bool:
    return isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout)
