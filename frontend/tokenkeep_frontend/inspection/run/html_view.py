"""A run as one page."""

from pathlib import Path

from msgspec.json import encode

from ..html_view import write_page
from ..words import counted, moment, name, number
from .entries import Entry
from .listing import HEADINGS
from .plots import plots_of
from .view import View

_LONGEST_DETAIL = 300
_SHOWN_ERRORS = 3


def write_run(path: Path, view: View, matching: list[Entry], versions: list[str]) -> None:
    plots = plots_of(matching, versions) if matching else []
    write_page(path, "run/page.html", view=view, plots=plots, headings=HEADINGS, details_of=_details)


def _details(entry: Entry) -> list[tuple[str, str]]:
    """What an episode's row unfolds to."""
    episode, summary = entry.episode, entry.summary
    details = [
        ("ID", episode.id),
        ("Started", moment(episode.created, "%Y-%m-%d %H:%M:%S UTC")),
        ("Group", episode.settings.group),
        ("Named rewards", ", ".join(f"{key} {number(reward)}" for key, reward in episode.rewards.items())),
        ("Samples", counted(line.role for line in summary.lines)),
        ("Versions", ", ".join(summary.versions)),
        ("Metadata", episode.metadata is not None and encode(episode.metadata).decode()),
        *(("Error", f"{each.status} {each.code}: {each.message}") for each in summary.errors[-_SHOWN_ERRORS:]),
    ]
    return [(topic, name(text, _LONGEST_DETAIL)) for topic, text in details if text]
