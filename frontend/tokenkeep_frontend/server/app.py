"""The ASGI application: who may ask, which route answers, and the line that each request leaves in the log."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.json import encode

from ..api.decoding import decode_body
from ..api.routes import ROUTES
from ..errors import ApiError
from ..settings import ServerSettings
from .generating import GenerationHandler
from .http import Exchange, HungUp, Message, Receive, Send, as_api_error
from .metrics import CONTENT_TYPE, Metrics
from .sources import Source

log = logging.getLogger("tokenkeep")

_PROBES = ("/health", "/metrics")
"""These answer however busy the server is, and are logged only when they fail."""


class App:
    def __init__(self, source: Source, settings: ServerSettings) -> None:
        self._source = source
        self._settings = settings
        self._metrics = Metrics()
        self._started = int(time.time())
        self._in_flight = 0
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            **dict.fromkeys(ROUTES, ("POST", self._generate)),
            "/tokenize": ("POST", self._tokenizer),
            "/detokenize": ("POST", self._tokenizer),
            "/tokenizer_info": ("GET", self._tokenizer),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._render_metrics),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange, started, outcome = Exchange(scope, receive, send), time.monotonic(), "ok"
        self._in_flight += 1
        try:
            await self._admit(exchange)(exchange)
        except HungUp:
            outcome = "abandoned"
        except (Exception, asyncio.CancelledError) as failure:
            error = as_api_error(failure)
            self._source.note(error)
            outcome = error.code
            await exchange.fail(error)
        finally:
            self._in_flight -= 1
            # A path that is not ours is the client's text, and may hold anything.
            route = exchange.path if exchange.path in self._routes else "other"
            if route not in _PROBES:
                self._metrics.requests.labels(route, outcome).inc()
            level = logging.DEBUG if route in _PROBES and outcome == "ok" else logging.INFO
            facts = (exchange.id, route, exchange.status or "-", outcome, time.monotonic() - started, exchange.summary)
            log.log(level, "id=%s route=%s status=%s outcome=%s seconds=%.3f%s", *facts)

    def _admit(self, exchange: Exchange) -> Callable[[Exchange], Awaitable[None]]:
        settings = self._settings
        if settings.api_key and exchange.path != "/health":
            scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(key.strip(), settings.api_key.encode()) or scheme.lower() != b"bearer":
                raise ApiError(401, "invalid_api_key", "send this server's key as `Authorization: Bearer KEY`")
        if exchange.path not in self._routes:
            raise ApiError(404, "unknown_route", f"there is no such route; these exist: {', '.join(self._routes)}")
        method, handle = self._routes[exchange.path]
        if exchange.method != method:
            raise ApiError(405, "wrong_method", f"this route takes {method}")
        if self._in_flight > settings.max_requests and exchange.path not in _PROBES:
            raise ApiError(429, "too_many_requests", f"{settings.max_requests} requests are in flight (--max-requests)")
        return handle

    async def _generate(self, exchange: Exchange) -> None:
        await GenerationHandler(exchange, self._source, self._settings, self._metrics).handle()

    async def _tokenizer(self, exchange: Exchange) -> None:
        from ..api import tokenizer  # imports transformers, which a replay does without

        question = tokenizer.tokenizer_info
        if exchange.method == "POST":
            data = await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
            answer = tokenizer.tokenize if exchange.path == "/tokenize" else tokenizer.detokenize
            question = partial(answer, body=await exchange.offload(partial(decode_body, data)))
        model = await self._source.model()
        await exchange.respond(200, await exchange.offload(lambda: encode(question(model))))

    async def _models(self, exchange: Exchange) -> None:
        cards = [
            {"id": name, "object": "model", "created": self._started, "owned_by": "tokenkeep", "max_model_len": length}
            for name, length in (await self._source.models()).items()
        ]
        await exchange.respond(200, encode({"object": "list", "data": cards}))

    async def _health(self, exchange: Exchange) -> None:
        try:
            await self._source.check_health()
        except ApiError as error:
            raise ApiError(503, error.code, error.message) from None
        await exchange.respond(200, b'{"status":"ok"}')

    async def _render_metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, self._metrics.render(), CONTENT_TYPE)
