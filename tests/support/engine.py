"""A scripted SGLang on loopback."""

import asyncio
import base64
import json
import threading
from dataclasses import dataclass, replace

import numpy as np
from aiohttp import web

from .models import CONTEXT, VOCAB_SIZE


def logprob(position, token):
    return -(position + 1) / 32 - token / 2**20


def alternatives(position, token, count):
    return [[logprob(position, token) - rank, (token + rank) % VOCAB_SIZE, None] for rank in range(count)]


def token_scores(position, token_ids):
    return [[logprob(position, token), token, None] for token in token_ids]


def mask(position, token):
    """The sampled token is not always first."""
    others = [(token + 1 + rank) % VOCAB_SIZE for rank in range(position % 3)]
    return [*others[:1], token, *others[1:]]


def mask_logprobs(position, token):
    return [logprob(position, each) / 2 for each in mask(position, token)]


def expert_rows(ids, start=0):
    """For the model of `with_experts`. From position 60 on, some need more than a byte."""
    return [[[token % 7, position % 5], [4 * position + 16, 3]] for position, token in enumerate(ids)][start:]


@dataclass
class Script:
    ids: list[int]
    end: str = "stop"
    """stop, length or abort; cut, which drops the connection; hang; paused, as on the Rust server; or an HTTP status."""
    step: int = 1
    cumulative: bool = False
    pause: float = 0
    gate: threading.Event | None = None
    """After the first event, wait for this. With one, an abort that is not streamed waits to be asked for."""
    awaits_abort: bool = False
    """A stream's last event, an abort, waits to be asked for."""
    ignores_aborts: bool = False
    """Otherwise an abort ends a stream while that waits: in a pause, at the gate, or hanging."""
    version: str = "v1"
    spans: tuple[tuple[int, str], ...] = ()
    """The scheduler's versions, each with its first token, if they are not just the `version` of every event."""
    cached_tokens: int = 0
    first_position: int = 0
    """Of its first token in the whole output, which a logprob depends on."""
    omitted: tuple[str, ...] = ()
    """Keys of `meta_info`."""


def breaking(script, breaks):
    """A script for one choice at a time, which goes on from wherever a resumed prompt ends, and breaks on the way.

    `breaks` maps a count of output tokens to how the engine ends there, once: `{3: "abort", 7: "cut"}`. Each break
    brings the next weight version. The logprobs are those of the unbroken script. The first request must be a fresh
    one, and the breaks are used up across all requests.
    """
    ahead, prompt_lengths = sorted(breaks.items()), []

    def rest(request):
        prompt_lengths.append(len(request["input_ids"]))
        start = prompt_lengths[-1] - prompt_lengths[0]
        assert request["input_ids"][prompt_lengths[0] :] == script.ids[:start], "this is not the output so far"
        version = f"v{len(breaks) - len(ahead) + 1}"
        stop, end = ahead.pop(0) if ahead else (len(script.ids), script.end)
        return replace(script, ids=script.ids[start:stop], end=end, version=version, first_position=start)

    return rest


def event(request, script, start, end, last):
    tokens = list(enumerate(script.ids[start:end], script.first_position + start))
    finish = {"type": script.end, "matched": script.ids[-1] if script.end == "stop" else None} if last else None
    info = {"prompt_tokens": len(request["input_ids"]), "completion_tokens": end, "finish_reason": finish}
    info |= {"weight_version": script.version, "cached_tokens": script.cached_tokens, "id": request.get("rid")}
    if last:
        info["weight_versions"] = [{"version": name, "start": at} for at, name in script.spans or [(0, script.version)]]
    if request.get("return_logprob"):
        count = request["top_logprobs_num"]
        info["output_token_logprobs"] = [[logprob(*pair), pair[1], None] for pair in tokens]
        info["output_top_logprobs"] = [alternatives(*pair, count) for pair in tokens]
        chosen = request.get("token_ids_logprob")
        if chosen:
            info["output_token_ids_logprobs"] = [token_scores(position, chosen) for position, _ in tokens]
        if (first := request["logprob_start_len"]) >= 0:
            prompt = list(enumerate(request["input_ids"]))[first:]
            info["input_token_logprobs"] = [[logprob(i, t) if i > first else None, t, None] for i, t in prompt]
            info["input_top_logprobs"] = [alternatives(i, t, count) if i > first else None for i, t in prompt]
            if chosen:
                info["input_token_ids_logprobs"] = [token_scores(i, chosen) if i > first else None for i, _ in prompt]
    if request.get("return_sampling_mask"):
        is_whole = request["sampling_logprobs_mode"] == "support"
        info["output_token_sampling_mask"] = [mask(*pair) for pair in tokens]
        info["output_token_sampling_logprobs"] = [
            mask_logprobs(*pair) if is_whole else logprob(*pair) / 2 for pair in tokens
        ]
    if last and request.get("return_routed_experts"):
        rows = expert_rows((request["input_ids"] + script.ids[:end])[:-1], request["routed_experts_start_len"])
        info["routed_experts"] = base64.b64encode(np.array(rows, "<i4").tobytes()).decode()
    info = {key: value for key, value in info.items() if key not in script.omitted}
    return {"text": "\u2028", "output_ids": [token for _, token in tokens], "meta_info": info}


