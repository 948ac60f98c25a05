"""What the terminal and the page both show."""

from typing import NamedTuple

from ..words import plural
from .entries import Entry, Run
from .listing import Row, listed, worst
from .overview import Fact, overview


class View(NamedTuple):
    title: str
    facts: list[Fact]
    caption: str
    """The heading of the list, or what to say if no episode is shown."""
    note_heading: str
    rows: list[Row]


def view_of(run: Run, matching: list[Entry], store_name: str, *, shows_worst: bool, limit: int) -> View:
    title = f"{plural(len(run.entries), 'episode')} in {store_name}"
    if len(matching) < len(run.entries):
        title = f"{len(matching):,} of {title}"
    if not matching:
        return View(title, [], "No episode matches." if run.entries else "There are no episodes yet.", "", [])
    facts = overview(matching, run.versions)
    faulty = worst(matching, limit) if shows_worst else []
    if faulty:
        return View(title, facts, "The worst episodes", "why", faulty)
    caption = plural(len(matching), "episode")
    if limit < len(matching):
        caption = f"The first {limit:,} of {caption} (--limit shows more)"
    return View(title, facts, caption, "notes", listed(matching[:limit]))
