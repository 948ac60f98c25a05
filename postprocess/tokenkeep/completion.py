"""A whole choice, as the sum of its deltas."""

from array import array
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .columns import Columns, as_fields, columns_of, extend
from .events import Alternatives, CallPart, Delta, Finish, Text, TokenError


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
    columns: dict[str, list[Any]] = {}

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
        self.ids = array("I")
        self._logprobs = array("d")
        self._others: Columns = {}
        self._parts: list[tuple[Text | CallPart, bytearray]] = []
        self._open_text: Text | None = None
        self._finish: Finish | None = None

    @property
    def is_empty(self) -> bool:
        return not self.ids and not self._parts

    def add(self, delta: Delta) -> None:
        for event in delta.events:
            if isinstance(event, CallPart):
                self._add_call(event)
                continue
            text = self._open_text
            if text is None or text.end != event.start or text.kind != event.kind:
                text = self._open_text = replace(event)
                self._parts.append((text, bytearray()))
            text.end = event.end
            self._parts[-1][1].extend(event.text.encode())
        self.ids.fromlist(delta.ids)
        self._logprobs.fromlist(delta.logprobs)
        if delta.alternatives or delta.columns:
            others = columns_of(delta)
            others.pop("ids")
            others.pop("logprobs", None)
            extend(self._others, others)
        self._finish = delta.finish

    def events(self) -> list[Text | CallPart]:
        """The events so far, in order. Each unbroken stretch of text, and each call, is merged into one event."""
        events: list[Text | CallPart] = []
        for part, data in self._parts:
            if isinstance(part, Text):
                events.append(replace(part, text=data.decode()))
            else:
                events.append(replace(part, arguments=data.decode()))
        return events

    def total(self) -> Completion:
        if self._finish is None:
            raise TokenError(f"the output broke off after {len(self.ids)} tokens, without a finish")
        events = self.events()
        texts = [event for event in events if isinstance(event, Text)]
        return Completion(
            content="".join(text.text for text in texts if text.kind == "content"),
            reasoning="".join(text.text for text in texts if text.kind == "reasoning"),
            calls=[Call(event.name or "", event.arguments) for event in events if isinstance(event, CallPart)],
            finish=self._finish,
            **as_fields({"ids": self.ids.tolist(), "logprobs": self._logprobs.tolist(), **self._others}),
        )

    def _add_call(self, event: CallPart) -> None:
        self._open_text = None
        if event.name is not None:
            self._parts.append((event, bytearray()))
        for part, arguments in reversed(self._parts):
            if isinstance(part, CallPart) and part.index == event.index:
                arguments.extend(event.arguments.encode())
                return
        raise TokenError(f"call {event.index} has arguments before its name")
