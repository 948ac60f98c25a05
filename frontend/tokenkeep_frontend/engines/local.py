"""A model in this process, on `transformers` and the CPU. It samples and scores as SGLang does."""

import asyncio
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenkeep import Step

from ..errors import TextOnly, bad_request, engine_fault, or_fail
from ..model.model import Model
from .base import GRAMMAR_FIELDS, NOT_FINITE, Engine, EngineFacts, Job, Sampling, Sink
from .columns.sampling_mask import MASK, MASK_LOGPROBS, SamplingMask
from .columns.token_scores import TOKEN_SCORES, scored_ids

_GREEDY_BELOW = 1e-6
_PREFILL_CHUNK = 256  # bounds the logits held at once, and how long other choices wait
_WIDEST_MASK = 4096  # as in SGLang
_RUNNING_AT_ONCE = 8  # each holds its own attention cache


class LocalEngine(Engine):
    def __init__(self, model: Model) -> None:
        with or_fail(f"cannot load the weights of {model.source}, and no --backend is given", (OSError, ValueError)):
            self._network = AutoModelForCausalLM.from_pretrained(
                model.source, dtype=torch.float32, trust_remote_code=model.settings.trust_remote_code
            ).eval()
        # One core stays free. PyTorch's threads spin while they wait, and crawl if any other process needs a core.
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
        self._model = model
        self._thread = ThreadPoolExecutor(1, "tokenkeep-model")
        self._slots = asyncio.Semaphore(_RUNNING_AT_ONCE)

    def __str__(self) -> str:
        return "transformers, in this process, on the CPU"

    async def generate(self, job: Job, sink: Sink) -> None:
        if job.prompt.images:
            problem = "the local engine takes no images: start with --backend and an SGLang server"
            raise TextOnly(job.prompt.images[0].image.where, problem)
        if job.sampling.grammar:
            problem = f"the local engine cannot enforce a grammar ({GRAMMAR_FIELDS})"
            raise bad_request(None, f"{problem}: start with --backend and an SGLang server")
        if job.fetch.experts_start is not None:
            raise bad_request("return_routed_experts", "the local engine does not tell these: start with --backend")
        top_k, temperature = job.sampling.top_k or -1, job.sampling.temperature
        is_greedy = temperature is not None and temperature < _GREEDY_BELOW
        if job.fetch.column(SamplingMask) and not (is_greedy or 0 < top_k <= _WIDEST_MASK):
            raise bad_request("return_sampling_mask", f"this needs a top_k of at most {_WIDEST_MASK}")
        if job.adapter:
            raise job.adapter.refused("the local engine loads none: start with --backend and an SGLang server")
        async with self._slots:
            steps = self._steps(job)
            while not sink.finished:
                await sink.drain()
                step = await asyncio.get_running_loop().run_in_executor(self._thread, next, steps)
                if step:
                    sink.push(step)

    async def facts(self) -> EngineFacts:
        return EngineFacts(tokenizer=self._model.source)

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _steps(self, job: Job) -> Iterator[Step | None]:
        """One forward pass for each item."""
        prompt, fetch, cache = job.prompt.ids, job.fetch, None
        token_ids = scored_ids(fetch)
        meta: dict[str, Any] = {}
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            logits, cache = self._forward(prompt[start : start + _PREFILL_CHUNK], cache)
            if fetch.prompt_scores:
                skipped = max(0, fetch.scores_start - start)
                following = prompt[start + skipped + 1 : start + _PREFILL_CHUNK + 1]
                scored = _scored(logits[skipped:].log_softmax(-1), following, fetch.prompt_alternatives, token_ids)
                meta.setdefault("prompt_logprobs", []).extend(scored.logprobs)
                meta.setdefault("prompt_alternatives", []).extend(scored.alternatives)
                if token_ids:
                    meta.setdefault("prompt_token_scores", []).extend(scored.columns[TOKEN_SCORES])
            yield None

        sampler = _Sampler(job.sampling, self._model.vocabulary.eos)
        limit = job.sampling.max_tokens
        if limit is None:
            limit = job.room or 2**31
        if not limit:
            yield Step([], finish="length", meta=meta)
        for count in range(1, limit + 1):
            token, logprobs = sampler.sample(logits[-1], len(prompt) + count - 1)
            step = _scored(logprobs[None], [token], fetch.alternatives, token_ids)
            if not fetch.logprobs:
                step.logprobs = ()
            if asked := fetch.column(SamplingMask):
                mask, scores = sampler.mask(logprobs)
                own = scores if asked.mode == "support" else scores[mask.index(token)]
                step.columns = {**step.columns, MASK: [mask], MASK_LOGPROBS: [own]}
            if token in sampler.stops:
                step.finish = "stop"
            elif count == limit:
                step.finish = "length"
            step.meta = meta if count == 1 else None
            yield step
            logits, cache = self._forward([token], cache)

    def _forward(self, ids: list[int], cache: Any) -> tuple[Any, Any]:
        output = self._network(torch.tensor([ids]), past_key_values=cache, use_cache=True)
        if output.logits.isnan().any():
            raise engine_fault("computed logits that are not numbers")
        return output.logits[0], output.past_key_values


