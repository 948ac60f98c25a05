"""Detects a string that lacks its opening quote. The next quote may close such a string, or open a later one."""

import re

from ..call import Call
from ..scanner import Reading
from .schema import properties_of

_KEY = re.compile(rb""",(?P<space>\s*)["']?(?P<name>[\w.-]+)["']?\s*(?P<sign>[:=])""")
_BEFORE_AN_OPENER = (b":", b"=", b",", b"[", b"{", b"(")
_BEFORE_AN_ITEM = re.compile(rb"[,\[{(]")
_PLAIN_ITEM = re.compile(rb"""(\"{3}|'{3}|["'])(?:\\.|(?!\1)[^\\])*+\1\s*[,\]})]""", re.DOTALL)


class LoneQuote:
    """Serves one call. It scans each stretch between quotes only once, however many values in the stretch ask."""

    def __init__(self, call: Call, quote: bytes) -> None:
        self._call = call
        self._quote = quote
        self._stump = re.compile(rb"[%s]{2}" % re.escape(quote))
        self._end = -1
        self._may_close = False
        self._last_key = self._last_likely_key = -1

    def closes_string(self, *, nested: bool) -> Reading[bool]:
        """Whether the next quote can only be the end of a string that begins here."""
        scanner = self._call.scanner
        start = scanner.position
        if start > self._end:
            yield from self._read_to_quote()
        if not self._may_close or start <= (self._last_key if nested else self._last_likely_key):
            return False
        if self._stump.match(scanner.data, start, self._end):
            return False  # a garbled quote, which would stay in the value
        first = bytes(scanner.data[start : start + 1])
        if first not in (b'"', b"'"):
            return True
        if _PLAIN_ITEM.match(scanner.data, start, self._end):
            return False
        # A plain quote is the value's own only if it has a partner within the value.
        self._may_close = scanner.data.count(first, start, self._end) % 2 == 0
        self._may_close &= not scanner.data.endswith(first, start, self._end)
        return self._may_close

    def _read_to_quote(self) -> Reading[None]:
        call, scanner = self._call, self._call.scanner
        start = scanner.position
        found = yield from scanner.until(self._quote, *call.ends)
        self._end = scanner.position
        text = bytes(scanner.data[start : self._end])
        may_open = text.rstrip().endswith(_BEFORE_AN_OPENER) and _BEFORE_AN_ITEM.search(text)
        self._may_close = found == self._quote and not may_open
        if not self._may_close:
            return
        declared = properties_of(call.schema)
        for key in _KEY.finditer(text):
            self._last_key = start + key.start()
            if key["name"].decode() in declared or (key["sign"] == b":" and not key["space"]):
                self._last_likely_key = self._last_key
