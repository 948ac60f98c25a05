"""The ASGI application: who may ask, which route answers, and the line that each request leaves in the log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from msgspec.json import encode

from ..api import tokenizer
from ..api.body import decode_body
from ..api.conventions import ANTHROPIC, OPENAI, Conventions
from ..api.dialect import Dialect
from ..api.dialects import DIALECTS
from ..core import limits
from ..core.conversation import Conversation
from ..episodes.opening import open_store
from ..errors import ApiError, bad_request
from ..model.model import Model
from ..settings import ServerSettings
from . import keys
from .aborts import Aborts
from .episodes import Episodes
from .follower import Follower
from .generating import GenerationHandler
from .harness import Harness
from .http import Exchange, Message, Receive, Send
from .metrics import CONTENT_TYPE, Metrics
from .output import HungUp
from .protocol import headers_too_large
from .routing import Route, Router
from .sources import Live, Planner, Replayed, no_tokenizer
from .trainer import Trainer
from .weights import WeightRoutes

log = logging.getLogger("tokenkeep")

_PROBES = ("/health", "/metrics")
"""These answer however busy the server is, and are logged only when they fail."""

_EITHER_KEY = replace(OPENAI, keys_in=ANTHROPIC.keys_in)
"""Both APIs list their models at the same path, so that route accepts a key in either API's header."""


