"""SGLang as an `Engine`, whether `--backend` is one engine or a router."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from ...errors import ApiError, EngineDown, engine_fault, engine_timeout, engine_unavailable
from ...settings import EngineSettings
from ..base import EngineFacts, Job, Sink
from .adapters import AdapterLists, adapter_refusal
from .address import Address
from .connection import READ_SIZE, Connection
from .control import Control
from .events import EventReader
from .gathering import Gatherer
from .info import ServerInfo
from .refusals import refusal_in_body
from .relay import Relay
from .request import Request, request_for
from .router import Router
from .server import Server

_BUSY_STREAM_INTERVAL = 4
_CHECKS_BETWEEN_INFOS = 6
_CIRCUIT_SECONDS = 3  # the router tries for half a second before it says that no circuit is closed
_ONE_TOKEN = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1}}


class SglangEngine:
    def __init__(self, settings: EngineSettings) -> None:
        self.gatherer = Gatherer(settings.gather_ms / 1000)
        self._settings = settings
        address = Address(settings.backend or "", settings.backend_api_key)
        self._control = Control(address, settings)
        self._front = Server(address, settings, self._control)
        self._router: Router | None = None
        self._info = ServerInfo()
        self._adapters = AdapterLists()
        self._checks_until_info = 0
        self._abortable: dict[str, Server] = {}
        """Where each job was sent whose last event has what its others lack."""

    def __str__(self) -> str:
        if self._router:
            return f"SGLang's router at {self._front.address.url}, engines: {len(self._router.engines)}"
        return f"SGLang at {self._front.address.url}"

    async def generate(self, job: Job, sink: Sink) -> None:
        request = request_for(job, self._info, self._stream_interval(job))
        if self._router and job.adapter and job.adapter.name not in self._adapters.seen:
            with suppress(ApiError):  # the lists only say where to go first
                await self.adapters()
        servers = self._router.choose(job, request) if self._router else [self._front]
        refused, is_adapter_away = None, False
        for server in servers:
            try:
                return await self._generate_on(server, job, request, sink)
            except EngineDown:  # nothing was sent
                if server is self._front:
                    raise
                server.failed_at = monotonic()
                if job.adapter and job.adapter.name in server.adapters:
                    is_adapter_away = True
            except ApiError as error:
                refused = adapter_refusal(job, error)  # nothing was generated, and the next engine may have it
                if not refused:
                    raise
        if job.adapter and is_adapter_away:
            raise engine_unavailable(f"no engine that has the LoRA adapter {job.adapter.name!r} can be reached")
        if refused:
            raise refused
        problem = "the router would drop part of this request, and none of the engines that it lists can be reached"
        raise ApiError(502, "engine_unavailable", f"{problem} from here", retryable=True)

    def abort(self, job: Job) -> bool:
        server = self._abortable.get(job.id)
        if server is None:
            return False
        # The router has no such route, and does not say which engine it chose. The others do not know the ID.
        servers = self._router.engines if self._router and server is self._front else [server]
        for each in servers:
            each.abort_soon(job.id)
        return bool(servers)

    async def facts(self) -> EngineFacts:
        try:
            model = await self._read_model_info()
        except ApiError:
            self._checks_until_info = 0  # it may come back with other flags
            raise
        tokenizer = model.get("tokenizer_path") or model.get("model_path")
        engines = self._router.engines if self._router else [self._front]
        if self._router:
            with suppress(ApiError):  # which way a request goes depends on every engine's list
                await self.adapters()
        self._adapters.note(engines)
        infos = [engine.info for engine in engines if engine.info]
        self._info = infos[0] if infos else ServerInfo()
        return EngineFacts(
            tokenizer=tokenizer,
            name=model.get("served_model_name") or self._front.card.get("id"),
            context_length=_least(engine.card.get("max_model_len") for engine in engines),
            reserved_tokens=max((info.reserved_tokens for info in infos), default=0),
            longest_prompt=_least(info.max_req_input_len - 1 for info in infos if info.max_req_input_len),
            defaults=self._info.defaults if infos else None,
            warnings=tuple(dict.fromkeys(self._warnings(infos))),
        )

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        engines = [engine for engine in self._router.engines if engine.info] if self._router else [self._front]
        with suppress(ApiError, IndexError):
            return (await engines[0].ask("tokenize", body)).get("tokens")
        return None

    async def adapters(self) -> list[str]:
        return await self._adapters.read(self._router.engines if self._router else [self._front])

    async def is_adapter(self, name: str) -> bool:
        return name in self._adapters.seen or name in await self.adapters()

    async def health(self) -> None:
        status = await self._front.status_of("readiness" if self._router else "health")
        if status != 200:
            raise engine_unavailable(f"the engine's health check answers {status}")
        if self._router:  # it calls itself ready while its circuits are open, which only a generation shows
            with suppress(TimeoutError):  # the request was let through, and waits in a busy engine's queue
                await asyncio.wait_for(self._front.ask("generate", _ONE_TOKEN), _CIRCUIT_SECONDS)

    async def close(self) -> None:
        await self._control.close()
        self._front.pool.close()
        if self._router:
            self._router.close()

    async def _read_model_info(self) -> dict[str, Any]:
        front = self._front
        model = await front.ask("model_info")
        await front.read_card()
        if not model and await front.status_of("readiness") in (200, 503):  # only a router has this route
            router = self._router or Router(front, self._settings, self._control)
            await router.refresh()
            self._router = router
            model = await router.model_info()
            if not model and not router.engines:
                raise engine_unavailable("the router has no engine yet")
            return model
        self._router = None
        model = model or await front.ask("get_model_info")
        if self._checks_until_info <= 0 or front.info is None:
            await front.read_info()
            self._checks_until_info = _CHECKS_BETWEEN_INFOS
        self._checks_until_info -= 1
        return model

    def _warnings(self, infos: list[ServerInfo]) -> list[str]:
        warnings = [warning for info in infos for warning in info.warnings]
        if not infos:
            warnings.append(
                "no engine tells its settings here, so its --chat-template, --default-chat-template-kwargs, "
                "--sampling-defaults and --revision cannot be followed."
            )
        if any(info.defaults != infos[0].defaults for info in infos):
            warnings.append("the engines differ in template, revision or sampling defaults; the first one's are used.")
        if self._router and not infos:
            warnings.append(
                "the router lists no engine that can be reached from here. Give their context length as "
                "--max-model-len. Requests that the router would change, such as forced calls, will fail."
            )
        if self._router and self._router.has_several_models:
            warnings.append("the router's engines name several models, and any of them may answer a request.")
        if self._router and self._router.is_disaggregated and self._settings.stream_interval:
            warnings.append("the router drops --stream-interval: give it to the decode engines themselves.")
        return warnings

    def _stream_interval(self, job: Job) -> int | None:
        """Not behind a router, which would have to be bypassed for it."""
        is_busy = self.gatherer.active and not job.urgent and not self._router
        if is_busy and not self._settings.stream_interval:
            return max(_BUSY_STREAM_INTERVAL, self._info.stream_interval or 1)
        return self._settings.stream_interval

    async def _generate_on(self, server: Server, job: Job, request: Request, sink: Sink) -> None:
        server.in_flight += 1
        if not request.is_streamed or job.fetch.experts_start is not None:
            self._abortable[job.id] = server
        try:
            await self._exchange(server, job, request, sink)
        except TimeoutError:
            raise engine_timeout() from None
        except ConnectionError as error:
            raise engine_fault(f"broke off: {error}") from None
        except asyncio.CancelledError:
            # SGLang takes seconds to notice that an unstreamed request was hung up on.
            if not request.is_streamed and not (self._router and server is self._front):
                server.abort_soon(job.id)
            raise
        finally:
            server.in_flight -= 1
            self._abortable.pop(job.id, None)

    async def _exchange(self, server: Server, job: Job, request: Request, sink: Sink) -> None:
        reader = EventReader(job, job.id)
        connection = await server.pool.post(request.body(), request.headers, streamed=request.is_streamed)
        try:
            if connection.status != 200:
                raise refusal_in_body(connection.status, await _read_error(connection))
            relay = Relay(job, connection, reader, sink, self.gatherer)
            if request.is_streamed:
                with self.gatherer.counting_stream():
                    await relay.stream()
            else:
                await relay.whole()
        finally:
            connection.release(reusable=reader.finished)


def _least(values: Iterable[int | None]) -> int | None:
    return min(filter(None, values), default=None)


async def _read_error(connection: Connection) -> bytes:
    body = b""
    while len(body) < READ_SIZE and (data := await connection.read()):
        body += data
    return body
