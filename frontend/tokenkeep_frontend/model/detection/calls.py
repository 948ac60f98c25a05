"""Learning the frame of calls: the literals between the names and bodies of two known ones."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tokenkeep.declarations import Block, Calls, Layout

from .bodies import Found, find_body
from .phrases import Phrases, shared_end, shared_start, without_end
from .turns import NUMBERED, Call, Turn, call_id

_INDEX = re.compile(r"""(["']? \w+=["']?)[01]\b(.*)""", re.DOTALL)


class _Place(NamedTuple):
    start: int
    after_name: str
    body: Found


class _Frame(NamedTuple):
    section_open: Layout
    head: Layout
    tail: Layout
    between: str
    section_close: Layout


def learn_calls(turn: Turn, block: Block | None, phrases: Phrases, *, short_ids: bool) -> Iterator[Calls]:
    """Guesses, for the samples to judge. `turn` has one or two plain calls, and nothing else."""
    text = _without_block(turn.output, block)
    is_numbered = f"{NUMBERED}{turn.calls[0].name}:0" in text
    if is_numbered:
        text = re.sub(rf"{re.escape(NUMBERED)}(\w+):\d", r"\1", text)
    places = [place for call in turn.calls if (place := _find(text, call, phrases))]
    if len(places) < len(turn.calls):
        return
    frame = _frame(text, places, phrases)
    separator, id_marker, index_marker = places[0].after_name, "", ""
    if call_id(0) in separator:
        id_marker, _, separator = separator.partition(call_id(0))
    elif index := _INDEX.fullmatch(separator):
        index_marker, separator = index.groups()
    for body in places[0].body.bodies:
        with suppress(ValueError):  # no declaration has this shape
            yield Calls(
                section_open=frame.section_open,
                head=frame.head,
                separator=phrases.of(separator),
                body=body,
                tail=frame.tail,
                between=frame.between,
                section_close=frame.section_close,
                numbered=NUMBERED if is_numbered else "",
                id_marker=id_marker,
                index_marker=index_marker,
                short_ids=short_ids,
            )


def _without_block(text: str, block: Block | None) -> str:
    text = text.strip()
    if block:
        for marker in block.open, block.close, block.answer_open, block.answer_close:
            text = text.removeprefix(marker).lstrip()
        for marker in block.turn_close, block.answer_close:
            text = text.removesuffix(marker).rstrip()
    return text


def _find(text: str, call: Call, phrases: Phrases) -> _Place | None:
    if not (found := find_body(text, call, phrases)):
        return None
    if found.bodies[0].holds_name:
        return _Place(found.start, "", found)
    start = text.rfind(call.name, 0, found.start)
    return _Place(start, text[start + len(call.name) : found.start], found) if start >= 0 else None


def _frame(text: str, places: list[_Place], phrases: Phrases) -> _Frame:
    """What stands before both calls is a head, and after both a tail. The rest at either end is the section's."""
    first, last = places[0], places[-1]
    before, after = phrases.of(text[: first.start]), phrases.of(text[last.body.end :])
    if first is last:
        return _Frame((), _opening(before, phrases), after, "", ())
    middle = phrases.of(text[first.body.end : last.start])
    head = shared_end(before, middle)
    middle = without_end(middle, head)
    tail = shared_start(middle, after)
    section_open = _opening(without_end(before, head), phrases)
    head = head if section_open else _opening(head, phrases)
    return _Frame(section_open, head, tail, "".join(middle[len(tail) :]), after[len(tail) :])


def _opening(layout: Layout, phrases: Phrases) -> Layout:
    """A word alone would open a call in prose, so it counts only together with what follows it."""
    return ("".join(layout),) if layout and not phrases.is_marker(layout[0]) else layout
