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
from ..episodes.records import Selection
from ..episodes.roles import lines_of
from ..episodes.sql.copying import copy
from ..episodes.sql.sqlite.file import is_database
from ..episodes.store import Store
from ..episodes.tree import Outline
from ..errors import ApiError, CommandError, or_fail
from ..pacing.pieces import pieces_of
from ..terminal import printable, printable_json


def episodes(
    location: Annotated[
        str, typer.Argument(metavar="STORE", help="The file or URL of `serve --episodes`, even while it is written.")
    ],
    export: Annotated[Path | None, typer.Option(help="Write the samples to this file, as JSON Lines.")] = None,
    copy_to: Annotated[
        str | None, typer.Option(metavar="STORE", help="Copy it whole to this file or URL, which must be new.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each, for scripts.")] = False,
) -> None:
    """List the episodes in a store, export their samples, or copy the store."""
    if sum(map(bool, (export, copy_to, as_json))) > 1:
        raise CommandError("give only one of --export, --copy-to and --json, which is for the list")
    if copy_to:
        print(printable(_copy(location, copy_to)))
        return
    with reading(location) as store:
        if export:
            print(printable(_export(store, export)))
            return
        outlines = filter(None, (store.outline(each.id) for each in store.page(Selection())))
        summaries = list(map(_summary, outlines))
    if as_json:
        for summary in summaries:
            print(printable_json(encode(summary)))
    else:
        print(_table(summaries))


@contextmanager
def reading(location: str) -> Iterator[Store]:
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
        return f"Copied {count:,} {'episode' if count == 1 else 'episodes'} to {name_of(target)}."


def _export(store: Store, target: Path) -> str:
    """The file appears whole or not at all."""
    if is_database(target) or (target.exists() and not target.is_file()):
        raise CommandError(f"--export would replace {target}, which is not a file of rows")
    found, count = store.page(Selection()), 0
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


def _summary(outline: Outline) -> dict[str, Any]:
    lines = lines_of(outline)
    figures = {
        "turns": len(outline.positions),
        "sampled_tokens": outline.episode.sampled_tokens,
        "roles": dict(Counter(line.role for line in lines).most_common()),
        "agents": list(dict.fromkeys(line.agent for line in lines if line.agent)),
        "branches": dict(Counter(line.branch.reason for line in lines if line.branch).most_common()),
        "errors": outline.errors,
    }
    return describe(outline.episode) | figures


def _table(summaries: list[dict[str, Any]]) -> str:
    if not summaries:
        return "There are no episodes yet."
    rows = [["episode", "status", "turns", "sampled", "reward", "samples", "branches", "errors"]]
    for each in summaries:
        reward = "-" if each["reward"] is None else f"{each['reward']:.4g}"
        figures = [f"{each['turns']:,}", f"{each['sampled_tokens']:,}", reward]
        counts = each["roles"], each["branches"], Counter(error.code for error in each["errors"])
        rows.append([each["id"], each["status"], *figures, *map(_counted, counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>><<<", widths, strict=True))
    return "\n".join(printable(layout.format(*row).rstrip()) for row in rows)


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "-"
