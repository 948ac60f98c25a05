"""What a dialect is: how it reads a request, encodes a reply, words an error and sends its key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tokenkeep import Delta
from tokenkeep.plain import PlainRun

from ..errors import ApiError
from ..pacing.pieces import Encoded
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.turn import Report, Turn, Usage
from .decoding import decode_request
from .origins import Origins, own_names
from .unsupported import refuse_unsupported


class Progress(Protocol):
    """What a reply may read of a generation that is under way."""

    @property
    def plan(self) -> Plan: ...

    def usage(self) -> Usage: ...

    def report(self, choice: int) -> Report: ...


class Reply(ABC):
    """An encoder: either `whole`, or `opening`, `chunks` for each delta, and `closing` or `failure`."""

    @abstractmethod
    def whole(self, turns: list[Turn]) -> Encoded: ...

    @abstractmethod
    def opening(self) -> Encoded: ...

    @abstractmethod
    def chunks(self, choice: int, delta: Delta) -> Encoded: ...

    def plain_chunk(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> Encoded:
        """For the token that the run has just taken. A dialect may override this with a cheaper way to the same."""
        return self.chunks(choice, run.last_delta())

    @abstractmethod
    def closing(self, turns: list[Turn]) -> Encoded: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Encoded:
        """The event that ends a stream which has begun."""


class Request(Protocol):
    @property
    def origins(self) -> Origins: ...

    def check(self) -> None:
        """Refuse fields that cannot be honoured together."""

    def ask(self, headers: Mapping[bytes, bytes] | None = None) -> Ask: ...

    def reply(self, progress: Progress) -> Reply: ...


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What the routes of one API share."""

    error_body: Callable[[ApiError], bytes]
    keys_in: Callable[[Mapping[bytes, bytes]], list[bytes]]
    """The keys that these headers send. One of them must be right."""
    key_header: str
    """For telling a client how to send it."""
    id_headers: tuple[bytes, ...] = (b"x-request-id",)
    """Where a response has its request's ID."""


class Counting(NamedTuple):
    """A route that takes the dialect's request, and only counts its prompt's tokens."""

    route: str
    fields: dict[str, Any]
    """What its reply has beside `input_tokens`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    route: str
    parse: Callable[[dict[str, Any]], Request]
    """A replay uses this in place of `read`, so that a recording outlives a stricter rule."""
    fields: frozenset[str]
    """Those that it honours."""
    fields_with_state: frozenset[str] = frozenset()
    """Those that it honours only in an episode."""
    conventions: Conventions
    counting: Counting | None = None
    flatten: Callable[[dict[str, Any]], None] | None = None
    """Turns into text, in place, what a model may have nested deeper than a body can be."""

    def decode(self, data: bytes) -> dict[str, Any]:
        return decode_request(data, self.fields, self.flatten)

    def read(self, body: dict[str, Any]) -> Request:
        refuse_unsupported(body, self.fields)
        request = self.parse(body)
        with own_names(request.origins):
            request.check()
        return request
