"""The blocking client. Threads may share one `Client`."""

import os
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, Self, SupportsFloat, Unpack

import httpx

from . import calls
from .calls import TRAINED_ROLES, Call, Result, Settings
from .errors import ClientError
from .feed import FinishedEpisode, polls
from .rollout import BaseRollout
from .sample import Sample
from .server import AT_ONCE, DEFAULT_URL, STILL_PAUSED, Answer, Attempts, Server, transport_options


class Rollout(BaseRollout):
    """An open episode. Give the harness `base_url` and `api_key`."""

    def __init__(self, client: "Client", episode_id: str, api_key: str) -> None:
        super().__init__(client._server.url, episode_id, api_key)
        self._client = client

    def finish(
        self,
        reward: SupportsFloat | None = None,
        *,
        rewards: Mapping[str, SupportsFloat] | None = None,
        metadata: Any = None,
        roles: Collection[str] = TRAINED_ROLES,
    ) -> list[Sample]:
        """Ends the episode and its calls in flight, and gives its samples of these roles. It can be repeated."""
        return self._client._send(self._finishing(reward, rewards, metadata, roles))

    def _leave(self, cause: BaseException | None) -> None:
        if not self._is_finished:
            with self._leaving(cause) as call:
                self._client._send(call)


class Client:
    """The trainer's client. `key` is the trainer's key, by default `$TOKENKEEP_TRAINER_KEY`.

    The server may be silent for `timeout` seconds, or for any time in a pause or an update. While the server or its
    store is unavailable, a call that is safe to repeat is tried again for `retry_for` seconds.
    """

    def __init__(
        self, url: str = DEFAULT_URL, key: str | None = None, *, timeout: float = 120, retry_for: float = 60
    ) -> None:
        self._server = Server(url, key, timeout, retry_for)
        self._http = httpx.Client(transport=httpx.HTTPTransport(**transport_options()))
        self._queue = threading.Semaphore(AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def episode(self, **settings: Unpack[Settings]) -> Iterator[Rollout]:
        """Opens an episode. If the block ends without `finish`, the episode is finished with a null reward."""
        rollout = Rollout(self, *self._send(calls.open_episode(settings)))
        try:
            yield rollout
        except BaseException as cause:
            rollout._leave(cause)
            raise
        rollout._leave(None)

    def samples(self, episode_id: str, *, roles: Collection[str] = TRAINED_ROLES) -> list[Sample]:
        return self._send(calls.samples(episode_id, roles))

    def delete(self, episode_id: str) -> None:
        self._send(calls.delete(episode_id))

    def feed(
        self, cursor: int = 0, *, group: str | None = None, wait: float | None = None
    ) -> Iterator[FinishedEpisode]:
        """Yields episodes in the order that they finish.

        The feed ends only if `wait` seconds pass without an episode.
        """
        for call in polls(cursor, group, wait):
            yield from self._send(call)

    def update_weights(
        self, model_path: str | os.PathLike[str], weight_version: str | int | None = None, **fields: Any
    ) -> str:
        """Pauses, loads `model_path` on every engine, continues, and returns the version.

        `fields` go to the engines.
        """
        return self._send(calls.update_weights(model_path, weight_version, fields))

    @contextmanager
    def paused(self, weight_version: str | int | None = None) -> Iterator[None]:
        """The engines are idle inside the block. If it raises, generation stays paused."""
        try:
            self._send(calls.pause())
            yield
        except BaseException as cause:
            cause.add_note(STILL_PAUSED)
            raise
        self._send(calls.go_on(weight_version))

    def abort_all(self) -> None:
        """Ends every call in flight, with the tokens that it has so far."""
        self._send(calls.abort_all())

    def _send(self, call: Call[Result]) -> Result:
        attempts = Attempts(self._server, call)
        while True:
            try:
                with self._queue if call.wait is None else nullcontext():
                    return attempts.result(self._attempt(attempts))
            except (ClientError, httpx.RequestError) as failure:
                delay = attempts.delay_after(failure)
            time.sleep(delay)

    def _attempt(self, attempts: Attempts[Any]) -> Answer:
        with closing(self._http.send(attempts.request(), stream=True)) as response:
            answer = Answer(response.status_code, bytearray())
            for part in response.iter_bytes():
                answer.data += part
                if attempts.has_enough(answer):
                    break
        return answer
