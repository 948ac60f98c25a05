"""What one very large reply costs a worker: its memory, and how long another stream has to wait."""

from typing import Any

import msgspec
import uvloop

from . import load, processes
from .bench import Bench
from .engine import Script
from .processes import Server
from .replies import Incomplete, Received
from .workloads import Workload

TABLE = "One large reply beside a stream"
SIZE, MEMORY, RATIO, STALL = "reply, MB", "memory taken, MB", "memory over size", "other stream's worst delay, ms"

_ALTERNATIVES = 128
OTHER_RATE, OTHER_SECONDS = 100, 120


def measure(bench: Bench) -> None:
    length = 500 if bench.quick else 32_000
    text, call = bench.writer.workload("plain", length), bench.writer.workload("tool", length)
    long = bench.writer.workload("plain", length * 8)
    kept = {"return_token_ids": True}
    responses = {"input": "Go on.", "top_logprobs": _ALTERNATIVES, **kept}
    completions = {"prompt": "Go on.", "logprobs": _ALTERNATIVES, "max_tokens": length, **kept}
    cases: dict[str, tuple[str, Workload, dict[str, Any]]] = {
        "chat": (load.CHAT, text, text.request(_ALTERNATIVES, stream=False, **kept)),
        "chat, streamed, one jailed call": (load.CHAT, call, call.request(_ALTERNATIVES, **kept)),
        "completions": ("/v1/completions", text, completions),
        "Responses": ("/v1/responses", text, responses),
        "chat, eight times as long, no alternatives": (load.CHAT, long, long.request(0, stream=False, **kept)),
    }
    other = bench.writer.workload("plain", 2)
    other_ids = other.ids[:1] * OTHER_RATE * OTHER_SECONDS  # one word, so that no token waits by design
    bench.results.note(
        TABLE,
        f"{length:,} tokens with {_ALTERNATIVES} alternatives, not streamed unless said, each on a new worker. "
        f"The other stream has {OTHER_RATE} tokens/s. Memory is the rise of the worker's peak.",
    )
    for row, (route, workload, body) in cases.items():
        with processes.engine() as engine, processes.tokenkeep(bench.folder, engine, "--parser-path", "jail") as server:
            scripts = [Script(workload.ids), Script(other_ids, OTHER_RATE, timed=True)]
            before = server.reset_peak()
            reply, stall = uvloop.run(_drive(server, engine, scripts, route, body, other.request(0)))
            taken = server.peak() - before
        _check(reply, route, workload, body)
        for column, value in (SIZE, len(reply) / 1e6), (MEMORY, taken / 1e6), (RATIO, taken / len(reply)):
            bench.results.add(TABLE, row, column, value)
        bench.results.add(TABLE, row, STALL, stall * 1e3)


async def _drive(
    server: Server, engine: Server, scripts: list[Script], route: str, body: dict[str, Any], other: dict[str, Any]
) -> tuple[bytes, float]:
    """The large reply, and the longest that a token of the other stream took."""
    async with load.session() as http:
        await load.set_scripts(http, engine, scripts)
        async with (
            load.beside_a_stream(http, server, engine, other) as delays,
            http.post(server.url(route), json=body | {"seed": 0}, raise_for_status=True) as response,
        ):
            parts = [data async for data in response.content.iter_any()]
    return b"".join(parts), max(delays)


class _Logprobs(msgspec.Struct):
    top_logprobs: list[msgspec.Raw]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs


class _Reply(msgspec.Struct):
    """Of completions or of Responses."""

    choices: list[_Choice] = []
    token_ids: list[int] = []
    logprobs: list[msgspec.Raw] = []


def _check(reply: bytes, route: str, workload: Workload, body: dict[str, Any]) -> None:
    if route == load.CHAT:
        received = Received()
        (received.feed if body["stream"] else received.add)(reply)
        received.check(workload, body)
        return
    read = msgspec.json.decode(reply, type=_Reply)
    ids, entries = read.token_ids, read.logprobs
    if read.choices:
        ids, entries = read.choices[0].token_ids, read.choices[0].logprobs.top_logprobs
    if ids != workload.ids or len(entries) != len(ids):
        raise Incomplete(f"{route} lacks IDs or logprobs")
