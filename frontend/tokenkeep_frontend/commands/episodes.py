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
from ..episodes.roles import lines_of
from ..episodes.sqlite.database import is_database
from ..episodes.sqlite.store import SqliteStore
from ..episodes.store import Store
from ..episodes.tree import Outline
from ..errors import ApiError, CommandError
from ..pacing.pieces import pieces_of
from ..terminal import printable, printable_json


def episodes(
    path: Annotated[Path, typer.Argument(help="The file of `serve --episodes`, even while it is written.")],
    export: Annotated[Path | None, typer.Option(help="Write the samples to this file, as JSON Lines.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each, for scripts.")] = False,
) -> None:
    """List the episodes in a store, or export their samples."""
    if export and as_json:
        raise CommandError("--json is for the list, which --export does not print")
    with reading(path) as store:
        if export:
            print(printable(_export(store, export)))
            return
        outlines = filter(None, (store.outline(each.id) for each in store.page()))
        summaries = list(map(_summary, outlines))
    if as_json:
        for summary in summaries:
            print(printable_json(encode(summary)))
    else:
        print(_table(summaries))


@contextmanager
def reading(path: Path) -> Iterator[Store]:
    try:
        with closing(SqliteStore(path, writable=False)) as store:
            yield store
    except ApiError as error:
        raise CommandError(f"{path}: {error.message}") from None


def _export(store: Store, target: Path) -> str:
    """The file appears whole or not at all."""
    if is_database(target) or (target.exists() and not target.is_file()):
        raise CommandError(f"--export would replace {target}, which is not a file of rows")
    found, count = store.page(), 0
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
        "sampled_tokens": outline.sampled_tokens,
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
