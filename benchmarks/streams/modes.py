"""A token's CPU off the usual path: without a stream, with stop strings, from a cumulative engine, or recorded."""

from contextlib import ExitStack
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

from .. import processes
from ..bench import Bench
from ..engine import Script
from .driver import Frontend, Load, run, scored
from .outputs import TEXT, Author

TABLE = "Other requests, with logprobs and IDs: µs of CPU a token"

_STREAMS, _RATE = 4, 500
_STOPS = {"stop": ["\n\nUser:", "Observation:", "</answer>", "<end_code>"]}


def measure(bench: Bench) -> None:
    bench.results.note(TABLE, f"{_STREAMS} requests at {_RATE} tokens/s each, so nothing gathers.")
    author, paced, unstreamed = Author(bench), Script([], _RATE), {"stream": False}
    with ExitStack() as stack:
        enter = stack.enter_context
        engine, folder = enter(processes.engine()), enter(TemporaryDirectory())
        usual = Frontend(enter(processes.tokenkeep(bench.folder, engine)), engine)
        recording = Frontend(enter(processes.tokenkeep(bench.folder, engine, "--record", folder)), engine)
        rows: list[tuple[str, Frontend, dict[str, Any], Script]] = [
            ("Streamed", usual, {}, paced),
            ("Streamed, with four stop strings", usual, _STOPS, paced),
            ("Streamed, from a cumulative engine", usual, {}, Script([], _RATE, cumulative=True)),
            ("Streamed, under `--record`", recording, {}, paced),
            ("Not streamed", usual, unstreamed, paced),
            ("Not streamed, with four stop strings", usual, unstreamed | _STOPS, paced),
        ]
        for _, frontend, fields, _ in rows:  # warms up
            run(frontend, Load(author.outputs(TEXT, _STREAMS, 100), fields=scored() | fields, script=Script([])))
        for _, length in product(bench.repeats(3), (bench.length // 10, bench.length)):
            outputs = author.outputs(TEXT, _STREAMS, length)
            for row, frontend, fields, script in rows:
                outcome = run(frontend, Load(outputs, fields=scored() | fields, script=script))
                bench.results.add(TABLE, row, f"{length:,} tokens", outcome.microseconds)
