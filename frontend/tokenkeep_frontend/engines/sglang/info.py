"""What we read of an engine's `/server_info`."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from ...model.defaults import EngineDefaults

OLDEST = "0.5.13"
"""The oldest SGLang that works. Earlier ones can send tokens after EOS under speculative decoding.

The XGrammar of 0.5.9 also refuses our grammars.
"""

_FIRST_WITH = {"session_id": "0.5.15", "cache_salt": "0.5.18", "weight_versions": "0.5.19"}


class ServerInfo(Struct, frozen=True):
    """A field is None if the engine does not report it."""

    version: str | None = None
    incremental_streaming_output: bool | None = None
    stream_interval: int | None = None
    enable_return_routed_experts: bool | None = None
    enable_lora: bool | None = None
    max_req_len: int | None = None
    """The lesser of the context and the KV pool. An engine that reports this refuses a longer request."""
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    page_size: int | None = None
    admin_api_key: str | None = None
    frontend: str | None = None
    tokenizer_worker_num: int | None = None
    dp_size: int | None = None
    attn_dp_size: int | None = None
    elastic_ep_backend: str | None = None
    revision: str | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    sampling_defaults: str | None = None
    speculative_algorithm: str | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None
    tokenizer_metrics_custom_labels_header: str | None = None
    tokenizer_metrics_allowed_custom_labels: list[str] | None = None

    @property
    def reserved_tokens(self) -> int:
        """The room in the context that speculative decoding needs for its draft tokens.

        EAGLE refuses a token limit that leaves no such room, and NGRAM crashes on it.
        """
        if not self.speculative_algorithm:
            return 0
        tree = (self.speculative_eagle_topk or 0) * (self.speculative_num_steps or 0)
        return max(tree, self.speculative_num_draft_tokens or 0)

    @property
    def longest_admitted(self) -> int | None:
        """The longest request that is safe to send.

        SGLang 1.0.1 accepts a request that fills its KV pool, but never starts it, nor any request that comes after it.
        """
        if not self.max_req_len or not self.max_total_num_tokens:
            return None
        return max(self.max_req_len, self.max_total_num_tokens) - 2 * (self.page_size or 1) - 1

    @property
    def fixed_ranks(self) -> int:
        """How many data-parallel ranks a request can be pinned to. Elastic ones come and go, so they do not count."""
        if self.elastic_ep_backend:
            return 1
        return max(self.dp_size or 1, self.attn_dp_size or 1)

    @property
    def misses_weight_updates(self) -> bool:
        """Whether the process that writes `weight_version` into each event may never hear of an update."""
        return self.frontend == "rust" or (self.tokenizer_worker_num or 1) > 1

    @property
    def is_safe_with_large_events(self) -> bool:
        """An older SGLang may label tokens held through an update with the new version, or stall when speculating."""
        return not self._is_older_than("0.5.23")

    def knows(self, field: str) -> bool:
        """Whether this version of SGLang has the field. An older `/generate` would ignore it, or not send it."""
        return not self._is_older_than(_FIRST_WITH[field])

    @property
    def defaults(self) -> EngineDefaults:
        return EngineDefaults(
            revision=self.revision,
            chat_template=self.chat_template,
            template_variables=self.default_chat_template_kwargs or {},
            uses_generation_config=self.sampling_defaults in (None, "model"),
        )

    def warnings(self) -> Iterator[str]:
        engine = f"the engine is SGLang {self.version}"
        if self._is_older_than(OLDEST):
            effect = "it may refuse forced calls, and send tokens after EOS"
            yield f"{engine}, and the oldest that works is {OLDEST}: {effect}."
        if not self.knows("weight_versions"):
            first, effect = _FIRST_WITH["weight_versions"], "around an update, weight_versions may be wrong"
            yield f"{engine}, and only from {first} does it tell which weights sampled a token: {effect}."
        if self.incremental_streaming_output is False:
            yield "the engine resends all tokens in every event: start it with --incremental-streaming-output."

    def _is_older_than(self, other: str) -> bool:
        ours = _numbers(self.version or "")
        return any(ours) and ours < _numbers(other)  # a build from source calls itself 0.0.0


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
