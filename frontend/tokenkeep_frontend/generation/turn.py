"""The result of one choice."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from tokenkeep import CallPart, Completion, Text
from tokenkeep.events import Alternatives

from ..engines.base import Prompt
from ..engines.columns.routed_experts import Experts


class Report(Struct, frozen=True, kw_only=True):
    """What the engine said beside the tokens, under the keys of a step's `meta`."""

    prompt_tokens: int | None = None
    cached_tokens: int = 0
    prompt_logprobs: Sequence[float] = ()
    """The logprobs of the prompt's tokens after `scores_start`. The next two fields cover the same tokens."""
    prompt_alternatives: Sequence[Alternatives] = ()
    prompt_token_scores: Sequence[Alternatives] = ()
    routed_experts: Experts | None = None
    recomputed_experts: bool = False
    """Whether a break lost some rows of experts, so that they come from a later forward pass."""
    meta_info: dict[str, Any] = {}
    versions_pending: bool = False
    """The weight versions so far may be stale. The engine's last step will have the true ones."""
    aborted_by_client: bool = False
    forgotten_penalties: Sequence[str] = ()
    """The penalties whose counts were reset when the choice was resumed."""


class Usage(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Turn(Struct, frozen=True, kw_only=True):
    choice: int
    prompt: Prompt
    output: Completion
    """The output, without the client's `resume_ids`."""
    events: list[Text | CallPart]
    """The output's stretches of text and its calls, in the order that the model wrote them."""
    call_ids: list[str]
    reasoning_tokens: int
    """The finish's count of reasoning tokens, less those already counted in the reply that this one resumes."""
    report: Report
