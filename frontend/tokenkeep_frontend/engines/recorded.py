"""A recording, as an engine."""

import asyncio
from collections.abc import AsyncGenerator

from tokenkeep import Step
from tokenkeep.recording import Recording, merge, regroup

from ..errors import ApiError
from .base import Job


def recorded_failure(recording: Recording) -> ApiError:
    """Why a recording has no more to give."""
    end = recording.end
    if end.status and end.error:
        return ApiError.from_fields(end.status, end.error)
    cause = "the client hung up" if end.outcome == "abandoned" else "a stop string ended the recorded reply"
    return ApiError(502, "recording_ended", f"the recording ends before the output does: {cause}")


class RecordedEngine:
    def __init__(self, recording: Recording, tokens_a_step: int | None = None) -> None:
        self._recording = recording
        self._tokens_a_step = tokens_a_step

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        steps = self._recording.steps_of(job.choice)
        if steps and self._tokens_a_step:
            steps = regroup(steps, range(0, len(merge(steps).ids), self._tokens_a_step))
        for step in steps:
            yield step
            await asyncio.sleep(0)  # choices take turns
        raise recorded_failure(self._recording)
