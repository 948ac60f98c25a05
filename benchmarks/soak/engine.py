"""The soak's engine: `python -m benchmarks.soak.engine PORT PLAYBOOK VERSION`.

A request's seed, modulo the number of scripts, picks one. The prompt alone says how much of it has been generated,
so a new process continues what a dead one began. `POST /update` loads new weights, and `GET /state` gives a `State`.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from aiohttp import web
from msgspec import Struct

from .scoring import Context

_LOADING_SECONDS = 0.1
_KEEP_ALIVE = 1  # shorter than the frontend's, so that it meets dead connections in its pool


class Script(Struct, frozen=True):
    ids: list[int]
    pause: float
    """Seconds before each event."""
    step: int = 1
    """Tokens in an event."""
    drop_at: int | None = None
    """Cut the connection before this token, once for each seed."""
    always_drops: bool = False


class Playbook(Struct):
    opening: list[int]
    """The tokens that begin the assistant's turn."""
    scripts: list[Script]


class State(Struct):
    running: int = 0
    aborted: int = 0
    dropped: int = 0


class _Sampling(Struct):
    sampling_seed: int


class _Job(Struct):
    rid: str
    input_ids: list[int]
    sampling_params: _Sampling
    stream: bool
    return_logprob: bool = False
    top_logprobs_num: int = 0


class _Output:
    """One job's tokens, as SGLang's incremental events."""

    def __init__(self, job: _Job, version: str) -> None:
        self.version = version
        self.finish: dict[str, Any] | None = None
        self._job = job
        self._context = Context(job.input_ids)
        self._total = 0
        self._unsent: list[tuple[float, int, None]] = []

    def add(self, ids: list[int]) -> None:
        self._unsent += [(self._context.append(token, self.version), token, None) for token in ids]
        self._total += len(ids)

    def event(self) -> bytes:
        job, scored, self._unsent = self._job, self._unsent, []
        info: dict[str, Any] = {
            "id": job.rid,
            "finish_reason": self.finish,
            "prompt_tokens": len(job.input_ids),
            "weight_version": self.version,
            "completion_tokens": self._total,
            "cached_tokens": 0,
        }
        if self.finish:
            info["weight_versions"] = [{"version": self.version, "start": 0, "end": self._total}]
        if job.return_logprob:
            info["output_token_logprobs"] = scored
        if job.top_logprobs_num:
            info["output_top_logprobs"] = [[entry] * job.top_logprobs_num for entry in scored]
        return msgspec.json.encode({"text": "", "output_ids": [token for _, token, _ in scored], "meta_info": info})


class Engine:
    def __init__(self, playbook: Playbook, version: str) -> None:
        self._playbook = playbook
        self._version = version
        self._state = State()
        self._dropped_seeds: set[int] = set()
        self._loaded = asyncio.Event()
        self._loaded.set()

    async def serve(self, port: int) -> None:
        app = web.Application()
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/abort_request", _take_abort)
        app.router.add_post("/update", self._update)
        app.router.add_get("/state", self._tell_state)
        for path in ("/health", "/model_info", "/server_info", "/v1/models"):
            app.router.add_get(path, _tell_facts)
        # A hang-up ends the generation, as it does in SGLang.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, keepalive_timeout=_KEEP_ALIVE)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        await asyncio.Event().wait()

    async def _update(self, request: web.Request) -> web.Response:
        """What is running ends in an abort at its next step, and new jobs wait."""
        self._version = await request.text()
        self._loaded.clear()
        asyncio.get_running_loop().call_later(_LOADING_SECONDS, self._loaded.set)
        return web.Response()

    async def _tell_state(self, _request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._state), content_type="application/json")

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        job = msgspec.json.decode(await request.read(), type=_Job)
        script = self._playbook.scripts[job.sampling_params.sampling_seed % len(self._playbook.scripts)]
        start = self._resumed_tokens(job.input_ids, script)
        await self._loaded.wait()
        output = _Output(job, self._version)
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self._state.running += 1
        try:
            if job.stream:
                await stream.prepare(request)
            async for _ in self._steps(job, script, start, output):
                if job.stream:
                    await stream.write(b"data: %s\n\n" % output.event())
            if output.finish and job.stream:
                await stream.write_eof(b"data: %s\n\ndata: [DONE]\n\n" % output.event())
            elif output.finish:
                return web.Response(body=output.event(), content_type="application/json")
            elif request.transport:
                self._state.dropped += 1
                request.transport.abort()
        except ConnectionError:
            pass  # the frontend hung up
        finally:
            self._state.running -= 1
        return stream

    async def _steps(self, job: _Job, script: Script, start: int, output: _Output) -> AsyncIterator[None]:
        """Fills `output`, yielding after each step but the last. It stays unfinished if the connection is to drop."""
        seed = job.sampling_params.sampling_seed
        for position in range(start, len(script.ids), script.step):
            await asyncio.sleep(script.pause)
            if output.version != self._version:
                self._state.aborted += 1
                output.finish = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
                return
            is_due = script.drop_at is not None and position >= script.drop_at
            if is_due and (script.always_drops or seed not in self._dropped_seeds):
                self._dropped_seeds.add(seed)
                return
            output.add(script.ids[position : position + script.step])
            if position + script.step < len(script.ids):
                yield
        output.finish = {"type": "stop", "matched": script.ids[-1]}

    def _resumed_tokens(self, prompt: list[int], script: Script) -> int:
        """What follows the last opening of a turn, which must be the start of the script."""
        opening = self._playbook.opening
        turn = prompt[len(prompt) - 1 - prompt[::-1].index(opening[0]) :]
        count = len(turn) - len(opening)
        if turn != opening + script.ids[:count] or count >= len(script.ids):
            raise web.HTTPBadRequest(text="the prompt does not end in the start of its reply")
        return count


async def _take_abort(_request: web.Request) -> web.Response:
    """The soak has no stop strings, so an abort only ever follows a hang-up."""
    return web.Response()


async def _tell_facts(_request: web.Request) -> web.Response:
    return web.json_response({"incremental_streaming_output": True, "data": [{"id": "soak", "max_model_len": 1 << 20}]})


if __name__ == "__main__":
    _, _port, _path, _version = sys.argv
    uvloop.run(Engine(msgspec.json.decode(Path(_path).read_bytes(), type=Playbook), _version).serve(int(_port)))
