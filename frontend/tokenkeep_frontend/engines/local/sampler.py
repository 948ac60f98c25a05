"""Draws one sequence's tokens."""

import secrets
from typing import Any

import numpy as np
import torch

from ..base import PENALTIES, Sampling

_GREEDY_BELOW = 1e-6
_USUAL_NUCLEUS = 512  # finding so many tokens is far quicker than sorting the vocabulary


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature is not None and sampling.temperature < _GREEDY_BELOW


class Sampler:
    def __init__(self, sampling: Sampling, eos: frozenset[int]) -> None:
        self.stops = set() if sampling.ignore_eos else {*eos, *sampling.stop_token_ids}
        self._sampling = sampling
        self._get = sampling.distribution().get
        self._has_penalties = any(self._get(name, neutral) != neutral for name, neutral in PENALTIES.items())
        self._sampled: list[int] = []
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64

    def sample(self, logits: Any, position: int) -> tuple[int, Any]:
        """The next token, and all logprobs: after penalties and temperature, before top-k, top-p and min-p."""
        logits = self._penalised(logits)
        if is_greedy(self._sampling):
            logprobs = logits.log_softmax(-1)
            token = int(logprobs.argmax())
        else:
            logprobs = (logits / self._get("temperature", 1.0)).log_softmax(-1)
            token = self._draw(self._weights(logprobs), position)
        self._sampled.append(token)
        return token, logprobs

    def mask(self, logprobs: Any) -> tuple[list[int], list[float]]:
        """The tokens that could be drawn, and the logprobs with which they were."""
        if is_greedy(self._sampling):
            return [int(logprobs.argmax())], [0.0]
        weights = self._weights(logprobs)
        weights, tokens = weights.topk(int(weights.count_nonzero()))
        return tokens.tolist(), (weights / weights.sum()).log().tolist()

    def _penalised(self, logits: Any) -> Any:
        logits = logits.clone()
        if self._has_penalties and self._sampled:
            seen, counts = torch.tensor(self._sampled).unique(return_counts=True)
            lowered = logits[seen] - counts * self._get("frequency_penalty", 0) - self._get("presence_penalty", 0)
            penalty = self._get("repetition_penalty", 1)
            logits[seen] = torch.where(lowered < 0, lowered * penalty, lowered / penalty)
        for token, bias in self._sampling.logit_bias.items():
            logits[token] += bias
        if len(self._sampled) < self._sampling.min_tokens:
            logits[list(self.stops)] = -torch.inf
        return logits

    def _draw(self, weights: Any, position: int) -> int:
        """Draw by an exponential race: each token waits a random time, at the rate of its weight, and the first wins.

        Unlike a walk along the cumulative sum, this seldom lets a batch's rounding change a seeded output.
        """
        if not weights.sum() > 0:
            raise ValueError("the sampling settings leave no token to draw")
        # Each position has its own draw, or an output that is resumed would use its first tokens' draws again.
        waits = np.random.default_rng([position, self._seed]).standard_exponential(len(weights))
        return int((weights.numpy() / waits).argmax())

    def _weights(self, logprobs: Any) -> Any:
        """Each token's probability, or 0 if top-k, top-p or min-p rules it out."""
        weights = logprobs.exp()
        if min_p := self._get("min_p", 0):
            weights[weights < weights.max() * min_p] = 0
        top_k, top_p = int(self._get("top_k", -1)), self._get("top_p", 1.0)
        if top_k <= 0 and top_p >= 1:
            return weights
        ranked, tokens = weights.topk(min(top_k if top_k > 0 else _USUAL_NUCLEUS, len(weights)))
        if top_k <= 0 and ranked.sum() <= top_p:
            ranked, tokens = weights.sort(descending=True)
        ranked[ranked.cumsum(0) - ranked > top_p] = 0
        return torch.zeros_like(weights).scatter(0, tokens, ranked)
