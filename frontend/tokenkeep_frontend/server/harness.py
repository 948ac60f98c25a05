"""A harness's request in an episode."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs
from msgspec.json import encode

from ..api.chat import ChatRequest
from ..api.dialect import Dialect
from ..api.image_parts import images_of
from ..api.messages.request import MessagesRequest
from ..api.narrowing import narrowed
from ..api.origins import own_names
from ..api.overrides import overridden
from ..api.responses.request import ResponsesRequest
from ..api.tokenizer import count_of, read_for_counting
from ..engines.service import Service
from ..episodes.continuing import Continuation, in_episode
from ..episodes.digests import digest_of
from ..episodes.images import refuse_web_images
from ..episodes.recalling import RetryMarks, first_reply, no_such_response, previous_messages, repeat
from ..episodes.records import Episode, Origin
from ..model.model import Model
from ..turns.adapters import full_name
from ..turns.turn import Turn
from .episodes import Episodes, episode_id
from .http import Exchange
from .metrics import Metrics
from .sources import Planned

TurnRequest = ChatRequest | ResponsesRequest | MessagesRequest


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
        wanted = episode_id(exchange)
        request = await exchange.offload(partial(dialect.read, body))
        assert isinstance(request, TurnRequest)
        await self._measure(request)
        episode = await self._episodes.open(wanted)
        model = await self._service.wait_until_ready()
        if "lora_path" not in episode.settings.sampling:
            name = await full_name(self._service, model, request.model, request.lora_path)
            request = structs.replace(request, model=name)
        plan = partial(self._plan, exchange, request, [dialect.route, body], episode, model, created)
        return await exchange.offload(plan, reads_store=True)

    async def count(self, dialect: Dialect, exchange: Exchange, model: Model, body: dict[str, Any]) -> bytes:
        """The tokens of the prompt that this request would have. It opens no episode."""
        episode = await asyncio.to_thread(self._store.find, episode_id(exchange))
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

    def _plan(
        self, exchange: Exchange, request: TurnRequest, sent: Any, episode: Episode, model: Model, created: int
    ) -> Planned:
        request, named = self._completed(request, episode)
        body, marks = digest_of(sent), RetryMarks(exchange.headers)
        with own_names(request.origins):
            asked = request.ask(exchange.headers)
            ask, new_reply = in_episode(asked, episode), narrowed(request.reply, asked.fetch)
            if marks and not asked.fetch.has_extras:  # the store may not have those
                with self._store.continuing(episode) as tree:
                    if turns := first_reply(tree, body, marks):
                        self._metrics.episode_turns.labels("repeated").inc(len(turns))
                        return Planned(*repeat(tree, model, ask, turns), new_reply, request.origins)
            continuation = Continuation(self._store, episode, model, ask, named)
            plan = continuation.plan(exchange.id, created)
        has_instructions = isinstance(request, ResponsesRequest) and request.has_instructions
        origin = Origin(id=plan.id, created=created, idempotency_key=marks.key, has_instructions=has_instructions)

        async def keep(generating: Awaitable[list[Turn]]) -> list[Turn]:
            turns = await self._episodes.while_open(episode, generating)
            store = partial(continuation.store, self._store, episode, turns, origin, body, request.toolset.echo)
            for outcome in await self._episodes.write(store):
                self._metrics.episode_turns.labels(outcome).inc()
            return turns

        return Planned(plan, self._service.engine, new_reply, request.origins, self._service.new_retries, keep)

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
