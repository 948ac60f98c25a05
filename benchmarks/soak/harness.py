"""Plays an episode as a harness would, retries included, then finishes it as a trainer would."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from .. import load
from .client import STORE_AWAY, Client, Request
from .kinds import Episode, Outcome
from .reply import Reply, Wrong
from .samples import Delivered, Finished, check_samples
from .tally import Event, Tally

_TRIES = 12
_BACKOFF_SECONDS = 0.25


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    number: int
    id: str
    headers: dict[str, str] = field(default_factory=dict)


class Harness:
    def __init__(self, client: Client, tally: Tally) -> None:
        self._client = client
        self._tally = tally

    async def play(self, rollout: Rollout) -> AsyncIterator[None]:
        """Yields after each turn, so that one client can take turns at many episodes."""
        try:
            async for _ in self._play(rollout):
                yield
        except (Wrong, aiohttp.ClientError, msgspec.DecodeError, TimeoutError) as error:
            self._tally.fail(f"An episode: {str(error) or 'it timed out'}")

    async def as_trainer(self, method: str, path: str, body: dict[str, Any] | None = None) -> bytes:
        for tries in range(_TRIES):
            if data := await self._client.as_trainer(method, path, body):
                return data
            await asyncio.sleep(_BACKOFF_SECONDS * tries)
        raise Wrong(f"a request of the trainer's failed {_TRIES} times")

    async def _play(self, rollout: Rollout) -> AsyncIterator[None]:
        episode, number, base = rollout.episode, rollout.number, f"/episodes/{rollout.id}"
        messages: list[dict[str, Any]] = [{"role": "user", "content": f"Do task {number}."}]
        tools = episode[0].kind.workload.request(None)["tools"]
        delivered = []
        for index, turn in enumerate(episode):
            # An unmodified harness asks for no tokens.
            body = self._client.body(turn.kind, with_tokens=number % 2 == 0) | {"messages": messages, "tools": tools}
            headers = rollout.headers | {"idempotency-key": f"{number}-{index}"}
            request = Request(turn.kind, base + load.CHAT, body, headers)
            if turn.kind.expected is Outcome.ABANDONED:
                await self._client.send(request)
            else:
                reply = await self._insist(request)
                if turn.repeated:
                    await self._repeat(request, reply)
                delivered.append(Delivered(turn.kind.workload.ids, reply.prompt))
                if not turn.discarded:
                    messages = [*messages, *_with_results(reply.message(), number)]
            yield
        await self._finish(base, delivered, branches=1 + sum(turn.discarded for turn in episode))

    async def _insist(self, request: Request) -> Reply:
        for tries in range(_TRIES):
            outcome, reply = await self._client.send(request)
            if outcome is Outcome.WHOLE:
                return reply
            if outcome is Outcome.WRONG:
                raise Wrong("it was given up after a wrong reply")
            if outcome is Outcome.BROKEN:
                self._tally.events[Event.RETRY] += 1
            if reply.error and reply.error.code == STORE_AWAY:
                self._tally.events[Event.STORE_RETRY] += 1
                await asyncio.sleep(_BACKOFF_SECONDS * (tries + 1))
        raise Wrong(f"a turn failed {_TRIES} times")

    async def _repeat(self, request: Request, first: Reply) -> None:
        again = await self._insist(request)
        if (again.message(), again.weights) != (first.message(), first.weights):  # a new reply has new call IDs
            raise Wrong("a retry got another reply than the stored one")
        self._tally.events[Event.REPEAT] += 1

    async def _finish(self, base: str, delivered: list[Delivered], *, branches: int) -> None:
        data = await self.as_trainer("POST", f"{base}/finish", {"reward": 1.0})
        finished = msgspec.json.decode(data, type=Finished)
        if (finished.status, finished.reward) != ("finished", 1.0):
            raise Wrong("it lacks its status or its reward")
        check_samples(finished.samples, delivered)
        if len(finished.samples) != branches:
            raise Wrong(f"it has {len(finished.samples)} samples for {branches} branches")
        for sample in finished.samples:
            self._tally.events[Event.SAMPLE] += 1
            if any(len(turn.weight_versions) > 1 for turn in sample.trained()):
                self._tally.events[Event.RESUMED_SAMPLE] += 1


def _with_results(message: dict[str, Any], number: int) -> list[dict[str, Any]]:
    calls = message.get("tool_calls", ())
    return [message, *({"role": "tool", "tool_call_id": call["id"], "content": f"Wrote {number}."} for call in calls)]
