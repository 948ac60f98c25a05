"""What a store holds. A field may be added with a default. Any other change needs a new format."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from ..core import limits
from ..core.messages import Assistant, ImageSpan
from ..core.packed import Packed
from ..core.sample import Arrays, Branch, StoredImage
from ..engines.base import Column
from ..engines.columns.sampling_mask import SamplingMask


class Columns(Struct, frozen=True, forbid_unknown_fields=True):
    top_logprobs: Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)] = 0
    routed_experts: bool = False
    sampling_mask: bool = False

    def for_each_token(self) -> list[Column]:
        return [SamplingMask()] if self.sampling_mask else []


Count = Annotated[int, Meta(ge=1, le=1 << 53)]
Reward = Annotated[float, Meta(gt=-1e308, lt=1e308)]
Limit = Literal["turns", "tokens", "context"]
Status = Literal["open", "finished"]


class Limits(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    turns: Count | None = None
    tokens: Count | None = None
    """The most tokens that all of its turns may sample together."""
    context: Count | None = None
    """For a prompt and its output together."""


class Settings(Struct, frozen=True, kw_only=True):
    sampling: dict[str, Any] = {}
    columns: Columns = Columns()
    keep_reasoning: bool = True
    group: str | None = None
    limits: Limits = Limits()


class Episode(Struct, frozen=True):
    key: int
    """A key is never used again, while a removed episode's ID may be."""
    id: str
    created: float
    updated: float
    status: Status
    finished: int | None
    """Its place in the order that episodes finished in, from 1."""
    reward: float | None
    limit: Limit | None
    """The limit that last refused a request of its harness."""
    turns: int
    sampled_tokens: int
    vocabulary: int | None
    """The fingerprint of the vocabulary that its tokens are from."""
    format: int
    """The format that the store had when the episode was opened."""
    rewards: dict[str, float]
    settings: Settings
    metadata: Any


class Verdict(Struct, frozen=True, forbid_unknown_fields=True):
    """What a trainer finishes an episode with."""

    reward: Reward | None = None
    rewards: dict[str, Reward] = {}
    metadata: Any = None


class Selection(Struct, frozen=True, kw_only=True):
    """Which episodes to list."""

    group: str | None = None
    status: Status | None = None
    id_prefix: str = ""
    after: str = ""
    """Only those with a later ID. Paging by ID misses none, even if the reader removes what it has read."""
    cursor: int | None = None
    """Only those that finished after the first `cursor` episodes did. They come in the order that they finished."""


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The request that a prompt was made for."""

    id: str
    created: int
    began: int
    """In nanoseconds, and always later than its parent's."""
    variables: dict[str, Any] = {}
    has_instructions: bool = False
    """Its first message came from `instructions`, which a later response does not inherit."""


class Position(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a prompt stands among the others. The digests are those of `digests.py`."""

    parent: int | None
    """The key of the turn that it continues."""
    tools: bytes
    first: int
    """The index of the first message after its parent's reply."""
    history: list[bytes]
    """For each of the request's messages from `first` on, the digest of the history through that message."""
    cause: Branch | None = None
    """Why it does not continue a turn that its request repeats."""
    spelling: bytes = b""
    """The digest through its parent's reply, if the harness sent that back changed."""
    agent: str | None = None
    """The sub-agent that its request named."""

    @property
    def asked(self) -> bytes:
        """The digest of the whole request. Empty if that adds nothing to its parent."""
        return b"".join(self.history[-1:])


class Answer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a later request knows a turn by."""

    digest: bytes
    """The digest of the history through the reply."""
    with_stop: list[bytes] = []
    """The same, if the harness puts back the stop string that ended the reply."""
    calls: list[tuple[str, str]] = []
    """For each tool call, the ID that was issued for it and the tool's name."""
    tiebreakers: list[bytes]
    reasoned: bool = False
    cut_texts: list[bytes] = []
    """If the token limit cut its answer, the texts with which a request can ask for the rest."""
    written_ids: list[str] = []


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a turn went. Token ranges count from its first kept token."""

    finish_reason: str
    ends_on_token: bool = False
    """Whether an EOS or a stop token ended it."""
    warnings: list[tuple[str, str]] = []
    spans: list[tuple[str, int, int, int, int, int | None]] | None
    """The kind, a range of tokens, a range of bytes, and a call's index."""
    parts: list[tuple[str, int]] = []
    """The reply's stretches of text and its calls in order: each one's kind, and how many characters a text has."""
    weight_versions: list[tuple[str, int, int]] = []
    cached_tokens: int = 0
    seed: int | None = None


class Node(Struct, frozen=True):
    """A turn, as matching needs it."""

    key: int
    origin: Origin
    agent: str | None
    answer: Answer
    is_continued: bool
    """Whether it is the parent of a stored turn."""


class Tokens(Struct, frozen=True, kw_only=True):
    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float64]
    alternatives: list[list[tuple[float, int]]]
    """The likeliest tokens at each position. The harness may have asked for more of them than the trainer keeps."""


