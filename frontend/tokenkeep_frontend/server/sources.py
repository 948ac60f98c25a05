"""Where a server's answers come from: a live engine, or recordings."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ..api.dialect import Dialect, Progress, Reply, Request
from ..api.fields import ConversationFields
from ..api.image_parts import images_of
from ..api.narrowing import narrowed
from ..api.origins import Origins, own_names
from ..engines.base import Engine
from ..engines.recorded import RecordedEngine
from ..engines.retries import Retries
from ..engines.service import Service
from ..errors import ApiError
from ..model.model import Model
from ..recordings.folder import RecordingFolder
from ..recordings.replay import recorded_plan
from ..turns.adapters import full_name
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.planning import make_plan
from ..turns.turn import Turn
from .http import Exchange


async def _as_it_is(generating: Awaitable[list[Turn]]) -> list[Turn]:
    return await generating


class Planned(NamedTuple):
    plan: Plan
    engine: Engine
    new_reply: Callable[[Progress], Reply]
    origins: Origins
    new_retries: Callable[[], Retries] | None = None
    keep: Callable[[Awaitable[list[Turn]]], Awaitable[list[Turn]]] = _as_it_is
    """Awaits the turns, and stores them."""


class Planner(Protocol):
    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned: ...


class Source(Planner, Protocol):
    async def model(self) -> Model: ...

    async def measure(self, request: Request | ConversationFields) -> None:
        """Have the engine count the tokens of its images."""

    async def models(self) -> dict[str, dict[str, Any]]:
        """What to tell of each model and adapter, by its name."""

    async def check_health(self) -> None: ...

    def note(self, error: ApiError) -> None:
        """Learn from a request's failure."""

    async def close(self) -> None: ...


class Live:
    def __init__(self, service: Service) -> None:
        self.service = service

    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned:
        # A bad request is a 400 even while the engine is away.
        request, ask = await exchange.offload(partial(_read, dialect, body, exchange.headers))
        await self.measure(request)
        model = await self.service.wait_until_ready()
        ask = replace(ask, model=await full_name(self.service, model, ask.model, ask.lora_path))
        with own_names(request.origins):
            plan = await exchange.offload(partial(make_plan, model, ask, exchange.id, created))
        return Planned(plan, self.service.engine, request.reply, request.origins, self.service.new_retries)

    async def measure(self, request: Request | ConversationFields) -> None:
        await measure_images(self.service, request)

    async def model(self) -> Model:
        return self.service.model or await self.service.ready()

    async def models(self) -> dict[str, dict[str, Any]]:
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

    async def check_health(self) -> None:
        await self.service.check_health(briefly=True)

    def note(self, error: ApiError) -> None:
        self.service.note(error)

    async def close(self) -> None:
        await self.service.close()


class Replayed:
    def __init__(self, folder: Path) -> None:
        self.recordings = RecordingFolder(folder)

    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned:
        recording = self.recordings.find(dialect.route, body)
        request, plan = recorded_plan(recording, body)
        return Planned(plan, RecordedEngine(recording), narrowed(request.reply, plan.ask.fetch), request.origins)

    async def measure(self, request: Request | ConversationFields) -> None:
        """A recording has its prompt."""

    async def model(self) -> Model:
        raise ApiError(404, "not_recorded", "a server that replays has no tokenizer")

    async def models(self) -> dict[str, dict[str, Any]]:
        return {name: {"max_model_len": None} for name in sorted(self.recordings.models)}

    async def check_health(self) -> None:
        """Recordings are always there."""

    def note(self, error: ApiError) -> None:
        """A recorded failure says nothing about the present."""

    async def close(self) -> None:
        """Nothing is held open."""


async def measure_images(service: Service, request: Request | ConversationFields) -> None:
    if isinstance(request, ConversationFields):
        with own_names(request.origins):
            await service.measure(images_of(request.messages))


def _read(dialect: Dialect, body: dict[str, Any], headers: dict[bytes, bytes]) -> tuple[Request, Ask]:
    request = dialect.read(body)
    with own_names(request.origins):
        return request, request.ask(headers)
