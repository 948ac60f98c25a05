"""Arguments that the model has put inside one parameter that the tool lacks: `{"input": {"cmd": "ls"}}`."""

import re
from typing import Any

from .bodies.json import encodable, load
from .bodies.schema import STRING, properties_of, types_of

_MEMBER = re.compile(r'\s*"([\w.-]+)"\s*:\s*')
_FIRST_KEY = re.compile(r'\s*(?:"(?P<key>[\w.-]*)(?P<whole>"\s*(?::\s*"?(?: |\\[nrt]?)*(?P<brace>\{)?)?)?)?')
_LONGEST_BEGINNING = 256
_MOST_LAYERS = 4
_USUAL_NAMES = ("arguments", "args", "input", "parameters", "params")


class Wrapper:
    """Holds back a call's JSON, after its first brace, for as long as it may be such a wrapper."""

    def __init__(self, schema: Any, *, typed: bool) -> None:
        self._schema = schema
        self._typed = typed
        self._declared = properties_of(schema)
        self._held: list[str] = []
        self._opened = self._suspected = False
        self.ruled_out = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, text: str) -> str:
        """Returns what can be sent."""
        if not text:
            return ""
        if not self._opened:
            self._opened = True
            self.ruled_out = not text.startswith("{")
            return text if self.ruled_out else "{" + self.feed(text[1:])
        self._held.append(text)
        if self._suspected or self._may_be_one("".join(self._held)):
            return ""
        self.ruled_out = True
        return self.rest()

    def rest(self) -> str:
        """What is held, as it was written."""
        return "".join(self._held)

    def unwrapped(self) -> str | None:
        """The held JSON without its wrapper, or None unless it has one member whose keys the tool all declares."""
        text = self.rest()
        for _ in range(_MOST_LAYERS if self._suspected else 0):
            member = _MEMBER.match(text)
            if not member or member[1] in self._declared:
                break
            inner = text[member.end() :].rstrip().removesuffix("}")
            value = load(inner)
            if isinstance(value, str):
                inner, value = encodable(value), load(value)
            if not isinstance(value, dict):
                break
            text = inner.strip()[1:]
            if self._are_the_arguments(value, member[1]):
                return text
        return None

    def _may_be_one(self, text: str) -> bool:
        found = _FIRST_KEY.match(text, 0, _LONGEST_BEGINNING)
        assert found
        if found["whole"] and found["key"] in self._declared:
            return False
        self._suspected = bool(found["brace"])
        return self._suspected or found.end() == len(text)

    def _are_the_arguments(self, value: dict[str, Any], name: str) -> bool:
        if not value.keys() <= self._declared.keys():
            return False
        if not value:
            return name in _USUAL_NAMES
        if self._typed:
            return True
        # Values inside the wrapper were typed without a schema, so a string such as "42" may have become a number.
        return all(isinstance(each, str) for key, each in value.items() if types_of(self._schema, key) == STRING)