class StepsEngine:
    """An engine with no socket. It pushes the same steps for every choice, and takes its time to stop."""

    def __init__(self, steps, *, short_cut=False):
        self.steps, self.short_cut = steps, short_cut

    async def generate(self, job, sink):
        try:
            for step in self.steps:
                if self.short_cut and len(step.ids) == 1 and not step.finish:
                    sink.push_token(step.ids[0], step.logprobs[0] if step.logprobs else None)
                else:
                    sink.push(step)
                if sink.finished:
                    return
                await asyncio.sleep(0)
        finally:
            await asyncio.sleep(0.001)


class Loopback:
    """A server on a thread of its own. `_handle` answers its requests."""

    def __init__(self, port=0):
        self.port, self.paths = port, []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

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


class Engine(Loopback):
    """Each request takes the next script, and the last repeats. A script may be a function of the request."""

    def __init__(self, model, port=0, key=None, tokenize=None):
        super().__init__(port)
        self.model, self.key, self.tokenize = str(model), key, tokenize
        self.name = "scripted"
        self.context, self.chat_ids, self.aborted = CONTEXT, None, []
        self.admin_key, self.abort_seconds = None, 0
        self.version, self.updates, self.refusal = None, [], None
        """Of its weights, if it tells; the requests for new ones; and the status and words that it refuses those with."""
        self.settings = {"incremental_streaming_output": True}
        self.adapters, self.evicted, self.listings = [], [], 0
        """LoRA adapters that it lists; those that it does not, but would load again; and how often it was asked."""
        self.running = self.hung = 0
        self.hanging = set()
        """The paths that never answer."""
        self.play()

    def play(self, *scripts):
        self.scripts, self.requests, self.headers, self._events = list(scripts), [], [], []

    @property
    def events_sent(self):
        """For the scripts now in play. A stream from before may still be running."""
        return len(self._events)

    async def _handle(self, request):
        self.paths.append(request.path)
        key = (request.path in ("/abort_request", "/update_weights_from_disk") and self.admin_key) or self.key
        if key and request.headers.get("authorization") != f"Bearer {key}":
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
        if request.path == "/update_weights_from_disk":
            return self._update(await request.json())
        if request.path == "/abort_request":
            rid = (await request.json())["rid"]
            await asyncio.sleep(self.abort_seconds)
            self.aborted.append(rid)
        self.listings += request.path == "/v1/models"
        adapters = [{"id": name, "parent": self.name, "max_model_len": None} for name in self.adapters]
        info = {
            "model_path": self.model,
            "tokenizer_path": self.model,
            "served_model_name": self.name,
            "is_generation": True,
            "weight_version": self.version,
        }
        answers = {
            **dict.fromkeys(["/health", "/abort_request"], ""),
            **dict.fromkeys(["/model_info", "/get_model_info"], info),
            **dict.fromkeys(["/server_info", "/get_server_info"], info | self.settings),
            "/v1/models": {"data": [{"id": self.name, "max_model_len": self.context}, *adapters]},
        }
        return web.json_response(answers.get(request.path), status=200 if request.path in answers else 404)

    def _update(self, body):
        self.updates.append(body | {"running": self.running})
        if self.refusal:
            return web.json_response({"success": False, "message": self.refusal[1]}, status=self.refusal[0])
        self.version = body["weight_version"]
        return web.json_response({"success": True})

    async def _generate(self, request, body):
        self.requests.append(body)
        self.headers.append(request.headers)
        if body.get("lora_path") not in (None, *self.adapters, *self.evicted):
            error = {"message": f"Got LoRA adapter that has never been loaded: {body['lora_path']}", "code": 400}
            if body.get("stream"):
                return web.Response(text=f"data: {json.dumps({'error': error})}\n\ndata: [DONE]\n\n")
            return web.json_response({"error": error}, status=400)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        script = script(body) if callable(script) else script
        total = len(script.ids)
        if script.end == "paused" and not body.get("stream"):
            script = replace(script, end="499")
        if script.end.isdigit():
            return web.json_response({"error": {"message": "scripted refusal"}}, status=int(script.end))
        if body.get("stream") and (script.ids or script.end not in ("cut", "hang")):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            script = await self._stream(response, body, script)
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

    async def _stream(self, response, body, script):
        """Returns the script as it turned out."""
        events = self._events

        async def send(script, start, end, last):
            data = json.dumps(event(body, script, 0 if script.cumulative else start, end, last), ensure_ascii=False)
            await response.write(f"data: {data}\n\n".encode())
            events.append(end)

        def is_aborted():
            return not (script.ignores_aborts or script.awaits_abort) and body.get("rid") in self.aborted

        total = len(script.ids)
        for start in range(0, total or 1, script.step):
            end = min(total, start + script.step)
            last = end == total and script.end not in ("cut", "hang", "paused")
            while last and script.end == "abort" and script.awaits_abort and body["rid"] not in self.aborted:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await send(script, start, end, last)
            await asyncio.sleep(script.pause)
            hangs = end == total and script.end == "hang"
            while (hangs or (script.gate and not script.gate.is_set())) and not is_aborted():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            if not last and (hangs or script.gate or script.pause) and is_aborted():
                script = replace(script, end="abort")
                await send(script, end, end, last=True)
                break
        if script.end == "paused":
            await response.write(b'data: {"error": {"message": "request aborted", "code": 499}}\n\n')
        return script
