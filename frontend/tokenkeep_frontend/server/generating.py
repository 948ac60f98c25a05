"""One request to a route that generates, from its body to its last byte."""

import asyncio
import time
from functools import partial
from pathlib import Path

from msgspec.json import encode

from tokenkeep import Step
from tokenkeep.recording import EndLine

from ..api.decoding import decode_body
from ..api.reply import Reply
from ..api.routes import ROUTES
from ..generation import Generation
from ..recorder import Recorder
from ..settings import ServerSettings
from .http import Exchange, HungUp, as_api_error
from .metrics import Metrics
from .sources import Replayed, Source


class GenerationHandler:
    def __init__(self, exchange: Exchange, source: Source, settings: ServerSettings, metrics: Metrics) -> None:
        self._exchange = exchange
        self._source = source
        self._settings = settings
        self._metrics = metrics
        self._created = int(time.time())
        self._awaiting_token_since: float | None = time.monotonic()
        self._reply: Reply | None = None
        folder = settings.record
        self._recorder = Recorder(Path(folder), exchange.path, exchange.id, self._created) if folder else None

    async def handle(self) -> None:
        """The recording and the counts are complete before the client has the reply's end."""
        exchange, recorder = self._exchange, self._recorder
        data = await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
        try:
            ending = await exchange.while_connected(self._generate(data))
        except HungUp:
            if recorder:
                recorder.end(EndLine("abandoned"))
            raise
        except (Exception, asyncio.CancelledError) as failure:
            error = as_api_error(failure)
            if recorder:
                recorder.end(error)
            raise error from None
        finally:
            if reply := self._reply:
                self._metrics.count_tokens(reply)
                exchange.summary = (
                    f" prompt_tokens={sum(map(len, reply.plan.prompts))} completion_tokens={reply.tokens}"
                )
        if recorder:
            recorder.end(EndLine("ok"))
        await (exchange.write(ending, last=True) if exchange.error_event else exchange.respond(200, ending))

    async def _generate(self, data: bytes) -> bytes:
        """Returns all of the reply that is not written yet."""
        exchange, recorder = self._exchange, self._recorder
        if recorder:
            recorder.body = data.decode(errors="replace")  # unless it turns out to be JSON
        body = await exchange.offload(partial(decode_body, data))
        if recorder:
            recorder.body = body
        plan, engine = await self._source.plan(exchange, body)
        if not isinstance(self._source, Replayed):
            plan.id, plan.created = exchange.id, self._created
        if recorder:
            recorder.begin(plan)
        self._reply = reply = ROUTES[exchange.path].reply(plan)
        if not plan.request.stream:
            await Generation(engine, reply, watch=recorder.step if recorder else None).run()
            return encode(reply.whole())
        exchange.error_event = reply.failure
        with self._metrics.streams.track_inprogress():
            return await Generation(engine, reply, exchange.write, self._watch_stream).run()

    def _watch_stream(self, choice: int, step: Step) -> None:
        if self._awaiting_token_since is not None:
            self._metrics.first_token.observe(time.monotonic() - self._awaiting_token_since)
            self._awaiting_token_since = None
        if self._recorder:
            self._recorder.step(choice, step)
