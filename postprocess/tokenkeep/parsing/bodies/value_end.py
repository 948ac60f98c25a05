"""Finds where a tagged value ends.

Values are not escaped, so a model that writes a file may write `</parameter>` inside it. Only what follows such a tag
shows whether it ends the value.
"""

import re
from enum import Enum, auto

from ...declarations import Tags, literals
from ..call import Call
from ..garbled import FRAGMENT, take_garbled
from ..scanner import Reading
from .keys import Keys
from .schema import to_json

_SCALAR = re.compile(rb"[-+.\w]{0,32}")
_TAG = re.compile(rb"<[^<>]+>")


class Closer(Enum):
    INTACT = auto()
    GARBLED = auto()
    MISSING = auto()


class ValueEnd:
    """Judges the markers in one value. It does so with repairs off too, so that a mistake is never taken for text."""

    def __init__(self, call: Call, tags: Tags, keys: Keys, key: str) -> None:
        self._call = call
        self._scanner = call.scanner
        self._keys = keys
        self._closer = closer = literals(tags.after_value)[0]
        self._key_opener = literals(tags.before_key)[0]
        self._own_closer = f"</{key}>".encode()
        self._keys_start_lines = tags.after_value[-1] == "\n"
        # A garbled closer begins as the real one does, unless one of its first two bytes is what it lacks.
        beginnings = (closer[:2], closer[1:], closer[:1] + closer[2:])
        self.markers = self._scanner.markers(closer, self._key_opener, *beginnings, *call.ends)
        self.in_doubt = False
        """A closer that ended a line was taken for text. It may have been the real one."""
        self._quotes_a_call = False
        self._text_until = 0

    def read(self, marker: bytes) -> Reading[Closer | None]:
        """At one of the `markers`: move past the closer if the value ends here, and else past the marker."""
        scanner, edges = self._scanner, self._call.edges
        after_marker = scanner.position + len(marker)
        if marker == self._closer:
            scanner.position = after_marker
            if (yield from scanner.look(self._may_follow_closer())):
                return Closer.INTACT
            self.in_doubt |= bool((yield from scanner.peek(b"\n")))
        elif marker in edges.openers:
            if (yield from scanner.look(self._opens_key(marker))):
                return Closer.MISSING
            self._quotes_a_call = True
        elif marker in edges.closers and self._quotes_a_call:
            self._quotes_a_call = marker != edges.closers[-1]
        elif marker == self._key_opener or marker in edges.closers:
            if (yield from scanner.look(self._shows_value_is_over())):
                return Closer.MISSING
        elif (yield from self._take_garbled_closer()) and (yield from scanner.look(self._shows_value_is_over())):
            return Closer.GARBLED
        scanner.position = after_marker
        return None

    def has_part_of_closer(self, text: bytearray) -> bool:
        """Whether the text holds a tag of a multi-tag closer.

        Such a closer is not repaired, and would stay in the value.
        """
        tags = _TAG.findall(self._closer)
        return len(tags) > 1 and any(tag in text for tag in tags)

    def _take_garbled_closer(self) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.ahead(FRAGMENT)) == self._own_closer:
            scanner.position += len(self._own_closer)
            return True
        return (yield from take_garbled(scanner, self._closer))

    def _may_follow_closer(self) -> Reading[bool]:
        scanner, call = self._scanner, self._call
        yield from scanner.skip()
        tags = (self._key_opener, *self._keys.tags_after, call.edges.closers[0])
        if (yield from scanner.peek(*tags)) or any(map(scanner.ends_inside, tags)):
            return True
        # The markup that follows may itself be garbled.
        if (yield from scanner.peek(*call.ends)):
            return (yield from self._call_ends())
        if self._is_in_place_for_key() and (yield from scanner.look(self._keys.read_garbled())):
            return True
        return (yield from take_garbled_tail(call))

    def _shows_value_is_over(self) -> Reading[bool]:
        """Whether the value ends here without an intact closer. That takes an intact awaited key, or the call's end."""
        scanner = self._scanner
        yield from scanner.skip()
        if (yield from scanner.peek(*self._call.edges.closers)):
            return not self._quotes_a_call and (yield from self._call_ends())
        if not (yield from scanner.peek(self._key_opener)):
            return False
        in_place = self._is_in_place_for_key() or scanner.has_added_token(len(self._key_opener))
        key = yield from self._keys.read(self._call.ends)
        if key is None or key.name not in self._keys.awaited:
            return False
        if in_place:
            return True
        # In the middle of a line, the value may only be quoting the tag. The tag is real if a scalar, such as a number,
        # and a closer follow it.
        yield from scanner.skip()
        scalar = yield from scanner.ahead(_SCALAR)
        scanner.position += len(scalar)
        if to_json(scalar.decode(), key.types).startswith('"') or not (yield from scanner.expect(self._closer)):
            return False
        return (yield from self._may_follow_closer())

    def _opens_key(self, calls_opener: bytes) -> Reading[bool]:
        """Whether a call's opener stands for a key's opener here. Only a closing tag after the key can show that."""
        if not self._keys.tags_after:
            return False
        self._scanner.position += len(calls_opener)
        key = yield from self._keys.read_after_opener(self._call.ends)
        return key is not None and key.name in self._keys.awaited

    def _is_in_place_for_key(self) -> bool:
        return not self._keys_start_lines or self._scanner.starts_line()

    def _call_ends(self) -> Reading[bool]:
        scanner, edges = self._scanner, self._call.edges
        start = scanner.position
        if (yield from self._call.is_over()):
            return True
        _, last_closer, after = scanner.data[start : scanner.position].rpartition(edges.closers[-1])
        if not last_closer or b"\n" not in after or start < self._text_until:
            return False
        # Text on the next line follows the call, unless the value's closer is still to come.
        marker = yield from scanner.until(self._closer, *edges.openers, *edges.fences)
        self._text_until = scanner.position
        return marker != self._closer and (bool(marker) or scanner.at_eos)


def take_garbled_tail(call: Call) -> Reading[bool]:
    """Move past a misspelling of the literal that ends the arguments, if the call's end follows it."""
    scanner = call.scanner
    if not (yield from take_garbled(scanner, call.edges.closers[0])):
        return False
    yield from scanner.skip()
    return bool((yield from scanner.peek(*call.ends))) or scanner.at_eos
