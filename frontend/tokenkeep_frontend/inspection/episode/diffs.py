"""Two texts compared word by word: the lines of a short diff, and the long stretches that are the same."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple

from ..words import plural
from .changes import Change, changes

# Chinese has no spaces, and a change at the end of a very long word would be folded away.
_WORD = re.compile(r"\w{1,32}|\W")
_ANCHOR_WORDS = 6  # each space and each mark counts as one
_CONTEXT = 40  # characters on each side of a change
_MOST_CHANGES = 4
_MOST_CHARACTERS, _MOST_LINES = 240, 4  # of one change
_SHORTEST_REPEAT = 400  # characters

Side = Literal["stored", "sent"]


class Piece(NamedTuple):
    text: str
    kind: Literal["same", "changed", "cut"]
    """A `cut` piece is our own note, which says how much of the changes is left out."""


class Line(NamedTuple):
    side: Side | None
    """None for a note on a line of its own."""
    pieces: list[Piece]

    @property
    def sign(self) -> str:
        return {"stored": "-", "sent": "+", None: "⋯"}[self.side]


def diff(stored: str, sent: str, *, whole: bool) -> list[Line]:
    """Each change with the text around it. Unless it is to be `whole`, only the start of the first few."""
    found = _changes_in(stored, sent)
    shown = found if whole else found[:_MOST_CHANGES]
    lines: list[Line] = []
    for group in _groups(shown):
        lines += _excerpt("stored", stored, [change.old for change in group], whole=whole)
        lines += _excerpt("sent", sent, [change.new for change in group], whole=whole)
    if len(shown) < len(found):
        lines.append(note(plural(len(found) - len(shown), "more difference")))
    return lines


def one_sided(side: Side, text: str, *, whole: bool) -> list[Line]:
    """A text that the other side lacks."""
    return _excerpt(side, text, [range(len(text))], whole=whole)


def note(text: str) -> Line:
    return Line(None, [Piece(text, "cut")])


def repeats(stored: str, sent: str) -> Iterator[tuple[int, range]]:
    """The long stretches that both texts have. Each is its start in `stored`, and its range in `sent`."""
    end = Change(range(len(stored), len(stored)), range(len(sent), len(sent)))
    in_stored = in_sent = 0
    for change in *_changes_in(stored, sent), end:
        if change.new.start - in_sent >= _SHORTEST_REPEAT:
            yield in_stored, range(in_sent, change.new.start)
        in_stored, in_sent = change.old.stop, change.new.stop


def worth_reading(sent: str) -> int:
    """How many stored characters to compare with this. Many small requests may branch from one long conversation."""
    return 3 * len(sent) + 20_000


def _changes_in(stored: str, sent: str) -> list[Change]:
    """The texts are compared by words, but the changes' ranges count characters."""
    read = worth_reading(sent)
    old, new = _WORD.findall(stored, 0, read), _WORD.findall(sent)
    if len(stored) > read:
        old.append(stored[read:])
    old_starts, new_starts = ([*accumulate(map(len, words), initial=0)] for words in (old, new))
    return [
        Change(
            range(old_starts[change.old.start], old_starts[change.old.stop]),
            range(new_starts[change.new.start], new_starts[change.new.stop]),
        )
        for change in changes(old, new, _ANCHOR_WORDS)
    ]


def _groups(found: list[Change]) -> list[list[Change]]:
    """Changes whose surroundings would overlap are shown together."""
    groups: list[list[Change]] = []
    for change in found:
        if groups and change.old.start - groups[-1][-1].old.stop <= 2 * _CONTEXT:
            groups[-1].append(change)
        else:
            groups.append([change])
    return groups


def _excerpt(side: Side, text: str, changed: list[range], *, whole: bool) -> list[Line]:
    """The changed parts of one side, and some of the rest of their lines."""
    first, last = changed[0].start, changed[-1].stop
    start = max(first - _CONTEXT, 0)
    *earlier_lines, before = text[start:first].split("\n")
    after, *later_lines = text[last : last + _CONTEXT].split("\n")

    pieces = [Piece("…", "same")] if start and not earlier_lines else []
    position = first - len(before)
    for part in changed:
        pieces.append(Piece(text[position : part.start], "same"))
        pieces += _changed(text[part.start : part.stop], whole=whole)
        position = part.stop
    pieces.append(Piece(after, "same"))
    if last + _CONTEXT < len(text) and not later_lines:
        pieces.append(Piece("…", "same"))
    return _lines(side, pieces)


def _changed(text: str, *, whole: bool) -> list[Piece]:
    """White space is made visible where it could be all that changed."""
    shown = text if whole else "\n".join(text[:_MOST_CHARACTERS].split("\n")[:_MOST_LINES])
    visible = shown.replace("\n", "↵\n")
    if shown.isspace():
        visible = visible.replace(" ", "·")
    pieces = [Piece(visible, "changed")]
    if shown != text:
        pieces.append(Piece(f" ⋯ {plural(len(text) - len(shown), 'more character')} ⋯ ", "cut"))
    return pieces


def _lines(side: Side, pieces: Iterable[Piece]) -> list[Line]:
    lines = [Line(side, [])]
    for piece in pieces:
        for index, text in enumerate(piece.text.split("\n")):
            if index:
                lines.append(Line(side, []))
            if text:
                lines[-1].pieces.append(Piece(text, piece.kind))
    return [line for line in lines if line.pieces]