class StoredPrompt(Struct, frozen=True, kw_only=True):
    """What the choices of one request share."""

    parent: int | None
    added: NDArray[np.uint32]
    """The tokens that it has beyond its parent's."""
    sampling: dict[str, Any] | None
    """None for a turn from format 1, which did not keep this."""
    images: list[StoredImage] = []
    """The images whose pad tokens are among the added tokens."""


class StoredTurn(Struct, frozen=True, kw_only=True):
    prompt: StoredPrompt
    outcome: Outcome
    tokens: Tokens
    columns: dict[str, Any] = {}
    """The columns that are stored as arrays, in the form that a `SampleTurn` has."""

    def __len__(self) -> int:
        """How many tokens it adds to its parent's."""
        return len(self.prompt.added) + len(self.tokens.ids)


class StoredReply(NamedTuple):
    message: Assistant
    parts: list[tuple[str, int]]
    """The same as `Outcome.parts`."""


class Lineage(NamedTuple):
    """What a turn and its ancestors hand on to a prompt that continues it."""

    ids: Packed
    expert_rows: int
    """How many of those tokens have a row of experts in the store."""


class NewTurn(NamedTuple):
    answer: Answer
    aliases: list[bytes]
    """Other digests than its answer's own by which a request finds it."""
    outcome: Outcome
    tokens: Tokens
    arrays: Arrays
    message: bytes
    """The reply, from `stored_messages.py`."""


class NewTurns(NamedTuple):
    """The choices of one request, ready to be stored."""

    origin: Origin
    position: Position
    prompt: StoredPrompt
    messages: bytes
    """The request's new messages, from `stored_messages.py`. If the parent's reply came back changed, it is first."""
    parent_alias: bytes | None
    """A digest that is to stand for the parent from now on."""
    images: Sequence[ImageSpan]
    turns: list[NewTurn]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.tokens.ids) for turn in self.turns)


class Demand(NamedTuple):
    """The most that a call asks to have sampled."""

    choices: int
    max_tokens: int | None


class Call(NamedTuple):
    """A harness's request to generate."""

    id: str
    episode_id: str
    arrived: float
    body: bytes
    """This and `idempotency_key` are digests."""
    idempotency_key: bytes = b""
    is_retry: bool = False
    """Whether the SDK's retry header says so."""
    demand: Demand = Demand(1, None)


class Error(Struct, frozen=True):
    """What a call was refused or failed with."""

    status: int
    code: str
    message: str
    time: float


class FailedCall(NamedTuple):
    id: str
    episode_id: str
    arrived: float
    error: Error
    opens: bool
    """Whether it opens its episode, if there is none."""
    limit: Limit | None = None
    """The limit that refused it."""


class Attempt(NamedTuple):
    """An earlier call of which another is a repeat."""

    id: str
    is_answered: bool


class Begun(NamedTuple):
    episode: Episode
    repeats: str | None
    """The ID of the request whose reply the call asks for again."""
    waits_for: int
    """How many earlier calls it must wait for, since they have its idempotency key or may use up a limit.

    A call that waits keeps its place in the queue, and calls `begin` again.
    """
