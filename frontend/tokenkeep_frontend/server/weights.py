"""The trainer's routes for all generation at once: pause it, give it new weights, go on, or abort it.

They have SGLang's names and fields, which trainers already send.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import encode
from msgspec.structs import replace

from ..api.body import convert, decode_body
from ..core import limits
from ..core.messages import without_nulls
from ..engines.base import Load, Weights
from ..engines.service import Service
from ..engines.versions import Label
from ..episodes.control import Control, Update, Worker
from ..errors import ApiError
from ..settings import ServerSettings
from .episodes import Episodes
from .follower import Follower
from .http import Exchange

Version = Annotated[str, Meta(min_length=1, max_length=256)] | int

_POLL_SECONDS = 0.02
_BRIEF_SECONDS = 1


class _Pause(Struct, forbid_unknown_fields=True):
    mode: str = ""
    """SGLang's choice of what happens to running requests. It is ignored: ours leave the engine and resume later."""


class _Continue(Struct, forbid_unknown_fields=True):
    weight_version: Version | None = None
    torch_empty_cache: bool = False
    """SGLang's field. It is accepted and ignored, since the engines themselves were never paused."""


class _Update(Struct):
    model_path: Annotated[str, Meta(min_length=1)]
    weight_version: Version | None = None


class WeightRoutes:
    def __init__(self, episodes: Episodes, follower: Follower, service: Service, settings: ServerSettings) -> None:
        self._episodes = episodes
        self._store = episodes.store
        self._follower = follower
        self._service = service
        self._settings = settings
        self._is_updating = False

    async def pause(self, exchange: Exchange) -> None:
        convert(await self._body(exchange), _Pause)
        await self._pause()
        await _succeed(exchange, "Generation is paused.")

    async def go_on(self, exchange: Exchange) -> None:
        version = convert(await self._body(exchange), _Continue).weight_version
        label = None
        if version is not None:
            label = await self._label(str(version))
            if not (await asyncio.to_thread(self._store.workers))[0].paused:
                await self._pause()  # or the jobs that are running would keep the old version

        def go_on(control: Control, others: list[Worker]) -> Control:
            self._check_no_update(others, here=self._is_updating)
            if control.mixed:
                raise ApiError(409, "weights_mixed", f"{control.mixed}. Generation is paused until an update succeeds")
            return replace(control, paused=False, label=label or control.label)

        await self._briefly_until_followed(await self._change(go_on))
        await _succeed(exchange, "Generation goes on.")

    async def update(self, exchange: Exchange) -> None:
        body = await self._body(exchange)
        asked = convert(body, _Update)
        if body.pop("keep_pause", False):
            raise ApiError(400, "invalid_request", "keep_pause: an update always goes on", "keep_pause")
        version = f"update-{exchange.id[:8]}" if asked.weight_version is None else str(asked.weight_version)
        options = {name: value for name, value in body.items() if name not in _Update.__struct_fields__}
        self._check_no_update([], here=self._is_updating)
        self._is_updating = True
        try:
            await self._follower.announce_updating(True)
            await self._update(Weights(asked.model_path, version, options))
        finally:
            self._is_updating = False
            with suppress(ApiError):  # If this fails, the next heartbeat carries the state.
                await self._follower.announce_updating(False)
        await _succeed(exchange, "Every engine has the new weights.", weight_version=version)

    async def abort_all(self, exchange: Exchange) -> None:
        control = await self._change(lambda control, _: replace(control, aborts=control.aborts + 1))
        await self._until_followed(control)
        await exchange.respond(200, encode({"aborted": True}))

    async def _pause(self) -> None:
        def pause(control: Control, others: list[Worker]) -> Control:
            # An update unpauses when it ends, which would undo this pause.
            self._check_no_update(others, here=self._is_updating)
            return replace(control, paused=True)

        await self._until_followed(await self._change(pause))

    async def _update(self, weights: Weights) -> None:
        before = Control()

        def begin(control: Control, others: list[Worker]) -> Control:
            nonlocal before
            self._check_no_update(others)
            before = control
            return replace(control, paused=True)

        await self._until_followed(await self._change(begin))
        loads = await self._load(weights)
        problems = "; ".join(dict.fromkeys(f"{load.engine}: {load.problem}" for load in loads if load.problem))
        outcomes = {load.outcome for load in loads}
        if outcomes == {"loaded"}:
            label = Label(weights.weight_version)
            with suppress(ApiError):  # If this fails, the engines report the new version themselves anyway.
                label = await self._label(weights.weight_version)
            control = await self._change(lambda control, _: replace(control, paused=False, mixed="", label=label))
            await self._briefly_until_followed(control)
        elif outcomes <= {"refused", "unreachable"}:
            earlier = {"paused": before.paused, "mixed": before.mixed, "update": before.update}
            await self._briefly_until_followed(await self._change(lambda control, _: replace(control, **earlier)))
            state = "stays paused, as it was before" if before.paused else "goes on with the old weights"
            message = f"no engine loaded the weights, and generation {state}. {problems}"
            raise ApiError(400 if "refused" in outcomes else 502, "weights_not_loaded", message)
        else:
            mixed = f"not every engine is known to have loaded {weights.model_path}. {problems}"
            await self._change(lambda control, _: replace(control, mixed=mixed))
            raise ApiError(502, "weights_mixed", f"{mixed}. Generation is paused until an update succeeds")

    async def _load(self, weights: Weights) -> list[Load]:
        """Load the weights on every engine. `mixed` is set first, so generation stays paused if this worker dies."""
        engine = self._service.engine

        def begin(control: Control, others: list[Worker]) -> Control:
            update = None if engine.is_shared else Update(control.revision + 1, weights)
            return replace(control, mixed=f"the update to {weights.model_path} did not end", update=update)

        control = await self._change(begin)
        if engine.is_shared:
            return await engine.load_weights(weights)
        return [worker.load for worker in await self._until_followed(control) if worker.load]

    async def _label(self, version: str) -> Label:
        told = await self._service.engine.weight_versions()
        return Label(version, frozenset(told or [self._service.gate.versions.last_reported]))

    async def _change(self, change: Callable[[Control, list[Worker]], Control]) -> Control:
        def revised(control: Control, others: list[Worker]) -> Control:
            return replace(change(control, others), revision=control.revision + 1)

        return await self._episodes.write(partial(self._store.change_control, revised))

    async def _until_followed(self, control: Control) -> list[Worker]:
        while True:
            now, workers = await asyncio.to_thread(self._store.workers)
            if control.paused and not now.paused:
                raise ApiError(409, "not_paused", "another request had generation go on before all of it had stopped")
            if workers and all(worker.followed >= control.revision for worker in workers):
                return workers
            await asyncio.sleep(_POLL_SECONDS)

    async def _briefly_until_followed(self, control: Control) -> None:
        """Wait briefly for the workers, only so that each one's `/health` agrees with our answer."""
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout(_BRIEF_SECONDS):
                await self._until_followed(control)

    def _check_no_update(self, others: list[Worker], *, here: bool = False) -> None:
        if here or any(worker.is_updating for worker in others):
            raise ApiError(409, "update_under_way", "another request is updating the weights")

    async def _body(self, exchange: Exchange) -> dict[str, Any]:
        data = await exchange.body(limits.HEADER_BYTES, self._settings.client_timeout)
        return without_nulls(decode_body(data or b"{}"))


async def _succeed(exchange: Exchange, message: str, **more: str) -> None:
    await exchange.respond(200, encode({"success": True, "message": message, **more}))
