"""A scripted engine that speaks SGLang's `/generate`: `python -m benchmarks.engine PORT`.

`POST /scripts` gives it a list of scripts. A request's token limit picks one, or else its seed, modulo their number.
`GET /state` tells what is running and when each token was sampled.
"""

import asyncio
import base64
import math
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from msgspec import Struct

from .workloads import expert_row, logprob, ranking


class Script(Struct, frozen=True):
    ids: list[int]
    rate: float | None = None
    """Tokens a second. None is as fast as they are taken."""
    cumulative: bool = False
    drop_after: int | None = None
    """Cut the connection after this many tokens."""
    timed: bool = False
    limit: int | None = None
    """Requests with this token limit play it. Unlike a seed, a limit passes through every API of every frontend."""
    event_seconds: float = 0
    token_seconds: float = 0
    """The CPU to spend on each event, and on each token in it."""


class State(Struct):
    running: set[int] = set()
    """The seeds of the generations in progress."""
    sent: dict[int, list[float]] = {}
    """For timed scripts, by seed: when each token was sampled, on the monotonic clock that all processes share."""


class Engine:
    def __init__(self) -> None:
        self._scripts: list[Script] = []
        self._seeds_by_limit: dict[int | None, int] = {}
        self._state = State()

    def script(self, seed: int) -> Script:
        return self._scripts[seed % len(self._scripts)]

    def seed_for(self, limit: int | None, seed: int | None = None) -> int:
        return self._seeds_by_limit.get(limit, seed or 0)

    async def positions(self, seed: int, interval: int = 1) -> AsyncGenerator[int, None]:
        """The position of each event's last token, when it is due. A late event does not delay the next."""
        script, state, start = self.script(seed), self._state, time.monotonic()
        sent = state.sent.setdefault(seed, []) if script.timed else []
        state.running.add(seed)
        last, gap = len(script.ids[: script.drop_after]) - 1, 1 / (script.rate or math.inf)
        known = 0
        try:
            for position in [*range(0, last, interval), last]:  # as in SGLang, the first token comes alone
                if script.rate:
                    await asyncio.sleep(start + position * gap - time.monotonic())
                now = time.monotonic()
                sent += [now - (position - earlier) * gap for earlier in range(known, position + 1)]
                known = position + 1
                yield position
        finally:
            state.running.discard(seed)

    async def listen(self, port: int) -> None:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/abort_request", _take_abort)
        app.router.add_post("/scripts", self._set_scripts)
        app.router.add_get("/state", self._tell_state)
        for path in ("/health", "/model_info", "/server_info", "/v1/models"):
            app.router.add_get(path, _tell_facts)
        # A hang-up ends the generation, as it does in SGLang.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()

    async def _set_scripts(self, request: web.Request) -> web.Response:
        self._scripts = msgspec.json.decode(await request.read(), type=list[Script])
        self._seeds_by_limit = {script.limit: seed for seed, script in enumerate(self._scripts) if script.limit}
        self._state.sent.clear()
        return web.json_response({})

    async def _tell_state(self, _request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._state), content_type="application/json")

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = msgspec.json.decode(await request.read())
        sampling, streamed = body["sampling_params"], body.get("stream")
        seed = self.seed_for(sampling.get("max_new_tokens"), sampling.get("sampling_seed"))
        script, events = self.script(seed), _Events(self.script(seed).ids, body)
        interval = sampling.get("stream_interval", 1)
        start = 0
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        try:
            if streamed:
                await stream.prepare(request)
            async with aclosing(self.positions(seed, interval)) as positions:
                async for position in positions:
                    if streamed:
                        end = position + 1
                        busy_until = time.thread_time() + script.event_seconds + script.token_seconds * (end - start)
                        await stream.write(b"data: %s\n\n" % events.of(0 if script.cumulative else start, end))
                        while time.thread_time() < busy_until:
                            pass
                        start = end
            if script.drop_after is not None and request.transport:
                request.transport.abort()
            elif streamed:
                await stream.write_eof(b"data: [DONE]\n\n")
            else:
                return web.Response(body=events.of(0, len(script.ids)), content_type="application/json")
        except ConnectionError:
            pass  # the frontend hung up
        return stream


class _Events:
    """One request's events, with all the fields of real ones, since a frontend pays to skip them."""

    def __init__(self, ids: list[int], body: dict[str, Any]) -> None:
        self._ids = ids
        self._body = body
        self._scored: list[tuple[float, int, None]] = []
        self._ranked: list[list[tuple[float, int, None]]] = []

    def of(self, start: int, end: int) -> bytes:
        ids, body, last = self._ids, self._body, end == len(self._ids)
        info = {
            "id": body.get("rid"),
            "finish_reason": {"type": "stop", "matched": ids[-1]} if last else None,
            "prompt_tokens": len(body["input_ids"]),
            "weight_version": "default",
            "num_retractions": 0,
            "reasoning_tokens": 0,
            "completion_tokens": end,
            "cached_tokens": 0,
            "cached_tokens_details": None,
            "dp_rank": None,
        }
        if body.get("return_logprob"):
            count = body.get("top_logprobs_num")
            for position in range(len(self._scored), end):
                self._scored.append((logprob(position), ids[position], None))
                if count:
                    self._ranked.append([(*pair, None) for pair in ranking(ids, position, count)])
            info["input_token_logprobs"] = []
            info["output_token_logprobs"] = self._scored[start:end]
            info["output_token_logprobs_length"] = end
            if count:
                info |= {"input_top_logprobs": [], "output_top_logprobs": self._ranked[start:end]}
        if last and body.get("return_routed_experts"):
            rows = len(body["input_ids"]) + end - 1 - body["routed_experts_start_len"]
            # A row has a multiple of three bytes, so each is encoded alike.
            info["routed_experts"] = msgspec.Raw(b'"%s"' % (base64.b64encode(expert_row().tobytes()) * rows))
        # Nothing reads the text, so only its size is realistic.
        return msgspec.json.encode({"text": " word" * (end - start), "output_ids": ids[start:end], "meta_info": info})


async def _take_abort(_request: web.Request) -> web.Response:
    """No workload meets its stop string, so an abort only ever follows a hang-up."""
    return web.Response()


async def _tell_facts(_request: web.Request) -> web.Response:
    card = {"id": "scripted", "max_model_len": 1 << 20}
    return web.json_response({"served_model_name": "scripted", "incremental_streaming_output": True, "data": [card]})


async def _main(port: int) -> None:
    await Engine().listen(port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
