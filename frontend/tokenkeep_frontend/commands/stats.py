"""`tokenkeep stats`."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ..collection.progress import duration, pace, progress
from ..collection.stats import Figures, Lengths, Watcher, find_datasets
from ..errors import CommandError
from ..terminal import printable, printable_json

_REFRESH = 2
_BAR = 30
_CLEAR = "\x1b[H\x1b[2J"


def stats(
    paths: Annotated[
        list[Path], typer.Argument(help="Folders or files of rows, even while they are written.", metavar="PATH")
    ],
    watch: Annotated[bool, typer.Option("--watch", help="Keep reading what is new, until Ctrl-C.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON, for scripts.")] = False,
) -> None:
    """Show how far each dataset has got, and what is in it."""
    watchers: dict[Path, Watcher] = {}
    with suppress(*[KeyboardInterrupt] if watch else []):
        while True:
            datasets, errors = _read(paths, watchers)
            if as_json:
                document = {"datasets": datasets, "total": _total(datasets), "errors": errors}
                print(printable_json(msgspec.json.encode(document)), flush=True)
            elif datasets:
                print(_CLEAR * (watch and sys.stdout.isatty()) + _report(datasets, len(errors)), flush=True)
            if errors and not (watch and datasets):
                raise CommandError("\n".join(errors))
            if not watch:
                return
            for error in errors:
                print(error, file=sys.stderr)
            time.sleep(_REFRESH)


def _read(paths: list[Path], watchers: dict[Path, Watcher]) -> tuple[list[Figures], list[str]]:
    """The figures and the errors. A dataset that cannot be read does not hide the others."""
    files: dict[Path, Path] = {}
    datasets, errors = [], []
    for path in paths:
        try:
            files |= {file.resolve(): file for file in find_datasets(path)}
        except CommandError as error:
            errors.append(printable(str(error)))
    for file in files.values():
        try:
            datasets.append(watchers.setdefault(file, Watcher(file)).figures())
        except CommandError as error:
            errors.append(printable(str(error)))
    return datasets, errors


def _total(datasets: list[Figures]) -> dict[str, int | None]:
    def known_sum(values: list[int | None]) -> int | None:
        return None if None in values else sum(filter(None, values))

    return {
        "done": sum(each.done for each in datasets),
        "failed": known_sum([each.failed for each in datasets]),
        "samples": known_sum([each.samples for each in datasets]),
        "total_tokens": sum(each.total_tokens for each in datasets),
    }


def _report(datasets: list[Figures], unreadable: int) -> str:
    parts = list(map(_describe, datasets))
    if len(datasets) > 1:
        total = _total(datasets)
        counts = progress(total["samples"], None, total["done"] or 0, total["failed"], total["total_tokens"] or 0)
        without = f", without {unreadable} that could not be read" if unreadable else ""
        parts.append(f"Total of {len(datasets)} datasets{without}: {counts}")
    return "\n".join(parts)


def _counts(counts: dict[str, int] | None) -> str:
    if counts is None:
        return "?"
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"


def _prompts(lengths: Lengths | None) -> str:
    if lengths is None:
        return "?"
    typical = f"mean {lengths.mean:,.1f}, median {lengths.median:,.1f}"
    return f"{typical}, 95th percentile {lengths.p95:,}, longest {lengths.longest:,}"


def _describe(of: Figures) -> str:
    lines = [f"{of.dataset}: {progress(of.samples, of.cap, of.done, of.failed, of.total_tokens)}"]
    if of.done:
        empty = "not in these rows" if of.empty_reasoning_share is None else f"empty in {of.empty_reasoning_share:.1%}"
        age = duration(of.last_row_age_seconds)
        lines += [
            f"  pace       {pace(of.tokens_per_second, of.seconds_left)}, last row {age} ago",
            f"  finish     {_counts(of.finish_reasons)}",
            *([f"  ended      {_counts(of.end_reasons)}"] if of.end_reasons else []),
            f"  reasoning  {empty}",
            f"  warnings   {_counts(of.warnings)}",
            f"  markers    {_counts(of.markers_in_content)}",
            f"  prompt     {_prompts(of.prompt_tokens)}",
            f"  length     mean {of.mean:,.1f}, median {of.median:,.1f}, 95th percentile {of.p95:,}",
        ]
        most = max(count for _, _, count in of.histogram)
        for low, high, count in of.histogram:
            lines.append(f"  {f'{low:,}–{high:,}':>17} {'█' * -(-count * _BAR // most):<{_BAR}} {count:,}")
    if of.unfinished_line:
        lines.append(f"  line {of.unfinished_line} is not whole yet, and is not counted")
    return "\n".join(map(printable, lines)) + "\n"
