"""Puts a load on a frontend, checks every reply, and says what it cost."""

import asyncio
import gc
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import uvloop
from msgspec.structs import replace

from ..engine import Script, State
from ..load import Reads, engine_state, session, set_scripts
from ..processes import Server, check_loopback
from ..prompts.conversations import Conversation
from ..prompts.dialects import DIALECTS, UNSTREAMED
from ..replies import Incomplete, Received
from ..workloads import SCHEMA, TOOL
from .outputs import Output, count_letters

RATE = 50
"""Tokens a second in each stream."""

_FIRST_LIMIT = 20_000
_RAMP_SECONDS = 1
_QUESTION = Conversation("Go on.", [{"name": TOOL, "description": "Write a file.", "parameters": SCHEMA}], [])


@dataclass(frozen=True)
class Frontend:
    server: Server
    engine: Server
    kind: str = "tokenkeep"
    """Or `episode`, `dynamo`, `smg` or `relay`."""

    @property
    def is_peer(self) -> bool:
        return self.kind in ("dynamo", "smg")


@dataclass(frozen=True)
class Load:
    outputs: list[Output]
    """One for each stream."""
    dialect: str = "chat"
    fields: dict[str, Any] = field(default_factory=dict)
    script: Script = field(default_factory=lambda: Script([], RATE))
    """How the engine plays them."""


@dataclass(frozen=True)
class Outcome:
    microseconds: float
    """Of the frontend's CPU for each token, the requests' own cost included."""
    tokens_a_second: float
    delays: list[float]
    """Milliseconds from the sampling of each token that has a letter to the client's read of that text, sorted."""
    omitted: set[str]

    def delay(self, percentile: int) -> float:
        return self.delays[len(self.delays) * percentile // 100]


@dataclass(frozen=True)
class _Trace:
    cpu_seconds: float
    seconds: float
    replies: list[Reads]
    state: State


def scored(alternatives: int = 0) -> dict[str, Any]:
    """The fields that ask chat for logprobs and IDs."""
    return {"logprobs": True, "top_logprobs": alternatives, "return_token_ids": True}


def run(frontend: Frontend, load: Load) -> Outcome:
    return run_together((frontend, load))[0]


def run_together(*trials: tuple[Frontend, Load]) -> list[Outcome]:
    """At the same time, so that the machine's drift is the same for all. Each needs an engine of its own."""

    async def drive_all() -> list[_Trace]:
        return await asyncio.gather(*(_drive(*trial) for trial in trials))

    gc.disable()  # a pause of the client's would count as the frontend's delay
    try:
        traces = uvloop.run(drive_all())
    finally:
        gc.enable()
    return [_outcome(*trial, trace) for trial, trace in zip(trials, traces, strict=True)]


async def _drive(frontend: Frontend, load: Load) -> _Trace:
    scripts = [
        replace(load.script, ids=output.workload.ids, limit=_FIRST_LIMIT + number, timed=True)
        for number, output in enumerate(load.outputs)
    ]
    # Streams in lock-step would share wake-ups, and so cost less. These start at random times.
    chance, ramp = random.Random(), 0.0
    if load.script.rate and len(scripts) > 1:
        ramp = min(_RAMP_SECONDS, len(scripts[0].ids) / load.script.rate / 4)

    async def read(limit: int) -> Reads:
        await asyncio.sleep(chance.random() * ramp)
        async with http.post(_url(frontend, load), json=_body(frontend, load, limit)) as response:
            if response.status != 200:
                raise Incomplete(f"status {response.status}: {await response.text()}")
            # Parsing waits until the load is over, so that the client takes little of the machine.
            return [(time.monotonic(), data) async for data in response.content.iter_any()]

    async with session() as http:
        await set_scripts(http, frontend.engine, scripts)
        used, started = frontend.server.cpu_seconds(), time.monotonic()
        replies = await asyncio.gather(*(read(_FIRST_LIMIT + number) for number in range(len(scripts))))
        used, seconds = frontend.server.cpu_seconds() - used, time.monotonic() - started
        return _Trace(used, seconds, replies, await engine_state(http, frontend.engine))


def _url(frontend: Frontend, load: Load) -> str:
    if frontend.kind == "relay":
        return frontend.server.url("/generate")
    episode = f"/episodes/{uuid4().hex}" if frontend.kind == "episode" else ""
    return frontend.server.url(episode + DIALECTS[load.dialect].route)


def _body(frontend: Frontend, load: Load, limit: int) -> dict[str, Any]:
    if frontend.kind == "relay":
        job = {"input_ids": [0], "sampling_params": {"max_new_tokens": limit}, "rid": uuid4().hex, "stream": True}
        return job | {"return_logprob": load.fields.get("logprobs")}
    body = DIALECTS[load.dialect].write(_QUESTION) | load.fields
    body["max_output_tokens" if load.dialect == "responses" else "max_tokens"] = limit
    if not body["stream"]:
        del body["stream_options"]
    if frontend.kind == "dynamo" and body.pop("return_token_ids", False):
        body["nvext"] = {"extra_fields": ["completion_token_ids"]}
    return body


def _outcome(frontend: Frontend, load: Load, trace: _Trace) -> Outcome:
    check_loopback(frontend.server)
    check_loopback(frontend.engine)
    request = {"stream": True} | load.fields
    read = DIALECTS[load.dialect].read if request["stream"] else UNSTREAMED.read
    delays: list[float] = []
    omitted: set[str] = set()
    for number, (output, reads) in enumerate(zip(load.outputs, trace.replies, strict=True)):
        received: Received = read(b"".join(data for _, data in reads))
        omitted.update(received.check(output.workload, request, peer=frontend.is_peer))
        delays += _delays(output, trace.state.sent[number], reads)
    tokens = sum(len(output.workload.ids) for output in load.outputs)
    return Outcome(trace.cpu_seconds / tokens * 1e6, tokens / trace.seconds, sorted(delays), omitted)


def _delays(output: Output, sampled: list[float], reads: Reads) -> Iterator[float]:
    letters, position, rest = 0, 1, b""
    for arrived, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                letters += count_letters(_new_text(json.loads(line[6:])).encode())
        while position < len(sampled) and output.letters[position] <= letters:
            if output.letters[position] > output.letters[position - 1]:
                yield (arrived - sampled[position]) * 1e3
            position += 1


def _new_text(event: dict[str, Any]) -> str:
    """What an event of any of the APIs adds to the reasoning, the answer and the arguments."""
    delta = (event.get("choices") or [event])[0].get("delta") or {}
    if isinstance(delta, str):
        parts: list[str | None] = [delta]
    else:
        parts = [delta.get(key) for key in ("content", "reasoning_content", "text", "thinking", "partial_json")]
        parts += [call["function"].get("arguments") for call in delta.get("tool_calls") or ()]
    return "".join(filter(None, parts)).replace("<think>", "")  # SMG leaves it in
