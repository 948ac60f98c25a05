"""How many tokens get through when the limit is SGLang's HTTP process, with one worker and with four."""

import os
from contextlib import ExitStack
from dataclasses import replace
from itertools import product

from .. import processes
from ..bench import Bench
from ..engine import Script
from .driver import Frontend, Load, run, scored
from .outputs import TEXT, Author

TABLE = "An engine at its limit, with logprobs and IDs"
ONE, FOUR = "One worker", "Four workers"
THROUGHPUT, CEILING = "tokens/s", "tokens for a second of the engine's CPU"

# SGLang 0.5.23's HTTP process, fitted to the `sglang` part at one and at four tokens an event.
_EVENT_SECONDS, _TOKEN_SECONDS = 72e-6, 14e-6
_RATE = 200
_FLAGS = {
    ONE: (),
    FOUR: ("--workers", "4"),
    "One worker, `--gather-ms 0`": ("--gather-ms", "0"),
}


def measure(bench: Bench) -> None:
    streams, length = (128, 20) if bench.quick else (1024, 256)
    bench.results.note(
        TABLE,
        f"{streams:,} streams of about {length} tokens, each offered at {_RATE} tokens/s. The scripted engine spends "
        f"{_EVENT_SECONDS * 1e6:.0f} µs on an event and {_TOKEN_SECONDS * 1e6:.0f} on each of its tokens, like SGLang. "
        "Unlike SGLang, it never merges late events. It has a core to itself, "
        "and the workers share the rest with the client.",
    )
    script = Script([], _RATE, event_seconds=_EVENT_SECONDS, token_seconds=_TOKEN_SECONDS)
    load = Load(Author(bench).outputs(TEXT, streams, length), fields=scored(), script=script)
    with ExitStack() as stack:
        engine = stack.enter_context(processes.engine())
        # Or four workers would take CPU from the engine, as they cannot on a host with a GPU.
        cores = os.sched_getaffinity(0)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(engine.process.pid, {min(cores)})
        os.sched_setaffinity(0, cores - {min(cores)} or cores)  # the servers inherit this
        servers = {
            row: stack.enter_context(processes.tokenkeep(bench.folder, engine, *flags)) for row, flags in _FLAGS.items()
        }
        for server in servers.values():
            server.wait_until_idle()  # the first worker answers while the others still load
            run(Frontend(server, engine), replace(load, outputs=load.outputs[: streams // 8]))  # warms up
        for _, (row, server) in product(bench.repeats(3), servers.items()):
            used = engine.cpu_seconds()
            bench.results.add(TABLE, row, THROUGHPUT, run(Frontend(server, engine), load).tokens_a_second)
            tokens = sum(len(output.workload.ids) for output in load.outputs)
            bench.results.add(TABLE, row, CEILING, tokens / (engine.cpu_seconds() - used))
