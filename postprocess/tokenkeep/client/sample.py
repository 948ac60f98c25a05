"""One sequence of tokens for a trainer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False, repr=False, kw_only=True)
class Sample:
    """The arrays are writable views of the one buffer in which the episode arrived."""

    input_ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float64]
    columns: dict[str, NDArray[Any]]
    """The further arrays that the episode was opened with, such as `top_logprobs` and `routed_experts`."""
    images: list[bytes]
    image_tokens: NDArray[np.int64]
    """For each image, the range of its pad tokens."""
    turns: list[dict[str, Any]]
    """Every sampled turn in the sequence, including the turns that another sample trains."""
    role: str
    agent: str | None
    branch: dict[str, Any] | None

    # The fields below belong to the episode, and are the same in all of its samples.
    episode_id: str
    group: str | None
    reward: float | None
    rewards: dict[str, float]
    metadata: Any
    errors: list[dict[str, Any]]
    limit: str | None

    @cached_property
    def weight_version(self) -> NDArray[np.str_]:
        """For each token, the version that sampled it, or an empty string if the model was given it."""
        spans = [span for turn in self.turns for span in turn["weight_versions"]]
        width = max((len(span["version"]) for span in spans), default=1)
        versions = np.zeros(len(self.input_ids), f"U{width}")
        for span in spans:
            start, end = span["tokens"]
            versions[start:end] = span["version"]
        return versions

    def split(self) -> dict[str, list[Any]]:
        """Cuts the sample at its first trained token, into plain lists. All but `prompt_ids` cover the completion."""
        cut = len(self.input_ids)
        if self.loss_mask.any():
            cut = int(self.loss_mask.argmax())
        return {
            "prompt_ids": self.input_ids[:cut].tolist(),
            "completion_ids": self.input_ids[cut:].tolist(),
            "loss_mask": self.loss_mask[cut:].astype(int).tolist(),
            "logprobs": self.logprobs[cut:].tolist(),
            "weight_version": self.weight_version[cut:].tolist(),
        }

    def __repr__(self) -> str:
        tokens = f"{len(self.input_ids)} tokens, {np.count_nonzero(self.loss_mask)} trained"
        return f"<Sample of {self.episode_id}: {self.role}, {tokens}, reward {self.reward}>"
