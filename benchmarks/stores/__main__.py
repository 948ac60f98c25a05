"""Measures one more turn of an episode on SQLite and on PostgreSQL, and what a large run needs of its database.

It starts its own PostgreSQL, at that server's default settings. It fails if a reply or a sample is incomplete, if a
turn takes too many round trips, or if a query scans the store. A missed target of CPU is reported, and fails nothing.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from .. import report
from ..bench import Bench
from ..postgres import Postgres, is_installed
from ..prompts.conversations import Author
from ..prompts.models import Model
from ..prompts.rows import CHAT, QWEN3
from ..results import Results
from ..targets import Target
from ..workloads import DEFAULT_MODEL, model_folder
from . import hosts, meters, turns
from .filling import fill
from .proxy import Proxy
from .sizing import Sizing

_MOST_CPU = 1.5
_MOST_TRIPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stores", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    arguments = parser.parse_args()
    if not is_installed():
        parser.error("this needs PostgreSQL's server, and its initdb was not found")
    prepare_imports(ModelSettings(), None)
    bench, started = Bench(model_folder(arguments.model), quick=arguments.quick), time.monotonic()
    with TemporaryDirectory() as scratch, Postgres() as postgres:
        version = meters.value_of(postgres.url(), "SHOW server_version")
        measure(bench, postgres, Path(scratch))
    facts = {
        "machine": report.hardware(),
        "database": f"PostgreSQL {version}",
        "time": f"{time.monotonic() - started:.0f} s",
    }
    trips = list(_trip_targets(bench.results))
    print(report.as_markdown(facts, [*_cpu_targets(bench.results), *trips], bench.results))
    if missed := [target.measure for target in trips if (target.value or 0) > target.limit]:
        sys.exit(f"Too many round trips: {'; '.join(missed)}")


def measure(bench: Bench, postgres: Postgres, scratch: Path) -> None:
    model = Model(QWEN3, bench, scratch / "model")
    author, url = Author(CHAT, model), postgres.new_database()
    sizing = Sizing(bench, author, model.folder, postgres)
    _say("Long episodes, and their replay")
    sizing.long_episodes()
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(postgres.port).running())
        on_sqlite = stack.enter_context(hosts.started(model.folder, scratch / "episodes.db"))
        on_postgres = stack.enter_context(hosts.started(model.folder, proxy.in_place_of(url)))
        _say(turns.TABLE)
        race = turns.Turns(bench, author, on_sqlite, on_postgres, postgres, proxy)
        race.measure()

        stored = 10_000 if bench.quick else 1_000_000
        _say(f"Storing {stored:,} turns")
        original = hosts.Episode(on_postgres, author.conversation(0, 50))
        original.play(50)
        fill(url, original.path.removeprefix("/episodes/"), stored)
        bench.results.note(
            turns.TABLE,
            f"The full store has {meters.stored_turns(url):,} turns, and {meters.stored_bytes(url) / 1e6:,.0f} MB.",
        )
        _say(f"{turns.TABLE}, in the full store")
        race.measure(", in the full store")
    _say("Under load")
    sizing.under_load(url)


def _cpu_targets(results: Results) -> Iterator[Target]:
    for row, cells in results.tables[turns.TABLE].items():
        if not row.startswith(turns.SHORT):
            ratio = median(cells[turns.POSTGRES]) / median(cells[turns.SQLITE])
            yield Target(f"{row}: CPU against SQLite", ratio, "at most", _MOST_CPU, "×")


def _trip_targets(results: Results) -> Iterator[Target]:
    for row, cells in results.tables[turns.TABLE].items():
        reads_tokens = row.startswith((turns.IN_TURN, turns.UNSEEN))  # those that another host stored
        yield Target(f"{row}: round trips", median(cells[turns.TRIPS]), "at most", _MOST_TRIPS + reads_tokens, "")


def _say(step: str) -> None:
    print(f"{time.strftime('%X')} {step}", file=sys.stderr)


if __name__ == "__main__":
    main()
