"""What a choice came to."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from tokenkeep import CallPart, Completion, Text
from tokenkeep.events import Alternatives


class Report(Struct, frozen=True, kw_only=True):
    """What the engine said beside the tokens, under the keys of a step's `meta`."""

    prompt_tokens: int | None = None
    cached_tokens: int = 0
    prompt_logprobs: Sequence[float] = ()
    """From the prompt's second token on, like `prompt_alternatives`."""
    prompt_alternatives: Sequence[Alternatives] = ()
    meta_info: dict[str, Any] = {}
    aborted_by_client: bool = False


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
    prompt_ids: list[int]
    output: Completion
    events: list[Text | CallPart]
    """The output's stretches of text and its calls, in the order that the model wrote them."""
    call_ids: list[str]
    report: Report
