"""An episode's turns as text, numbered from 1 in the order that they began."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...core.sample import Branch, Sample, SampleTurn
from ...episodes.records import Position
from ...episodes.roles import lines_of
from .reading import Request, StoredEpisode, StoredMessage


@dataclass(eq=False, repr=False)
class Turn:
    number: int
    sample: int
    """The number of the sample that trains it."""
    parent: "Turn | None"
    position: Position
    branch: Branch | None
    request: Request
    reply: StoredMessage
    reply_digest: bytes
    tokens: SampleTurn
    start: int
    """How many tokens its ancestors have."""
    given: str
    """The text that its prompt adds to its ancestors' tokens."""
    sampled: str

    @property
    def name(self) -> str:
        return f"turn {self.number} of sample {self.sample}"

    @property
    def first_added(self) -> int:
        """How many of its request's messages are its parent's reply, which the harness sent back changed."""
        return len(self.request.messages) - len(self.position.history)


def turns_of(episode: StoredEpisode, samples: list[Sample]) -> list[Turn]:
    def text_of(ids: NDArray[Any]) -> str:
        return b"".join(map(episode.pieces.__getitem__, ids.tolist())).decode(errors="backslashreplace")

    branches = episode.tree.branches()
    trained = {key: (sample, tokens) for key, sample, tokens in _trained(episode, samples)}
    turns: dict[int | None, Turn] = {}
    prompts: dict[int, str] = {}  # by the identity of a request, whose choices share its prompt
    for number, (key, position, reply_digest) in enumerate(episode.tree.positions, 1):
        request, reply = episode.exchanges[key]
        sample, tokens = trained[key]
        parent = turns.get(position.parent)
        if id(request) not in prompts:
            prompts[id(request)] = text_of(tokens.given)
        turns[key] = Turn(
            number=number,
            sample=sample,
            parent=parent,
            position=position,
            branch=branches[key],
            request=request,
            reply=reply,
            reply_digest=reply_digest,
            tokens=tokens,
            start=parent.start + len(parent.tokens) if parent else 0,
            given=prompts[id(request)],
            sampled=text_of(tokens.sampled),
        )
    return list(turns.values())


def _trained(episode: StoredEpisode, samples: list[Sample]) -> Iterator[tuple[int, int, SampleTurn]]:
    """Each turn's key, the number of the sample that trains it, and its tokens."""
    for line, sample in zip(lines_of(episode.tree), samples, strict=True):
        key = line.leaf
        for tokens in reversed(sample.own):
            yield key, sample.number, tokens
            key = episode.tree.turns[key].prompt.parent or 0
