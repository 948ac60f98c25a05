"""A harness's request in an episode."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs
from msgspec.json import encode

from ..api.chat import ChatRequest
from ..api.dialect import Dialect, Request
from ..api.image_parts import images_of
from ..api.messages.request import MessagesRequest
from ..api.narrowing import narrowed
from ..api.origins import own_names
from ..api.overrides import overridden, sets_all_sampling
from ..api.responses.request import ResponsesRequest
from ..api.tokenizer import count_of, read_for_counting
from ..engines.service import Service
from ..episodes.branches import Nearest, reason_for
from ..episodes.calls import Call
from ..episodes.continuing import Continuation, in_episode
from ..episodes.digests import digest_of, digest_of_bytes
from ..episodes.images import refuse_web_images
from ..episodes.recalling import no_such_response, previous_messages, repeat
from ..episodes.records import Episode
from ..episodes.tree import NewTurns
from ..model.model import Model
from ..turns.adapters import full_name
from ..turns.turn import Turn
from .episodes import Episodes, episode_id
from .http import Exchange, in_thread
from .metrics import Metrics
from .sources import Planned

TurnRequest = ChatRequest | ResponsesRequest | MessagesRequest


class _Begun(NamedTuple):
    call: Call
    episode: Episode
    earlier: str | None
    """The request whose reply it asks for again."""


def with_state(dialect: Dialect) -> Dialect:
    """The dialect, with the fields that need a store."""
    return replace(dialect, fields=dialect.fields | dialect.fields_with_state)


class Harness:
    def __init__(self, episodes: Episodes, service: Service, metrics: Metrics) -> None:
        self._episodes = episodes
        self._store = episodes.store
        self._service = service
        self._metrics = metrics

    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned:
        request, call = await exchange.offload(partial(_read, exchange, dialect, body))
        assert isinstance(request, TurnRequest)
        episode, earlier = await self._episodes.begin(call)
        await self._measure(request)
        model = await self._service.wait_until_ready()
        if "lora_path" not in episode.settings.sampling:
            name = await full_name(self._service, model, request.model, request.lora_path)
            request = structs.replace(request, model=name)
        plan = partial(self._plan, exchange, request, _Begun(call, episode, earlier), model, created)
        return await exchange.offload(plan, reads_store=True)

    async def count(self, dialect: Dialect, exchange: Exchange, model: Model, body: dict[str, Any]) -> bytes:
        """The tokens of the prompt that this request would have. It opens no episode."""
        episode = await asyncio.to_thread(self._store.joinable, episode_id(exchange), exchange.arrived)
        read = await exchange.offload(partial(read_for_counting, dialect, body))
        assert isinstance(read, TurnRequest)
        await self._measure(read)

        def count() -> bytes:
            request, named = self._completed(read, episode)
            with own_names(request.origins):
                continuation = Continuation(self._store, episode, model, request.ask(), named)
                return encode(continuation.made(partial(count_of, dialect, model)))

        return await exchange.offload(count, reads_store=True)

    async def _measure(self, request: TurnRequest) -> None:
        with own_names(request.origins):
            images = images_of(request.messages)
            refuse_web_images(images)
            await self._service.measure(images)

    def _plan(self, exchange: Exchange, request: TurnRequest, begun: _Begun, model: Model, created: int) -> Planned:
        call, episode, earlier = begun
        request, named = self._completed(request, episode)
        with own_names(request.origins):
            asked = request.ask(exchange.headers)
            ask, new_reply = in_episode(asked, episode), narrowed(request.reply, asked.fetch)
            ask = structs.replace(ask, constrains_free_calls=not sets_all_sampling(episode.settings.sampling))
            if earlier:
                with self._store.continuing(episode) as tree:
                    repeated = repeat(tree, model, ask, call, earlier)
                if repeated:
                    self._metrics.episode_turns.labels("repeated").inc(ask.n)
                    return Planned(*repeated, new_reply, request.origins)
            continuation = Continuation(self._store, episode, model, ask, named)
            plan = continuation.plan(call.id, created)
        has_instructions = isinstance(request, ResponsesRequest) and request.has_instructions

        async def keep(generating: Awaitable[list[Turn]]) -> list[Turn]:
            turns = await self._episodes.while_open(episode, generating)
            prepare = partial(continuation.new_turns, plan, turns, request.toolset.echo, has_instructions)
            new = await in_thread(prepare)
            self._count_turns(new, await self._episodes.add(episode, call, new, model.vocabulary))
            return turns

        return Planned(plan, self._service.engine, new_reply, request.origins, self._service.new_retries, keep)

    def _count_turns(self, new: NewTurns, nearest: Nearest) -> None:
        no_branch = "started" if new.place.parent is None else "continued"
        for each in [nearest] + [Nearest.REQUEST] * (len(new.turns) - 1):
            self._metrics.episode_turns.labels(reason_for(new.place, each) or no_branch).inc()

    def _completed(self, request: TurnRequest, episode: Episode | None) -> tuple[TurnRequest, int | None]:
        """With the trainer's fields and the messages that `previous_response_id` stands for; and that turn's key."""
        named = None
        if isinstance(request, ResponsesRequest) and request.previous_response_id:
            if episode is None:
                raise no_such_response()
            with self._store.continuing(episode) as tree:
                named, earlier = previous_messages(tree, request.previous_response_id)
            request = request.after(earlier)
        return overridden(request, episode.settings.sampling) if episode else request, named


def _read(exchange: Exchange, dialect: Dialect, body: dict[str, Any]) -> tuple[Request, Call]:
    key, count = exchange.headers.get(b"idempotency-key"), exchange.headers.get(b"x-stainless-retry-count", b"")
    call = Call(
        id=exchange.id,
        episode_id=episode_id(exchange),
        arrived=exchange.arrived,
        body=digest_of([dialect.route, digest_of_bytes(exchange.data)]),
        idempotency_key=digest_of_bytes(key) if key else b"",
        is_retry=count.isdigit() and bool(count.strip(b"0")),
    )
    return dialect.read(body), call
