"""Calls that are the items of a list, such as `[f(x=1), g()]` or a JSON array."""

from ..declarations import literals
from .call import Call, damaged
from .frame import FrameReader
from .scanner import Reading


class ListReader(FrameReader):
    """No marker shows where an item begins, so a broken one takes the rest of its list with it."""

    def read(self) -> Reading[bool]:
        scanner, calls = self._scanner, self._format
        yield from self._begin()
        opening = literals(calls.section_open)[0 if self._wrapped else 1 :]
        if not (yield from scanner.expect(*opening)):
            return (yield from self._fail())
        yield from scanner.skip()
        while True:
            call = self._new_call()
            whole = yield from self._item(call)
            if call.name is None:
                return (yield from self._fail())
            if not (yield from self._accept(call, whole=whole)):
                return False
            if not whole:
                return True
            call.add("")
            call.close(cut_short=False)
            if (yield from self._ends_after(call)):
                return True

    def _item(self, call: Call) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from self._heads.pass_head()):
            return False
        if not self._format.body.holds_name:
            if (name := (yield from self._heads.read_name())) is None:
                return False
            call.open(name)
        if not (yield from self._read_body(call)):
            return False
        for literal in self._tail:
            yield from scanner.skip()
            yield from scanner.take(literal)  # the arguments have shown their own end
        return True

    def _ends_after(self, call: Call) -> Reading[bool]:
        """Move past what follows an item: up to the next, or through the list's closers."""
        scanner = self._scanner
        yield from scanner.skip()
        if self._format.between.strip() and (yield from scanner.take(self._format.between.strip().encode())):
            self._pass_markup()
            yield from scanner.skip()
        self._pass_markup()
        if not (yield from scanner.peek(*self._section_close, *self._outer)) and not self._is_cut_in_closer():
            return False
        for literal in self._section_close:
            yield from self._pass_closer(call, literal)
        call.warn_of_slips()
        return True

    def _pass_closer(self, call: Call, literal: bytes) -> Reading[None]:
        scanner = self._scanner
        start = scanner.position
        is_optional = literal == self._section_close[-1] and (self._format.bare or not self._wrapped)
        if not is_optional:
            yield from scanner.skip()
        if (yield from scanner.take(literal)):
            self._pass_markup()
        elif scanner.ends_inside(literal):
            scanner.position = scanner.limit
            self._pass_markup()
        else:
            scanner.position = start
            if not is_optional:
                call.note(damaged(literal))

    def _is_cut_in_closer(self) -> bool:
        return self._scanner.exhausted or any(map(self._scanner.ends_inside, self._section_close))

    def _pass_markup(self) -> None:
        self._pen.mark("markup", self._scanner.position)

    def _own_edges(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """Leave out the list's brackets, because values contain brackets too."""
        return tuple(last for last in self._section_close[-1:] if len(last) > 1), (self._format.opener,)

    def _after_broken_call(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        return self._section_close[-1:] if self._wrapped else self._section_close[:1], self._outer
