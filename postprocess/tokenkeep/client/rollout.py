"""An episode that a client has opened, apart from how its calls are sent."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, SupportsFloat

from . import calls
from .calls import Call
from .errors import ClientError
from .sample import Sample
from .tensors import read_episode


class BaseRollout:
    def __init__(self, server_url: str, episode_id: str, api_key: str) -> None:
        self.id = episode_id
        self.url = server_url + calls.path_of(episode_id)
        """The episode's base URL for Anthropic's clients."""
        self.base_url = f"{self.url}/v1"
        """The episode's base URL for OpenAI's clients."""
        self.api_key = api_key
        self.errors: list[dict[str, Any]] = []
        """The harness's calls that failed, which explain an episode without samples. `finish` sets this."""
        self.limit: str | None = None
        """The limit that stopped the harness, if any. `finish` sets this."""
        self._is_finished = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def _finishing(
        self,
        reward: SupportsFloat | None,
        rewards: Mapping[str, SupportsFloat] | None,
        metadata: Any,
        roles: Collection[str],
    ) -> Call[list[Sample]]:
        def read(data: bytearray) -> list[Sample]:
            episode, samples = read_episode(data, roles)
            self.errors, self.limit, self._is_finished = episode["errors"], episode["limit"], True
            return samples

        calls.check_roles(roles)
        return replace(calls.finish(self.id, reward, rewards, metadata, read), reads_tensors=bool(roles))

    @contextmanager
    def _leaving(self, cause: BaseException | None) -> Iterator[Call[list[Sample]]]:
        """Yields the call that finishes the episode with a null reward. A failure of that call never hides `cause`."""
        is_interrupted = cause is not None and not isinstance(cause, Exception)
        try:
            yield replace(self._finishing(None, None, None, ()), is_hurried=is_interrupted)
        except Exception as error:
            if isinstance(error, ClientError) and error.code == "episode_not_found":
                return  # it was deleted, or it expired
            if cause is None:
                raise
            cause.add_note(f"The episode {self.id} could not be finished: {error}")
