"""A recording, as an engine."""

import asyncio
from typing import Any

from tokenkeep.recording import Recording
from tokenkeep.steps import merge, regroup

from ..errors import ApiError
from .base import EngineFacts, Job, Sink


def recorded_failure(recording: Recording) -> ApiError:
    """Why a recording has no more to give."""
    end = recording.end
    if end.status and end.error:
        return ApiError(end.status, str(end.error.get("code")), str(end.error.get("message")), end.error.get("param"))
    cause = "the client hung up" if end.outcome == "abandoned" else "a stop string ended the recorded reply"
    return ApiError(502, "recording_ended", f"the recording ends before the output does: {cause}")


class RecordedEngine:
    def __init__(self, recording: Recording, tokens_a_step: int | None = None) -> None:
        self._recording = recording
        self._tokens_a_step = tokens_a_step

    async def generate(self, job: Job, sink: Sink) -> None:
        steps = self._recording.steps_of(job.choice)
        if steps and self._tokens_a_step:
            steps = regroup(steps, range(0, len(merge(steps).ids), self._tokens_a_step))
        for step in steps:
            sink.push(step)
            if sink.finished:
                return
            await sink.drain()
            await asyncio.sleep(0)  # choices take turns
        raise recorded_failure(self._recording)

    def abort(self, job: Job) -> bool:
        return False

    async def facts(self) -> EngineFacts:
        return EngineFacts(name=self._recording.request.model)

    async def tokenize(self, body: dict[str, Any]) -> None:
        """A recording has no tokenizer."""

    async def health(self) -> None:
        """A recording is always there."""

    async def close(self) -> None:
        """Nothing is held open."""
