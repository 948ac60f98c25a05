"""A job as a request to `/generate`."""

import hashlib
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.json import encode

from ...errors import bad_request
from ..base import Fetch, Job, Prompt, Routing, Sampling
from ..columns.token_scores import scored_ids
from .connection import RequestParts
from .info import ServerInfo

_PASSED_FIELDS = (
    *("cache_salt", "extra_key", "priority", "session_id", "routing_key", "routed_dp_rank"),
    *("disagg_prefill_dp_rank", "bootstrap_host", "bootstrap_port", "bootstrap_room"),
)
# An engine obeys `x-override-*` headers only if it was started to. The header that overrides the request's ID is not
# passed on, since the ID must stay ours.
_PASSED_HEADERS = {
    *(b"traceparent", b"tracestate", b"x-override-priority", b"x-override-conversation-id"),
    *(b"x-override-routed-dp-rank", b"x-override-disagg-prefill-dp-rank"),
    *(b"x-override-bootstrap-host", b"x-override-bootstrap-port", b"x-override-bootstrap-room"),
}


class GenerateRequest(Struct):
    prompt: Prompt
    fields: dict[str, Any]
    sampling: dict[str, Any]
    headers: dict[bytes, bytes]

    @property
    def is_streamed(self) -> bool:
        return bool(self.fields["stream"])

    def body(self, rank: int | None = None) -> RequestParts:
        """The request's body, in parts, so that choices share one copy of their prompt."""
        fields = {**self.fields, "sampling_params": self.sampling}
        if rank is not None:
            fields["routed_dp_rank"] = rank
        parts = [b'{"input_ids":[', *self.prompt.json]
        for index, span in enumerate(self.prompt.images):
            parts += (b"," if index else b'],"image_data":['), span.image.json
        return [*parts, b"]," + encode(fields)[1:]]

    def lower_limit(self, tokens: int) -> None:
        """Lower `max_new_tokens`, and with it `min_new_tokens`, to at most `tokens`."""
        limit = self.sampling["max_new_tokens"]
        self.sampling["max_new_tokens"] = tokens if limit is None else min(limit, tokens)
        if self.sampling.get("min_new_tokens", 0) > tokens:
            self.sampling["min_new_tokens"] = tokens

    def fold_salt(self) -> None:
        """Move `cache_salt` into `extra_key`, which keeps caches apart just as well, and is known more widely."""
        if salt := self.fields.pop("cache_salt", None):
            self.fields["extra_key"] = encode([salt, self.fields.get("extra_key")]).decode()


def request_for(job: Job, info: ServerInfo, stream_interval: int | None) -> GenerateRequest:
    routing = job.routing
    fields: dict[str, Any] = {"rid": job.id, "stream": job.stream}
    fields |= {name: getattr(routing, name) for name in _PASSED_FIELDS if getattr(routing, name) is not None}
    fields |= _fetch_fields(job.fetch, info)
    if job.adapter:
        fields["lora_path"] = job.adapter.name
    if labels := _custom_labels(routing, info):
        fields["custom_labels"] = labels
    sampling = _sampling_params(job.sampling)
    if job.stream and stream_interval:
        sampling["stream_interval"] = stream_interval
    headers = {name: value for name, value in routing.headers.items() if name in _PASSED_HEADERS}
    if routing.routing_key:
        headers[b"x-smg-routing-key"] = routing.routing_key.encode()
    request = GenerateRequest(job.prompt, fields, sampling, headers)
    if routing.session_id is not None and not info.knows("session_id"):
        raise bad_request("session_id", f"the engine is SGLang {info.version}, which does not know this field")
    if not info.knows("cache_salt"):
        request.fold_salt()
    return request


def pinned_rank(routing: Routing, info: ServerInfo | None) -> int | None:
    """The data-parallel rank that has this conversation's cache, unless the engine or the client is to choose."""
    is_placed = routing.routed_dp_rank is not None or routing.bootstrap_room is not None
    if is_placed or not routing.affinity or info is None or info.fixed_ranks == 1:
        return None
    digest = hashlib.sha256(routing.affinity.encode()).digest()  # the same in every process
    return int.from_bytes(digest) % info.fixed_ranks


def _fetch_fields(fetch: Fetch, info: ServerInfo) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if fetch.logprobs or fetch.prompt_scores or scored_ids(fetch):
        fields["return_logprob"] = True
        fields["top_logprobs_num"] = max(fetch.alternatives, fetch.prompt_alternatives if fetch.prompt_scores else 0)
        fields["logprob_start_len"] = fetch.scores_start if fetch.prompt_scores else -1
    if fetch.prompt_ids:
        fields["return_prompt_token_ids"] = True
    for column in fetch.columns:
        fields |= column.request_fields()
    if fetch.experts_start is not None:
        if info.enable_return_routed_experts is False:
            raise bad_request("return_routed_experts", "start the engine with --enable-return-routed-experts")
        fields |= {"return_routed_experts": True, "routed_experts_start_len": fetch.experts_start}
    return fields


def _sampling_params(sampling: Sampling) -> dict[str, Any]:
    # `max_new_tokens` is sent even if it is null, since SGLang's default is 128.
    params = sampling.given() | {"max_new_tokens": sampling.max_tokens}
    if sampling.min_tokens:
        params["min_new_tokens"] = params.pop("min_tokens")
    if sampling.seed is not None:
        params["sampling_seed"] = sampling.seed
    if sampling.grammar:
        params[sampling.grammar.kind] = sampling.grammar.source
    return params


def _custom_labels(routing: Routing, info: ServerInfo) -> dict[str, str]:
    """Labels for the engine's metrics. As on its chat route, they come in a header, and only allowed ones count."""
    header = routing.headers.get((info.tokenizer_metrics_custom_labels_header or "").lower().encode(), b"{}")
    allowed = info.tokenizer_metrics_allowed_custom_labels or ()
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        labels = msgspec.json.decode(header, type=dict[str, Any])
        return {name: str(value) for name, value in labels.items() if name in allowed}
    return {}
