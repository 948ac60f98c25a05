"""One tool call, while it is being read."""

from codecs import utf_8_decode
from collections.abc import Mapping
from typing import Any

from ..events import Notice
from ..marks import CallEnd, CallStart, Run
from .pen import Pen
from .scanner import Scanner


class Call:
    """What a body's reader needs: where the call must end, and somewhere to put its name and arguments.

    Nothing is marked before the name is known. `closers` end the call wherever its structure is read; of those,
    `fences` end it even inside a string.
    """

    def __init__(
        self,
        scanner: Scanner,
        pen: Pen,
        schemas: Mapping[str, Any],
        closers: tuple[bytes, ...],
        fences: tuple[bytes, ...],
    ) -> None:
        self.scanner = scanner
        self.schemas = schemas
        self.closers = closers
        self.fences = fences
        self.name: str | None = None
        self.valid = True
        self._pen = pen
        self._start = scanner.position

    def open(self, name: str) -> None:
        self.name = name
        self._pen.mark("markup", self._start)
        self._pen.marks.append(CallStart(name))
        if name not in self.schemas:
            self._pen.marks.append(Notice("unknown_tool", f"the model called {name!r}, which was not offered"))
        self.add("")

    def add(self, arguments: str, end: int | None = None) -> None:
        """The bytes up to `end`, or all that were read, are the call's, and add this much to its arguments."""
        pen = self._pen
        pen.marked = self.scanner.position if end is None else end
        pen.marks.append(Run("tool_call", pen.marked, arguments))

    def decode(self, start: int, end: int, *, last: bool) -> tuple[str, int]:
        """The whole characters between two offsets, and where they end."""
        text, used = utf_8_decode(self.scanner.data[start:end], "replace", last)
        return text, start + used

    def close(self, *, cut_short: bool) -> None:
        fault = None
        if cut_short:
            fault = Notice("truncated_call", f"the output ended inside the call to {self.name!r}")
        elif not self.valid:
            fault = Notice("invalid_arguments", f"the arguments of the call to {self.name!r} are not a JSON object")
        self._pen.marks.append(CallEnd(fault))


def schemas_of(tools: Any) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
