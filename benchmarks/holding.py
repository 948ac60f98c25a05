"""The memory that a reply in progress holds for each token."""

import tracemalloc
from itertools import product

import msgspec

from tokenkeep import Step
from tokenkeep.options import ParserPath

from .bench import Bench
from .cases import Case, as_bytes
from .library import OWN_PATHS
from .replies import Received
from .workloads import KINDS

TABLE = "Memory: bytes held for each token, with logprobs"


def measure(bench: Bench) -> None:
    bench.results.note(TABLE, "Python's allocations at their highest before the last token. They do not vary.")
    for kind in KINDS:
        case = Case(bench.writer.workload(kind, bench.length * 10))
        _held(bench, case, "unified", streamed=True)  # fills the cache of entries, which all requests share
        for path, streamed in product(OWN_PATHS, (True, False)):
            column = f"{path}, {'streamed' if streamed else 'not streamed'}"
            bench.results.add(TABLE, kind, column, _held(bench, case, path, streamed=streamed))


def _held(bench: Bench, case: Case, path: ParserPath, *, streamed: bool) -> float:
    generation, reply = case.start(bench.vocabulary, path)
    received = Received()
    choice, decode = generation.choices[0], msgspec.json.Decoder(Step).decode
    # Steps are decoded while tracing, as from an engine, so that the numbers kept from them are counted.
    *steps, last = map(msgspec.json.encode, case.steps())
    stream, written, highest = bytearray(1000 * len(steps)), 0, 0

    def take(step: bytes) -> int:
        delta = choice.feed(decode(step))
        if not streamed:
            return written
        chunk = as_bytes(reply.chunks(0, delta))
        stream[written : written + len(chunk)] = chunk  # allocated beforehand, so not counted
        return written + len(chunk)

    tracemalloc.start()
    for step in steps:
        written = take(step)
        highest = max(highest, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    written = take(last)
    if streamed:
        received.feed(bytes(stream[:written]))
    else:
        received.add(as_bytes(reply.whole(generation.turns)))
    received.check(case.workload, case.request | {"stream": streamed})
    return highest / len(steps)
