"""The engines behind a router, SGLang's or miles'. A request that the router would damage goes straight to one."""

import asyncio
import hashlib
import math
import random
from contextlib import suppress
from time import monotonic
from typing import Any

from ...errors import ApiError, CommandError, bad_request, engine_unavailable
from ..base import Job, Load, Weights
from .request import GenerateRequest, pinned_rank
from .server import Server

_ASKED_AT_ONCE = 16
_ASKED_FOR_MODEL = 3
_ASKING_TIMEOUT = 5
_MOST_ASKED_TO_ABORT = 8
_REFUSAL_SECONDS = 10


# SGLang's router parses a request into its own types, and silently drops the rest. These lists say what is known to
# arrive, with sglang-router 0.3.2, so that a field which is new to us counts as dropped.
_FIELDS = {
    *("rid", "stream", "return_logprob", "top_logprobs_num", "logprob_start_len"),
    *("extra_key", "priority", "custom_labels"),
    "lora_path",
    "routing_key",  # it arrives as a header, which is what the router's own policy reads
}
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "sampling_seed", "stop_token_ids", "ignore_eos"),
    *("regex", "ebnf", "json_schema"),
}
_HEADERS = {b"traceparent", b"tracestate", b"x-smg-routing-key"}

_CAUSES = {
    "structural_tag": "structural_tag, which enforces tool_choice, strict tools, and response_format beside reasoning",
    "return_prompt_token_ids": "return_prompt_token_ids, by which an image's tokens are counted",
    "sampling_seed": "a negative seed",
    "max_new_tokens": "a request without max_tokens, while the context length is not known",
}


class SglangRouter:
    name = "SGLang's router"
    passes_hang_ups = True
    """Whether the engine stops generating when we close our connection to the router."""

    def __init__(self, front: Server) -> None:
        self.engines: list[Server] = []
        """The healthy engines that speak HTTP."""
        self.is_disaggregated = False
        self.has_several_models = False
        self._is_dp_aware = False
        self._front = front
        self._known: dict[str, Server] = {}
        self._unhealthy: list[str] = []
        self._lists_others = False
        """Whether the router also lists engines that do not speak HTTP."""
        self._refreshes = 0
        self._refused_at = -math.inf

    @property
    def reachable(self) -> list[Server]:
        """The engines that have ever answered us."""
        return [engine for engine in self.engines if engine.card]

    async def refresh(self) -> None:
        """Read the router's list, and query the engines whose limits are unknown. The others take turns, one a call."""
        listed = await self._list()
        self.is_disaggregated = any(each.get("worker_type", "regular") != "regular" for each in listed)
        self.has_several_models = len({each.get("model_id") for each in listed}) > 1
        self._is_dp_aware = any("@" in each["url"] for each in listed)  # listed as URL@RANK, for each rank
        urls = sorted({each["url"].partition("@")[0] for each in listed if each.get("is_healthy", True)})
        before, self._known = self._known, {}
        for url in urls:
            with suppress(CommandError):  # not HTTP
                self._known[url] = before.get(url) or self._front.at(url)
        self._unhealthy = sorted({each["url"].partition("@")[0] for each in listed}.difference(urls))
        self._lists_others = len(self._known) < len(urls)
        engines = list(self._known.values())
        unknown = [each for url, each in self._known.items() if url not in before or (each.card and not each.info)]
        self._refreshes += 1
        next_in_turn = engines[self._refreshes % max(1, len(engines)) :][:1]
        await _ask_all(list(dict.fromkeys(unknown + next_in_turn)))
        self.engines = engines

    async def model_info(self) -> dict[str, Any]:
        """Ask an engine directly if we can. The router asks only one, even a dead one, and takes URL@RANK for a URL."""
        for engine in [engine for engine in self.engines if engine.info][:_ASKED_FOR_MODEL]:
            with suppress(ApiError):
                if model := await engine.ask("model_info"):
                    return model
        return {} if self._is_dp_aware else await self._front.ask("get_model_info")

    async def health(self) -> None:
        """Ask an engine as well as the router, since the router takes minutes to notice that an engine has died."""
        await self._check_readiness()
        failure = None
        for engine in sorted(self.reachable, key=lambda engine: engine.failed_at):
            try:
                await engine.ask("model_info")
                return
            except ApiError as error:
                engine.failed_at, failure = monotonic(), error
        if failure:
            raise engine_unavailable(f"none of the router's engines answers: {failure.message}")

    async def load_weights(self, weights: Weights) -> list[Load]:
        """Load the weights on every engine. An unhealthy one may only be busy, so it is ignored only if unreachable."""
        if self._lists_others or not self._known:
            return [Load(self._front.address.url, "refused", "the router does not list its engines by HTTP addresses")]
        engines = list(self._known.values())
        for url in self._unhealthy:
            with suppress(CommandError):
                engines.append(self._front.at(url))
        loads = await asyncio.gather(*(engine.load_weights(weights) for engine in engines))
        return [load for load in loads if load.outcome != "unreachable" or load.engine not in self._unhealthy]

    def note_refusal(self) -> None:
        """Note that the router had no engine for a request. `/readiness` does not show its open circuit breakers."""
        self._refused_at = monotonic()

    def choose(self, job: Job, request: GenerateRequest) -> list[Server]:
        """The servers to try, in order. The request is put in the form that they need."""
        # This is done even for a request that bypasses the router, so that both ways share a cache.
        request.fold_salt()
        if self.is_disaggregated:
            request.sampling.pop("stream_interval", None)  # The server warned of this when it started.
            if job.fetch.prompt_scores and job.fetch.prompt_alternatives:
                problem = "with prefill and decode apart, the prompt's alternatives do not come back"
                raise bad_request("logprobs", problem)
        lost = dropped(request)
        if not lost and self._is_better_direct(job):
            return self._reachable_for(job)
        if not lost and job.adapter:
            request.fields["stream"] = True  # an engine may have lost the adapter; see below
            return self._ways_to_adapter(job.adapter.name, job)
        if not lost:
            # Ten refusals in a row open the router's circuit breaker for everyone. A refusal in a stream has the status
            # 200, so we stream any request that only the engine can judge: one with a grammar or images, or whose
            # length we cannot check because the engine's context is not known.
            if job.sampling.grammar or job.prompt.images or not self.reachable:
                request.fields["stream"] = True
            return [self._front]
        problem = f"SGLang's router drops {'; '.join(lost)}"
        if self.is_disaggregated:
            raise bad_request(None, f"{problem}. With prefill and decode apart, no engine can take the request alone.")
        if not self.engines:
            raise engine_unavailable(f"{problem}, and lists no engine to go to")
        return self._engines_for(job)

    def close(self) -> None:
        for server in self._known.values():
            server.close()

    async def _check_readiness(self) -> None:
        status = await self._front.status_of("readiness")
        if status != 200:
            raise engine_unavailable(f"the router has no healthy engine: its /readiness answers {status}")
        if monotonic() - self._refused_at < _REFUSAL_SECONDS:
            raise engine_unavailable("the router has just had no engine for a request: its circuits may be open")

    def _is_better_direct(self, job: Job) -> bool:
        if self.is_disaggregated:
            return False
        # The router does not say which engine it chose, so the abort at a stop string would go to them all.
        if job.has_stops and len(self.reachable) > _MOST_ASKED_TO_ABORT:
            return True
        # The router would drop a pinned rank.
        return any(pinned_rank(job.routing, engine.info) is not None for engine in self.engines)

    def _reachable_for(self, job: Job) -> list[Server]:
        return [engine for engine in self._engines_for(job) if engine.card]

    async def _list(self) -> list[dict[str, Any]]:
        try:
            return (await self._front.ask("workers")).get("workers") or []
        except ApiError as error:
            if error.code != "engine_key":  # the list may be for administrators alone
                raise
            return []

    def _ways_to_adapter(self, name: str, job: Job) -> list[Server]:
        """The router does not know which engine has which adapter, so it may choose only if all have this one."""
        engines = self._reachable_for(job)
        if self.is_disaggregated:
            return [self._front]
        return [self._front, *engines] if all(name in engine.adapters for engine in engines) else engines

    def _engines_for(self, job: Job) -> list[Server]:
        """The engines in order of preference for this job."""
        key, adapter = job.routing.affinity, job.adapter

        def rank(engine: Server) -> tuple[object, ...]:
            lacks_adapter = adapter is not None and adapter.name not in engine.adapters
            if key is None:
                return engine.is_suspect, lacks_adapter, engine.in_flight, random.random()
            # The same key gets the same engine in every process, and few keys move when the list changes.
            return engine.is_suspect, lacks_adapter, hashlib.sha256(f"{engine.address.url} {key}".encode()).digest()

        return sorted(self.engines, key=rank)


