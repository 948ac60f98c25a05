"""A cumulative engine repeats all earlier tokens in each event. Comparing their bytes is far cheaper than decoding."""

import re

# Within a JSON string these quotes would be escaped, so a match is a key.
_LIST_START = re.compile(rb'"output_(ids|token_logprobs|top_logprobs)": ?\[')


class Repeats:
    def __init__(self) -> None:
        self._items: dict[bytes, bytes] = {}
        """What stood between each list's brackets in the last event."""

    def cut(self, event: bytes) -> bytes:
        """The event as an incremental engine would have sent it. A list that does not go on from the last is kept."""
        pieces: list[bytes] = []
        position = 0
        while start := _LIST_START.search(event, position):
            # The lists hold no strings, so each ends before the next key.
            next_key = event.find(b'"', start.end())
            end = max(start.end(), event.rfind(b"]", start.end(), next_key if next_key >= 0 else None))
            items, known = event[start.end() : end], self._items.get(start[1], b"")
            self._items[start[1]] = items
            if items.startswith(known) and items.startswith(b",", len(known)):
                items = items[len(known) + 1 :]
            pieces += event[position : start.end()], items
            position = end
        return b"".join([*pieces, event[position:]])
