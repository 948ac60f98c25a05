"""A run in the terminal."""

import textwrap
from collections.abc import Iterator

from ..words import in_columns
from .listing import HEADINGS
from .overview import Fact
from .view import View

_WIDTH = 100
_SIDES = "<<>>>>><"


def as_text(view: View) -> str:
    if not view.facts:
        return view.caption
    lines = [view.title, *map(_fact, view.facts)]
    lines += ["", view.caption, *_table(view), "To read one: tokenkeep inspect STORE --episode ID"]
    return "\n".join(lines)


def _fact(fact: Fact) -> str:
    start = f"{'!' if fact.needs_a_look else ' '} {fact.topic:<10}"
    return textwrap.fill(fact.text, _WIDTH, initial_indent=start, subsequent_indent=" " * len(start))


def _table(view: View) -> Iterator[str]:
    rows = [[*HEADINGS, view.note_heading], *([*row.cells(), row.note] for row in view.rows)]
    return (f"  {line}" for line in in_columns(rows, _SIDES))
