"""One event that arrives in several reads.

With many alternatives, or routed experts, an event can have hundreds of megabytes, nearly all in a few of its values.
Decoding that at once would stall the worker, so those of a large event are taken out and decoded as they arrive.
"""

import re

from msgspec import DecodeError

from ..base import ListFormat
from ..columns.routed_experts import EXPERTS, decode_experts
from .wire import PROMPT_LISTS, Lists

_LARGE = 1 << 17
_LONGEST_START = 256
_WHOLE_NUMBERS = 16  # characters of base64 that hold three int32


class EventBuffer:
    """Gathers an event's bytes, and decodes its long lists as they arrive.

    The prompt's lists are skipped unless they are in `wanted`. A list of more than numbers raises
    `msgspec.DecodeError`.
    """

    def __init__(self, wanted: dict[str, ListFormat]) -> None:
        self.is_large = False
        self._wanted = wanted
        self._formats = PROMPT_LISTS | wanted
        # Within a JSON string these quotes would be escaped, so a match is a key.
        self._start = re.compile(rf'"({"|".join(self._formats)})"\s*:\s*\[|"({EXPERTS})"\s*:\s*"'.encode())
        self._rest = bytearray()
        self._lists: Lists = {}
        self._open_list: str | None = None
        self._unsorted = b""

    def add(self, data: bytes) -> None:
        self._unsorted += data
        self.is_large = self.is_large or len(self._unsorted) > _LARGE
        goes_on = self.is_large
        while goes_on:
            if self._open_list == EXPERTS:
                goes_on = self._read_experts()
            else:
                goes_on = self._read_list(self._open_list) if self._open_list else self._find_list()

    def take(self) -> tuple[bytes, Lists]:
        """The event's JSON with the extracted lists left empty, and those lists by name."""
        return bytes(self._rest) + self._unsorted, self._lists

    def _find_list(self) -> bool:
        """Scan for the start of a list to extract. Returns whether one was found."""
        start = self._start.search(self._unsorted)
        end = start.end() if start else max(0, len(self._unsorted) - _LONGEST_START)
        self._rest += self._unsorted[:end]
        self._unsorted = self._unsorted[end:]
        self._open_list = (start[1] or start[2]).decode() if start else None
        return start is not None

    def _read_list(self, name: str) -> bool:
        """Decode the items so far, and return whether the list has ended.

        The list holds only numbers and nulls, so a quote or a brace must lie beyond its end.
        """
        data = self._unsorted
        beyond = [at for at in (data.find(b'"'), data.find(b"}")) if at >= 0]
        if beyond:
            end = max(0, data.rfind(b"]", 0, min(beyond)))
            if data[end : min(beyond)].strip(b", \t\r\n") != b"]":
                raise DecodeError(f"{name} holds more than numbers")
            self._add_items(name, data[:end])
            self._unsorted, self._open_list = data[end:], None
            return True
        item_end = self._formats[name].item_end
        # A comma that nothing follows yet may be the one after the list.
        at = data.rstrip(b", \t\r\n").rfind(item_end)
        if at >= 0:
            comma = at + len(item_end) - 1
            self._add_items(name, data[:comma])
            self._unsorted = data[comma + 1 :]
        return False

    def _read_experts(self) -> bool:
        """Decode the experts' base64 so far. Returns whether the string has ended."""
        text, quote, rest = self._unsorted.partition(b'"')
        text = text.replace(b"\\", b"")  # JSON may escape a slash
        end = len(text) if quote else len(text) - len(text) % _WHOLE_NUMBERS
        self._lists.setdefault(EXPERTS, []).append(decode_experts(text[:end]))
        self._unsorted = text[end:] + quote + rest
        if quote:
            self._open_list = None
        return bool(quote)

    def _add_items(self, name: str, items: bytes) -> None:
        if name in self._wanted:
            self._lists.setdefault(name, []).extend(self._wanted[name].decode(b"[%s]" % items))
