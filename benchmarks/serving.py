"""The server's CPU, latency, memory and start-up, beside Dynamo's Rust frontend and the floor."""

from contextlib import ExitStack
from itertools import product

from . import load, processes
from .bench import Bench
from .environments import DYNAMO_HOME, NO_PEERS, python_in
from .load import Frontend

RATE = 50
TABLE = f"Server: 64 streams at {RATE} tokens/s, one token an event, logprobs and IDs"
CALLS = "Server: the same, inside one long call"
UNSTREAMED = "Server, not streamed: µs of CPU a token, with logprobs"
CUMULATIVE = "Server, by the engine's streaming mode: µs of CPU a token, with logprobs"
CAPACITY = f"Streams at {RATE} tokens/s on one worker"
PROCESS = "One process"

DEFAULTS, EAGER, DYNAMO, FLOOR = "tokenkeep", "tokenkeep --gather-ms 0", "Dynamo Rust", "floor: bytes copied"
CPU, MEDIAN_DELAY, TAIL_DELAY = "µs of CPU a token", "delay p50, ms", "delay p99, ms"
RESIDENT, START = "MB resident, after the load", "seconds to start"

_FLAGS = {DEFAULTS: (), EAGER: ("--gather-ms", "0")}
_LADDER = (128, 192, 256, 384, 512, 768, 1024)
_TOLERATED_MS = 200


def measure(bench: Bench) -> None:
    with ExitStack() as stack:
        engine = stack.enter_context(processes.engine())
        frontends = {
            name: Frontend(stack.enter_context(processes.tokenkeep(bench.folder, engine, *flags)), engine)
            for name, flags in _FLAGS.items()
        }
        if python := python_in(DYNAMO_HOME):
            frontends[DYNAMO] = Frontend(*stack.enter_context(processes.dynamo(python, bench.folder)), "dynamo")
        else:
            bench.results.note(TABLE, f"{DYNAMO}: {NO_PEERS}")
        frontends[FLOOR] = Frontend(stack.enter_context(processes.relay(engine)), engine, "relay")
        _streamed(bench, frontends, TABLE, "reasoning")
        _streamed(bench, {name: frontends[name] for name in (DEFAULTS, DYNAMO) if name in frontends}, CALLS, "tool")
        _unstreamed(bench, frontends[DEFAULTS])
        _cumulative(bench, frontends[DEFAULTS])
        for name, frontend in frontends.items():
            bench.results.add(PROCESS, name, RESIDENT, frontend.server.megabytes())
            bench.results.add(PROCESS, name, START, frontend.server.start_seconds)
        for _ in bench.repeats(3)[1:]:
            with processes.tokenkeep(bench.folder, engine) as server:
                bench.results.add(PROCESS, DEFAULTS, START, server.start_seconds)
        bench.results.note(PROCESS, "Start-up is wall time from the command until the frontend is ready for the model.")
        for name in _FLAGS:
            _climb(bench, name, frontends[name])


def _streamed(bench: Bench, frontends: dict[str, Frontend], table: str, kind: str) -> None:
    results, workload = bench.results, bench.writer.workload(kind, 50 if bench.quick else 400)
    request = workload.request(0, return_token_ids=True)
    results.note(
        TABLE,
        f"Each reply is {len(workload.ids)} tokens of reasoning and answer, and its request's CPU is included. "
        "Streams start at random times, so they are not in lock-step. A delay runs from the engine's write of a token "
        "to the client's read of its logprob; the floor's is what the sockets and the client themselves add.",
    )
    for frontend in frontends.values():
        load.run(frontend, workload, request, streams=16, rate=1000)  # warms up
    for _, (name, frontend) in product(bench.repeats(5), frontends.items()):
        outcome = load.run(frontend, workload, request, streams=64, rate=RATE)
        results.add(table, name, CPU, outcome.microseconds)
        if not outcome.omitted:  # otherwise there is no telling which token a logprob is of
            results.add(table, name, MEDIAN_DELAY, outcome.delay(50))
            results.add(table, name, TAIL_DELAY, outcome.delay(99))
        for omission in sorted(outcome.omitted):
            results.note(table, f"{name} {omission}.")


def _unstreamed(bench: Bench, frontend: Frontend) -> None:
    workload = bench.writer.workload("reasoning", bench.length)
    request = workload.request(0, return_token_ids=True, stream=False)
    for _ in bench.repeats(5):
        outcome = load.run(frontend, workload, request, streams=16, rate=None)
        bench.results.add(UNSTREAMED, DEFAULTS, f"{bench.length:,} tokens", outcome.microseconds)


def _cumulative(bench: Bench, frontend: Frontend) -> None:
    bench.results.note(CUMULATIVE, "One stream at 1,000 tokens/s, so nothing gathers.")
    workloads = [bench.writer.workload("reasoning", length) for length in (bench.length // 4, bench.length)]
    for _, workload, mode in product(bench.repeats(3), workloads, ("incremental", "cumulative")):
        outcome = load.run(
            frontend, workload, workload.request(0), streams=1, rate=1000, cumulative=mode == "cumulative"
        )
        bench.results.add(CUMULATIVE, mode, f"{len(workload.ids):,} tokens", outcome.microseconds)


def _climb(bench: Bench, name: str, frontend: Frontend) -> None:
    results, workload = bench.results, bench.writer.workload("reasoning", 30 if bench.quick else 200)
    results.note(
        CAPACITY,
        f"One run for each load. It is sustained if the p99 delay is under {_TOLERATED_MS} ms, every stream keeps "
        "95% of its rate, and all run at once for half of a reply's time. "
        "The engine and the client share the machine, so the limit may be theirs.",
    )
    sustained = 0
    for streams in (32,) if bench.quick else _LADDER:
        outcome = load.run(frontend, workload, workload.request(0, return_token_ids=True), streams=streams, rate=RATE)
        row = f"{name}, {streams:,} streams"
        results.add(CAPACITY, row, CPU, outcome.microseconds)
        results.add(CAPACITY, row, "% of a core", outcome.busy * 100)
        results.add(CAPACITY, row, TAIL_DELAY, outcome.delay(99))
        results.add(CAPACITY, row, "slowest stream's tokens/s", outcome.rate)
        results.add(CAPACITY, row, "seconds with all running", outcome.overlap)
        behind = outcome.rate < 0.95 * RATE or outcome.overlap < len(workload.ids) / RATE / 2
        if behind or outcome.delay(99) > _TOLERATED_MS:
            break
        sustained = streams
    results.note(CAPACITY, f"`{name}` sustained {f'{sustained:,} streams' if sustained else 'none of these loads'}.")
