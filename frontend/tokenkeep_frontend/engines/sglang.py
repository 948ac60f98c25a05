"""SGLang, or its router."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.json import encode

from tokenkeep import Step

from ..errors import ApiError, engine_fault
from ..settings import EngineSettings
from .base import EngineFacts, Job
from .client import Client, read_all, translated
from .gathering import BUSY_STREAMS, Beat
from .sglang_events import EventReader, refusal

_QUESTION_TIMEOUT = 25  # SGLang's own health check gives up after 20 s


class SglangEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self.cumulative = False
        self._client = Client(settings)
        self._settings = settings
        self._beat = Beat(settings.gather_ms / 1000)
        self._aborts: set[asyncio.Task[None]] = set()
        self._is_router = False

    def __str__(self) -> str:
        return f"SGLang at {self._client.url}"

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        # An abort ends every request whose ID starts with the one given, so all are random and of one length.
        rid = secrets.token_hex(16)
        reader, beat, reply = EventReader(job), self._beat, None
        gathers = beat.seconds and not job.stop_strings
        beat.streams += job.stream
        try:
            with translated():
                body, patience = self._body(job, rid), self._settings.idle_timeout
                reply = await self._client.request("generate", body, patience, streamed=job.stream)
                if reply.status != 200:
                    raise _refusal(reply.status, await read_all(reply))
                if not job.stream:
                    yield reader.read(await read_all(reply))
                while data := await reply.read():
                    for step in reader.feed(data):
                        yield step
                        if gathers and beat.streams >= BUSY_STREAMS and (wait := reply.gather()):
                            await beat.end_at_next(wait)
            if not reader.finished:
                raise engine_fault("broke off before the end of the output")
        except asyncio.CancelledError:
            if not job.stream:  # SGLang takes seconds to notice that this kind of request was hung up on
                self._aborts.add(task := asyncio.create_task(self._abort(rid)))
                task.add_done_callback(self._aborts.discard)
            raise
        finally:
            beat.streams -= job.stream
            if reply:
                reply.release(reusable=reader.finished)

    async def facts(self) -> EngineFacts:
        info = await self._ask("model_info")
        self._is_router = not info
        info = info or await self._ask("get_model_info")
        card: dict[str, Any] = next(iter((await self._ask("v1/models")).get("data") or ()), {})
        tokenizer = info.get("tokenizer_path") or info.get("model_path")
        if self._is_router and not tokenizer:
            await self.check_health()  # a router with no engine yet knows nothing
        return EngineFacts(tokenizer, info.get("served_model_name") or card.get("id"), card.get("max_model_len"))

    async def learn_streaming_mode(self) -> None:
        self.cumulative = (await self._ask("server_info")).get("incremental_streaming_output") is False

    async def tokenize(self, text: str) -> list[int] | None:
        """The engine's own IDs for a text, if it tells."""
        with suppress(ApiError):
            return (await self._ask("tokenize", {"prompt": text, "add_special_tokens": False})).get("tokens")
        return None

    async def check_health(self) -> None:
        # The router's /health is about the router alone.
        status = (await self._fetch("readiness"))[0] if self._is_router else 404
        if status == 404:
            status, _ = await self._fetch("health")
        if status != 200:
            raise ApiError(503, "engine_unavailable", f"the engine's health check answers {status}")

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=2)
        self._client.close()

    def _body(self, job: Job, rid: str) -> list[bytes]:
        """In parts, so that choices share one copy of their prompt."""
        body = {"rid": rid, "sampling_params": job.sampling, "stream": job.stream}
        if job.stream and self._settings.stream_interval:
            body["sampling_params"] = {**job.sampling, "stream_interval": self._settings.stream_interval}
        if job.logprobs:
            body |= {"return_logprob": True, "top_logprobs_num": job.alternatives}
            body["logprob_start_len"] = 0 if job.score_prompt else -1
        return [b'{"input_ids":', job.prompt_json or encode(job.prompt_ids), b"," + encode(body)[1:]]

    async def _fetch(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        with translated():
            reply = await self._client.request(path, [encode(body)] if body else [], _QUESTION_TIMEOUT)
            data = None
            try:
                return reply.status, (data := await read_all(reply))
            finally:
                reply.release(reusable=data is not None)

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The answer of a route that an engine may not have; empty if it has not."""
        status, data = await self._fetch(path, body)
        if status in (401, 403, 503):
            raise _refusal(status, data)
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(data, type=dict[str, Any]) if status == 200 else {}
        return {}

    async def _abort(self, rid: str) -> None:
        with suppress(ApiError):  # the closed connection will do it too, later
            await self._ask("abort_request", {"rid": rid})


def _refusal(status: int, data: bytes) -> ApiError:
    message: Any = data.decode(errors="replace")
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        message = msgspec.json.decode(message)["error"]["message"]
    return refusal(status, message)
