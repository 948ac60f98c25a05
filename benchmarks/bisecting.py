"""Finding the token in which a stop string ends: the ledger's bisect, against decoding every prefix."""

import time
from timeit import timeit

from tokenkeep import Step
from tokenkeep.ledger import Ledger

from .bench import Bench
from .replies import Incomplete

TABLE = "Finding the token in which a stop ends: µs of CPU"
_STOP = " THE END"
_BISECTS = 100_000


def measure(bench: Bench) -> None:
    for length in (bench.length // 10, bench.length):
        _compare(bench, length)


def _compare(bench: Bench, length: int) -> None:
    tokenizer, row = bench.writer.tokenizer, f"after {length:,} tokens"
    ids = bench.writer.workload("plain", length + 1).ids[:-1] + tokenizer.encode(_STOP + " and more")
    ledger = Ledger(bench.vocabulary)
    ledger.append(Step(ids))
    end = ledger.raw.index(_STOP.encode()) + len(_STOP)
    for _ in bench.repeats(3):
        seconds = timeit(lambda: ledger.tokens_before(end), timer=time.process_time, number=_BISECTS)
        bench.results.add(TABLE, row, "bisect", seconds / _BISECTS * 1e6)
        started = time.process_time()
        kept = next(count for count in range(len(ids) + 1) if _STOP in tokenizer.decode(ids[:count]))
        bench.results.add(TABLE, row, "decoding every prefix", (time.process_time() - started) * 1e6)
        if kept != ledger.tokens_before(end):
            raise Incomplete(f"the bisect keeps {ledger.tokens_before(end)} tokens, and decoding keeps {kept}")
