"""The `jail` path: a stage that holds each call until it is whole and valid."""

from .marks import CallEnd, CallStart, Mark, Run


class Jail:
    def __init__(self) -> None:
        self._held: list[Mark] = []  # the call's start, and notices about it
        self._arguments = bytearray()
        self._end = 0

    def feed(self, marks: list[Mark]) -> list[Mark]:
        passed: list[Mark] = []
        for mark in marks:
            if not self._held:
                (self._held if type(mark) is CallStart else passed).append(mark)
            elif type(mark) is Run:
                self._arguments += mark.arguments.encode()
                self._end = mark.end
            elif isinstance(mark, CallEnd):
                if mark.fault:
                    passed += [Run("failed_call", self._end), mark.fault]
                else:
                    passed += [*self._held, Run("tool_call", self._end, self._arguments.decode())]
                self._held, self._arguments = [], bytearray()
            else:
                self._held.append(mark)
        return passed
