"""One request to a route that generates, from its body to its last byte."""

import asyncio
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..api.dialect import Dialect
from ..api.streaming import EventStream, unplanned_reply
from ..errors import ApiError
from ..generation.generation import Generation
from ..pacing.pieces import Encoded
from ..recordings.recorder import Recorder
from ..settings import ServerSettings
from .aborts import Aborts
from .http import Exchange
from .metrics import Metrics
from .output import HungUp
from .pings import Pings
from .sources import Planned, Planner

_PLANNING_SECONDS = 2


class GenerationHandler:
    def __init__(
        self,
        exchange: Exchange,
        dialect: Dialect,
        planner: Planner,
        settings: ServerSettings,
        metrics: Metrics,
        aborts: Aborts,
    ) -> None:
        self._exchange = exchange
        self._dialect = dialect
        self._planner = planner
        self._settings = settings
        self._metrics = metrics
        self._aborts = aborts
        self._created = int(time.time())
        self._started = time.monotonic()
        self._output = exchange.event_stream()
        self._generation: Generation | None = None
        self._is_aborted = False
        self._planning: asyncio.Timeout | None = None
        self._stream: EventStream | None = None
        folder = settings.record
        self._recorder = Recorder(Path(folder), dialect.route, exchange.id, self._created) if folder else None

    async def handle(self) -> None:
        """The recording, an episode's turn and the counts are complete before the client has the reply's end."""
        exchange = self._exchange
        await exchange.body(self._settings.max_body_bytes, self._settings.client_timeout)
        try:
            with closing(Pings(self._output, self._ping)) as pings, self._aborts.in_flight(self._abort):
                ending = await exchange.while_connected(self._generate(pings))
        except HungUp:
            self._conclude(None, abandoned=True)
            raise
        except (Exception, asyncio.CancelledError) as failure:
            error = await exchange.failed(failure)
            self._conclude(error)
            if self._stream and self._stream.has_begun:
                await exchange.end(self._output, self._stream.reply.failure(error))
            raise error from None
        self._conclude(None)
        if self._stream:
            await exchange.end(self._output, ending)
        else:
            await exchange.respond(200, ending)

    async def _generate(self, pings: Pings) -> Encoded:
        """Returns all of the reply that is not written yet."""
        exchange, recorder = self._exchange, self._recorder
        if recorder:
            recorder.body = await exchange.offload(partial(self._dialect.decode, exchange.data, whole=True))
        planned = await self._plan()
        plan, engine, keep = planned.plan, planned.engine, planned.keep
        generation = Generation(plan, planned.new_retries, has_trainer=bool(self._settings.episodes))
        if self._is_aborted:
            generation.abort()
        with ExitStack() as stack:
            for rid, abort in generation.aborts.items():
                stack.enter_context(self._aborts.listening(rid, abort.set))
            if recorder:
                recorder.begin(plan)
            self._generation, reply = generation, planned.new_reply(generation)
            watch = recorder.step if recorder else None
            if not plan.ask.stream:
                pings.close()
                return reply.whole(await keep(generation.run(engine, watch=watch)))
            early = self._stream
            self._stream = EventStream(reply, len(plan.choices), self._output, self._note_first_token)
            if early:
                self._stream.take_over(early)
            stack.enter_context(self._metrics.streams.track_inprogress())
            return self._stream.ending(await keep(generation.run(engine, self._stream, watch)))

    async def _plan(self) -> Planned:
        try:
            async with asyncio.timeout(_PLANNING_SECONDS if self._is_aborted else None) as self._planning:
                return await self._planner.plan(self._exchange, self._dialect, self._created)
        except TimeoutError:
            if not self._is_aborted:
                raise
            raise ApiError(409, "aborted", "the trainer aborted all calls before this one had begun") from None
        finally:
            self._planning = None

    def _abort(self) -> None:
        """Abort for the trainer. A request that is planned within `_PLANNING_SECONDS` gets an empty reply.

        One that waits longer, as for an absent engine, gets an error.
        """
        if self._planning and not self._is_aborted:
            self._planning.reschedule(asyncio.get_running_loop().time() + _PLANNING_SECONDS)
        self._is_aborted = True
        if self._generation:
            self._generation.abort()

    def _ping(self) -> None:
        request = self._exchange.request
        # The request has no plan yet: it may be waiting for the engine or the store.
        if not self._stream and request and request.ask.stream:
            self._stream = EventStream(unplanned_reply(request, self._exchange.id, self._created), 1, self._output)
        if self._stream:
            self._stream.ping()

    def _conclude(self, error: ApiError | None, *, abandoned: bool = False) -> None:
        if self._recorder:
            self._recorder.end(error, abandoned=abandoned)
        if self._generation:
            usage = self._generation.usage()
            self._metrics.count(usage, self._generation.turns)
            self._metrics.resumes.inc(self._generation.resumes)
            self._exchange.summary = f" prompt_tokens={usage.prompt_tokens} completion_tokens={usage.completion_tokens}"

    def _note_first_token(self) -> None:
        self._metrics.first_token.observe(time.monotonic() - self._started)
