"""From a recording back to its reply."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenkeep.recording import Recording

from ..api.conventions import Conventions
from ..api.dialect import Progress, Reply, Request
from ..api.dialects import DIALECTS
from ..api.fields import EXTRA_FIELDS, RoutingFields
from ..api.history import Body
from ..api.streaming import EventStream
from ..core.messages import without_nulls
from ..engines.base import Prompt
from ..engines.recorded import RecordedEngine, recorded_failure
from ..errors import ApiError, CommandError, or_fail
from ..generation.generation import Generation
from ..generation.plan import Plan
from ..pacing.pieces import Encoded, pieces_of
from .recorder import CREDENTIALS

# These change how a reply is delivered, and nothing in it.
_DELIVERY = ("stream", "stream_options", "user", "rid", *CREDENTIALS)


class RecordingFolder:
    """Finds recordings by their requests. Several of one request are played in turn, oldest first."""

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
        paths.append(paths.pop(0))
        return load_recording(paths[-1])


def _key(route: str, body: dict[str, Any]) -> str:
    fields = {name: value for name, value in without_nulls(body).items() if name not in _DELIVERY}
    return route + json.dumps(fields, sort_keys=True)


def load_recording(path: Path) -> Recording:
    with or_fail(f"cannot read {path}"), or_fail(kind=ValueError):
        recording = Recording.load(path)
    if recording.request.route not in DIALECTS:
        raise CommandError(f"{path}, line 1: {recording.request.route!r} is not a route that generates")
    return recording


def recorded_plan(recording: Recording, body: dict[str, Any]) -> tuple[Request, Plan]:
    """Rebuild the plan of a recorded request. `body` is that request, though fields such as `stream` may differ."""
    head = recording.request
    if not recording.prompts:
        raise recorded_failure(recording)
    # Routing fields are dropped. They do not affect a replay, and an older release may have recorded invalid values.
    routing = {*RoutingFields.__struct_fields__, "data_parallel_rank", "request_id"}
    routing.add("lora_path")  # The adapter does not matter either, since its tokens are recorded.
    ignored = routing | EXTRA_FIELDS if head.tokenkeep_recording == 1 else routing
    fields = {name: value for name, value in body.items() if name not in ignored and value is not None}
    request = DIALECTS[head.route].parse(Body(fields))
    plan = Plan(
        ask=request.ask,
        prompts=[Prompt(ids) for ids in recording.prompts],
        options=recording.options,
        vocabulary=recording.vocabulary,
        model=head.model,
        experts_shape=recording.experts_shape,
        is_cut_to_context=recording.cut_to_context,
        warnings=recording.warnings,
        id=head.id,
        created=head.created,
    )
    return request, plan


def play(
    plan: Plan, engine: RecordedEngine, new_reply: Callable[[Progress], Reply], conventions: Conventions
) -> tuple[bytes, ApiError | None]:
    """The body that a server would answer with, and the error that it ends in, if any."""
    generation, output = Generation(plan), _Buffer()
    reply = new_reply(generation)
    stream = EventStream(reply, len(plan.choices), output) if plan.ask.stream else None

    async def generate() -> None:
        """The reply is written here. If the turns were returned, `asyncio.run` would spend long on their `repr`."""
        turns = await generation.run(engine, stream)
        output.write(stream.ending(turns) if stream else reply.whole(turns))

    try:
        asyncio.run(generate())
    except ApiError as error:
        output.write(reply.failure(error) if stream and stream.has_begun else conventions.error_body(error))
        return bytes(output.data), error
    return bytes(output.data), None


class _Buffer:
    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: Encoded) -> bool:
        for piece in pieces_of(data):
            self.data += piece
        return True

    async def drain(self) -> None:
        """It is never full."""
