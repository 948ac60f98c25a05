"""`tokenkeep stats`."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ..collection.figures import duration, pace, progress
from ..collection.watching import Figures, Watcher, find_datasets
from ..terminal import printable, printable_json

_REFRESH = 2
_BAR = 30
_CLEAR = "\x1b[H\x1b[2J"


def stats(
    paths: Annotated[list[Path], typer.Argument(help="Folders or files of rows, even while they are written.")],
    watch: Annotated[bool, typer.Option("--watch", help="Keep reading what is new, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON, for scripts.")] = False,
) -> None:
    """Show how far each dataset has got, and what is in it."""
    watchers: dict[Path, Watcher] = {}
    with suppress(*[KeyboardInterrupt] if watch else []):
        while True:
            watchers = {path: watchers.get(path) or Watcher(path) for path in find_datasets(paths)}
            datasets = [watcher.figures() for watcher in watchers.values()]
            if as_json:
                print(printable_json(msgspec.json.encode({"datasets": datasets})), flush=True)
            else:
                print(_CLEAR * (watch and sys.stdout.isatty()) + "\n".join(map(_describe, datasets)), flush=True)
            if not watch:
                return
            time.sleep(_REFRESH)


def _describe(of: Figures) -> str:
    lines = [f"{of.dataset}: {progress(of.samples, of.cap, of.done, of.failed, of.total_tokens)}"]
    if of.done:
        empty = "not in these rows" if of.empty_reasoning_share is None else f"empty in {of.empty_reasoning_share:.1%}"
        age = duration(of.last_row_age_seconds)
        lines += [
            f"  pace       {pace(of.tokens_per_second, of.seconds_left)}, last row {age} ago",
            f"  finish     {', '.join(f'{reason} {count:,}' for reason, count in of.finish_reasons.items())}",
            f"  reasoning  {empty}",
            f"  length     mean {of.mean:,.1f}, median {of.median:,.1f}, 95th percentile {of.p95:,}",
        ]
        most = max(count for _, _, count in of.histogram)
        for low, high, count in of.histogram:
            lines.append(f"  {f'{low:,}–{high:,}':>17} {'█' * -(-count * _BAR // most):<{_BAR}} {count:,}")
    if of.unfinished_line:
        lines.append(f"  line {of.unfinished_line} is not whole yet, and is not counted")
    return "\n".join(map(printable, lines)) + "\n"
