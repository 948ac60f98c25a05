"""The soak's model. A logprob depends on every token before it and on the weights, so it shows what the engine had."""

from array import array
from collections.abc import Sequence
from zlib import crc32

from msgspec import Struct


class Weights(Struct):
    """An item of `weight_versions`."""

    version: str
    tokens: tuple[int, int]


class Context:
    def __init__(self, ids: Sequence[int]) -> None:
        self._checksum = crc32(array("I", ids))

    def append(self, token: int, version: str) -> float:
        """Returns the token's logprob under that version of the weights."""
        self._checksum = crc32(array("I", [token]), self._checksum)
        return -(crc32(version.encode(), self._checksum) + 1) / 2**30


def logprobs_of(prompt: Sequence[int], ids: Sequence[int], weights: Sequence[Weights]) -> list[float]:
    """What the engine gave for `ids` after `prompt`, if `weights` is true. It is shorter if that leaves tokens out."""
    context = Context(prompt)
    versions = [each.version for each in weights for _ in range(*each.tokens)]
    return [context.append(token, version) for token, version in zip(ids, versions, strict=False)]
