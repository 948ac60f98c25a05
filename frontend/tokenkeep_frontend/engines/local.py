"""A model in this process, on `transformers` and the CPU. It samples and scores as SGLang does."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenkeep import Step

from ..errors import CommandError, bad_request, engine_fault
from ..model.model import Model
from .base import NOT_FINITE, EngineFacts, Job, Sampling, Sink

_GREEDY_BELOW = 1e-6
_PREFILL_CHUNK = 256  # bounds the logits held at once, and how long other choices wait
_RUNNING_AT_ONCE = 8  # each holds its own attention cache


class LocalEngine:
    def __init__(self, model: Model) -> None:
        try:
            self._network = AutoModelForCausalLM.from_pretrained(
                model.source, dtype=torch.float32, trust_remote_code=model.settings.trust_remote_code
            ).eval()
        except (OSError, ValueError) as error:
            raise CommandError(
                f"cannot load the weights of {model.source}, and no --backend is given: {error}"
            ) from None
        # One core stays free. PyTorch's threads spin while they wait, and crawl if any other process needs a core.
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
        self._model = model
        self._thread = ThreadPoolExecutor(1, "tokenkeep-model")
        self._slots = asyncio.Semaphore(_RUNNING_AT_ONCE)

    def __str__(self) -> str:
        return "transformers, in this process, on the CPU"

    async def generate(self, job: Job, sink: Sink) -> None:
        if job.sampling.grammar:
            raise bad_request(
                None,
                "the local engine cannot enforce a grammar (response_format, regex, ebnf, a forced tool_choice, "
                "strict tools or parallel_tool_calls): start with --backend and an SGLang server",
            )
        async with self._slots:
            steps = self._steps(job)
            while not sink.finished:
                await sink.drain()
                step = await asyncio.get_running_loop().run_in_executor(self._thread, next, steps)
                if step:
                    sink.push(step)

    def abort(self, job: Job) -> bool:
        return False

    async def facts(self) -> EngineFacts:
        return EngineFacts(tokenizer=self._model.source)

    async def tokenize(self, body: dict[str, Any]) -> None:
        """Its tokenizer is ours."""

    async def health(self) -> None:
        """It is as well as this process is."""

    async def close(self) -> None:
        self._thread.shutdown(wait=False)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _steps(self, job: Job) -> Iterator[Step | None]:
        """One forward pass for each item."""
        prompt, cache = job.prompt.ids, None
        meta: dict[str, Any] = {"prompt_logprobs": [], "prompt_alternatives": []} if job.fetch.prompt_scores else {}
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            logits, cache = self._forward(prompt[start : start + _PREFILL_CHUNK], cache)
            if job.fetch.prompt_scores:
                scored = _scored(logits.log_softmax(-1), prompt[start + 1 : start + 1 + _PREFILL_CHUNK], job)
                meta["prompt_logprobs"] += scored.logprobs
                meta["prompt_alternatives"] += scored.alternatives
            yield None

        sampler = _Sampler(job.sampling, self._model.vocabulary.eos)
        limit = job.sampling.max_tokens
        if limit is None:
            limit = job.room or 2**31
        if not limit:
            yield Step([], finish="length", meta=meta)
        for count in range(1, limit + 1):
            token, logprobs = sampler.sample(logits[-1])
            step = _scored(logprobs[None], [token], job) if job.fetch.logprobs else Step([token])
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
        self._sampled: list[int] = []
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)

    def sample(self, logits: Any) -> tuple[int, Any]:
        """The next token, and all logprobs: after penalties and temperature, before top-k, top-p and min-p."""
        logits, temperature = self._penalised(logits), self._get("temperature", 1.0)
        greedy = temperature < _GREEDY_BELOW
        logprobs = (logits if greedy else logits / temperature).log_softmax(-1)
        token = int(logprobs.argmax()) if greedy else self._draw(logprobs.exp())
        self._sampled.append(token)
        return token, logprobs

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
        ranked, tokens = probabilities.sort(descending=True)
        unlikely = (ranked.cumsum(0) - ranked > self._get("top_p", 1.0)) | (ranked < ranked[0] * self._get("min_p", 0))
        ranked[unlikely] = 0
        if (top_k := self._get("top_k", -1)) > 0:
            ranked = ranked[: int(top_k)]
        return int(tokens[torch.multinomial(ranked, 1, generator=self._random)])


def _scored(logprobs: Any, ids: list[int], job: Job) -> Step:
    """Row i of `logprobs` is the distribution from which `ids[i]` came."""
    logprobs = logprobs[: len(ids)].nan_to_num(neginf=NOT_FINITE)
    step = Step(ids, logprobs[range(len(ids)), ids].tolist())
    if job.fetch.alternatives:
        values, tokens = logprobs.topk(job.fetch.alternatives)
        step.alternatives = [list(zip(*row, strict=True)) for row in zip(values.tolist(), tokens.tolist(), strict=True)]
    return step