class App:
    def __init__(self, source: Live | Replayed, settings: ServerSettings, shared_folder: Path | None) -> None:
        self._aborts = Aborts(shared_folder)
        self._source = source
        self._service = source.service
        self._settings = settings
        self._metrics = Metrics()
        self._started = int(time.time())
        self._in_flight = 0
        self._episodes, self._follower, self._weights = None, None, None
        if settings.episodes and source.service:
            store = open_store(settings.episodes, writable=True, may_be_away=True)  # the server has checked it
            self._episodes = Episodes(store, settings.episode_ttl)
            self._follower = Follower(self._episodes, source.service, self._aborts.abort_all, settings.first_revision)
            self._weights = WeightRoutes(self._episodes, self._follower, source.service, settings)
        self._router = Router(
            [
                *(route for dialect in DIALECTS.values() for route in self._routes_of(dialect, source)),
                Route("POST", "/tokenize", partial(self._answer, self._tokenize)),
                Route("POST", "/detokenize", partial(self._answer, self._detokenize)),
                Route("GET", "/tokenizer_info", self._tokenizer_info),
                *self._model_routes(""),
                Route("POST", "/abort_request", self._abort),
                *self._weight_routes(),
                Route("GET", "/health", self._health),
                Route("GET", "/metrics", self._render_metrics),
                *(self._episode_routes(self._episodes) if self._episodes else ()),
            ]
        )

    def stop_listening(self) -> None:
        if self._service:
            self._service.gate.keep_none_waiting()

    async def close(self) -> None:
        if self._follower:
            await self._follower.close()
        if self._service:
            await self._service.close()
        if self._episodes:
            await self._episodes.close()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange, started, outcome = Exchange(scope, receive, send), time.monotonic(), "ok"
        matches = self._router.match(exchange.path)
        # A path is the client's text, and may hold anything, so only its template is logged.
        template = matches[0][0].template if matches else "other"
        conventions = matches[0][0].conventions if matches else OPENAI
        exchange.id_headers = conventions.id_headers
        self._in_flight += 1
        try:
            if exchange.head_size > limits.HEADER_BYTES:
                raise headers_too_large()
            self._check_key(exchange, conventions, matches)
            route, exchange.parameters = self._choose(exchange, matches)
            with route.around(exchange):
                self._check_room(route, exchange)
                await route.handle(exchange)
        except HungUp:
            outcome = "abandoned"
        except (Exception, asyncio.CancelledError) as failure:
            error = await exchange.failed(failure)
            if self._service:
                self._service.note(error)
            outcome = error.code
            if exchange.status is None:  # Otherwise the stream has reported the error, or uvicorn breaks the body off.
                await exchange.fail(error, conventions.error_body(error))
        finally:
            self._in_flight -= 1
            if template not in _PROBES:
                self._metrics.requests.labels(template, outcome).inc()
            level = logging.DEBUG if template in _PROBES and outcome == "ok" else logging.INFO
            seconds = time.monotonic() - started
            facts = (exchange.id, template, exchange.status or "-", outcome, seconds, exchange.summary)
            log.log(level, "id=%s route=%s status=%s outcome=%s seconds=%.3f%s", *facts)

    def _routes_of(self, dialect: Dialect, planner: Planner, prefix: str = "", **more: Any) -> Iterator[Route]:
        generate = partial(self._generate, dialect, planner)
        yield Route("POST", prefix + dialect.route, generate, dialect.conventions, **more)
        if dialect.counting:
            count = partial(self._answer, partial(planner.count, dialect))
            yield Route("POST", prefix + dialect.counting.route, count, dialect.conventions)

    def _model_routes(self, prefix: str) -> Iterator[Route]:
        yield Route("GET", f"{prefix}/v1/models", self._models, _EITHER_KEY)
        yield Route("GET", prefix + "/v1/models/{name:path}", self._model, _EITHER_KEY)

    def _episode_routes(self, episodes: Episodes) -> Iterator[Route]:
        assert self._service
        harness, prefix = Harness(episodes, self._service, self._metrics), "/episodes/{episode}"
        for dialect in DIALECTS.values():
            if dialect.history:
                yield from self._routes_of(dialect, harness, prefix, around=episodes.following)
        yield from self._model_routes(prefix)
        yield from Trainer(episodes, self._service, self._settings).routes()

    def _weight_routes(self) -> Iterator[Route]:
        """The routes that pause and update. A server without a store has no trainer's key, so they all answer 401."""
        handlers = {
            "/pause_generation": WeightRoutes.pause,
            "/continue_generation": WeightRoutes.go_on,
            "/update_weights_from_disk": WeightRoutes.update,
        }
        for path, handle in handlers.items():
            yield Route("POST", path, partial(handle, cast(WeightRoutes, self._weights)), is_trainers=True)

    def _check_key(
        self, exchange: Exchange, conventions: Conventions, matches: list[tuple[Route, dict[str, str]]]
    ) -> None:
        if any(route.is_trainers for route, _ in matches):
            keys.check_trainer(exchange, conventions, self._settings)
        elif exchange.path == "/abort_request" and keys.is_trainer(exchange, conventions, self._settings):
            return  # The trainer's key is accepted here too, since `abort_all` needs it.
        elif exchange.path != "/health":
            episode_id = matches[0][1].get("episode", "") if matches else ""
            keys.check_client(exchange, conventions, self._settings, episode_id)

    def _choose(self, exchange: Exchange, matches: list[tuple[Route, dict[str, str]]]) -> tuple[Route, dict[str, str]]:
        if not matches and not self._episodes and exchange.path.startswith("/episodes"):
            if "/v1/" not in exchange.path:
                keys.check_trainer(exchange, OPENAI, self._settings)
            raise ApiError(404, "unknown_route", "this server keeps no episodes: start it with --episodes PATH")
        if not matches:
            known = ", ".join(self._router.templates)
            raise ApiError(404, "unknown_route", f"there is no such route; these exist: {known}")
        by_method = {route.method: (route, parameters) for route, parameters in matches}
        if "GET" in by_method:  # uvicorn leaves the body out
            by_method["HEAD"] = by_method["GET"]
        if exchange.method not in by_method:
            raise ApiError(405, "wrong_method", f"this route takes {' or '.join(by_method)}")
        return by_method[exchange.method]

    def _check_room(self, route: Route, exchange: Exchange) -> None:
        most = self._settings.max_requests
        is_exempt = route.is_trainers or exchange.path in (*_PROBES, "/abort_request")  # ending requests makes room
        if self._in_flight > most and not is_exempt:
            raise ApiError(429, "too_many_requests", f"{most} requests are in flight (--max-requests)")

    async def _generate(self, dialect: Dialect, planner: Planner, exchange: Exchange) -> None:
        await GenerationHandler(exchange, dialect, planner, self._settings, self._metrics, self._aborts).handle()

    async def _answer(self, answer: Callable[[Exchange], Awaitable[bytes]], exchange: Exchange) -> None:
        await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
        await exchange.respond(200, await exchange.while_connected(answer(exchange)))

    async def _loaded(self) -> Model:
        if not self._service:
            raise no_tokenizer()
        return await self._service.loaded()

    async def _tokenize(self, exchange: Exchange) -> bytes:
        model = await self._loaded()
        source = await exchange.offload(partial(tokenizer.read_for_tokenizing, exchange.data, model.cache))
        if self._service and isinstance(source, Conversation):
            source = await self._service.measured(source)
        return await exchange.offload(lambda: encode(tokenizer.tokenize(model, source)))

    async def _detokenize(self, exchange: Exchange) -> bytes:
        model = await self._loaded()
        return await exchange.offload(lambda: encode(tokenizer.detokenize(model, exchange.data)))

    async def _tokenizer_info(self, exchange: Exchange) -> None:
        await exchange.respond(200, encode(tokenizer.tokenizer_info(await self._loaded())))

    async def _abort(self, exchange: Exchange) -> None:
        body = decode_body(await exchange.body(limits.HEADER_BYTES, self._settings.client_timeout))
        rid = body.get("rid")
        if not isinstance(body.get("abort_all") or False, bool):
            raise bad_request("abort_all", "expected true or false")
        if body.get("abort_all"):
            keys.check_trainer(exchange, OPENAI, self._settings)
            assert self._weights
            await self._weights.abort_all(exchange)
            return
        if not rid or not isinstance(rid, str):
            raise bad_request("rid", "expected the rid that the request was sent with")
        await exchange.respond(200, encode({"aborted": self._aborts.abort(rid)}))

    async def _models(self, exchange: Exchange) -> None:
        cards = await self._cards()
        await exchange.respond(200, encode({"object": "list", "data": list(cards.values())}))

    async def _model(self, exchange: Exchange) -> None:
        cards, name = await self._cards(), exchange.parameters["name"]
        cards |= {f"{card['parent']}:{adapter}": card for adapter, card in cards.items() if "parent" in card}
        if name not in cards:
            raise ApiError(404, "model_not_found", f"there is no such model; these exist: {', '.join(cards)}", "model")
        await exchange.respond(200, encode(cards[name]))

    async def _cards(self) -> dict[str, dict[str, Any]]:
        common = {"object": "model", "created": self._started, "owned_by": "tokenkeep"}
        models = await self._source.models()
        return {name: {"id": name, **common, **card} for name, card in models.items()}

    async def _health(self, exchange: Exchange) -> None:
        """A paused engine is not checked: it may be stopped, and a load balancer must still let the trainer in."""
        follower = self._follower
        paused = follower is not None and follower.control.paused
        try:
            if follower and follower.failure:
                raise follower.failure.with_traceback(None)
            if self._service and not paused:
                await self._service.check_health(briefly=True)
        except ApiError as error:
            raise ApiError(503, error.code, error.message) from None
        await exchange.respond(200, encode({"status": "ok", "paused": paused}))

    async def _render_metrics(self, exchange: Exchange) -> None:
        open_episodes = None
        if self._episodes:
            with suppress(ApiError):  # The other metrics are needed most when the store is failing.
                open_episodes = await asyncio.to_thread(self._episodes.store.count_open)
        await exchange.respond(200, self._metrics.render(open_episodes), CONTENT_TYPE)
