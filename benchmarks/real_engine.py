"""All the CPU between the real SGLang's scheduler and a client: by its own chat route, and through tokenkeep."""

import asyncio
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import uvloop

from . import load, processes
from .bench import Bench
from .environments import ROOT, SGLANG, foreign_variables, python_in
from .load import Reads
from .processes import Server
from .replies import Incomplete, Received

TABLE = "The real SGLang, 256 streams with logprobs: µs of CPU a token"
THEIRS, OURS = "SGLang's chat route", "through tokenkeep"
TOTAL, GAP = "all", "ms between a stream's reads, p50"

_STREAMS = 256
_INTERVAL = ("--stream-interval", "6")


def measure(bench: Bench) -> None:
    if not (python := python_in(SGLANG)):
        bench.results.note(TABLE, "Not run: `tests/live/sglang-cpu install` installs SGLang.")
        return
    bench.results.note(
        TABLE,
        "The model is tiny, so that two cores can run it. The scheduler, which does the same for both, is left out. "
        "The engine has `--incremental-streaming-output`, and no parser. Only tokenkeep sends IDs.",
    )
    with TemporaryDirectory() as folder:
        command = [python, "-W", "ignore", "-m", "benchmarks.tiny_model", str(bench.folder), folder]
        subprocess.run(command, cwd=ROOT, env=foreign_variables(), check=True)
        for flags in ((),) if bench.quick else ((), _INTERVAL):
            _compare(bench, Path(folder), flags)


def _compare(bench: Bench, folder: Path, flags: tuple[str, ...]) -> None:
    length = bench.length // 20
    with ExitStack() as stack:
        engine = stack.enter_context(processes.sglang(folder, "--incremental-streaming-output", *flags))
        ours = stack.enter_context(processes.tokenkeep(folder, engine))
        (detokenizer,) = (child for child in engine.process.children() if "detokenizer" in child.cmdline()[0])
        # An idle tokenkeep is not charged to SGLang's route.
        theirs = {"SGLang's HTTP": engine, "its detokenizer": replace(engine, process=detokenizer)}
        routes = {THEIRS: (engine, theirs), OURS: (ours, theirs | {"tokenkeep": ours})}
        for server, _ in routes.values():
            uvloop.run(_stream_all(server, length))  # warms up
        for _, (name, (server, parts)) in product(bench.repeats(3), routes.items()):
            row, before = " ".join((name, *flags)), [part.cpu_seconds() for part in parts.values()]
            replies = uvloop.run(_stream_all(server, length))
            spent = [part.cpu_seconds() - used for part, used in zip(parts.values(), before, strict=True)]
            for column, seconds in zip((TOTAL, *parts), (sum(spent), *spent), strict=True):
                bench.results.add(TABLE, row, column, seconds / (_STREAMS * length) * 1e6)
            gaps = [later - earlier for reads in replies for (earlier, _), (later, _) in pairwise(reads)]
            bench.results.add(TABLE, row, GAP, median(gaps) * 1e3)
            if missing := sum(length - _logprobs(reads) for reads in replies):
                if name == OURS:
                    raise Incomplete(f"{missing} logprobs are missing")
                bench.results.note(TABLE, f"{row} left some logprobs out.")


async def _stream_all(server: Server, length: int) -> list[Reads]:
    question = {"role": "user", "content": "Go on."}
    body = {"model": "tiny", "messages": [question], "stream": True, "logprobs": True}
    body |= {"max_tokens": length, "ignore_eos": True}

    async def read() -> Reads:
        async with http.post(server.url(load.CHAT), json=body, raise_for_status=True) as response:
            return [(time.monotonic(), data) async for data in response.content.iter_any()]

    async with load.session() as http:
        return await asyncio.gather(*(read() for _ in range(_STREAMS)))


def _logprobs(reads: Reads) -> int:
    received = Received()
    received.feed(b"".join(data for _, data in reads))
    if received.error or received.finish != "length":
        raise Incomplete(f"a reply ended with {received.error or received.finish}")
    return len(received.logprobs)
