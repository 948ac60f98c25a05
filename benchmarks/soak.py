"""Holds many streams at once, then finishes many requests while clients and the engine misbehave.

Fails if a reply is neither whole nor an explicit error, a generation is left running, or memory or files leak.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator

import uvloop

from tokenkeep_frontend.model.imports import prepare_imports
from tokenkeep_frontend.settings import ModelSettings

from . import load, processes, report
from .processes import Server
from .soak_clients import MIX, WRONG, Clients
from .workloads import DEFAULT_MODEL, Writer, model_folder

_ROUNDS = 4
_CLIENT_TIMEOUT = 5
_SETTLING_SECONDS = 20  # the server keeps an idle connection to the engine for a few seconds
_MEMORY_SLACK = 1.1


class Soak:
    def __init__(self, clients: Clients, server: Server, streams: int) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.violations: list[str] = []
        self.levels: list[list[str]] = []
        self._clients = clients
        self._server = server
        self._streams = streams
        self._files = server.process.num_fds()

    async def run(self, requests: int) -> None:
        await self._settle("idle")
        await self._hold()
        await self._settle("after holding")
        chance, memory = random.Random(0), []
        for number in range(1, _ROUNDS + 1):
            kinds = [kind for kind, share in MIX.items() for _ in range(round(share * requests / _ROUNDS))]
            chance.shuffle(kinds)
            queue = iter(kinds)
            await asyncio.gather(*(self._work(queue) for _ in range(self._streams)))
            await self._settle(f"after round {number}")
            memory.append(self._server.megabytes())
        # Python keeps the memory of its busiest moment for reuse, so the level is the first round's, not the idle one.
        if memory[-1] > memory[0] * _MEMORY_SLACK:
            self.violations.append(f"memory grew from {memory[0]:.0f} MB to {memory[-1]:.0f} MB")
        self.violations += [
            f"{count} of '{kind}': {outcome}" for (kind, outcome), count in self.outcomes.items() if WRONG in outcome
        ]

    async def _work(self, kinds: Iterator[str]) -> None:
        for kind in kinds:
            self.outcomes[kind, await self._clients.ask(kind)] += 1

    async def _hold(self) -> None:
        held = asyncio.gather(*(self._work(iter(["is held open"])) for _ in range(self._streams)))
        while self._clients.open < self._streams and not held.done():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        running = await self._note(f"{self._clients.open:,} streams open")
        if running < self._streams:
            self.violations.append(f"only {running} of {self._streams} streams ran at once")
        await held

    async def _settle(self, moment: str) -> None:
        await self._clients.disconnect()
        files = self._server.process.num_fds
        for _ in range(_SETTLING_SECONDS * 5):
            if files() <= self._files and not await self._clients.running():
                break
            await asyncio.sleep(0.2)
        if running := await self._note(moment):
            self.violations.append(f"{running} generations were left running {moment}")
        if files() > self._files:
            self.violations.append(f"{files()} files were open {moment}, and {self._files} at first")

    async def _note(self, moment: str) -> int:
        running, server = len(await self._clients.running()), self._server
        self.levels.append([moment, f"{server.megabytes():.0f}", f"{server.process.num_fds():,}", f"{running:,}"])
        print(f"{self.outcomes.total():6,} requests done: {moment}", file=sys.stderr)
        return running


async def _soak(writer: Writer, server: Server, engine: Server, *, quick: bool) -> Soak:
    async with load.session() as control:
        clients = Clients(writer, server, engine, control, hold_seconds=2 if quick else 15)
        await clients.set_scripts()
        soak = Soak(clients, server, streams=100 if quick else 1000)
        await soak.run(1000 if quick else 20_000)
        await clients.close()
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="folder or name of a Qwen3 tokenizer (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="100 streams and 1,000 requests, not 1,000 and 20,000")
    arguments = parser.parse_args()
    prepare_imports(ModelSettings(), None)
    folder = model_folder(arguments.model)
    writer, timeout = Writer(folder), str(1 if arguments.quick else _CLIENT_TIMEOUT)
    with processes.engine() as engine, processes.tokenkeep(folder, engine, "--client-timeout", timeout) as server:
        started = time.monotonic()
        soak = uvloop.run(_soak(writer, server, engine, quick=arguments.quick))
        print(f"{soak.outcomes.total():,} requests in {time.monotonic() - started:.0f} s, on {report.hardware()}\n")
    outcomes = ([*key, f"{count:,}"] for key, count in sorted(soak.outcomes.items()))
    print(*report.table(["The request", "Outcome", "Count"], outcomes), "", sep="\n")
    print(*report.table(["Moment", "Server's MB", "Its open files", "Generations running"], soak.levels), sep="\n")
    if soak.violations:
        sys.exit("\n".join(["\nFailed:", *soak.violations]))
    print("\nEvery reply was whole or an explicit error, and nothing was left behind.")


if __name__ == "__main__":
    main()
