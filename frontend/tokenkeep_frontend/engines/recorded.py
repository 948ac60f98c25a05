"""Tokens that were generated before, as an engine."""

import asyncio
from collections.abc import Callable

from tokenkeep import Step
from tokenkeep.recording import Recording
from tokenkeep.steps import merge, regroup

from ..errors import ApiError, engine_fault
from .base import Engine, Job, Sink
from .columns.routed_experts import from_record


def recorded_failure(recording: Recording) -> ApiError:
    """Why a recording has no more to give."""
    end = recording.end
    if end.status and end.error:
        return ApiError(end.status, str(end.error.get("code")), str(end.error.get("message")), end.error.get("param"))
    cause = "the client hung up" if end.outcome == "abandoned" else "a stop string ended the recorded reply"
    return ApiError(502, "recording_ended", f"the recording ends before the output does: {cause}")


class StepsEngine(Engine):
    """Gives each choice steps that are known already."""

    def __init__(self, steps_of: Callable[[int], list[Step]], failure: ApiError | None = None) -> None:
        """`failure` is raised if a choice's steps run out before the choice is finished."""
        self._steps_of = steps_of
        self._failure = failure or engine_fault("ended before the output did")

    async def generate(self, job: Job, sink: Sink) -> None:
        for step in self._steps_of(job.choice):
            sink.push(step)
            if sink.finished:
                return
            await sink.drain()
            await asyncio.sleep(0)  # choices take turns
        raise self._failure


class RecordedEngine(StepsEngine):
    def __init__(self, recording: Recording, tokens_a_step: int | None = None) -> None:
        def steps_of(choice: int) -> list[Step]:
            steps = list(map(from_record, recording.steps_of(choice)))
            if steps and tokens_a_step:
                return regroup(steps, range(0, len(merge(steps).ids), tokens_a_step))
            return steps

        super().__init__(steps_of, recorded_failure(recording))
