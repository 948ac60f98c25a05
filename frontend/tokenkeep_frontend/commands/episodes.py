"""`tokenkeep episodes`."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.json import encode

from ..episodes.as_json import describe
from ..episodes.export import rows_of
from ..episodes.opening import name_of, open_database, open_store
from ..episodes.records import Episode, Status
from ..episodes.sql.copying import copy
from ..episodes.sql.sqlite.file import is_database
from ..episodes.store import Store
from ..errors import ApiError, CommandError, or_fail
from ..inspection.run.choosing import ORDERS, TRAITS, Filters, Order
from ..inspection.run.entries import Entry, read_run
from ..inspection.run.text_view import as_text
from ..inspection.run.view import view_of
from ..inspection.words import plural
from ..pacing.pieces import pieces_of
from ..terminal import printable, printable_json

_WORST_IN_TERMINAL, _WORST_ON_PAGE = 6, 20
_LISTED_IN_TERMINAL, _LISTED_ON_PAGE = 20, 100


def _choice(text: str, metavar: str, **bounds: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Which episodes", **bounds)


def episodes(
    location: Annotated[
        str, typer.Argument(metavar="STORE", help="The file or URL of `serve --episodes`, even while it is written.")
    ],
    status: Annotated[Status | None, _choice("Only those that are open, or finished.", "STATUS")] = None,
    group: Annotated[str | None, _choice("Only those in this group.", "NAME")] = None,
    min_reward: Annotated[float | None, _choice("Only those with at least this reward.", "NUMBER")] = None,
    max_reward: Annotated[float | None, _choice("Only those with at most this reward.", "NUMBER")] = None,
    max_lag: Annotated[int | None, _choice("Only those at most N weight versions behind.", "N", min=0)] = None,
    has: Annotated[
        list[str] | None,
        _choice(f"Only those with {', '.join(TRAITS)}, a branch's reason, a warning's code, or error:CODE.", "WHAT"),
    ] = None,
    without: Annotated[list[str] | None, _choice("The opposite of --has. Both can be repeated.", "WHAT")] = None,
    sort: Annotated[str | None, _choice(f"By {', '.join(ORDERS)}. -KEY puts the highest first.", "KEY")] = None,
    limit: Annotated[int | None, _choice("Only the first N.", "N", min=1)] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with plots to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each, for scripts.")] = False,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write their samples to this file, as JSON Lines.")
    ] = None,
    copy_to: Annotated[
        str | None, typer.Option(metavar="STORE", help="Copy the whole store to this file or URL, which must be new.")
    ] = None,
) -> None:
    """Show how a run is going, list or export its episodes, or copy its store."""
    if sum(map(bool, (html, as_json, export, copy_to))) > 1:
        raise CommandError("give only one of --html, --json, --export and --copy-to")
    filters = Filters(
        status=status,
        group=group,
        min_reward=min_reward,
        max_reward=max_reward,
        max_lag=max_lag,
        has=has or [],
        without=without or [],
    )
    order, chooses = Order(sort or "id"), bool(filters or sort or limit)
    if copy_to:
        if chooses:
            raise CommandError("--copy-to copies the whole store, so it takes no filter, --sort or --limit")
        print(printable(_copy(location, copy_to)))
        return
    _check_target("--export", export)
    _check_target("--html", html)
    with _reading(location) as store:
        run = read_run(store)
        matching = order.sorted(filters.matching(run.entries))
        if export:
            print(printable(_export(store, [entry.episode for entry in matching[:limit]], export)))
            return
    store_name = printable(name_of(location))
    if as_json:
        for entry in matching[:limit]:
            print(printable_json(encode(_for_scripts(entry))))
    elif html:
        from ..inspection.run.html_view import write_run

        rows = limit or (_LISTED_ON_PAGE if chooses else _WORST_ON_PAGE)
        write_run(html, view_of(run, matching, store_name, shows_worst=not chooses, limit=rows), matching, run.versions)
        print(printable(f"Wrote {html}."))
    else:
        rows = limit or (_LISTED_IN_TERMINAL if chooses else _WORST_IN_TERMINAL)
        print(as_text(view_of(run, matching, store_name, shows_worst=not chooses, limit=rows)))


@contextmanager
def _reading(location: str) -> Iterator[Store]:
    try:
        with closing(open_store(location, writable=False)) as store:
            yield store
    except ApiError as error:
        raise CommandError(f"{name_of(location)}: {error.message}") from None


def _copy(source: str, target: str) -> str:
    with (
        or_fail("nothing was copied", ApiError),
        closing(open_database(source, writable=False)) as reading,
        closing(open_database(target, writable=True)) as writing,
    ):
        count = copy(reading, writing)
        return f"Copied {plural(count, 'episode')} to {name_of(target)}."


def _export(store: Store, found: list[Episode], target: Path) -> str:
    """The file appears whole or not at all."""
    count = 0
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as folder:
            draft = Path(folder, "rows")
            with draft.open("wb") as file:
                for row in rows_of(store, found):
                    file.writelines(pieces_of(row))
                    count += 1
            draft.replace(target)
    except OSError as error:
        raise CommandError(f"cannot write {target}: {error.strerror}") from None
    still_open = sum(episode.status == "open" for episode in found)
    return f"Wrote {target}. Samples: {count:,}. Episodes: {len(found):,}, of which {still_open:,} still open."


def _check_target(flag: str, target: Path | None) -> None:
    if target is None:
        return
    with or_fail(f"cannot write {target}"):
        if is_database(target) or (target.exists() and not target.is_file()):
            raise CommandError(f"{flag} would replace {target}, which is a database or is not a plain file")


def _for_scripts(entry: Entry) -> dict[str, Any]:
    lines = entry.summary.lines
    return describe(entry.episode) | {
        "turns": entry.episode.turns,
        "sampled_tokens": entry.episode.sampled_tokens,
        "roles": _counts([line.role for line in lines]),
        "agents": list(dict.fromkeys(line.agent for line in lines if line.agent)),
        "branches": _counts(entry.branches()),
        "errors": entry.summary.errors,
    }


def _counts(names: list[str]) -> dict[str, int]:
    """The commonest first. Most lists are so short that a `Counter` would take most of the time."""
    if len(names) < 2:
        return dict.fromkeys(names, 1)
    return dict(Counter(names).most_common())
