"""Reads the start of a call: its head, its name, and the separator before its arguments."""

import html
import re
from collections.abc import Mapping
from typing import Any

from ..declarations import Braces, Calls, Json, Python, Tags, literals
from .bodies.keys import Keys, tools_joined_to_key
from .garbled import FRAGMENT, WORD, has_word, name_finder, take_garbled
from .scanner import Reading, Scanner

_NAME = re.compile(rb'[^\n<>"`\[\]{}]*')
_FUNCTION_NAME = re.compile(rb"[^\s<>\"`\[\]{}(),]*")
_ID = re.compile(rb"[\w.:-]{0,256}")
_TAG_END = re.compile(rb"""(:\d+)?["']?( ?/?>)?""")


class Heads:
    """Reads names, and marks nothing."""

    def __init__(self, scanner: Scanner, calls: Calls, schemas: Mapping[str, Any]) -> None:
        self._scanner = scanner
        self._format = calls
        self._schemas = schemas
        self._separator, self._tail = literals(calls.separator), literals(calls.tail)
        self._head = literals(calls.head)
        self._body_openers = calls.body.markers[:1]
        if isinstance(calls.body, Braces):
            self._body_openers += (b"(",)
        elif isinstance(calls.body, Json) and not self._separator:
            self._body_openers = (b"{",)
        self._name = _FUNCTION_NAME if isinstance(calls.body, Python) else _name_pattern(calls, schemas)

    def pass_head(self) -> Reading[bool]:
        """Move past the head, and any ID that stands before the name."""
        scanner, calls = self._scanner, self._format
        if not (yield from scanner.expect(*self._head)):
            return False
        if not calls.name_marker:
            return True
        yield from scanner.skip()
        own_id = yield from scanner.ahead(_ID)
        scanner.position += len(own_id)
        return (yield from scanner.expect(calls.name_marker.strip().encode()))

    def read_name(self) -> Reading[str | None]:
        """Read the name after the head, whether it was offered or not, and then its separator."""
        scanner, calls = self._scanner, self._format
        start = scanner.position
        yield from scanner.skip(self._name)
        name = scanner.text_since(start).strip()
        if isinstance(calls.body, Tags) and calls.body.escaped and name not in self._schemas:
            name = html.unescape(name)
        if calls.numbered:
            name = re.sub(r":\d+$", "", name.removeprefix(calls.numbered))
        if name not in self._schemas and len(name.split()) != 1:
            return None
        yield from self._pass_id()
        yield from scanner.skip()
        if self._separator and (yield from scanner.peek(self._separator[0])):
            known = yield from scanner.expect(*self._separator)
        else:  # without a separator, only what follows shows that the name is over
            follows = yield from scanner.peek(*self._tail[-1:], *self._body_openers)
            known = bool(follows) or any(map(scanner.stopped_on, self._tail[-1:]))
        return name if known else None

    def read_garbled(self) -> Reading[str | None]:
        """Find an offered name in a garbled head.

        The other words must be the format's own, and arguments must follow.
        """
        scanner, calls = self._scanner, self._format
        start = scanner.position
        finder = name_finder(literals((*calls.section_open, *calls.head, calls.numbered)))
        if name := (yield from finder.find(scanner, self._offered)):
            yield from self._pass_separator()
            if (yield from scanner.look(self._body_begins(name))):
                return name
        scanner.position = start
        return (yield from self._name_joined_to_key())

    def _pass_id(self) -> Reading[None]:
        markers = literals((self._format.id_marker, self._format.index_marker))
        if markers and (yield from self._scanner.take(*markers)):
            yield from self._scanner.skip(_NAME)

    def _offered(self, word: str) -> str | None:
        if word in self._schemas:
            return word
        if not self._format.numbered:
            return None
        # Proxies allow only letters, digits and underscores in IDs, and a model copies those from its history.
        prefix = _sanitised(self._format.numbered)
        stem, _, number = _sanitised(word).rpartition("_")
        fitting = [name for name in self._schemas if prefix + _sanitised(name) == stem]
        is_an_id = word.startswith(prefix) and number.isdigit()
        return fitting[0] if is_an_id and len(fitting) == 1 else None

    def _pass_separator(self) -> Reading[None]:
        scanner = self._scanner
        yield from self._pass_id()
        if self._separator and (yield from scanner.look(scanner.expect(*self._separator))):
            yield from scanner.expect(*self._separator)
            return
        if tag_end := _TAG_END.match((yield from scanner.ahead(FRAGMENT))):
            scanner.position += tag_end.end()
        yield from self._pass_id()
        for literal in filter(has_word, self._separator):
            yield from scanner.skip()
            if not (yield from scanner.take(literal)) and not (yield from scanner.peek(b"{", *self._tail[-1:])):
                yield from take_garbled(scanner, literal)

    def _body_begins(self, name: str) -> Reading[bool]:
        scanner, body = self._scanner, self._format.body
        yield from scanner.skip()
        # Before JSON, the first literal of a tail may be a code fence that opens.
        tail = self._tail if body.markers else self._tail[-1:]
        ends = (*tail, *literals(self._format.section_close))
        # A self-closing head has no body, so the next call's head may follow at once.
        if (yield from scanner.peek(b"{", *self._body_openers, *ends, self._head[0])):
            return True
        if not isinstance(body, Tags):
            return False
        if body.around_json and (yield from scanner.peek(body.around_json[0].encode())):
            return True
        if (yield from scanner.look(Keys(scanner, body, self._schemas[name]).read_garbled())):
            return True
        return (yield from take_garbled(scanner, self._tail[0]))

    def _name_joined_to_key(self) -> Reading[str | None]:
        """Split a name from its first key, as in `searchquery`, where the model omitted the tag between them."""
        scanner, body = self._scanner, self._format.body
        if self._separator or not isinstance(body, Tags):
            return None
        yield from scanner.expect(*self._head)
        start = scanner.position
        word = (yield from scanner.ahead(WORD)).decode()
        scanner.position += len(word)
        fitting = tools_joined_to_key(word, self._schemas)
        if len(fitting) != 1 or not (yield from scanner.peek(literals(body.before_value)[0])):
            return None
        scanner.position = start + len(fitting[0])
        return fitting[0]


def _name_pattern(calls: Calls, schemas: Mapping[str, Any]) -> re.Pattern[bytes]:
    """The pattern of a name.

    It also stops at the sign that follows names here, unless an offered name has that sign.
    """
    following = "".join((calls.id_marker, calls.index_marker, *calls.separator))
    sign = "(" if isinstance(calls.body, Braces) else following.lstrip()[:1]
    if not sign or sign not in "(:;,|#@=" or any(sign in name for name in schemas):
        return _NAME
    return re.compile(_NAME.pattern.replace(b"[^", b"[^" + sign.encode()))


def _sanitised(text: str) -> str:
    return re.sub(r"\W", "_", text)
