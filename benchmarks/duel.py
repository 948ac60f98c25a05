"""The library against Dynamo's Python postprocessor, in turns.

A shared machine's speed can halve from one minute to the next, so a ratio is fair only between neighbouring runs.
"""

from functools import partial
from itertools import product

from .bench import Bench
from .cases import Case, run_tokenkeep
from .environments import DYNAMO_HOME, NO_PEERS, python_in
from .library import DYNAMO, answer_parent, cost, measure_in, row

TABLE = "Library and Dynamo Python in turns: µs of CPU a token, JSON included"
OURS, RATIO = "tokenkeep", "times faster"
REASONING, TOOL = row("reasoning", stops=True), row("tool")

_DEFAULT_STEP = 20  # the tokens that Dynamo gives its postprocessor at once


def measure(bench: Bench) -> None:
    if python := python_in(DYNAMO_HOME):
        measure_in(python, __name__, bench)
    else:
        bench.results.note(TABLE, f"{DYNAMO}: {NO_PEERS}")


def _take_turns(bench: Bench) -> None:
    from .dynamo_python import run_dynamo

    ours, theirs = partial(run_tokenkeep, bench.vocabulary, "unified"), partial(run_dynamo, bench.writer.tokenizer)
    for step, (kind, repeats) in product((_DEFAULT_STEP, 1), {"reasoning": 25, "tool": 7}.items()):
        case = Case(bench.writer.workload(kind, bench.length), stops=kind == "reasoning", step=step)
        name = row(kind, stops=case.stops, step=step)
        ours(case), theirs(case)  # fills the caches
        for _ in bench.repeats(repeats):
            peer, own = cost(theirs, case, peer=True)[0], cost(ours, case)[0]
            for column, value in (OURS, own), (DYNAMO, peer), (RATIO, peer / own):
                bench.results.add(TABLE, name, column, value)


if __name__ == "__main__":  # in the peers' environment
    answer_parent(_take_turns)
