"""A request, made ready to run."""

import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.json import encode

from tokenkeep import Keeper, Options, Vocabulary

from ..engines.base import Job
from .requests import ChatRequest, CompletionRequest, GenerationRequest


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass(kw_only=True)
class Plan:
    """With the engine's steps, this is all that a reply depends on. Choice i continues prompt i // n.

    For other prompts or options, make another with `dataclasses.replace`: what was derived from these is kept.
    """

    request: GenerationRequest
    prompts: list[list[int]]
    options: Options
    vocabulary: Vocabulary
    model: str
    sampling: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=new_id)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def choices(self) -> range:
        return range(len(self.prompts) * self.request.n)

    def prompt(self, choice: int) -> list[int]:
        return self.prompts[choice // self.request.n]

    def keeper(self, choice: int) -> Keeper:
        """A prompt is read, and encoded, once: it may have a million tokens and a hundred choices."""
        return self._keepers[choice // self.request.n].sibling()

    @cached_property
    def _keepers(self) -> list[Keeper]:
        return [Keeper(self.vocabulary, self.options, prompt) for prompt in self.prompts]

    @cached_property
    def _encoded_prompts(self) -> list[bytes]:
        return list(map(encode, self.prompts))

    def job(self, choice: int) -> Job:
        request, sampling = self.request, self.sampling
        if request.seed is not None or request.n > 1:
            # An engine in deterministic mode would otherwise give every choice the same tokens.
            seed = secrets.randbits(31) if request.seed is None else request.seed + choice % request.n
            sampling = {**sampling, "sampling_seed": (seed + 2**63) % 2**64 - 2**63}
        scored = request.alternatives is not None
        return Job(
            choice=choice,
            prompt_ids=self.prompt(choice),
            prompt_json=self._encoded_prompts[choice // request.n],
            sampling=sampling,
            logprobs=scored,
            alternatives=request.alternatives or 0,
            score_prompt=scored and isinstance(request, CompletionRequest) and request.echo,
            meta_info=isinstance(request, ChatRequest) and request.return_meta_info,
            stream=request.stream or bool(self.options.stop),
            stop_strings=bool(self.options.stop),
        )
