"""A scripted SGLang on loopback."""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

from .models import CONTEXT, VOCAB_SIZE


def logprob(position, token):
    return -(position + 1) / 32 - token / 2**20


def alternatives(position, token, count):
    return [[logprob(position, token) - rank, (token + rank) % VOCAB_SIZE, None] for rank in range(count)]


@dataclass
class Script:
    ids: list[int]
    end: str = "stop"
    """stop, length or abort; cut, which drops the connection; hang; or an HTTP status."""
    step: int = 1
    cumulative: bool = False
    pause: float = 0
    gate: threading.Event | None = None
    """After the first event, wait for this. With one, an abort that is not streamed waits to be asked for."""


def event(request, script, start, end, last):
    tokens = list(enumerate(script.ids[start:end], start))
    finish = {"type": script.end, "matched": script.ids[-1] if script.end == "stop" else None} if last else None
    info = {"prompt_tokens": len(request["input_ids"]), "completion_tokens": end, "finish_reason": finish}
    info |= {"weight_version": "v1", "cached_tokens": 0, "id": request.get("rid")}
    if request.get("return_logprob"):
        count = request["top_logprobs_num"]
        info["output_token_logprobs"] = [[logprob(*pair), pair[1], None] for pair in tokens]
        info["output_top_logprobs"] = [alternatives(*pair, count) for pair in tokens]
        if request["logprob_start_len"] == 0:
            prompt = list(enumerate(request["input_ids"]))
            info["input_token_logprobs"] = [[logprob(i, t) if i else None, t, None] for i, t in prompt]
            info["input_top_logprobs"] = [alternatives(i, t, count) if i else None for i, t in prompt]
    return {"text": "\u2028", "output_ids": [token for _, token in tokens], "meta_info": info}


class Engine:
    """Each request takes the next script, and the last repeats. A script may be a function of the request."""

    def __init__(self, model, port=0, key=None, tokenize=None):
        self.model, self.port, self.key, self.tokenize = str(model), port, key, tokenize
        self.name = "scripted"
        self.context, self.chat_ids, self.aborted = CONTEXT, None, []
        self.settings = {"incremental_streaming_output": True}
        self.running = self.hung = 0
        self.hanging = set()
        """The paths that never answer."""
        self.play()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def play(self, *scripts):
        self.scripts, self.requests, self.headers, self.events_sent = list(scripts), [], [], 0

    def start(self):
        async def listen():
            self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
            self.port = self._runner.addresses[0][1]

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        return self

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    async def _handle(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path in self.hanging:
            self.hung += 1
            await asyncio.Future()
        if request.path == "/generate":
            self.running += 1
            try:
                return await self._generate(request, json.loads(await request.content.read()))
            finally:
                self.running -= 1
        if request.path == "/tokenize" and self.tokenize:
            body = await request.json()
            return web.json_response({"tokens": self.tokenize(body["prompt"]) if "prompt" in body else self.chat_ids})
        if request.path == "/abort_request":
            self.aborted.append((await request.json())["rid"])
        info = {
            "model_path": self.model,
            "tokenizer_path": self.model,
            "served_model_name": self.name,
            "is_generation": True,
        }
        answers = {
            **dict.fromkeys(["/health", "/abort_request"], ""),
            **dict.fromkeys(["/model_info", "/get_model_info"], info),
            **dict.fromkeys(["/server_info", "/get_server_info"], info | self.settings),
            "/v1/models": {"data": [{"id": self.name, "max_model_len": self.context}]},
        }
        return web.json_response(answers.get(request.path), status=200 if request.path in answers else 404)

    async def _generate(self, request, body):
        self.requests.append(body)
        self.headers.append(request.headers)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        script = script(body) if callable(script) else script
        total = len(script.ids)
        if script.end.isdigit():
            return web.json_response({"error": {"message": "scripted refusal"}}, status=int(script.end))
        if body.get("stream") and (script.ids or script.end not in ("cut", "hang")):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            for start in range(0, total or 1, script.step):
                end = min(total, start + script.step)
                last = end == total and script.end not in ("cut", "hang")
                data = json.dumps(event(body, script, 0 if script.cumulative else start, end, last), ensure_ascii=False)
                await response.write(f"data: {data}\n\n".encode())
                self.events_sent += 1
                await asyncio.sleep(script.pause)
                while script.gate and not script.gate.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        else:
            await asyncio.sleep(script.pause * total)
            while script.end == "abort" and script.gate and body["rid"] not in self.aborted:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            response = web.json_response(event(body, script, 0, total, last=True))
        if script.end == "hang":
            await asyncio.Future()
        if script.end == "cut":
            request.transport.close()
        elif response.prepared:
            await response.write_eof(b"data: [DONE]\n\n")
        return response
