"""One job's tokens and attention cache. It turns logits into steps."""

from typing import Any

import numpy as np

from tokenkeep import Step

from ...errors import engine_fault
from ..base import NOT_FINITE, Job
from ..columns.sampling_mask import MASK, MASK_LOGPROBS, SamplingMask
from ..columns.token_scores import TOKEN_SCORES, scored_ids
from .sampler import Sampler


class Sequence:
    def __init__(self, job: Job, eos: frozenset[int], version: str) -> None:
        self.ids = list(job.prompt.ids)
        """The prompt, and then the output."""
        self.cache: Any = None
        self.read = 0
        """How many of the tokens are in the cache."""
        self._job = job
        self._version = version
        self._sampler = Sampler(job.sampling, eos)
        self._limit = job.sampling.max_tokens
        if self._limit is None:
            self._limit = job.room or 2**31
        self._scores: dict[str, list[Any]] = {}
        """The prompt's scores so far, which go into the first step's `meta`."""

    @property
    def unread(self) -> int:
        return len(self.ids) - self.read

    def drop_cache(self) -> None:
        self.cache, self.read = None, 0

    def rows_wanted(self, count: int) -> int:
        """How many of the next `count` tokens need logits, counted from the last."""
        return min(count, max(1, self.read + count - self._first_row))

    def shared_with(self, other: "Sequence") -> int:
        """How many leading tokens this sequence could take from the other's cache."""
        ours, theirs = self._job.routing, other._job.routing
        if (ours.cache_salt, ours.extra_key) != (theirs.cache_salt, theirs.extra_key):
            return 0
        length = min(other.read, self._first_row)
        is_same = np.array(self.ids[:length]) == np.array(other.ids[:length])
        return int(is_same.cumprod().sum())

    def advance(self, count: int, logits: Any) -> Step | None:
        """The model has read `count` more tokens, and these are the logits after the last `rows_wanted` of them."""
        self.read += count
        if logits.isnan().any():
            raise engine_fault("computed logits that are not numbers")
        is_first = len(self.ids) == self._job.prompt.length
        if is_first and self._job.fetch.prompt_scores:
            self._score_prompt(logits)
        if self.unread:
            return None
        step = self._sample(logits[-1]) if self._limit else Step([], finish="length")
        if is_first:
            step.meta, self._scores = self._scores, {}
            step.weight_versions = [(0, self._version)]
        if self.cache is None:  # the model keeps none, so it reads everything again
            self.read = 0
        return step

    @property
    def _first_row(self) -> int:
        """The first position whose logits are still needed."""
        last, fetch = len(self.ids) - 1, self._job.fetch
        if fetch.prompt_scores and len(self.ids) == self._job.prompt.length:
            return min(last, fetch.scores_start + len(self._scores.get("prompt_logprobs", [])))
        return last

    def _score_prompt(self, logits: Any) -> None:
        fetch, start = self._job.fetch, self._first_row
        rows, following = logits[start - self.read + len(logits) :], self.ids[start + 1 : self.read + 1]
        scored = _scored(rows.log_softmax(-1), following, fetch.prompt_alternatives, scored_ids(fetch))
        self._scores.setdefault("prompt_logprobs", []).extend(scored.logprobs)
        self._scores.setdefault("prompt_alternatives", []).extend(scored.alternatives)
        if scored.columns:
            self._scores.setdefault("prompt_token_scores", []).extend(scored.columns[TOKEN_SCORES])

    def _sample(self, logits: Any) -> Step:
        fetch = self._job.fetch
        token, logprobs = self._sampler.sample(logits, len(self.ids))
        self.ids.append(token)
        step = _scored(logprobs[None], [token], fetch.alternatives, scored_ids(fetch))
        if not fetch.logprobs:
            step.logprobs = ()
        if asked := fetch.column(SamplingMask):
            mask, scores = self._sampler.mask(logprobs)
            own = scores if asked.mode == "support" else scores[mask.index(token)]
            step.columns = {**step.columns, MASK: [mask], MASK_LOGPROBS: [own]}
        if token in self._sampler.stops:
            step.finish = "stop"
        elif len(self.ids) - self._job.prompt.length == self._limit:
            step.finish = "length"
        return step


def _scored(logprobs: Any, ids: list[int], alternatives: int, token_ids: tuple[int, ...]) -> Step:
    """Row i of `logprobs` is the distribution from which `ids[i]` came."""
    logprobs = logprobs[: len(ids)].nan_to_num(neginf=NOT_FINITE)
    step = Step(ids, logprobs[range(len(ids)), ids].tolist())
    if token_ids:
        rows = logprobs[:, list(token_ids)].tolist()
        step.columns = {TOKEN_SCORES: [list(zip(row, token_ids, strict=True)) for row in rows]}
    if alternatives:
        values, tokens = logprobs.topk(alternatives)
        step.alternatives = [list(zip(*row, strict=True)) for row in zip(values.tolist(), tokens.tolist(), strict=True)]
    return step
