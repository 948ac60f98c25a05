"""Sends many requests to two workers, with episodes and resuming on, while engines abort and die, workers are killed
and clients vanish.

It fails if a reply is neither whole nor an explicit error, a sample breaks the sixth law, memory or files leak, one of
its faults never happened, or it passes its deadline.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import uvloop

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from .. import processes, report
from ..workloads import DEFAULT_MODEL, Writer, model_folder
from . import verdict
from .backend import Backend
from .client import RESUME_SECONDS
from .kinds import Kinds
from .run import Soak
from .sizes import FULL, QUICK, Size
from .tables import as_markdown
from .tally import Tally
from .workers import Workers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--quick", action="store_true", help=f"{QUICK.requests:,} requests, not {FULL.requests:,}")
    parser.add_argument("--deadline", type=float, help=f"seconds ({FULL.deadline}, or {QUICK.deadline} if quick)")
    arguments = parser.parse_args()
    size = QUICK if arguments.quick else FULL
    size = replace(size, deadline=arguments.deadline or size.deadline)
    prepare_imports(ModelSettings(), None)
    tally = soak_and_report(model_folder(arguments.model), size)
    if tally.violations:
        lines = (f"- {problem}" + (f" ({n:,} times)" if n > 1 else "") for problem, n in tally.violations.items())
        sys.exit("\n".join(["\nFailed:", *lines]))
    print("\nEvery reply was whole or failed openly, every sample kept the sixth law, and memory was flat.")


def soak_and_report(folder: Path, size: Size) -> Tally:
    started, tally = time.monotonic(), Tally()
    kinds = Kinds(Writer(folder), size.hold_seconds)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        playbook = scratch / "playbook.json"
        playbook.write_bytes(msgspec.json.encode(kinds.playbook()))
        backend = stack.enter_context(closing(Backend(playbook, tally)))
        flags = ["--workers", "2", *processes.keeping(scratch / "episodes.db"), "--resume-timeout", str(RESUME_SECONDS)]
        flags += ["--client-timeout", str(size.client_timeout), "--drain-timeout", "1"]
        flags += ["--cache-mb", "16"]  # full in the first round, so that later growth is a leak
        server = stack.enter_context(processes.tokenkeep(folder, backend.server, *flags))
        workers = Workers(server, tally)
        stack.callback(workers.stop)

        async def run() -> Soak:
            soak = Soak(size, kinds, server, backend, workers, tally)
            try:
                await asyncio.wait_for(soak.run(), started + size.deadline - time.monotonic())
            except* TimeoutError:
                tally.fail(f"The run passed its deadline of {size.deadline:g} s")
            except* psutil.NoSuchProcess:
                tally.fail("A process died that was not killed")
            else:
                tally.violations.update(verdict.untested(kinds, tally))
                tally.violations.update(verdict.leaks(size, soak.moments[0], soak.rounds))
            return soak

        moments = uvloop.run(run()).moments
        tally.violations.update(verdict.tracebacks(server.log))
    print(f"{tally.outcomes.total():,} requests in {time.monotonic() - started:.0f} s, on {report.hardware()}\n")
    print(as_markdown(kinds, tally, moments), flush=True)
    return tally


if __name__ == "__main__":
    main()
