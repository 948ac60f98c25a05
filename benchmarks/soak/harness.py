"""Plays an episode as a harness would, retries included, then finishes it as a trainer would."""

from itertools import count
from typing import Any

import aiohttp
import msgspec

from .. import load
from .client import Client, Request
from .kinds import Episode, Outcome
from .reply import Reply, Wrong
from .samples import Delivered, Finished, check_samples
from .tally import Event, Tally

_TRIES = 8


class Harness:
    def __init__(self, client: Client, tally: Tally) -> None:
        self._client = client
        self._tally = tally
        self._numbers = count()

    async def play(self, episode: Episode) -> None:
        try:
            await self._play(episode, next(self._numbers))
        except (Wrong, aiohttp.ClientError, msgspec.DecodeError, TimeoutError) as error:
            self._tally.fail(f"An episode: {str(error) or 'it timed out'}")

    async def _play(self, episode: Episode, number: int) -> None:
        base = f"/episodes/soak-{number}"
        messages: list[dict[str, Any]] = [{"role": "user", "content": f"Do task {number}."}]
        tools = episode[0].kind.workload.request(None)["tools"]
        delivered = []
        for index, turn in enumerate(episode):
            # An unmodified harness asks for no tokens.
            body = self._client.body(turn.kind, with_tokens=number % 2 == 0) | {"messages": messages, "tools": tools}
            request = Request(turn.kind, base + load.CHAT, body, {"idempotency-key": f"{number}-{index}"})
            if turn.kind.expected is Outcome.ABANDONED:
                await self._client.send(request)
                continue
            reply = await self._insist(request)
            if turn.repeated:
                await self._repeat(request, reply)
            delivered.append(Delivered(turn.kind.workload.ids, reply.prompt))
            if not turn.discarded:
                messages = [*messages, *_with_results(reply.message(), number)]
        await self._finish(base, delivered, branches=1 + sum(turn.discarded for turn in episode))

    async def _insist(self, request: Request) -> Reply:
        for _ in range(_TRIES):
            outcome, reply = await self._client.send(request)
            if outcome is Outcome.WHOLE:
                return reply
            if outcome is Outcome.WRONG:
                raise Wrong("it was given up after a wrong reply")
            if outcome is Outcome.BROKEN:
                self._tally.events[Event.RETRY] += 1
        raise Wrong(f"a turn failed {_TRIES} times")

    async def _repeat(self, request: Request, first: Reply) -> None:
        again = await self._insist(request)
        if (again.message(), again.weights) != (first.message(), first.weights):  # a new reply has new call IDs
            raise Wrong("a retry got another reply than the stored one")
        self._tally.events[Event.REPEAT] += 1

    async def _finish(self, base: str, delivered: list[Delivered], *, branches: int) -> None:
        for _ in range(_TRIES):
            if data := await self._client.post(f"{base}/finish", {"reward": 1.0}):
                break
        else:
            raise Wrong(f"finishing failed {_TRIES} times")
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
