"""What the stages tell one another about the ledger's bytes. No mark holds a token."""

from typing import Literal, Protocol

from msgspec import Struct

from .events import Notice, Text, TextKind

RunKind = Literal["content", "reasoning", "tool_call", "failed_call", "markup", "framing", "stop"]
"""`failed_call` reaches the client as content, but stop strings do not match in it.

`framing` is white space beside a call. It is markup, unless the jail turns that call into text.
"""

Ending = Literal["eos", "token", "string", "length", "abort"]


class Run(Struct, gc=False):
    """The bytes from the last run's end up to `end` are of this kind. A call's run may add to its arguments."""

    kind: RunKind
    end: int
    arguments: str = ""


class CallStart(Struct):
    name: str


class CallEnd(Struct):
    fault: Notice | None


Mark = Run | CallStart | CallEnd | Notice | Text
"""A `Text` mark holds text that one of SGLang's parsers made up, and that is therefore not in the ledger."""


class Rest(Struct, frozen=True):
    """A parser's promise that it has marked every byte, and will treat the next ones alike until `waking` matches."""

    kind: TextKind | Literal["json", "string"]
    """In a call's arguments, `json` is passed on as it is, and a `string` is escaped for JSON."""
    waking: bytes
    """A regular expression for the bytes that the parser must see."""
    framing: int = 0
    """Up to this many trailing newlines are held back, because they are markup if a marker follows them."""


class Parser(Protocol):
    at_rest: Rest | None

    def feed(self, limit: int, ending: Ending | None) -> list[Mark]:
        """Read the ledger up to the offset `limit`. With an `ending` there is no more, and every byte is marked."""
