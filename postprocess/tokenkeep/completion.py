"""A whole choice, as the sum of its deltas."""

from array import array
from collections.abc import Iterable

from msgspec import Struct

from .events import Alternatives, Delta, Finish, Text, TokenError


class Call(Struct, frozen=True):
    name: str
    arguments: str


class Completion(Struct, frozen=True, kw_only=True):
    content: str
    reasoning: str
    calls: list[Call]
    ids: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives]
    finish: Finish

    @staticmethod
    def of(deltas: Iterable[Delta]) -> "Completion":
        """Add deltas up to the finish, and take no more."""
        tally = Tally()
        for delta in deltas:
            tally.add(delta)
            if delta.finish:
                break
        return tally.total()


class Tally:
    """A running sum. It keeps arrays and bytes, since a Python object for each token costs five times the memory."""

    def __init__(self) -> None:
        self._text = {"content": bytearray(), "reasoning": bytearray()}
        self._calls: list[tuple[str, bytearray]] = []
        self._ids = array("I")
        self._logprobs = array("d")
        self._alternatives: list[Alternatives] = []
        self._finish: Finish | None = None

    def add(self, delta: Delta) -> None:
        for event in delta.events:
            if isinstance(event, Text):
                self._text[event.kind] += event.text.encode()
                continue
            if event.name is not None:
                self._calls.append((event.name, bytearray()))
            self._calls[event.index][1].extend(event.arguments.encode())
        self._ids.fromlist(delta.ids)
        self._logprobs.fromlist(delta.logprobs)
        self._alternatives += delta.alternatives
        self._finish = delta.finish

    def total(self) -> Completion:
        if self._finish is None:
            raise TokenError(f"the output broke off after {len(self._ids)} tokens, without a finish")
        return Completion(
            content=self._text["content"].decode(),
            reasoning=self._text["reasoning"].decode(),
            calls=[Call(name, arguments.decode()) for name, arguments in self._calls],
            ids=self._ids.tolist(),
            logprobs=self._logprobs.tolist(),
            alternatives=self._alternatives,
            finish=self._finish,
        )
