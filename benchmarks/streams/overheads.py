"""What returning IDs and logprobs adds to the CPU of a stream of bare text.

That is less than the machine's drift. So two servers run the same streams at the same time, and then swap roles.
"""

from contextlib import ExitStack
from itertools import product
from statistics import mean

from .. import processes
from ..bench import Bench
from .driver import RATE, Frontend, Load, run_together, scored
from .outputs import TEXT, Author

TABLE = "What IDs and logprobs add to a stream of bare text"

_STREAMS = 40
_ROWS = {
    "Nothing, which shows the method's own spread": {},
    "IDs and spans": {"return_token_ids": True},
    "Logprobs, IDs and spans": scored(),
}


def measure(bench: Bench) -> None:
    bench.results.note(TABLE, f"{_STREAMS} streams at {RATE} tokens/s. A repeat is the mean of both servers' turns.")
    author, length = Author(bench), 10 if bench.quick else 300
    with ExitStack() as stack:
        engines = [stack.enter_context(processes.engine()) for _ in range(2)]
        one, other = (Frontend(stack.enter_context(processes.tokenkeep(bench.folder, each)), each) for each in engines)
        first = Load(author.outputs(TEXT, _STREAMS, length), fields=scored())
        run_together((one, first), (other, first))  # warms up
        for _, (row, fields) in product(bench.repeats(5), _ROWS.items()):
            added, shares = [], []
            for baseline, measured in (one, other), (other, one):
                outputs = author.outputs(TEXT, _STREAMS, length)
                bare, full = run_together((baseline, Load(outputs)), (measured, Load(outputs, fields=fields)))
                added.append(full.microseconds - bare.microseconds)
                shares.append(added[-1] / bare.microseconds)
            bench.results.add(TABLE, row, "µs of CPU a token", mean(added))
            bench.results.add(TABLE, row, "%", mean(shares) * 100)