async def _ask_all(engines: list[Server]) -> None:
    """Read each engine's model card and info. An engine that is too slow stays unknown until a later refresh."""
    slots = asyncio.Semaphore(_ASKED_AT_ONCE)

    async def ask(engine: Server) -> None:
        async with slots:
            with suppress(ApiError):
                await engine.read_card()
                await engine.read_info()

    with suppress(TimeoutError):
        async with asyncio.timeout(_ASKING_TIMEOUT):
            await asyncio.gather(*map(ask, engines))


def dropped(request: GenerateRequest) -> list[str]:
    """The parts of a request that would not arrive, in words for its client."""
    sampling = request.sampling
    names = [name for name in request.fields if name not in _FIELDS]
    names += [name for name, value in sampling.items() if name not in _SAMPLING or value is None]
    names += [name.decode() for name in request.headers if name not in _HEADERS]
    if sampling.get("sampling_seed", 0) < 0:
        names.append("sampling_seed")
    return [_CAUSES.get(name, name) for name in names]


async def is_miles_router(front: Server) -> bool:
    """Early releases of SGLang's router have `/list_workers` too, but they also have `/readiness`."""
    with suppress(ApiError):
        return "urls" in await front.ask("list_workers") and await front.status_of("readiness") not in (200, 503)
    return False


class MilesRouter(SglangRouter):
    """The trainer miles' router passes every route on to its idlest engine, so it looks like an engine.

    It drops nothing of a request, but it holds a stream back until its end, passes on no hang-up, and knows nothing of
    conversations or adapters.
    """

    name = "miles' router"
    passes_hang_ups = False

    async def refresh(self) -> None:
        await super().refresh()
        if not self.engines:
            raise engine_unavailable("the router has no engine yet")
        if not self.reachable:  # No engine can be reached directly, so the router stands in for them.
            await _ask_all([self._front])
            self.engines = [self._front]

    def choose(self, job: Job, request: GenerateRequest) -> list[Server]:
        if request.is_streamed or job.routing.affinity or job.adapter:
            return self._reachable_for(job) or [self._front]
        return [self._front]

    async def _check_readiness(self) -> None:
        if not await self._list():
            raise engine_unavailable("the router has no engine")

    async def _list(self) -> list[dict[str, Any]]:
        urls = (await self._front.ask("list_workers")).get("urls") or []
        return [{"url": url} for url in urls]
