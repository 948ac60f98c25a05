"""SGLang as an `Engine`, whether `--backend` is one engine or a router."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from tokenkeep import Step

from ...errors import ApiError, EngineDown, engine_fault, engine_timeout, engine_unavailable
from ...settings import EngineSettings
from ..base import Engine, EngineFacts, Job, Load, Sink, Weights
from ..traffic import TrafficBoard
from .adapters import AdapterLists, adapter_refusal
from .events import EventReader
from .gathering import Gatherer
from .info import ServerInfo
from .pool import Address
from .refusals import ABORTED_STATUS, refusal_in_body
from .relay import Relay
from .request import GenerateRequest, pinned_rank, request_for
from .router import MilesRouter, SglangRouter, is_miles_router
from .server import WITHOUT_ABORTS, Server, new_client

_CHECKS_BETWEEN_INFOS = 6


class SglangEngine(Engine):
    is_shared = True

    def __init__(self, settings: EngineSettings, board: TrafficBoard | None = None) -> None:
        self.gatherer = Gatherer(settings.gather_ms / 1000, board or TrafficBoard())
        self._settings = settings
        address = Address(settings.backend or "", settings.backend_api_key)
        self._client = new_client(address, settings)
        self._front = Server(address, settings, self._client)
        self._router: SglangRouter | None = None
        self._info = ServerInfo()
        self._longest_admitted: int | None = None
        self._adapters = AdapterLists()
        self._checks_until_info = 0
        self._running: dict[str, Server] = {}
        """Where each job was sent, by its ID."""
        self._aborts: set[asyncio.Task[bool]] = set()

    def __str__(self) -> str:
        if self._router:
            return f"{self._router.name} at {self._front.address.url}, engines: {len(self._router.engines)}"
        return f"SGLang at {self._front.address.url}"

    async def generate(self, job: Job, sink: Sink) -> None:
        request = self._request_for(job)
        if self._router and job.adapter and job.adapter.name not in self._adapters.seen:
            with suppress(ApiError):  # the engines' lists of adapters only say which to try first
                await self.adapters()
        servers = self._router.choose(job, request) if self._router else [self._front]
        refused, is_adapter_away = None, False
        for server in servers:
            try:
                return await self._generate_on(server, job, request, sink)
            except EngineDown as error:  # nothing was sent
                if server is self._front:
                    self._note_outage(error)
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
        problem = "this request has to go round the router, and none of the engines that it lists can be reached"
        raise ApiError(502, "engine_unavailable", f"{problem} from here", retryable=True)

    async def abort(self, job: Job) -> bool:
        server = self._running.get(job.id)
        if server is None:
            return False
        # The job often ends before the answer comes, and cancelling would cost the connection.
        return await asyncio.shield(self._abort_soon(server, job))

    async def facts(self) -> EngineFacts:
        try:
            model = await self._read_model_info()
        except ApiError:
            self._checks_until_info = 0  # it may come back with other flags
            raise
        tokenizer = model.get("tokenizer_path") or model.get("model_path")
        engines = self._engines
        if self._router:
            with suppress(ApiError):  # a request's route depends on the adapters of every engine
                await self.adapters()
        self._adapters.note(engines)
        infos = [engine.info for engine in engines if engine.info]
        self._info = infos[0] if infos else ServerInfo()
        self._longest_admitted = _least(info.longest_admitted for info in infos)
        lengths = [engine.card.get("max_model_len") for engine in engines] + [info.max_req_len for info in infos]
        return EngineFacts(
            tokenizer=tokenizer,
            name=model.get("served_model_name") or self._front.card.get("id"),
            context_length=_least(lengths),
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
        return await self._adapters.read(self._engines)

    async def adapters_seen(self, wanted: str) -> list[str]:
        if wanted not in self._adapters.seen:
            await self.adapters()
        return sorted(self._adapters.seen)

    async def weight_versions(self) -> set[str]:
        """Raises if no engine answers."""
        if self._router and not self._router.reachable:
            asking = [self._router.model_info()]
        else:
            asking = [engine.ask("model_info") for engine in self._engines]
        answers = await asyncio.gather(*asking, return_exceptions=True)
        told = [answer for answer in answers if isinstance(answer, dict)]
        if not told and isinstance(answers[0], BaseException):
            raise answers[0]
        return {str(each["weight_version"]) for each in told if each.get("weight_version") is not None}

    async def load_weights(self, weights: Weights) -> list[Load]:
        """Each engine is asked directly, since a router would not say which of them failed."""
        try:
            await self._read_model_info()  # an engine may just have joined
        except ApiError as error:
            return [Load(self._front.address.url, "unreachable", error.message)]
        if not self._router:
            return [await self._front.load_weights(weights)]
        return await self._router.load_weights(weights)

    async def health(self) -> None:
        """SGLang's own `/health` generates a token."""
        if self._router:
            await self._router.health()
        else:
            await self._front.ask("model_info")

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=2)
        for task in self._aborts:
            task.cancel()
        await self._client.aclose()
        self._front.close()
        if self._router:
            self._router.close()

    @property
    def _engines(self) -> list[Server]:
        return self._router.engines if self._router else [self._front]

    def _note_outage(self, error: EngineDown) -> None:
        self._checks_until_info = 0  # it may come back with other flags
        if self._router and error.code == "engine_unavailable":
            self._router.note_refusal()

    async def _read_model_info(self) -> dict[str, Any]:
        front, is_due = self._front, self._checks_until_info <= 0
        if is_due:
            self._checks_until_info = _CHECKS_BETWEEN_INFOS
        self._checks_until_info -= 1
        if (is_due or isinstance(self._router, MilesRouter)) and await is_miles_router(front):
            return await self._read_through(MilesRouter)
        model = await front.ask("model_info")
        await front.read_card()
        if not model and await front.status_of("readiness") in (200, 503):  # only SGLang's router has this route
            front.info = None
            return await self._read_through(SglangRouter)
        self._router = None
        if is_due or front.info is None:
            await front.read_info()
        return model

    async def _read_through(self, kind: type[SglangRouter]) -> dict[str, Any]:
        router = self._router
        if router is None or type(router) is not kind:
            router = kind(self._front)
        await router.refresh()
        self._router = router
        model = await router.model_info()
        if not model and not router.engines:
            raise engine_unavailable("the router has no engine yet")
        return model

    def _warnings(self, infos: list[ServerInfo]) -> Iterator[str]:
        for info in infos:
            yield from info.warnings()
        if not infos:
            flags = "--chat-template, --default-chat-template-kwargs, --sampling-defaults and --revision"
            yield f"no engine tells its settings here, so its {flags} cannot be followed."
        if any(info.defaults != infos[0].defaults for info in infos):
            yield "the engines differ in template, revision or sampling defaults; the first one's are used."
        if any(engine.wants_admin_key for engine in self._engines):
            yield f"the engine takes aborts only with its admin key: give --backend-admin-key. {WITHOUT_ABORTS}"
        router, unlisted = self._router, "the router lists no engine that can be reached from here"
        if router and router.engines == [self._front]:
            effect = "streams come only at their end, and a hang-up or a stop string does not stop the engine"
            yield f"{unlisted}, so {effect}."
        if router and not infos:
            effect = "Requests that the router would change, such as forced calls, will fail."
            yield f"{unlisted}. Give their context length as --max-model-len. {effect} {WITHOUT_ABORTS}"
        if router and router.has_several_models:
            yield "the router's engines name several models, and any of them may answer a request."
        if router and router.is_disaggregated and self._settings.stream_interval:
            yield "the router drops --stream-interval: give it to the decode engines themselves."

    def _request_for(self, job: Job) -> GenerateRequest:
        request = request_for(job, self._info, self._settings.stream_interval)
        # Without a limit, SGLang's router would set one of 128, and a speculating engine would overrun its context.
        if job.room is not None and job.sampling.max_tokens is None and (self._router or self._info.reserved_tokens):
            request.lower_limit(job.room)
        if job.room is not None and self._longest_admitted and job.prompt.length + job.room > self._longest_admitted:
            request.lower_limit(max(0, self._longest_admitted - job.prompt.length))
        if job.routing.rid and any(engine.refuses_aborts for engine in self._engines):
            request.fields["stream"] = True  # its client may abort it, and hanging up then keeps the tokens so far
        return request

    async def _generate_on(self, server: Server, job: Job, request: GenerateRequest, sink: Sink) -> None:
        server.in_flight += 1
        self._running[job.id] = server
        try:
            if request.is_streamed:
                with self.gatherer.counting_stream():
                    self._gather_in_engine(server, request)
                    await self._exchange(server, job, request, sink)
            else:
                await self._exchange(server, job, request, sink)
        except TimeoutError:
            raise engine_timeout() from None
        except ConnectionError as error:
            raise engine_fault(f"broke off: {error}") from None
        except asyncio.CancelledError:
            # SGLang takes seconds to notice that an unstreamed request was hung up on.
            is_passed_on = self._router and server is self._front and self._router.passes_hang_ups
            if not request.is_streamed and not is_passed_on:
                self._abort_soon(server, job)
            raise
        finally:
            server.in_flight -= 1
            del self._running[job.id]

    def _gather_in_engine(self, server: Server, request: GenerateRequest) -> None:
        """Under load, ask for larger events. A router is not asked, since it would drop the field."""
        if not self.gatherer.active or self._settings.stream_interval or (self._router and server is self._front):
            return
        info = server.info or self._info
        if info.is_safe_with_large_events:
            request.sampling["stream_interval"] = max(self.gatherer.event_size, info.stream_interval or 1)

    async def _exchange(self, server: Server, job: Job, request: GenerateRequest, sink: Sink) -> None:
        info = server.info or self._info
        reader = EventReader(job, job.id, info)
        body = request.body(pinned_rank(job.routing, server.info))
        connection = await server.pool.post(body, request.headers, answers_at_once=request.is_streamed)
        try:
            if connection.status == ABORTED_STATUS:
                sink.push(Step([], finish="abort"))
                return
            if connection.status != 200:
                raise refusal_in_body(connection.status, await connection.read_short())
            relay = Relay(job, connection, reader, sink, self.gatherer)
            if request.is_streamed:
                event_size = request.sampling.get("stream_interval") or info.stream_interval or 1
                # A stop string would wait twice: to be read, and then for the answer to its abort.
                await relay.stream(may_gather=event_size == 1 and not job.has_stops)
            else:
                await relay.whole()
        finally:
            connection.release(reusable=reader.finished)

    def _abort_soon(self, server: Server, job: Job) -> asyncio.Task[bool]:
        # A router does not say which engine it chose. The others do not know the ID.
        engines = self._router.reachable if self._router and server is self._front else [server]
        task = asyncio.create_task(_abort_on(engines, job.id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)
        return task


async def _abort_on(engines: list[Server], rid: str) -> bool:
    return any(await asyncio.gather(*(engine.abort(rid) for engine in engines)))


def _least(values: Iterable[int | None]) -> int | None:
    return min(filter(None, values), default=None)
