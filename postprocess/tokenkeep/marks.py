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
"""A `Text` is one that a foreign parser made up, and so is not in the ledger."""


class Parser(Protocol):
    at_rest: tuple[TextKind, bytes] | None
    """If it holds nothing back and is reading text: its kind, and a pattern for the bytes that could end that."""

    def feed(self, limit: int, ending: Ending | None) -> list[Mark]:
        """Read the ledger up to the offset `limit`. With an `ending` there is no more, and every byte is marked."""
