"""What a store holds. These are format 1: a field may be added with a default, and none may change."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from ..engines.experts import Integers
from ..turns import limits

Reason = Literal["resampled", "history_changed", "tools_changed", "reasoning_dropped"]


class Branch(Struct, frozen=True):
    reason: Reason
    message: int
    """The index of the first that differs."""


class Columns(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    top_logprobs: Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)] = 0
    routed_experts: bool = False
    sampling_mask: bool = False


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sampling: dict[str, Any] = {}
    columns: Columns = Columns()
    keep_reasoning: bool = True


class Episode(Struct, frozen=True):
    key: int
    """Never used again, though an ID may be."""
    id: str
    created: float
    updated: float
    status: Literal["open", "finished"]
    reward: float | None
    metadata: Any
    settings: Settings
    vocabulary: int | None
    """The fingerprint of the one that its tokens are from."""


class Place(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a turn stands among the others. The digests are those of `digests.py`."""

    began: int
    """In nanoseconds, and always later than its parent."""
    tools: bytes
    variables: dict[str, Any] = {}
    first: int
    """The index of the first message after its parent's reply."""
    history: list[bytes]
    """Through each of the request's messages from `first` on."""
    answered: bytes
    """Through the reply."""
    signs: list[bytes]
    reasoned: bool = False
    cut_texts: list[bytes] = []
    """If the token limit cut its answer, the texts with which a request can ask for the rest."""
    written_ids: list[str] = []
    cause: Branch | None = None
    """Why it does not continue a turn that its request repeats."""


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a turn ended. Token ranges count from its first kept token."""

    finish_reason: str
    ends_on_token: bool = False
    """An EOS or a stop token."""
    warnings: list[tuple[str, str]] = []
    spans: list[tuple[str, int, int, int, int, int | None]] | None
    """The kind, a range of tokens, a range of bytes, and a call's index."""
    weight_versions: list[tuple[str, int, int]] = []
    cached_tokens: int = 0


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The request that a turn answered."""

    id: str
    created: int
    choice: int = 0
    idempotency_key: bytes = b""
    has_instructions: bool = False
    """Its first message came from `instructions`, which a later response does not inherit."""


class Node(Struct, frozen=True):
    key: int
    parent: int | None
    place: Place


class Tokens(Struct, frozen=True, kw_only=True):
    added: list[int]
    """What the prompt has beyond the parent's tokens."""
    ids: list[int]
    logprobs: list[float]
    alternatives: list[list[tuple[float, int]]]
    """The harness may have asked for more than the trainer."""

    def top_ids(self, width: int) -> Iterator[list[int]]:
        return ([token for _, token in row[:width]] for row in self.alternatives)

    def top_logprobs(self, width: int) -> Iterator[list[float]]:
        return ([logprob for logprob, _ in row[:width]] for row in self.alternatives)


class Arrays(Struct, kw_only=True):
    experts: Integers | None = None
    """They go on from its parent's, up to its last token."""
    masks: Integers = np.zeros(0, np.uint8)
    """Those of all its tokens, one after the other."""
    mask_sizes: Integers = np.zeros(0, np.uint8)
    mask_logprobs: NDArray[np.float64] = np.zeros(0)


class StoredImage(NamedTuple):
    media_type: str
    data: bytes
    start: int
    """Of its pad tokens, in any sample that has its turn."""
    end: int


class StoredTurn(Struct, frozen=True, kw_only=True):
    node: Node
    origin: Origin
    outcome: Outcome
    tokens: Tokens
    arrays: Arrays = field(default_factory=Arrays)
    images: list[StoredImage] = []
    """Those among the tokens that it added to the prompt."""
