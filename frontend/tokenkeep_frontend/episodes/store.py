"""What a store of episodes does.

Each method is one transaction, which may block, and any thread may call it. Values go in and come out, so no prompt is
rendered and no sample is made while a transaction lasts. Failures are `ApiError`s.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, Protocol

from msgspec import msgpack

from tokenkeep import Vocabulary

from ..core.messages import Message
from ..errors import ApiError
from .control import Control, Worker
from .records import (
    Begun,
    Call,
    Episode,
    FailedCall,
    Lineage,
    NewTurns,
    Node,
    Selection,
    Settings,
    StoredReply,
    StoredTurn,
    Verdict,
)
from .summary import Summary
from .tree import Nearest, Tree

LEASE_SECONDS = 15
"""How long a call counts as in flight after its worker's last heartbeat. A dead worker cannot end its calls."""
KEPT_ERRORS = 20
"""How many of its latest errors an episode keeps."""


class Store(Protocol):
    """Each worker opens its own."""

    writers: int
    """How many threads can write at once."""

    # For a trainer

    def put(self, episode_id: str, settings: Settings, metadata: Any, *, opens: bool) -> Episode:
        """Sets an episode's settings, which cannot change once it has turns.

        An unknown ID opens a new episode if `opens` is set, and is a 404 otherwise.
        """

    def finish(self, episode_id: str, verdict: Verdict) -> None:
        """What the verdict leaves out stays as it was. Named rewards and the metadata's keys join the earlier ones."""

    def delete(self, episode_id: str) -> None: ...

    def expire_oldest(self, ttl: float) -> bool:
        """Removes one expired episode, and returns whether there was one. Removing all would keep calls waiting."""

    def page(self, selection: Selection, limit: int | None = None) -> list[Episode]: ...

    def summaries(self, after: int, limit: int) -> list[Summary]:
        """The summaries of the episodes whose keys are above `after`, in the order of their keys."""

    def count_open(self) -> int: ...

    def with_images(self) -> set[int]:
        """The keys of the episodes that have images."""

    def tree(self, episode_id: str) -> Tree | None: ...

    def pieces(self, episode: Episode) -> dict[int, bytes]:
        """The bytes of its tokens, so that it can be read without its model."""

    # For a harness's call. Those that take an episode raise `ended()` unless it is still open.

    def joinable(self, episode_id: str, arrived: float) -> Episode | None:
        """The episode that a call would join, or None if it would open one. Raises if it would get a 410."""

    def begin(self, call: Call, *, opens: bool) -> Begun | None:
        """Records the call. An unknown ID opens a new episode if `opens` is set, and gives None otherwise."""

    def answering(self, episode: Episode, digests: Sequence[bytes], tools: bytes) -> dict[bytes, list[Node]]:
        """For each digest, the turns with these tools whose answers have it, or that have it as an alias."""

    def issued(self, episode: Episode, call_ids: Collection[str]) -> set[str]:
        """Which of these IDs belong to tool calls of the episode's turns."""

    def replies_to(self, episode: Episode, request_id: str) -> list[Node]:
        """The choices of that request, in order."""

    def stored_replies(self, episode: Episode, request_id: str) -> list[StoredTurn]:
        """The choices of that request with their tokens, but without their arrays and images."""

    def first_replies(self, episode: Episode, request_ids: Collection[str]) -> dict[str, StoredReply]:
        """The first choice of each of these requests that has one."""

    def ancestry(self, episode: Episode, turn: int) -> list[Node]:
        """The turn's ancestors from the root on, and then the turn itself."""

    def lineage(self, episode: Episode, turn: int, known: tuple[int, Lineage] | None = None) -> Lineage:
        """If the turn whose lineage is `known` is one of its ancestors, only the later tokens are read."""

    def messages_through(self, episode: Episode, turn: int) -> list[Message]: ...

    def add(self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary) -> tuple[list[int], Nearest]:
        """Stores the call's turns and ends it. Returns their keys, and how near the first is to an earlier sibling."""

    # For a worker

    def end(self, call_ids: Collection[str]) -> None:
        """Ends calls that stored no turn, whether or not `begin` had recorded them."""

    def add_errors(self, failed: Sequence[FailedCall]) -> None:
        """An episode keeps its latest errors, at most one for each call. A finished episode gets no more."""

    def turn_away(self, episode_id: str) -> None:
        """Notes that a call failed before `begin`, so that its retry is not given an earlier call's reply.

        This never waits for a writer.
        """

    def still_wanted(self, call_ids: Collection[str]) -> set[str]:
        """The calls whose episodes have not been finished, removed or given other settings since they began."""

    def heartbeat(self, state: Worker) -> None: ...

    def leave(self) -> None:
        """This worker has stopped, so that nothing waits for it."""

    def close(self) -> None: ...

    # For the run as a whole

    def control(self) -> tuple[Control, int]:
        """The control, and how many episodes have ever ended with a call in flight."""

    def workers(self) -> tuple[Control, list[Worker]]:
        """The control, and the workers that have sent a heartbeat in the last `SILENT_SECONDS`."""

    def change_control(self, change: Callable[[Control, list[Worker]], Control]) -> Control:
        """`change` is given the control and the other live workers. No other change can come in between."""


def not_found(episode_id: str) -> ApiError:
    return ApiError(404, "episode_not_found", f"there is no episode {episode_id}")


def ended() -> ApiError:
    return ApiError(410, "episode_finished", "this episode is finished, or was removed")


def already_answered(problem: str) -> ApiError:
    return ApiError(409, "already_answered", f"this Idempotency-Key has its turn, but {problem}")


def check_vocabulary(episode: Episode, vocabulary: Vocabulary) -> None:
    if episode.vocabulary not in (None, fingerprint(vocabulary)):
        raise ApiError(409, "other_tokenizer", "this episode began under a model with another tokenizer")


@lru_cache(maxsize=4)
def fingerprint(vocabulary: Vocabulary) -> int:
    digest = hashlib.sha256(msgpack.encode(sorted(vocabulary.pieces.items()))).digest()
    return int.from_bytes(digest[:4])
