"""The `jail` path: a stage that holds each call until it is whole and valid."""

from .marks import CallEnd, CallStart, Mark, Run, RunKind


class Jail:
    def __init__(self) -> None:
        self._held: list[Mark] = []  # the call's start, the framing before that, and notices about it
        self._arguments = bytearray()
        self._end = 0
        self._framing: RunKind | None = None
        """How to mark white space right after a call: as text if that call failed, or else as markup."""

    def feed(self, marks: list[Mark]) -> list[Mark]:
        passed: list[Mark] = []
        for mark in marks:
            if not self._held:
                self._outside_call(mark, passed)
            elif type(mark) is Run:
                self._arguments += mark.arguments.encode()
                self._end = mark.end
            elif isinstance(mark, CallEnd):
                if mark.fault:
                    passed += [Run("failed_call", self._end), mark.fault]
                else:
                    passed += [*self._held, Run("tool_call", self._end, self._arguments.decode()), mark]
                self._held, self._arguments = [], bytearray()
                self._framing = "failed_call" if mark.fault else "markup"
            else:
                self._held.append(mark)
        return passed

    def _outside_call(self, mark: Mark, passed: list[Mark]) -> None:
        if type(mark) is not Run:
            (self._held if type(mark) is CallStart else passed).append(mark)
        elif mark.kind != "framing":
            passed.append(mark)
            if mark.kind != "markup":
                self._framing = None
        elif self._framing:
            passed.append(Run(self._framing, mark.end))
        else:
            self._held.append(mark)  # the next mark is its call's start
