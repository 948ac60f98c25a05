"""The request fields that ask for more than a token's own logprob and alternatives."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from ..core import limits
from ..engines.base import Fetch
from ..errors import bad_request
from .routing import RoutingFields

AlternativeCount = Annotated[int, Meta(ge=0, le=limits.ALTERNATIVES)]


class ExtraFields(RoutingFields, kw_only=True):
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, Meta(ge=0)] = 0
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected", "support"] | None = None
    prompt_logprobs: AlternativeCount | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    token_ids_logprob: Annotated[list[int], Meta(max_length=limits.SCORED_TOKENS)] = []

    def with_extras(self, fetch: Fetch) -> Fetch:
        if self.sampling_logprobs_mode and not self.return_sampling_mask:
            raise bad_request("sampling_logprobs_mode", "return_sampling_mask must be true as well")
        if self.prompt_logprobs is not None:
            width = max(fetch.prompt_alternatives, self.prompt_logprobs)
            fetch = replace(fetch, prompt_scores=True, prompt_alternatives=width)
        elif self.logprob_start_len >= 0:
            fetch = replace(fetch, prompt_scores=True, prompt_alternatives=fetch.alternatives)
        return replace(
            fetch,
            scores_start=max(0, self.logprob_start_len),
            token_ids=tuple(self.token_ids_logprob),
            mask=(self.sampling_logprobs_mode or "selected") if self.return_sampling_mask else None,
            experts_start=self.routed_experts_start_len if self.return_routed_experts else None,
        )


EXTRA_FIELDS = frozenset(ExtraFields.__struct_fields__) - set(RoutingFields.__struct_fields__)
