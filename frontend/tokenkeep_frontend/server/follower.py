"""Makes one worker follow the trainer's commands: pause, continue, abort, or load weights.

The commands are in the store's `Control`, which the worker reads ten times a second. Its heartbeat says which revision
it has followed, and a trainer's request is answered once every live worker has followed the change.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from ..engines.service import Service
from ..engines.versions import Label
from ..episodes.control import SILENT_SECONDS, Control, Update, Worker
from ..episodes.store import LEASE_SECONDS
from ..errors import ApiError
from ..terminal import printable
from .episodes import POLL_SECONDS, Episodes
from .http import in_thread

log = logging.getLogger("tokenkeep")

_HEARTBEAT_SECONDS = LEASE_SECONDS / 5
_TRUSTED_SECONDS = SILENT_SECONDS - 5  # The margin lets a job that passes the gate at the last moment be sent in time.


class Follower:
    def __init__(self, episodes: Episodes, service: Service, abort_all: Callable[[], None], revision: int) -> None:
        """`revision` is the control's when the server started. A local engine loads only the updates after it."""
        self.control = Control()
        self.failure: ApiError | None = None
        """Why the control could not be read the last time."""
        self._episodes = episodes
        self._store = episodes.store
        self._engine = service.engine
        self._gate = service.gate
        self._versions = service.gate.versions
        self._abort_all = abort_all
        self._reader = ThreadPoolExecutor(1, "tokenkeep-control")  # a pause must not queue behind prompts
        self._state = Worker()
        self._told: Worker | None = None
        self._told_at = -math.inf
        self._seen_revision: int | None = None
        self._tried_revision = revision
        self._aborted: list[asyncio.Task[None]] = []
        """The jobs that were on the engine at the last `abort_all`."""
        self._reading, self._telling = asyncio.Lock(), asyncio.Lock()
        self._gate.catch_up = self._catch_up
        self._tasks = {asyncio.create_task(self._keep_telling()), asyncio.create_task(self._keep_reading())}

    async def announce_updating(self, is_updating: bool) -> None:
        self._state = replace(self._state, is_updating=is_updating)
        await self._tell()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        with suppress(ApiError):  # If this fails, the other workers stop waiting for this one once it is silent.
            await self._episodes.write(self._store.leave)
        self._reader.shutdown()

    async def _keep_telling(self) -> None:
        while True:
            with suppress(ApiError):  # Requests show the store's failure by themselves.
                await self._tell()
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_reading(self) -> None:
        while True:
            try:
                async with self._reading:
                    await self._read()
                await self._retire_label()
            except ApiError:
                pass  # `/health` and the requests show the store's failure.
            except Exception:  # without this loop, every pause would hang
                log.exception("This worker cannot follow its trainer")
            await asyncio.sleep(POLL_SECONDS)

    async def _catch_up(self) -> None:
        async with self._reading:
            if monotonic() > self._gate.trusted_until:
                await self._tell()
                await self._read()

    async def _tell(self) -> None:
        async with self._telling:
            state, now = self._state, monotonic()
            if state != self._told or now - self._told_at > _HEARTBEAT_SECONDS:
                await self._episodes.write(partial(self._store.heartbeat, state))
                self._told, self._told_at = state, now

    async def _read(self) -> None:
        """Read the control and follow it.

        A pause that this read misses began after our last heartbeat, so it waits for this worker. That is why the gate
        can be trusted for a while after that heartbeat.
        """
        told_at = self._told_at
        try:
            control, endings = await in_thread(self._store.control, self._reader)
        except ApiError as error:
            self.failure = error
            raise
        self.failure, self._versions.label = None, control.label
        before, self.control = self.control, control
        if control.paused and self._seen_revision is None:
            until = f"an update succeeds, since {control.mixed}" if control.mixed else "POST /continue_generation"
            log.warning("A trainer has paused generation. Requests wait until %s", printable(until))
        if control.revision != self._seen_revision:
            await self._follow(control, aborts=self._seen_revision is not None and control.aborts != before.aborts)
            self._seen_revision = control.revision
        self._gate.trusted_until = told_at + _TRUSTED_SECONDS
        await self._episodes.end_calls_of_ended(endings, self._reader)

    async def _follow(self, control: Control, *, aborts: bool) -> None:
        if aborts:
            self._abort_all()
            self._gate.hurry()
            self._aborted = self._gate.running()
        if control.paused:
            self._gate.shut()
        if control.update and control.update.revision > self._tried_revision and not self._engine.is_shared:
            await self._load(control.update)
        if not control.paused:
            self._gate.open()
        task = asyncio.create_task(self._confirm(control, self._gate.running() if control.paused else self._aborted))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _confirm(self, control: Control, jobs: list[asyncio.Task[None]]) -> None:
        await _until_done(jobs)
        if control.revision == self.control.revision:
            self._state = replace(self._state, followed=control.revision)
            with suppress(ApiError):  # If this fails, the next heartbeat carries the state.
                await self._tell()

    async def _load(self, update: Update) -> None:
        """Load an update into the local engine. The gate is already shut, unless this worker is new or was silent."""
        self._gate.shut()
        await _until_done(self._gate.running())
        (load,) = await self._engine.load_weights(update.weights)
        self._tried_revision, self._state = update.revision, replace(self._state, load=load)
        if load.problem:
            log.error("This worker keeps its old weights: %s", printable(load.problem))

    async def _retire_label(self) -> None:
        """Once an engine reports a new version of its own, that replaces the trainer's label, as a cache salt only."""
        if not self._versions.superseded:
            return
        label, version = self._versions.superseded

        def retire(control: Control, workers: list[Worker]) -> Control:
            return replace(control, label=Label(version)) if control.label == label else control

        if label == self.control.label:
            await self._episodes.write(partial(self._store.change_control, retire))
        self._versions.superseded = None


async def _until_done(jobs: list[asyncio.Task[None]]) -> None:
    if jobs:
        await asyncio.wait(jobs)
