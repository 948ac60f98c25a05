"""The one way from a server to its engine. A trainer can close it, and can name the weights behind it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from tokenkeep import Step

from .aborting import abort_for_last_step
from .base import DEFAULT_VERSION, UNKNOWN_VERSION, Engine, Job, Sink


class Label(Struct, frozen=True):
    """A trainer's name for the weights. It is also the salt, so that they use nothing which earlier ones cached."""

    version: str
    replaces: frozenset[str] = frozenset()
    """What the engines called them when it was given."""


class Gate(Engine):
    def __init__(self, engine: Engine) -> None:
        self.label: Label | None = None
        self.superseded: tuple[Label, str] | None = None
        """A label under which an engine has reported a new version of its own, and that version."""
        self.last_version = DEFAULT_VERSION
        """That the engine reported."""
        self.trusted_until = math.inf
        """After this, a pause may have begun without this worker, and each job awaits `catch_up` first."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        self._engine = engine
        self._open = asyncio.Event()
        self._open.set()
        self._running: set[_Passage] = set()

    async def generate(self, job: Job, sink: Sink) -> None:
        """If the sink has let a pause interrupt it, this may return before it is finished."""
        await self._wait_until_open()
        passage = _Passage(self, _salted(job, self.label), sink)
        self._running.add(passage)
        try:
            async with passage.hang_up:
                await self._engine.generate(passage.job, passage)
        except TimeoutError:
            if not passage.hang_up.expired():
                raise
        finally:
            self._running.remove(passage)
            passage.end()

    async def abort(self, job: Job) -> bool:
        return await self._engine.abort(job)

    def shut(self) -> None:
        """New jobs wait, and those that can go on later leave the engine."""
        self._open.clear()
        for passage in self._running:
            passage.interrupt()

    def open(self) -> None:
        self._open.set()

    def running(self) -> list[asyncio.Event]:
        """Each is set once a job that is on the engine now has left it."""
        return [passage.ended for passage in self._running]

    async def _wait_until_open(self) -> None:
        while True:
            if not self._open.is_set():
                await self._open.wait()
            elif self.catch_up and monotonic() > self.trusted_until:
                await self.catch_up()
            else:
                return


class _Passage:
    """A job on the engine. Its steps pass through here to be given their label."""

    def __init__(self, gate: Gate, job: Job, sink: Sink) -> None:
        self.job = job
        self.hang_up = asyncio.timeout(None)
        self.ended = asyncio.Event()
        self.push_token, self.drain = sink.push_token, sink.drain
        self._gate = gate
        self._label = gate.label
        self._sink = sink
        self._aborting: asyncio.Task[None] | None = None

    @property
    def finished(self) -> bool:
        return self._sink.finished

    def push(self, step: Step) -> bool:
        if step.weight_versions:
            step.weight_versions = [(start, self._labelled(version)) for start, version in step.weight_versions]
        return self._sink.push(step)

    def interrupt(self) -> bool:
        if not self._aborting and self._sink.interrupt():
            self._aborting = asyncio.create_task(self._abort())
        return self._aborting is not None

    def end(self) -> None:
        if self._aborting:
            self._aborting.cancel()
        self.ended.set()

    async def _abort(self) -> None:
        await abort_for_last_step(self._gate, self.job)
        self.hang_up.reschedule(0)

    def _labelled(self, version: str) -> str:
        label = self._label
        if version != UNKNOWN_VERSION:
            self._gate.last_version = version
        if not label or not label.replaces:
            return version
        if version in label.replaces or version in (label.version, UNKNOWN_VERSION):
            return label.version
        self._gate.superseded = label, version
        return version


def _salted(job: Job, label: Label | None) -> Job:
    if not label:
        return job
    own = job.routing.cache_salt
    salt = encode([label.version, own]).decode() if own else label.version
    return replace(job, routing=replace(job.routing, cache_salt=salt))
