"""Jobs that are sent for what the engine says beside their tokens."""

from typing import Any

from tokenkeep import Step

from ..errors import engine_aborted
from .base import Engine, Job


async def meta_of(engine: Engine, job: Job) -> dict[str, Any]:
    """For a job of at most one token, which is thrown away."""
    sink = _MetaSink()
    await engine.generate(job, sink)
    return sink.meta


class _MetaSink:
    def __init__(self) -> None:
        self.finished = False
        self.meta: dict[str, Any] = {}

    def push(self, step: Step) -> bool:
        self.meta |= step.meta or {}
        self.finished = step.finish is not None
        if step.finish == "abort":
            raise engine_aborted()
        return not self.finished

    def push_token(self, token: int, logprob: float | None) -> bool:
        return True

    async def drain(self) -> None:
        """It is never full."""
