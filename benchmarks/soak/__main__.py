"""Sends many requests to two workers, with episodes and resuming on, while engines abort and die, workers are killed
and clients vanish.

It fails if a reply is neither whole nor an explicit error, a sample breaks the sixth law, memory or files leak, one of
its faults never happened, or it passes its deadline.

With --postgres, it plays thousands of episodes on two servers that share a database, while a server and the engine are
killed and the database crashes. There it also fails if a connection leaks or the feed misses an episode, and it does
not judge memory.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import uvloop

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from .. import postgres, processes, report
from ..workloads import DEFAULT_MODEL, Writer, model_folder
from . import cluster, run, verdict
from .backend import Backend
from .client import RESUME_SECONDS
from .database import Database
from .kinds import Kinds
from .reply import Wrong
from .servers import Servers
from .sizes import FULL, FULL_CLUSTER, QUICK, QUICK_CLUSTER, ClusterSize, Size
from .tables import as_markdown, worker_levels
from .tally import Tally
from .workers import Workers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--postgres", action="store_true", help="two servers on a PostgreSQL that it starts itself")
    sizes = f"{QUICK.requests:,} requests, not {FULL.requests:,}; or {QUICK_CLUSTER.episodes} episodes on PostgreSQL"
    parser.add_argument("--quick", action="store_true", help=sizes)
    deadlines = f"{FULL.deadline}; {FULL_CLUSTER.deadline} on PostgreSQL; {QUICK.deadline} if quick"
    parser.add_argument("--deadline", type=float, help=f"seconds ({deadlines})")
    arguments = parser.parse_args()
    if arguments.postgres and not postgres.is_installed():
        parser.error("--postgres needs PostgreSQL's server, and its initdb was not found")
    prepare_imports(ModelSettings(), None)
    folder, tally, started = model_folder(arguments.model), Tally(), time.monotonic()
    if arguments.postgres:
        shape = QUICK_CLUSTER if arguments.quick else FULL_CLUSTER
        tables = on_postgres(folder, replace(shape, deadline=arguments.deadline or shape.deadline), tally)
    else:
        size = QUICK if arguments.quick else FULL
        tables = on_sqlite(folder, replace(size, deadline=arguments.deadline or size.deadline), tally)
    print(f"{tally.outcomes.total():,} requests in {time.monotonic() - started:.0f} s, on {report.hardware()}\n")
    print(tables, flush=True)
    if tally.violations:
        lines = (f"- {problem}" + (f" ({n:,} times)" if n > 1 else "") for problem, n in tally.violations.items())
        sys.exit("\n".join(["\nFailed:", *lines]))
    print("\nEvery reply was whole or failed openly, every sample kept the sixth law, and nothing leaked.")


def on_sqlite(folder: Path, size: Size, tally: Tally) -> str:
    kinds = Kinds(Writer(folder), size.hold_seconds)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(_backend(scratch, kinds, tally))
        flags = ["--workers", "2", *processes.keeping(scratch / "episodes.db"), "--resume-timeout", str(RESUME_SECONDS)]
        flags += ["--client-timeout", str(size.client_timeout), "--drain-timeout", "1"]
        flags += ["--cache-mb", "16"]  # full in the first round, so that later growth is a leak
        server = stack.enter_context(processes.tokenkeep(folder, backend.server, *flags))
        workers = Workers(server, tally)
        stack.callback(workers.stop)

        async def play() -> list[verdict.Moment]:
            soak = run.Soak(size, kinds, server, backend, workers, tally)
            if await _completes(soak.run, size.deadline, tally):
                tally.violations.update(verdict.untested(kinds.all, run.EVENTS, tally))
                tally.violations.update(verdict.leaks(size, soak.moments[0], soak.rounds))
            return soak.moments

        moments = uvloop.run(play())
        tally.violations.update(verdict.tracebacks(server.log))
    return as_markdown(kinds.all, run.EVENTS, tally, worker_levels(moments))


def on_postgres(folder: Path, size: ClusterSize, tally: Tally) -> str:
    kinds = Kinds(Writer(folder), hold_seconds=0)
    played = [turn.kind for episode in kinds.episodes for turn in episode]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(_backend(scratch, kinds, tally))
        database = Database(stack.enter_context(postgres.Postgres()), tally)
        servers = stack.enter_context(closing(Servers(folder, backend, database.url, tally)))

        async def play() -> list[str]:
            soak = cluster.Soak(size, kinds, servers, backend, database, tally)
            if await _completes(soak.run, size.deadline, tally):
                tally.violations.update(verdict.untested(played, cluster.EVENTS, tally))
            return soak.levels()

        levels = uvloop.run(play())
    return as_markdown(played, cluster.EVENTS, tally, levels)


def _backend(scratch: Path, kinds: Kinds, tally: Tally) -> closing[Backend]:
    playbook = scratch / "playbook.json"
    playbook.write_bytes(msgspec.json.encode(kinds.playbook()))
    return closing(Backend(playbook, tally))


async def _completes(course: Callable[[], Coroutine[None, None, None]], deadline: float, tally: Tally) -> bool:
    is_complete = False
    try:
        await asyncio.wait_for(course(), deadline)
        is_complete = True
    except* TimeoutError:
        tally.fail(f"The run passed its deadline of {deadline:g} s")
    except* psutil.NoSuchProcess:
        tally.fail("A process died that was not killed")
    except* Wrong as errors:
        tally.fail(f"The trainer gave up: {errors.exceptions[0]}")
    return is_complete


if __name__ == "__main__":
    main()
