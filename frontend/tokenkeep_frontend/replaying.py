"""From recordings back to plans."""

import asyncio
import json
from pathlib import Path
from typing import Any

from msgspec.json import encode

from tokenkeep.recording import Recording

from .api.plan import Plan
from .api.routes import ROUTES
from .engines.recorded import RecordedEngine, recorded_failure
from .errors import ApiError, CommandError
from .generation import Generation
from .prompts.messages import without_nulls
from .recorder import CREDENTIALS

# These change how a reply is delivered, and nothing in it.
_DELIVERY = ("stream", "stream_options", "user", *CREDENTIALS)


def load_recording(path: Path) -> Recording:
    try:
        recording = Recording.load(path)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CommandError(str(error)) from None
    if recording.request.route not in ROUTES:
        raise CommandError(f"{path}, line 1: {recording.request.route!r} is not a route that generates")
    return recording


def recorded_plan(recording: Recording, body: dict[str, Any]) -> Plan:
    """The plan that `body`, the recorded request but for its delivery, had."""
    head = recording.request
    if not recording.prompts:
        raise recorded_failure(recording)
    return Plan(
        request=ROUTES[head.route].parse(body),
        prompts=recording.prompts,
        options=recording.options,
        vocabulary=recording.vocabulary,
        model=head.model,
        id=head.id,
        created=head.created,
    )


def play(
    plan: Plan, recording: Recording, route: str, tokens_a_step: int | None = None
) -> tuple[bytes, ApiError | None]:
    """The body that the route answers with, and the error that it ends in, if any."""
    reply, written = ROUTES[route].reply(plan), bytearray()

    async def write(events: bytes) -> None:
        written.extend(events)

    generation = Generation(RecordedEngine(recording, tokens_a_step), reply, write if plan.request.stream else None)
    try:
        ending = asyncio.run(generation.run())
    except ApiError as error:
        return bytes(written) + reply.failure(error) if written else encode({"error": error.fields()}), error
    return bytes(written) + ending if plan.request.stream else encode(reply.whole()), None


class Shelf:
    """A folder's recordings, by their requests. Several of one request are played in turn, oldest first."""

    def __init__(self, folder: Path) -> None:
        self._paths: dict[str, list[Path]] = {}
        self.models: set[str] = set()
        for path in sorted(folder.glob("*.jsonl")):
            head = load_recording(path).request
            self.models.update(filter(None, [head.model]))
            if isinstance(head.body, dict):
                self._paths.setdefault(_key(head.route, head.body), []).append(path)
        if not self._paths:
            raise CommandError(f"--replay {folder} holds no recordings")

    def __len__(self) -> int:
        return sum(map(len, self._paths.values()))

    def find(self, route: str, body: dict[str, Any]) -> Recording:
        if not (paths := self._paths.get(_key(route, body))):
            message = f"none of the {len(self)} recordings is of this request; every field but stream must be the same"
            raise ApiError(404, "not_recorded", message)
        paths.append(path := paths.pop(0))
        return load_recording(path)


def _key(route: str, body: dict[str, Any]) -> str:
    fields = {name: value for name, value in without_nulls(body).items() if name not in _DELIVERY}
    return route + json.dumps(fields, sort_keys=True)
