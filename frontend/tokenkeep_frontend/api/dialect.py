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
        """The chunk for the token that `run` has just taken. A dialect may override this to make it more cheaply."""
        return self.chunks(choice, run.last_delta())

    @abstractmethod
    def ping(self, choice: int) -> Encoded:
        """A keep-alive event, which may come even before `opening`. `choice` is any choice that has not finished."""

    def take_over(self, early: "Reply") -> None:  # noqa: B027
        """Continue from `early`, the reply that sent pings before there was a plan, so that event numbers carry on."""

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
    """Maps a call's name and arguments to the arguments that we will read when the client sends that call back."""


class Counting(NamedTuple):
    """A route that takes the dialect's request, and only counts its prompt's tokens."""

    route: str
    fields: dict[str, Any]
    """The fields that the route's reply has beside `input_tokens`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect:
    route: str
    parse: Callable[[Body], Request]
    """Reads a body without the checks of `read`. A replay uses it, so that a stricter rule breaks no recording."""
    fields: frozenset[str]
    """The names of the request fields that this dialect supports."""
    history: str | None = None
    """The name of the request field that holds the messages."""
    conventions: Conventions
    counting: Counting | None = None

    def decode(self, data: bytes, *, whole: bool = False) -> Fields:
        """Decode a body. Unless `whole` is set, the history and the tools may stay undecoded, as `Raw`."""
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
        """Parse and check a request's fields. `around` supplies the rest of the `Body`, such as its headers."""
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
        """Read a request whose tokens are only counted. `max_tokens` gets a default, since Messages requires it."""
        return self.read_bytes(data, {}, cache, max_tokens=0).ask
