"""A run as Markdown and as JSON."""

import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import msgspec
import psutil

from .results import Results
from .targets import Target


def hardware() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, gigabytes = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    return f"{name[1] if name else platform.machine()}, {cores} cores, {gigabytes:.0f} GiB; {system}"


def as_json(facts: dict[str, str], targets: list[Target], results: Results) -> bytes:
    verdicts = [msgspec.structs.asdict(target) | {"verdict": target.verdict} for target in targets]
    return msgspec.json.format(msgspec.json.encode({**facts, "targets": verdicts, **msgspec.structs.asdict(results)}))


def as_markdown(facts: dict[str, str], targets: list[Target], results: Results) -> str:
    lines = ["# Benchmark", "", *(f"- {name.capitalize()}: {fact}" for name, fact in facts.items())]
    lines += [
        "",
        "A cell is the median of its repeats, then their range. Every reply was checked.",
        "",
        "## Targets",
        "",
    ]
    lines += table(["Measure", "Measured", "Target", "Result"], map(_target_row, targets))
    for title, rows in results.tables.items():
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        body = ([row, *(_cell(cells.get(column, [])) for column in columns)] for row, cells in rows.items())
        lines += ["", f"## {title}", "", *table(["", *columns], body)]
        if notes := results.notes.get(title):
            lines += ["", *(f"- {note}" for note in notes)]
    return "\n".join(lines) + "\n"


def table(header: list[str], rows: Iterable[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---", *["--:"] * (len(header) - 1)], *rows)]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _target_row(target: Target) -> list[str]:
    measured = "" if target.value is None else number(target.value) + target.unit
    return [target.measure, measured, f"{target.bound} {target.limit:g}{target.unit}", target.verdict]


def _cell(values: list[float]) -> str:
    if len(values) < 2:
        return number(values[0]) if values else ""
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"
