"""What was worked out for earlier requests. An agent sends its whole history again for each short reply."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from .messages import Assistant, Message, start_of_reply

Value = TypeVar("Value")

OBJECTS_PER_JSON_BYTE = 16
"""About how many bytes a tool's definition holds as objects, for each byte of its JSON."""

_ENTRY_BYTES = 600  # for an entry itself, and the objects that its key and its value are in
_TURNS_BACK = 4  # another worker may have served the latest ones


class Earlier(NamedTuple):
    """What was kept for the start of a history."""

    messages: int
    value: Any
    size: int
    """Of those messages."""


class Cache:
    """It forgets what was used least recently, to stay within a number of bytes. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get_all(self, keys: Iterable[Hashable]) -> list[Any]:
        """None for each that is not there."""
        entries, values = self._entries, []
        with self._lock:
            for key in keys:
                entry = entries.get(key)
                if entry:
                    entries.move_to_end(key)
                values.append(entry[0] if entry else None)
        return values

    def get_or_make(self, key: Hashable, make: Callable[[], Value], size_of: Callable[[Value], int]) -> Value:
        value: Value | None = self.get_all([key])[0]
        if value is None:
            value = make()
            self.put(key, value, size_of(value))
        return value

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """`size` is that of what both hold."""
        size += _ENTRY_BYTES
        if size > self.capacity:
            return
        with self._lock:
            self._pop(key)
            self._entries[key] = value, size
            self.size += size
            while self.size > self.capacity:
                self.size -= self._entries.popitem(last=False)[1][1]

    def take(self, key: Hashable) -> Any:
        """Takes it out. None if it is not there."""
        with self._lock:
            return self._pop(key)

    def take_earlier(self, topic: Hashable, messages: tuple[Message, ...]) -> Earlier | None:
        """Takes out what `put_latest` kept for these messages, or for those before one of their last replies."""
        count, tries = len(messages), _TURNS_BACK
        while self._entries and count and tries:
            earlier: Earlier | None = self.take((topic, messages[:count]))
            if earlier:
                return earlier
            count, tries = _start_of_last_reply(messages, count), tries - 1
        return None

    def put_latest(
        self, topic: Hashable, messages: tuple[Message, ...], earlier: Earlier | None, value: Any, size: int
    ) -> None:
        """In place of `earlier`, since a conversation goes on from its latest turn."""
        if not self.capacity:
            return
        count, held = (earlier.messages, earlier.size) if earlier else (0, 0)
        held += sum(message.size() for message in messages[count:])
        self.put((topic, messages), Earlier(len(messages), value, held), held + size)

    def _pop(self, key: Hashable) -> Any:
        value, size = self._entries.pop(key, (None, 0))
        self.size -= size
        return value


NO_CACHE = Cache(0)


def _start_of_last_reply(messages: tuple[Message, ...], end: int) -> int:
    """Of those before `end`. It is 0 if there is none."""
    while end and not isinstance(messages[end - 1], Assistant):
        end -= 1
    return start_of_reply(messages, end)
