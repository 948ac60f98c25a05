"""A harness's request in an episode."""

import asyncio
from collections.abc import Awaitable
from functools import partial

from msgspec.json import encode
from msgspec.structs import replace

from ..api.dialect import Dialect, Request
from ..api.narrowing import narrowed
from ..api.overrides import overridden
from ..api.tokenizer import count_tokens
from ..core.messages import User
from ..engines.service import Service
from ..episodes.continuing import Continuation, in_episode, refuse_given_tokens, refuse_web_images
from ..episodes.digests import digest_of, digest_of_bytes
from ..episodes.limits import LimitReached, within_limits
from ..episodes.records import Call, Demand, Episode, NewTurns
from ..episodes.references import with_parts_referred_to, with_previous_turn
from ..episodes.retries import repeat
from ..episodes.store import not_found
from ..episodes.tree import Nearest, reason_for
from ..errors import TooLong
from ..generation.adapters import full_name
from ..generation.ask import Ask
from ..generation.plan import Plan
from ..generation.turn import Turn
from .episodes import Episodes, episode_id
from .http import Exchange, in_thread
from .keys import is_issued
from .metrics import Metrics
from .sources import Planned, read_request

_AGENT_HEADERS = (b"x-tokenkeep-agent", b"x-claude-code-agent-id", b"x-parent-session-id", b"x-codex-parent-thread-id")


class Harness:
    def __init__(self, episodes: Episodes, service: Service, metrics: Metrics) -> None:
        self._episodes = episodes
        self._store = episodes.store
        self._service = service
        self._metrics = metrics

    async def plan(self, exchange: Exchange, dialect: Dialect, created: int) -> Planned:
        request, call = await exchange.offload(partial(self._read, exchange, dialect))
        episode, earlier = await self._begin(request.ask, call)
        asked, named = await self._completed(exchange, request.ask, episode)
        model = await self._service.wait_until_ready()
        name = await full_name(self._service, model, asked.model, asked.lora_path)
        ask, new_reply = in_episode(replace(asked, model=name), episode), narrowed(request.reply, asked.fetch)
        if earlier:
            repeated = await in_thread(partial(repeat, self._store, episode, model, ask, call, earlier))
            if repeated:
                self._metrics.episode_turns.labels("repeated").inc(ask.n)
                return Planned(*repeated, new_reply)
        ask = within_limits(ask, episode)

        def continued() -> tuple[Continuation, Plan]:
            continuation = Continuation(self._store, episode, model, ask, named, _agent(exchange))
            try:
                return continuation, continuation.plan(call.id, created)
            except TooLong as error:
                if ask.context_limit and error.prompt >= ask.context_limit:
                    raise LimitReached(episode, "context") from None
                raise

        continuation, plan = await exchange.offload(continued, reads_store=True)

        async def keep(generating: Awaitable[list[Turn]]) -> list[Turn]:
            turns = await self._episodes.while_open(call, generating)
            if all(turn.output.finish.reason == "abort" and not turn.output.ids for turn in turns):
                return turns  # nothing was sampled
            new = await in_thread(partial(continuation.new_turns, plan, turns, request.echo))
            keys, nearest = await self._episodes.add(episode, call, new, model.vocabulary)
            continuation.remember(episode, plan, new, keys)
            self._count_turns(new, nearest)
            return turns

        return Planned(plan, self._service.gate, new_reply, self._service.new_retries, keep)

    async def count(self, dialect: Dialect, exchange: Exchange) -> bytes:
        """The tokens of the prompt that this request would have. It opens no episode."""
        model = await self._service.loaded()
        episode = await asyncio.to_thread(self._store.joinable, episode_id(exchange), exchange.arrived)
        if episode is None and is_issued(episode_id(exchange)):
            raise not_found(episode_id(exchange))
        read = await exchange.offload(partial(dialect.read_for_counting, exchange.data, model.cache))
        exchange.names = read.names
        refuse_given_tokens(read)
        ask, named = await self._completed(exchange, read, episode)

        def count() -> bytes:
            continuation = Continuation(self._store, episode, model, ask, named, _agent(exchange))
            return encode(continuation.made(partial(count_tokens, dialect, model)))

        return await exchange.offload(count, reads_store=True)

    def _read(self, exchange: Exchange, dialect: Dialect) -> tuple[Request, Call]:
        request = read_request(exchange, dialect, self._service)
        refuse_given_tokens(request.ask)
        key, count = exchange.headers.get(b"idempotency-key"), exchange.headers.get(b"x-stainless-retry-count", b"")
        # An SDK's retry has the same bytes. A retry with an idempotency key may have encoded its JSON differently.
        body = dialect.decode(exchange.data, whole=True) if key else digest_of_bytes(exchange.data)
        model, most = self._service.model, request.ask.sampling
        if model and model.capacity:
            most = most.at_most(model.capacity)
        call = Call(
            id=exchange.id,
            episode_id=episode_id(exchange),
            arrived=exchange.arrived,
            body=digest_of([dialect.route, body]),
            idempotency_key=digest_of_bytes(key) if key else b"",
            is_retry=count.isdigit() and bool(count.strip(b"0")),
            demand=Demand(request.ask.n, most.max_tokens),
        )
        return request, call

    async def _begin(self, ask: Ask, call: Call) -> tuple[Episode, str | None]:
        """Begin the call, and open its episode if need be. Also returns the ID of the request that it repeats, if any.

        A request for an unknown `model` is a 404 and opens no episode. In an open episode, `model` is not checked here,
        since the trainer's adapter may override it.
        """
        service, may_open = self._service, not is_issued(call.episode_id)
        begun = await self._episodes.begin(call, opens=may_open and (not ask.model or ask.model in service.base_names))
        if begun is None and may_open:
            await full_name(service, await service.wait_until_ready(), ask.model, ask.lora_path)
            begun = await self._episodes.begin(call, opens=True)
        if begun is None:
            raise not_found(call.episode_id)
        return begun.episode, begun.repeats

    async def _completed(self, exchange: Exchange, ask: Ask, episode: Episode | None) -> tuple[Ask, int | None]:
        """Add to an ask the stored messages that it refers to, its images' token counts and the trainer's fields.

        Also returns the store's key for the turn that `previous_response_id` names, if there is one.
        """
        conversation, named = ask.conversation, None
        if conversation.has_references:
            cache = (await self._service.loaded()).cache
            conversation = await in_thread(partial(with_parts_referred_to, self._store, episode, cache, conversation))
        if conversation.previous_turn is not None:
            conversation, named = await in_thread(partial(with_previous_turn, self._store, episode, conversation))
        with_images = [message for message in conversation.messages if message.images]
        refuse_web_images(message for message in with_images if isinstance(message, User))
        ask = replace(ask, source=await self._service.measured(conversation))
        if with_images:  # Tool results are checked only now, since an image in one may have been replaced by a note.
            refuse_web_images(ask.conversation.messages)
        if episode:
            ask = overridden(ask, episode.settings.sampling)
            exchange.names = ask.names
        return ask, named

    def _count_turns(self, new: NewTurns, nearest: Nearest) -> None:
        no_branch = "started" if new.position.parent is None else "continued"
        for each in [nearest] + [Nearest.REQUEST] * (len(new.turns) - 1):
            self._metrics.episode_turns.labels(reason_for(new.position, each) or no_branch).inc()


def _agent(exchange: Exchange) -> str | None:
    """The sub-agent that a header names."""
    for header in _AGENT_HEADERS:
        if name := exchange.headers.get(header):
            return name.decode(errors="replace")
    return None
