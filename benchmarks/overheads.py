"""What IDs, logprobs and the jail add to the server's work.

A few percent is less than the noise of CPU time, so instructions are counted where Valgrind is installed.
"""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from . import load, processes
from .bench import Bench
from .library import OWN_PATHS
from .load import Frontend
from .serving import RATE
from .workloads import Workload

COUNTED = "Overheads: thousands of the server's instructions a token"
TIMED = "Overheads: µs of the server's CPU a token"
WITHOUT, WITH = "without", "with"
IDS, LOGPROBS, JAIL = "IDs and spans", "logprobs, IDs and spans", "jail, on one long argument"

Meter = Callable[[Frontend, Workload, dict[str, Any]], float]


def measure(bench: Bench) -> None:
    if bench.quick or not shutil.which("valgrind"):
        bench.results.note(
            TIMED, f"64 streams at {RATE} tokens/s. Mind the spread: a full run with Valgrind counts instructions."
        )
        _compare(bench, TIMED, _time, length=30 if bench.quick else 200, repeats=3)
        return
    bench.results.note(
        COUNTED,
        "Counted by Valgrind on one stream of 400 tokens, one an event, so nothing gathers. "
        "The kernel's work on the sockets is not counted.",
    )
    with tempfile.TemporaryDirectory() as scratch:
        valgrind = ("valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={scratch}/%p")
        _compare(bench, COUNTED, partial(_count, Path(scratch)), length=400, repeats=2, under=valgrind)


def _compare(bench: Bench, table: str, meter: Meter, *, length: int, repeats: int, under: Sequence[str] = ()) -> None:
    text, call = bench.writer.workload("reasoning", length), bench.writer.workload("tool", length)
    with ExitStack() as stack:
        engine = stack.enter_context(processes.engine())
        servers = [processes.tokenkeep(bench.folder, engine, "--parser-path", path, under=under) for path in OWN_PATHS]
        unified, jail = (Frontend(stack.enter_context(server), engine) for server in servers)
        trials = [
            # A stream with logprobs has its IDs anyway, so only one of bare text is a baseline.
            (IDS, WITHOUT, unified, text, text.request(None)),
            (IDS, WITH, unified, text, text.request(None, return_token_ids=True)),
            (LOGPROBS, WITHOUT, unified, text, text.request(None)),
            (LOGPROBS, WITH, unified, text, text.request(0, return_token_ids=True)),
            (JAIL, WITHOUT, unified, call, call.request(0)),
            (JAIL, WITH, jail, call, call.request(0)),
        ]
        for _, _, frontend, workload, request in trials:
            load.run(frontend, workload, request, streams=1, rate=1000)  # warms up
        for _, (row, column, frontend, workload, request) in product(bench.repeats(repeats), trials):
            bench.results.add(table, row, column, meter(frontend, workload, request))


def _time(frontend: Frontend, workload: Workload, request: dict[str, Any]) -> float:
    return load.run(frontend, workload, request, streams=64, rate=RATE).microseconds


def _count(scratch: Path, frontend: Frontend, workload: Workload, request: dict[str, Any]) -> float:
    pid = frontend.server.process.pid

    def tell(*command: str) -> None:
        subprocess.run(["vgdb", f"--pid={pid}", "--max-invoke-ms=0", *command], check=True, capture_output=True)

    tell("instrumentation", "on")
    # Valgrind translates code when it first runs. Events would pile up meanwhile, and be read together.
    load.run(frontend, workload, request, streams=1, rate=None)
    tell("zero")
    load.run(frontend, workload, request, streams=1, rate=100)
    tell("dump")
    (dump,) = scratch.glob(f"{pid}.*")
    (instructions,) = re.findall(rb"^totals: (\d+)", dump.read_bytes(), re.MULTILINE)
    dump.unlink()
    return int(instructions) / len(workload.ids) / 1e3
