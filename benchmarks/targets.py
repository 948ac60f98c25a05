"""The project's targets, each against the medians of one run."""

from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Literal

from msgspec import Struct

from . import duel, fetching, holding, large, library, real_engine
from .prompts import rows as prompts
from .prompts.contenders import PEERS
from .results import Results
from .runs import measuring as runs
from .streams import peers, scaling


class Target(Struct, frozen=True):
    measure: str
    value: float | None
    bound: Literal["at least", "at most", "under"]
    limit: float
    unit: str = "×"

    @property
    def verdict(self) -> str:
        if (value := self.value) is None:
            return "not run"
        met = {"at least": value >= self.limit, "at most": value <= self.limit, "under": value < self.limit}
        return "met" if met[self.bound] else "missed"


def targets(results: Results, length: int) -> list[Target]:
    def speedup(row: str) -> float | None:
        return results.median(duel.TABLE, row, duel.RATIO)

    def fetched(way: str) -> float | None:
        return results.median(fetching.TABLE, f"{fetching.LARGE}, {way}", fetching.RATIO)

    def worst(table: str, column: str) -> float | None:
        return max((max(cells[column]) for cells in results.tables.get(table, {}).values()), default=None)

    resident = results.median(prompts.MEMORY, prompts.FULL, prompts.OURS)
    started = results.median(peers.PROCESS, peers.OURS, peers.AT_START)
    carried = (results.median(scaling.TABLE, row, scaling.THROUGHPUT) for row in (scaling.FOUR, scaling.ONE))
    routes = (
        results.median(real_engine.TABLE, row, real_engine.TOTAL) for row in (real_engine.OURS, real_engine.THEIRS)
    )
    held = [max(values) for cells in results.tables.get(holding.TABLE, {}).values() for values in cells.values()]
    return [
        *_requests(results),
        *_tokens(results),
        Target("Tokens a second with four workers, against one", _ratio(*carried), "at least", 1),
        Target(f"The real SGLang {real_engine.OURS}, against {real_engine.THEIRS}", _ratio(*routes), "under", 1),
        Target(f"Library, faster than {library.DYNAMO}: {duel.REASONING}", speedup(duel.REASONING), "at least", 5),
        Target(f"Library, faster than {library.DYNAMO}: {duel.TOOL}", speedup(duel.TOOL), "at least", 60),
        *(_growth(results, library.TABLE, path, f"{path} path", length) for path in (*library.OWN_PATHS, "sglang")),
        _growth(results, library.FORMATS, "unified", "tool formats", length),
        Target("Another stream's delay beside a large reply", worst(large.TABLE, large.STALL), "at most", 100, " ms"),
        Target("Memory for a large reply, over its size", worst(large.TABLE, large.RATIO), "at most", 3),
        Target("Memory of a worker after its start", started, "at most", 350, " MB"),
        Target("Memory of a worker, caches full", resident, "under", 600, " MB"),
        Target("Memory for each token held, at worst", max(held, default=None), "under", 100, " bytes"),
        *(Target(f"Fetching and padding with {way}", fetched(way), "under", 2) for way in fetching.WAYS),
        Target(f"CPU for {runs.OVERVIEW}", results.median(runs.TABLE, runs.OVERVIEW, runs.CPU), "under", 1000, " ms"),
    ]


def _requests(results: Results) -> Iterator[Target]:
    for row in prompts.ROWS.values():
        others = [prompts.PLAIN] if row.plain_model else PEERS
        costs = {name: cost for name in others if (cost := results.median(prompts.CPU, row.title, name))}
        cheapest = min(costs, key=costs.__getitem__, default="")
        for ours, limit in (prompts.OURS, row.limit), (prompts.EPISODE, row.episode_limit):
            if limit:
                ratio = _ratio(results.median(prompts.CPU, row.title, ours), costs.get(cheapest))
                against = f", against {cheapest}" if cheapest else ""
                yield Target(f"{row.title}. CPU of {ours}{against}", ratio, "at most", limit)


def _tokens(results: Results) -> Iterator[Target]:
    for level, row, ours in product(peers.LEVELS, peers.ROWS, (peers.OURS, peers.EPISODE)):
        costs = [results.median(level.cpu_table, row.title, peer) for peer in peers.PEERS]
        cheapest = min(filter(None, costs), default=None)
        ratio = _ratio(results.median(level.cpu_table, row.title, ours), cheapest)
        measure = f"{row.title}, {level.streams} streams. CPU of {ours}, against the cheaper peer"
        yield Target(measure, ratio, "at most", level.limit or row.limit)
    for level, limit in (peers.LIGHT, 2), (peers.HEAVY, 70):
        cells = product(peers.ROWS, (peers.OURS, peers.EPISODE))
        delay = max(
            filter(None, (results.median(level.delay_table, row.title, ours) for row, ours in cells)), default=None
        )
        yield Target(f"Median delay of a token in the worst row, {level.streams} streams", delay, "under", limit, " ms")


def _growth(results: Results, table: str, contender: str, what: str, length: int) -> Target:
    """The row whose cost for each token grows most when the length is ten times."""
    measure, growths = f"Cost a token at ten times the length, {what}", {}
    for row in results.tables.get(table, {}):
        tenth, usual, long = (
            results.values(table, row, library.column(contender, n)) for n in (length // 10, length, length * 10)
        )
        # The two lengths of a repeat ran back to back, so their ratio is steadier than that of two medians.
        pairs = list(zip(long, usual, strict=False)) or list(zip(usual, tenth, strict=False))
        if not pairs:
            return Target(measure, None, "at most", 1.2)  # the row that is missing may be the worst
        growths[row] = median(longer / shorter for longer, shorter in pairs)
    worst = max(growths, key=growths.__getitem__, default="")
    return Target(measure + f" (worst: {worst})" * bool(worst), growths.get(worst), "at most", 1.2)


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None
