"""What a dialect is: how it reads a request, encodes a reply, words an error and sends its key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec import Raw

from tokenkeep import Delta
from tokenkeep.plain import PlainRun

from ..core.cache import Cache
from ..core.conversation import Conversation
from ..core.messages import without_nulls
from ..errors import ApiError
from ..generation.ask import Ask
from ..generation.plan import Plan
from ..generation.turn import Report, Turn, Usage
from ..pacing.pieces import Encoded
from .body import Fields, decode, decode_request
from .conventions import Conventions
from .history import Body
from .resent import Resent
from .unsupported import refuse_image_options, refuse_unsupported

_ALONE = Body({})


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
    def ping(self, choice: int) -> Encoded:
        """An event that says nothing new, even before `opening`. `choice` is one that has not finished."""

    def take_over(self, early: "Reply") -> None:  # noqa: B027
        """Goes on from a reply that could only ping. That matters to a dialect that numbers its events."""

    @abstractmethod
    def closing(self, turns: list[Turn]) -> Encoded: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Encoded:
        """The event that ends a stream which has begun."""


class Request(NamedTuple):
    ask: Ask
    reply: Callable[[Progress], Reply]
    check: Callable[[], None]
    """Refuses fields that cannot be honoured together."""
    echo: Callable[[str, str], str] = lambda name, arguments: arguments
    """From a call's name and arguments, those that are read when the client sends the call back."""


class Counting(NamedTuple):
    """A route that takes the dialect's request, and only counts its prompt's tokens."""

    route: str
    fields: dict[str, Any]
    """What its reply has beside `input_tokens`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    route: str
    parse: Callable[[Body], Request]
    """A replay uses this in place of `read`, so that a recording outlives a stricter rule."""
    fields: frozenset[str]
    """Those that it honours."""
    history: str | None = None
    """The field that has its messages."""
    conventions: Conventions
    counting: Counting | None = None

    def decode(self, data: bytes, *, whole: bool = False) -> Fields:
        """Unless it is wanted `whole`, the history and the tools may stay as bytes."""
        lists = (self.history, "tools") if self.history else ()
        fields = decode_request(data, self.fields, lists)
        if whole:
            fields |= {name: decode(fields[name], where=name) for name in lists if isinstance(fields.get(name), Raw)}
        return fields

    def read_bytes(self, data: bytes, headers: Mapping[bytes, bytes], cache: Cache, **defaults: Any) -> Request:
        resent, fields = Resent(data, self.route, cache), Fields()
        if resent.rest is not data:
            with suppress(ApiError):  # only the whole body can say where the fault is
                fields = self.decode(resent.rest)
        if not isinstance(fields.get(self.history or ""), Raw):
            fields = self.decode(data)
        return self.read(defaults | fields, Body({}, headers, cache, resent))

    def read(self, fields: Fields, around: Body = _ALONE) -> Request:
        """`around` has all that a body has beside its fields."""
        refuse_unsupported(fields, self.fields)
        request = self.parse(around._replace(fields=without_nulls(fields)))
        try:
            request.check()
        except ApiError as error:
            raise error.renamed(request.ask.names) from None
        if isinstance(request.ask.source, Conversation) and request.ask.source.images:
            refuse_image_options(fields)
        return request

    def read_for_counting(self, data: bytes, cache: Cache) -> Ask:
        """Nothing is generated, so no dialect may require a limit."""
        return self.read_bytes(data, {}, cache, max_tokens=0).ask
