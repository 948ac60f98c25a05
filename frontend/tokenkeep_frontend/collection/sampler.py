"""Runs plans on an engine that may break, go away and come back."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from ..api.chat import CHAT
from ..engines.service import Service
from ..errors import FAULT, NO_ADAPTER, ApiError, CommandError, or_fail
from ..generation.generation import Generation
from ..generation.plan import Plan
from ..generation.planning import make_plan
from ..generation.turn import Turn
from ..model.model import Model

ATTEMPTS = 8
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 15


class Sampler:
    def __init__(self, service: Service, model: Model, say: Callable[[str], None]) -> None:
        self.model = model
        self._service = service
        self._say = say
        self._engine_model = model.name
        self._waiting = False

    async def generate(self, plan: Plan) -> Turn:
        """Generate one turn. If the engine fails midway, the turn continues from the tokens that it has."""
        try:
            await self._check_engine(None)
            (turn,) = await Generation(plan, lambda: partial(self._retry, count(1))).run(self._service.engine)
        except ApiError as error:
            if error.code in ("engine_key", "engine_mismatch", NO_ADAPTER):
                raise CommandError(error.message) from None
            raise
        return turn

    async def check_adapter(self, name: str) -> None:
        """Check that the engine knows the adapter, before a dataset is bound to it. Only a generation shows that."""
        body = {"input_ids": [0], "max_tokens": 1, "lora_path": name}
        with or_fail("--lora-path could not be tried", ApiError):
            await self.generate(make_plan(self.model, CHAT.read(body).ask))

    async def _retry(self, attempts: Iterator[int], error: ApiError) -> None:
        """An engine that is down is waited for, and that uses up no attempt."""
        was_down = await self._check_engine(error)
        # A failure mid-generation counts even if the engine was down, or a sample that kills the engine would be
        # retried for ever.
        if not was_down or error.code == FAULT:
            failed = next(attempts)
            if failed == ATTEMPTS:
                raise error
            await asyncio.sleep(_wait(failed - 1))
            await self._check_engine(None)

    async def _check_engine(self, error: ApiError | None) -> bool:
        """Wait until the engine can take a sample, after `error` if one is given. Returns whether it was down."""
        failed_checks = 0
        if error:
            self._service.note(error)
        while True:
            try:
                if error:
                    await self._service.check_health(briefly=False)
                    self._waiting = False
                await self._check_model()
                return failed_checks > 0
            except ApiError as failure:
                if failure.code == "engine_mismatch" or not (error or failure.retryable):
                    raise
                error = failure
            if not self._waiting:
                self._say(f"Waiting for the engine: {error.message}")
            self._waiting = True
            await asyncio.sleep(min(_wait(failed_checks), 5))
            failed_checks += 1

    async def _check_model(self) -> None:
        """One dataset must not have rows of two models."""
        model = await self._service.ready()
        if model is not self.model:
            raise CommandError("the engine came back with another template, revision or sampling defaults")
        if model.name != self._engine_model:
            raise CommandError(f"the engine came back with the model {model.name}, not {self._engine_model}")


def _wait(failures: int) -> float:
    return float(min(_FIRST_WAIT * 2 ** min(failures, 10), _LONGEST_WAIT))
