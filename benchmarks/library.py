"""The library's CPU for each token, beside Dynamo's Python postprocessor."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import msgspec

from tokenkeep.families import TOOL_FORMATS
from tokenkeep.options import ParserPath

from .bench import Bench
from .cases import Case, run_tokenkeep
from .environments import DYNAMO_HOME, NO_PEERS, ROOT, SGLANG, foreign_variables, python_in
from .replies import Received
from .results import Results
from .workloads import KINDS, TOOL_PARSER, Workload

TABLE = "Library: µs of CPU a token, JSON included"
FORMATS = "Library: µs of CPU a token on one long argument with logprobs, by tool format"
DYNAMO = "Dynamo Python"
OWN_PATHS: tuple[ParserPath, ...] = ("unified", "jail")

_SCORING = {None: "no logprobs", 0: "logprobs", 5: "top 5"}

Runner = Callable[[Case], tuple[float, bytes]]


def row(kind: str, alternatives: int | None = 0, stops: bool = False, step: int = 1) -> str:
    return f"{kind}, {_SCORING[alternatives]}" + ", four stops" * stops + f", {step} tokens a step" * (step > 1)


def column(contender: str, length: int) -> str:
    return f"{contender}, {length:,}"


def measure(bench: Bench) -> None:
    results = bench.results
    results.note(TABLE, "A column is a parser path or a peer, and a length in tokens. A step is one token unless said.")
    workloads = [bench.writer.workload(kind, bench.length * scale) for kind in KINDS for scale in (1, 10)]
    for path in OWN_PATHS:
        _measure_grid(bench, path, partial(run_tokenkeep, bench.vocabulary, path), workloads, repeats=5)
    if not python_in(DYNAMO_HOME):
        results.note(TABLE, f"{DYNAMO}: {NO_PEERS}")
    # The peers' environment sees SGLang's, so one slow import serves both.
    if not (python := python_in(DYNAMO_HOME) or python_in(SGLANG)):
        results.note(TABLE, "The sglang path: not run: `tests/live/sglang-cpu install` installs SGLang.")
        return
    measure_in(python, __name__, bench)


def measure_in(python: str, module: str, bench: Bench) -> None:
    """Run a module that calls `answer_parent` in another environment, and take over what it measured."""
    with tempfile.NamedTemporaryFile() as file:
        command = [python, "-W", "ignore", "-m", module, str(bench.folder), file.name, *["quick"] * bench.quick]
        subprocess.run(command, cwd=ROOT, env=foreign_variables(), check=True)
        bench.results.merge(msgspec.json.decode(file.read(), type=Results))


def answer_parent(measure: Callable[[Bench], None]) -> None:
    child = Bench(Path(sys.argv[1]), quick="quick" in sys.argv[3:])
    measure(child)
    Path(sys.argv[2]).write_bytes(msgspec.json.encode(child.results))


def measure_formats(bench: Bench) -> None:
    bench.results.note(FORMATS, "On the unified path. A marker that this vocabulary lacks is matched as text.")
    run = partial(run_tokenkeep, bench.vocabulary, "unified")
    names = {calls: name for name, calls in TOOL_FORMATS.items()}.values()  # one name for each format
    cases = [Case(bench.writer.workload("tool", bench.length * scale, name)) for name in names for scale in (1, 10)]
    for _, case in product(bench.repeats(5), cases):
        spent, _omitted = cost(run, case)
        bench.results.add(FORMATS, case.workload.tool_parser, column("unified", len(case.workload.ids)), spent)


def _measure_with_sglang(bench: Bench) -> None:
    length, workload = bench.length, bench.writer.workload
    bench.results.note(
        TABLE,
        f"SGLang's {TOOL_PARSER} detector, which {DYNAMO} uses too, is quadratic: a long call would take minutes. "
        "The sglang path's growth is measured from a tenth of the length instead, "
        "and a cell without a range was measured once.",
    )
    calls = [workload("tool", length // scale) for scale in ((1,) if bench.quick else (10, 1))]
    texts = [workload(kind, length * scale) for kind in ("plain", "reasoning") for scale in (1, 10)]
    _measure_grid(bench, "sglang", partial(run_tokenkeep, bench.vocabulary, "sglang"), texts + calls, repeats=3)
    if python_in(DYNAMO_HOME):
        from .dynamo_python import run_dynamo

        short = [each for each in texts if len(each.ids) == length]
        _measure_grid(bench, DYNAMO, partial(run_dynamo, bench.writer.tokenizer), short + calls[-1:], repeats=3)


def _measure_grid(bench: Bench, contender: str, run: Runner, workloads: list[Workload], *, repeats: int) -> None:
    # Dynamo's default is 20 tokens a step.
    settings = [*product(_SCORING, (False, True), (1,)), (0, False, 20)]
    for each in workloads:  # fills the caches, as a server's first minutes do
        run(Case(each, step=20))
    # Repeats are outermost and lengths innermost, so that a slow spell of the machine's hits a pair alike.
    for repeat, kind, setting, each in product(bench.repeats(repeats), KINDS, settings, workloads):
        # A quadratic case takes seconds, so only the one that has a target is repeated.
        slow = kind == "tool" and contender not in OWN_PATHS and row(kind, *setting) != row(kind)
        if each.kind == kind and not (slow and repeat):
            spent, omitted = cost(run, Case(each, *setting), peer=contender == DYNAMO)
            bench.results.add(TABLE, row(kind, *setting), column(contender, len(each.ids)), spent)
            for omission in omitted:
                bench.results.note(TABLE, f"{contender} {omission} ({kind}).")


def cost(run: Runner, case: Case, *, peer: bool = False) -> tuple[float, list[str]]:
    seconds, stream = run(case)
    received = Received()
    received.feed(stream)
    return seconds / len(case.workload.ids) * 1e6, received.check(case.workload, case.request, peer=peer)


if __name__ == "__main__":  # in an environment that has SGLang
    answer_parent(_measure_with_sglang)
