"""Where two sequences differ, in linear time. `difflib` takes quadratic time or more, which is minutes for a prompt.

After a mismatch, the two are lined up again at the nearest *anchor*: a stretch that each of them has exactly once.
So boilerplate that repeats, as in tools' schemas, never lines up the wrong places. Where there is no anchor, all
that lies between the common start and the common end is one change.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple


class Change(NamedTuple):
    """These positions of the old sequence were replaced by those of the new. One of the two may be empty."""

    old: range
    new: range


def changes(old: Sequence[Hashable], new: Sequence[Hashable], anchor_length: int = 1) -> Iterator[Change]:
    rest = _trimmed(old, new, Change(range(len(old)), range(len(new))))
    anchors = _anchors(old, new, rest, anchor_length)
    while rest.old or rest.new:
        old_end, new_end = _nearest(anchors, rest)
        yield _trimmed(old, new, Change(range(rest.old.start, old_end), range(rest.new.start, new_end)))
        rest = _trimmed(old, new, Change(range(old_end, rest.old.stop), range(new_end, rest.new.stop)))


def _trimmed(old: Sequence[Hashable], new: Sequence[Hashable], change: Change) -> Change:
    """Without the items at its start and at its end that are the same on both sides."""
    same = _count_same(old, new, zip(change.old, change.new, strict=False))
    old_rest, new_rest = change.old[same:], change.new[same:]
    same = _count_same(old, new, zip(reversed(old_rest), reversed(new_rest), strict=False))
    return Change(old_rest[: len(old_rest) - same], new_rest[: len(new_rest) - same])


def _count_same(old: Sequence[Hashable], new: Sequence[Hashable], pairs: Iterator[tuple[int, int]]) -> int:
    count = 0
    for in_old, in_new in pairs:
        if old[in_old] != new[in_new]:
            break
        count += 1
    return count


def _anchors(old: Sequence[Hashable], new: Sequence[Hashable], within: Change, length: int) -> dict[int, int]:
    """From an anchor's position in the old sequence to its position in the new."""
    in_old, in_new = _unique(old, within.old, length), _unique(new, within.new, length)
    return {position: in_new[stretch] for stretch, position in in_old.items() if stretch in in_new}


def _unique(items: Sequence[Hashable], within: range, length: int) -> dict[Hashable, int]:
    """The position of each stretch of this length that occurs once."""
    positions: dict[Hashable, int] = {}
    repeated = set()
    for position in range(within.start, within.stop - length + 1):
        stretch = tuple(items[position : position + length])
        if positions.setdefault(stretch, position) != position:
            repeated.add(stretch)
    return {stretch: position for stretch, position in positions.items() if stretch not in repeated}


def _nearest(anchors: dict[int, int], rest: Change) -> tuple[int, int]:
    """The anchor that skips the fewest items of both sides together, or else the end of both."""
    best = rest.old.stop, rest.new.stop
    for in_old in rest.old:
        if in_old + rest.new.start > sum(best):
            break
        in_new = anchors.get(in_old, -1)
        if in_new in rest.new and in_old + in_new <= sum(best):
            best = in_old, in_new
    return best
