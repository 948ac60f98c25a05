"""The CPU that `tokenkeep episodes` takes from its start to its exit, on SQLite and on PostgreSQL."""

import tempfile
from pathlib import Path

from .. import postgres, processes
from ..bench import Bench
from ..replies import Incomplete
from .filling import fill

TABLE = "A run"
CPU = "ms of CPU"
OVERVIEW = "10,000 episodes in SQLite: overview"


def measure(bench: Bench) -> None:
    count = 400 if bench.quick else 10_000
    bench.results.note(TABLE, "One episode in five branches. On average it has 8 turns and 3,600 tokens.")
    bench.results.note(TABLE, "A short episode has 2 turns, besides any branch.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _measure_store(bench, "episodes in SQLite", str(folder / "small.db"), 10, folder)
        _measure_store(bench, "short episodes in SQLite", str(folder / "short.db"), count, folder, turns=2)
        _measure_store(bench, "episodes in SQLite", str(folder / "large.db"), count, folder)
        if not postgres.is_installed():
            bench.results.note(TABLE, "PostgreSQL is not installed.")
            return
        bench.results.note(TABLE, "The CPU of PostgreSQL's server is not counted.")
        with postgres.Postgres(fsync="off") as server:
            _measure_store(bench, "episodes in PostgreSQL", server.new_database(), count, folder)


def _measure_store(bench: Bench, kind: str, store: str, count: int, folder: Path, turns: int | None = None) -> None:
    fill(store, count, turns=turns)
    page, rows = str(folder / "run.html"), str(folder / "rows.jsonl")
    # The flags, a text with how often the output must hold it, and the repeats.
    commands = {
        "overview": ([], f"{count:,} episodes in", 1, 5),
        "`--json`": (["--json"], "\n", count, 5),
        "`--html`": (["--html", page], "Wrote", 1, 5),
        "`--export` of one group": (["--export", rows, "--group", "task-0"], "Episodes: 8,", 1, 3),
        "`--export`": (["--export", rows], f"Episodes: {count:,},", 1, 1),
    }
    for name, (flags, text, times, repeats) in commands.items():
        row = f"{count:,} {kind}: {name}"
        for _ in bench.repeats(repeats):
            seconds, output = _run(store, *flags)
            if output.count(text) != times:
                raise Incomplete(f"{row} printed {output[:200]!r}")
            bench.results.add(TABLE, row, CPU, seconds * 1e3)
        if flags[1:]:
            bench.results.add(TABLE, row, "MB written", Path(flags[1]).stat().st_size / 1e6)


def _run(*arguments: str) -> tuple[float, str]:
    """The seconds of CPU, and the output."""
    seconds, result = processes.timed_python("-m", "tokenkeep_frontend", "episodes", *arguments)
    if result.returncode:
        raise Incomplete(f"`episodes` exited with {result.returncode}: {result.stderr[-2000:]}")
    return seconds, result.stdout
