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
    """Sampled, in all."""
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
    """Never used again, though an ID may be."""
    id: str
    created: float
    updated: float
    status: Status
    finished: int | None
    """Its place in the order that episodes finished in, from 1."""
    reward: float | None
    limit: Limit | None
    """The one that its harness was last refused by."""
    turns: int
    sampled_tokens: int
    vocabulary: int | None
    """The fingerprint of the one that its tokens are from."""
    format: int
    """The store's, when the episode was opened."""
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
    """They come in the order of their IDs, so that a reader who removes what it has read misses none."""
    cursor: int | None = None
    """With this, they are those that finished after so many had, in that order."""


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
    """Through each of the request's messages from `first` on."""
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
    """Of the history through the reply."""
    with_stop: list[bytes] = []
    """The same, if the harness puts back the stop string that ended the reply."""
    calls: list[tuple[str, str]] = []
    """The ID that was issued for each, and its name."""
    tiebreakers: list[bytes]
    reasoned: bool = False
    cut_texts: list[bytes] = []
    """If the token limit cut its answer, the texts with which a request can ask for the rest."""
    written_ids: list[str] = []


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a turn went. Token ranges count from its first kept token."""

    finish_reason: str
    ends_on_token: bool = False
    """An EOS or a stop token."""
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
    """The harness may have asked for more than the trainer."""


class StoredPrompt(Struct, frozen=True, kw_only=True):
    """What the choices of one request share."""

    parent: int | None
    added: NDArray[np.uint32]
    """The tokens that it has beyond its parent's."""
    sampling: dict[str, Any] | None
    """None for a turn from format 1, which did not keep this."""
    images: list[StoredImage] = []
    """Those among the added tokens."""


class StoredTurn(Struct, frozen=True, kw_only=True):
    prompt: StoredPrompt
    outcome: Outcome
    tokens: Tokens
    columns: dict[str, Any] = {}
    """Those that are stored as arrays, as a `SampleTurn` has them."""

    def __len__(self) -> int:
        """How many tokens it adds to its parent's."""
        return len(self.prompt.added) + len(self.tokens.ids)


class StoredReply(NamedTuple):
    message: Assistant
    parts: list[tuple[str, int]]
    """As its outcome has them."""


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
    """Those that the request adds to its parent's, from `stored_messages.py`. Any `spelling` of that reply is first."""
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
    """A digest, as is the next."""
    idempotency_key: bytes = b""
    is_retry: bool = False
    """By its SDK's count."""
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
    """The one that refused it."""


class Attempt(NamedTuple):
    """An earlier call of which another is a repeat."""

    id: str
    is_answered: bool


class Begun(NamedTuple):
    episode: Episode
    repeats: str | None
    """The ID of the request whose reply the call asks for again."""
    waits_for: int
    """So many earlier calls, which have its key or may use up a limit. It then keeps its place, and asks again."""
