"""The tags that name an argument."""

import html
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...declarations import Tags, literals
from ..garbled import FRAGMENT, has_word, name_finder, take_garbled
from ..scanner import Reading, Scanner
from .schema import ANY, STRING, Types, properties_of, types_of

_FLAGS = rb"true|false|string|number|boolean|null|object|array"
_TAG_END = re.compile(rb"""["']?(?: ?\w+=["']?(?P<flag>%s)["']?)?(?P<bracket>["' /]*>)?""" % _FLAGS)


class Key(NamedTuple):
    name: str
    types: Types


def tools_joined_to_key(word: str, schemas: Mapping[str, Any]) -> list[str]:
    """The tools whose name, with one of their keys right behind it, spells this word."""
    return [
        name
        for name, schema in schemas.items()
        if word.startswith(name) and word.removeprefix(name) in properties_of(schema)
    ]


class Keys:
    """Reads one call's keys, each up to where its value begins, and marks nothing."""

    def __init__(self, scanner: Scanner, tags: Tags, schema: Any) -> None:
        self.awaited = set(properties_of(schema))
        """The declared keys that the call has not given yet. Only these can justify a repair."""
        self._scanner = scanner
        self._tags = tags
        self._schema = schema
        self._before_key, self._before_value = literals(tags.before_key), literals(tags.before_value)
        self.tags_after = tuple(filter(has_word, self._before_value))
        """The tags between a key and its value. Some formats have only punctuation there."""

    def read(self, ends: tuple[bytes, ...]) -> Reading[Key | None]:
        """Read a key, declared or not, if its tags are intact."""
        if not (yield from self._scanner.expect(*self._before_key)):
            return None
        return (yield from self.read_after_opener(ends))

    def read_after_opener(self, ends: tuple[bytes, ...]) -> Reading[Key | None]:
        scanner, tags = self._scanner, self._tags
        yield from scanner.skip()
        start = scanner.position
        yield from scanner.until(*tags.markers, *ends, b"\n")
        name, flag = scanner.text_since(start).strip(), None
        if not (yield from scanner.expect(*self._before_value)):
            return None
        if (attribute := tags.string_flag or tags.type_flag) and attribute in name:
            name, _, flag = name.partition(attribute)
        if name not in self.awaited and re.search('[<>"]', name):
            return None  # the tag's `>` is missing, so the name ran on to a later tag
        return self._key(html.unescape(name) if tags.escaped and name not in self.awaited else name, flag)

    def read_garbled(self) -> Reading[Key | None]:
        """Read an awaited key from garbled tags, if enough of them is left to show where the value begins."""
        scanner = self._scanner
        opened = yield from scanner.peek(self._before_key[0][:1])
        name = yield from name_finder(self._before_key).find(scanner, self._if_awaited)
        if name is None or not (tag_end := _TAG_END.match((yield from scanner.ahead(FRAGMENT)))):
            return None
        scanner.position += tag_end.end()
        closed = bool(tag_end["bracket"])
        for literal in self.tags_after:
            closed |= yield from self._take_tag(literal)
        if not closed and not (opened and (tag_end[0] or (yield from scanner.peek(b"\n")))):
            return None
        attribute = self._tags.string_flag or self._tags.type_flag
        if attribute and not closed and (yield from scanner.peek(attribute.strip('"').encode())):
            return None  # the tag goes on, and where it ends is not clear
        has_flag = tag_end["flag"] and attribute
        return self._key(name, tag_end["flag"].decode() if has_flag else None)

    def _take_tag(self, literal: bytes) -> Reading[bool]:
        scanner = self._scanner
        if "\n" in self._tags.before_value:
            yield from scanner.take(b"\n")
        if (yield from scanner.take(literal, literal.removeprefix(b'"'))):
            return True
        literal = literal.removeprefix(b'"')  # the key's closing quote has been read
        written = yield from scanner.ahead(FRAGMENT)
        if written.startswith(literal[:-1]) and len(written) > len(literal) + 1:
            scanner.position += len(literal) - 1  # any bracket further on is the value's own
            return True
        return (yield from take_garbled(scanner, literal))

    def _if_awaited(self, word: str) -> str | None:
        return word if word in self.awaited else None

    def _key(self, name: str, flag: str | None) -> Key:
        if flag is None:
            return Key(name, types_of(self._schema, name))
        return Key(name, STRING if flag in ("true", "string") else ANY)
