"""Where a server's answers come from: a live engine, or recordings."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec.json import encode
from msgspec.structs import replace

from ..api.dialect import Dialect, Progress, Reply, Request
from ..api.narrowing import narrowed
from ..api.tokenizer import count_tokens
from ..core.cache import NO_CACHE
from ..core.conversation import Conversation
from ..engines.base import Engine
from ..engines.recorded import RecordedEngine
from ..engines.retries import Retries
from ..engines.service import Service
from ..errors import ApiError
from ..generation.adapters import full_name
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..generation.turn import Turn
from ..recordings.replay import RecordingFolder, recorded_plan
from .http import Exchange


class Planned(NamedTuple):
    plan: Plan
    engine: Engine
    new_reply: Callable[[Progress], Reply]
    new_retries: Callable[[], Retries] | None = None
    keep: Callable[[Awaitable[list[Turn]]], Awaitable[list[Turn]]] = lambda generating: generating
    """Awaits the generation's turns and, in an episode, stores them."""


class Planner(Protocol):
    """Plans or counts a request. Its methods take an exchange whose body has been read."""

    async def plan(self, exchange: Exchange, dialect: Dialect, created: int) -> Planned: ...

    async def count(self, dialect: Dialect, exchange: Exchange) -> bytes:
        """The reply of the dialect's route for counting."""


class Live:
    def __init__(self, service: Service) -> None:
        self.service = service

    async def plan(self, exchange: Exchange, dialect: Dialect, created: int) -> Planned:
        service = self.service
        # A bad request is a 400 even while the engine is away.
        request = await exchange.offload(partial(read_request, exchange, dialect, service))
        ask = request.ask
        if isinstance(ask.source, Conversation):
            ask = replace(ask, source=await service.measured(ask.source))
        model = await service.wait_until_ready()
        ask = replace(ask, model=await full_name(service, model, ask.model, ask.lora_path))
        plan = await exchange.offload(partial(make_plan, model, ask, exchange.id, created))
        return Planned(plan, service.gate, request.reply, service.new_retries)

    async def count(self, dialect: Dialect, exchange: Exchange) -> bytes:
        model = await self.service.loaded()
        ask = await exchange.offload(partial(dialect.read_for_counting, exchange.data, model.cache))
        exchange.names = ask.names
        conversation = await self.service.measured(ask.conversation)
        return await exchange.offload(lambda: encode(count_tokens(dialect, model, conversation)))

    async def models(self) -> dict[str, dict[str, Any]]:
        """What to tell of each model and adapter, by its name."""
        try:
            model = await self.service.ready()
        except ApiError:
            if not self.service.model:
                raise
            model = self.service.model
        cards: dict[str, dict[str, Any]] = {model.name: {"max_model_len": model.context_length}}
        with suppress(ApiError):  # the model is listed even while the engine is away
            for name in await self.service.engine.adapters():
                cards.setdefault(name, {"max_model_len": model.context_length, "parent": model.name})
        return cards


class Replayed:
    service = None

    def __init__(self, folder: Path) -> None:
        self.recordings = RecordingFolder(folder)

    async def plan(self, exchange: Exchange, dialect: Dialect, created: int) -> Planned:
        body = await exchange.offload(partial(dialect.decode, exchange.data, whole=True))
        recording = self.recordings.find(dialect.route, body)
        request, plan = recorded_plan(recording, body)
        return Planned(plan, RecordedEngine(recording), narrowed(request.reply, plan.ask.fetch))

    async def count(self, dialect: Dialect, exchange: Exchange) -> bytes:
        raise no_tokenizer()

    async def models(self) -> dict[str, dict[str, Any]]:
        return {name: {"max_model_len": None} for name in sorted(self.recordings.models)}


def read_request(exchange: Exchange, dialect: Dialect, service: Service) -> Request:
    cache = service.model.cache if service.model else NO_CACHE
    request = dialect.read_bytes(exchange.data, exchange.headers, cache)
    exchange.request, exchange.names = request, request.ask.names
    return request


def no_tokenizer() -> ApiError:
    return ApiError(404, "not_recorded", "a server that replays has no tokenizer")