class _Sampler:
    def __init__(self, sampling: Sampling, eos: frozenset[int]) -> None:
        self.stops = set() if sampling.ignore_eos else {*eos, *sampling.stop_token_ids}
        self._sampling = sampling
        self._get = sampling.distribution().get
        self._is_greedy = self._get("temperature", 1.0) < _GREEDY_BELOW
        self._sampled: list[int] = []
        self._random = torch.Generator()
        self._seed = self._random.seed() if sampling.seed is None else sampling.seed

    def sample(self, logits: Any, position: int) -> tuple[int, Any]:
        """The next token, and all logprobs: after penalties and temperature, before top-k, top-p and min-p."""
        # Each position has its own draw, or an output that is resumed would use its first tokens' draws again.
        self._random.manual_seed(random.Random(f"{self._seed} {position}").getrandbits(63))
        logits, temperature = self._penalised(logits), self._get("temperature", 1.0)
        greedy = self._is_greedy
        logprobs = (logits if greedy else logits / temperature).log_softmax(-1)
        token = int(logprobs.argmax()) if greedy else self._draw(logprobs.exp())
        self._sampled.append(token)
        return token, logprobs

    def mask(self, logprobs: Any) -> tuple[list[int], list[float]]:
        """The tokens that could be drawn, and the logprobs with which they were."""
        if self._is_greedy:
            return [int(logprobs.argmax())], [0.0]
        weights, tokens = self._candidates(logprobs.exp())
        count = int(weights.count_nonzero())
        return tokens[:count].tolist(), (weights[:count] / weights.sum()).log().tolist()

    def _penalised(self, logits: Any) -> Any:
        counts = torch.bincount(torch.tensor(self._sampled, dtype=torch.long), minlength=len(logits))
        logits = logits - counts * self._get("frequency_penalty", 0) - (counts > 0) * self._get("presence_penalty", 0)
        penalty = self._get("repetition_penalty", 1)
        logits = torch.where(counts > 0, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        for token, bias in self._sampling.logit_bias.items():
            logits[token] += bias
        if len(self._sampled) < self._sampling.min_tokens:
            logits[list(self.stops)] = -torch.inf
        return logits

    def _draw(self, probabilities: Any) -> int:
        weights, tokens = self._candidates(probabilities)
        return int(tokens[torch.multinomial(weights, 1, generator=self._random)])

    def _candidates(self, probabilities: Any) -> tuple[Any, Any]:
        ranked, tokens = probabilities.sort(descending=True)
        unlikely = (ranked.cumsum(0) - ranked > self._get("top_p", 1.0)) | (ranked < ranked[0] * self._get("min_p", 0))
        ranked[unlikely] = 0
        if (top_k := self._get("top_k", -1)) > 0:
            ranked = ranked[: int(top_k)]
        return ranked, tokens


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
