"""What was worked out for earlier requests. An agent sends its whole history again for each short reply."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from .messages import Assistant, Message, start_of_reply

Value = TypeVar("Value")

OBJECTS_PER_JSON_BYTE = 16
"""About how many bytes a tool's definition holds as objects, for each byte of its JSON."""

_ENTRY_BYTES = 600  # the overhead of an entry, with the objects that hold its key and its value
_TURNS_BACK = 4  # how many turns to look back, since another worker may have served the latest ones


class Earlier(NamedTuple):
    """What was kept for the start of a history."""

    messages: int
    value: Any
    size: int
    """The bytes that those messages hold."""


class Cache:
    """A thread-safe cache that evicts the least recently used entries to stay within a number of bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get_all(self, keys: Iterable[Hashable]) -> list[Any]:
        """The value for each key, or None where the key is missing."""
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
        """Store a value. `size` is the bytes that the key and the value hold together."""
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
        """Remove the key's value and return it, or None if the key is missing."""
        with self._lock:
            return self._pop(key)

    def take_earlier(self, topic: Hashable, messages: tuple[Message, ...]) -> Earlier | None:
        """Remove and return what `put_latest` stored for these messages, or for the history before a recent reply."""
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
        """Store a value for these messages in place of `earlier`, since a conversation goes on from its latest turn."""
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
    """The index at which the last reply before `end` starts, or 0 if there is none."""
    while end and not isinstance(messages[end - 1], Assistant):
        end -= 1
    return start_of_reply(messages, end)
