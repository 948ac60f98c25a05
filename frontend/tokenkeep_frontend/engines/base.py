"""The one interface to an engine."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from msgspec import Struct

from tokenkeep import Step

NOT_FINITE = -9999.0
"""Stands for a logprob that JSON cannot hold."""


class Job(Struct, frozen=True, kw_only=True):
    """One choice to generate."""

    choice: int = 0
    prompt_ids: list[int]
    prompt_json: bytes = b""
    """The same IDs, encoded already, if the caller has them so."""
    sampling: dict[str, Any]
    """Under SGLang's names."""
    logprobs: bool = False
    alternatives: int = 0
    score_prompt: bool = False
    """Adds `prompt_logprobs` and `prompt_alternatives` to the first step's `meta`."""
    meta_info: bool = False
    """Adds the engine's own report to each step's `meta`, as `meta_info`."""
    stream: bool = False
    stop_strings: bool = False
    """Any step may turn out to be the last, so none should be kept waiting."""


class EngineFacts(Struct, frozen=True):
    """As much as the engine says of its model."""

    tokenizer: str | None = None
    name: str | None = None
    context_length: int | None = None


class Engine(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield steps through the one with a finish, or raise `ApiError`. Closing the generator stops the engine."""
