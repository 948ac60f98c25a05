"""A streamed token's CPU and delay, beside the Rust frontends."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .. import processes
from ..bench import Bench
from ..engine import Script
from ..environments import DYNAMO_HOME, NO_PEERS, SMG_HOME, python_in
from ..replies import Incomplete
from .driver import RATE, Frontend, Load, Outcome, run, run_together, scored
from .outputs import CALL, TEXT, Author

OURS, EPISODE, FLOOR = "tokenkeep", "tokenkeep, in an episode", "floor: bytes copied"
PEERS = DYNAMO, SMG = "Dynamo", "SMG"
PROCESS = "One process"
START, AT_START, AT_END = "seconds to start", "MB resident at the start", "MB resident after the streams"


@dataclass(frozen=True)
class Level:
    streams: int
    limit: float | None = None
    """Times the cheaper peer's CPU, in place of each row's own."""

    @property
    def cpu_table(self) -> str:
        return f"{self.streams} streams at {RATE} tokens/s: µs of CPU a token"

    @property
    def delay_table(self) -> str:
        return f"{self.streams} streams at {RATE} tokens/s: a token's median delay, ms"

    @property
    def tail_table(self) -> str:
        return f"{self.streams} streams at {RATE} tokens/s: the 99th percentile of a token's delay, ms"


@dataclass(frozen=True)
class Row:
    title: str
    dialect: str
    kind: str
    limit: float
    fields: dict[str, Any] = field(default_factory=dict)


LEVELS = LIGHT, HEAVY = Level(20), Level(160, 0.5)
CHAT_TEXT, CHAT_CALL = Row("Chat, text", "chat", TEXT, 1, scored()), Row("Chat, a call", "chat", CALL, 1.25, scored())
ROWS = (
    CHAT_TEXT,
    CHAT_CALL,
    Row("Chat, text with five alternatives", "chat", TEXT, 1.25, scored(5)),
    Row("Responses, text", "responses", TEXT, 1),
    Row("Responses, a call", "responses", CALL, 1.25),
    Row("Messages, text", "messages", TEXT, 1),
    Row("Messages, a call", "messages", CALL, 1.25),
)


def measure(bench: Bench) -> None:
    results, author, length = bench.results, Author(bench), 10 if bench.quick else 600
    results.note(
        LIGHT.cpu_table,
        f"Each stream has about {length} tokens of its own, and its request's CPU is included. Chat has logprobs. "
        "A delay runs from a token's sampling to the client's read of its text. All contenders run at the same time.",
    )
    results.note(HEAVY.cpu_table, "The contenders take turns, since the machine cannot carry this load for them all.")

    def load_for(row: Row, streams: int) -> Load:
        return Load(author.outputs(row.kind, streams, length), row.dialect, row.fields)

    with (
        contenders(bench) as frontends,
        processes.engine() as engine,
        processes.tokenkeep(bench.folder, engine, "--stream-interval", "1") as server,
    ):
        routed = Frontend(server, engine)
        run(routed, replace(load_for(CHAT_TEXT, 8), script=Script([])))  # warms up
        entrants = {row.title: _warm_up(bench, row, load_for(row, 8), frontends) for row in ROWS}
        for _, row in product(bench.repeats(3), ROWS):
            load, names = load_for(row, LIGHT.streams), entrants[row.title]
            outcomes = run_together(*((frontends[name], load) for name in names))
            for name, outcome in zip(names, outcomes, strict=True):
                _record(bench, LIGHT, row.title, name, outcome)
        for _, row in product(bench.repeats(2), ROWS):
            print(f"        {HEAVY.streams} streams: {row.title}", file=sys.stderr)
            load = load_for(row, HEAVY.streams)
            for name in entrants[row.title]:
                _record(bench, HEAVY, row.title, name, _try(frontends[name], load))
            if row == CHAT_TEXT:
                _record(
                    bench, HEAVY, f"{row.title}, with one token an event, as behind a router", OURS, run(routed, load)
                )
        for name, frontend in frontends.items():
            results.add(PROCESS, name, AT_END, frontend.server.megabytes())


def _warm_up(bench: Bench, row: Row, load: Load, frontends: dict[str, Frontend]) -> list[str]:
    """Returns the names of those that can serve this row."""
    names = []
    for name, frontend in frontends.items():
        if name == FLOOR and row != CHAT_TEXT:
            continue
        outcome = _try(frontend, replace(load, script=Script([])))
        if isinstance(outcome, Incomplete):
            _record(bench, LIGHT, row.title, name, outcome)
        else:
            names.append(name)
    return names


@contextmanager
def contenders(bench: Bench) -> Iterator[dict[str, Frontend]]:
    """They start one after another, since that is timed."""
    frontends: dict[str, Frontend] = {}

    def add(name: str, frontend: Frontend) -> None:
        frontends[name] = frontend
        bench.results.add(PROCESS, name, START, frontend.server.start_seconds)
        bench.results.add(PROCESS, name, AT_START, frontend.server.megabytes())

    with ExitStack() as stack:
        enter = stack.enter_context
        engine, store = enter(processes.engine()), Path(enter(TemporaryDirectory()), "episodes.db")
        add(OURS, Frontend(enter(processes.tokenkeep(bench.folder, engine)), engine))
        engine = enter(processes.engine())
        keeping = enter(processes.tokenkeep(bench.folder, engine, *processes.keeping(store)))
        add(EPISODE, Frontend(keeping, engine, "episode"))
        if python := _peer_python(bench, DYNAMO, DYNAMO_HOME):
            add(DYNAMO, Frontend(*enter(processes.dynamo(python, bench.folder, "--enable-anthropic-api")), "dynamo"))
        if python := _peer_python(bench, SMG, SMG_HOME):
            add(SMG, Frontend(*enter(processes.smg(python, bench.folder)), "smg"))
        engine = enter(processes.engine())
        add(FLOOR, Frontend(enter(processes.relay(engine)), engine, "relay"))
        yield frontends


def _peer_python(bench: Bench, name: str, home: Path) -> str | None:
    if name.lower() in bench.options.without:
        return None
    if not python_in(home):
        bench.results.note(LIGHT.cpu_table, f"{name}: {NO_PEERS}")
    return python_in(home)


def _record(bench: Bench, level: Level, row: str, name: str, outcome: Outcome | Incomplete) -> None:
    results = bench.results
    if isinstance(outcome, Incomplete):
        results.note(level.cpu_table, f"{row}. {name}: not measured, since a reply was wrong: {outcome}")
        return
    results.add(level.cpu_table, row, name, outcome.microseconds)
    if outcome.delays:
        results.add(level.delay_table, row, name, outcome.delay(50))
        results.add(level.tail_table, row, name, outcome.delay(99))
    for omission in sorted(outcome.omitted):
        results.note(level.cpu_table, f"{row}. {name} {omission}.")


def _try(frontend: Frontend, load: Load) -> Outcome | Incomplete:
    """Only a peer may fail."""
    try:
        return run(frontend, load)
    except Incomplete as error:
        if not frontend.is_peer:
            raise
        return error
