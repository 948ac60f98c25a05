"""SGLang, or its router, over HTTP. The network's exceptions are translated here and nowhere else."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from tokenkeep import Step

from ..errors import ApiError, CommandError, engine_fault
from ..settings import EngineSettings
from .base import EngineFacts, Job
from .gathering import Beat, Gatherer
from .sglang_events import EventReader, refusal

UNREACHABLE = "engine_unreachable"

_KEEP_ALIVE = 3  # SGLang closes an idle connection after 5 s
_AT_ONCE = 0.25  # a dead connection fails within a round trip
_QUESTION_TIMEOUT = aiohttp.ClientTimeout(total=25)  # SGLang's own health check gives up after 20 s


class SglangEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self._url = _base_url(settings.backend or "")
        self._settings = settings
        self._beat = Beat(settings.gather_ms / 1000)
        self._errands: set[asyncio.Task[None]] = set()
        self._is_router = False
        self.cumulative = False
        self._session = _session(settings, aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE))
        self._unpooled = _session(settings, aiohttp.TCPConnector(limit=0, force_close=True))

    def __str__(self) -> str:
        return f"SGLang at {self._url.with_user(None)}"

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        # An abort ends every request whose ID starts with the one given, so all are random and of one length.
        rid = secrets.token_hex(16)
        reader, beat, response = EventReader(job), self._beat, None
        beat.streams += job.stream
        try:
            with _translated():
                response = await self._post(self._body(job, rid), streamed=job.stream)
                if response.status != 200:
                    raise await _refusal(response)
                if not job.stream:
                    yield reader.read(await response.read())
                else:
                    gatherer = Gatherer(beat, response.content) if beat.seconds and not job.stop_strings else None
                    while data := await response.content.readany():
                        for step in reader.feed(data):
                            yield step
                            if gatherer and (pause := gatherer.pause()):
                                await pause
            if not reader.finished:
                raise engine_fault("broke off before the end of the output")
        except asyncio.CancelledError:
            if not job.stream:  # SGLang takes seconds to notice that this kind of request was hung up on
                self._run_errand(self._abort(rid))
            raise
        finally:
            beat.streams -= job.stream
            if response and reader.finished and not response.content.is_eof():
                self._run_errand(_read_to_the_end(response))
            elif response:
                response.release()  # in mid-stream this closes the connection, which stops the engine

    async def facts(self) -> EngineFacts:
        info = await self._ask("model_info")
        self._is_router = not info
        info = info or await self._ask("get_model_info")
        self.cumulative = (await self._ask("server_info")).get("incremental_streaming_output") is False
        card: dict[str, Any] = next(iter((await self._ask("v1/models")).get("data") or ()), {})
        tokenizer = info.get("tokenizer_path") or info.get("model_path")
        if self._is_router and not tokenizer:
            await self.check_health()  # a router with no engine yet knows nothing
        return EngineFacts(tokenizer, info.get("served_model_name") or card.get("id"), card.get("max_model_len"))

    async def tokenize(self, text: str) -> list[int] | None:
        """The engine's own IDs for a text, if it tells."""
        with suppress(ApiError):
            return (await self._ask("tokenize", {"prompt": text, "add_special_tokens": False})).get("tokens")
        return None

    async def check_health(self) -> None:
        # The router's /health is about the router alone.
        for path in ["readiness"] * self._is_router + ["health"]:
            with _translated():
                async with self._session.get(self._url / path, timeout=_QUESTION_TIMEOUT) as response:
                    if response.status == 200:
                        return
            if response.status != 404:
                break
        raise ApiError(503, "engine_unavailable", f"the engine's health check answers {response.status}")

    async def close(self) -> None:
        await asyncio.gather(*self._errands)
        await self._session.close()
        await self._unpooled.close()

    def _body(self, job: Job, rid: str) -> bytes:
        body = {"rid": rid, "input_ids": job.prompt_ids, "sampling_params": job.sampling, "stream": job.stream}
        if job.stream and self._settings.stream_interval:
            body["sampling_params"] = {**job.sampling, "stream_interval": self._settings.stream_interval}
        if job.logprobs:
            body |= {"return_logprob": True, "top_logprobs_num": job.alternatives}
            body["logprob_start_len"] = 0 if job.score_prompt else -1
        return msgspec.json.encode(body)

    async def _post(self, body: bytes, *, streamed: bool) -> aiohttp.ClientResponse:
        """Sends once more, on a new connection, if a pooled one turns out to be dead before anything was generated."""
        url, attempt, sent = self._url / "generate", {"reused": False}, time.monotonic()
        try:
            return await self._session.post(url, data=body, allow_redirects=False, trace_request_ctx=attempt)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # A stream's headers come before its first token. Other replies' come after their last.
            if not attempt["reused"] or not (streamed or time.monotonic() - sent < _AT_ONCE):
                raise
        return await self._unpooled.post(url, data=body, allow_redirects=False)

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The answer of a route that an engine may not have; empty if it has not."""
        with _translated():
            method = "POST" if body else "GET"
            async with self._session.request(
                method, self._url / path, json=body, timeout=_QUESTION_TIMEOUT
            ) as response:
                if response.status in (401, 403, 503):
                    raise await _refusal(response)
                with suppress(msgspec.DecodeError):
                    if response.status == 200:
                        return msgspec.json.decode(await response.read(), type=dict[str, Any])
        return {}

    async def _abort(self, rid: str) -> None:
        with suppress(ApiError):  # the closed connection will do it too, later
            await self._ask("abort_request", {"rid": rid})

    def _run_errand(self, errand: Coroutine[None, None, None]) -> None:
        self._errands.add(task := asyncio.create_task(errand))
        task.add_done_callback(self._errands.discard)


def _session(settings: EngineSettings, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    tracing = aiohttp.TraceConfig()
    tracing.on_connection_reuseconn.append(_note_reuse)
    key = {"authorization": f"Bearer {settings.backend_api_key}"} if settings.backend_api_key else {}
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(connect=settings.connect_timeout, sock_read=settings.idle_timeout),
        headers={"content-type": "application/json", "accept-encoding": "identity", **key},
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[tracing],
    )


def _base_url(backend: str) -> URL:
    with suppress(ValueError):
        url = URL(backend.rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host:
            return url
    raise CommandError("--backend takes a URL such as http://127.0.0.1:30000")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ApiError(504, "engine_timeout", "the engine did not answer in time") from None
    except aiohttp.ClientConnectorError as error:
        raise ApiError(502, UNREACHABLE, f"the engine is unreachable: {error.strerror or error.os_error}") from None
    except aiohttp.ClientError as error:
        raise engine_fault(f"broke off ({type(error).__name__})") from None


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    message: Any = await response.text(errors="replace")
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        message = msgspec.json.decode(message)["error"]["message"]
    return refusal(response.status, message)


async def _read_to_the_end(response: aiohttp.ClientResponse) -> None:
    """Only a connection whose `[DONE]` was read can be used again."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with response, asyncio.timeout(1):
            await response.read()


async def _note_reuse(_session: aiohttp.ClientSession, context: SimpleNamespace, _details: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx["reused"] = True
