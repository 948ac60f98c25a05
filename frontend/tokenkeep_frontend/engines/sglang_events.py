"""From the events of SGLang's `/generate` to steps, in either streaming mode. Nothing here touches a socket."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from tokenkeep import Step
from tokenkeep.recording import merge

from ..errors import ApiError, engine_fault, too_long
from .base import NOT_FINITE, Job

TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Scored = tuple[float | None, TokenId, Any]


class _FinishReason(Struct):
    type: str
    matched: Any = None
    status_code: int | None = None
    message: str | None = None


class _WeightSpan(Struct):
    version: str
    start: int


class _MetaInfo(Struct, gc=False):
    completion_tokens: int
    prompt_tokens: int | None = None
    finish_reason: _FinishReason | None = None
    output_token_logprobs: list[Scored] | None = None
    output_top_logprobs: list[list[Scored]] | None = None
    weight_version: str | None = None
    weight_versions: list[_WeightSpan] | None = None
    cached_tokens: int | None = None
    # Every event repeats these, and only the first needs reading.
    input_token_logprobs: Raw = Raw(b"null")
    input_top_logprobs: Raw = Raw(b"null")


class _Event(Struct, gc=False):
    output_ids: list[TokenId] = []
    meta_info: _MetaInfo | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


def refusal(status: Any, message: Any) -> ApiError:
    """An engine's error, as the client should see it."""
    text = str(message)[:2000]
    if status in (400, 413, 422):
        if any(words in text for words in ("context length", "maximum allowed length")):
            return too_long(text)
        return ApiError(400, "engine_refused", f"the engine refused the request: {text}")
    if status in (429, 503):
        return ApiError(503, "engine_unavailable", f"the engine is unavailable: {text}")
    if status in (401, 403):
        return ApiError(502, "engine_key", "the engine refused our key: check --backend-api-key")
    if status in (408, 504):
        return ApiError(504, "engine_timeout", f"the engine timed out: {text}")
    return engine_fault(f"failed with status {status}: {text}")


class EventReader:
    """Reads one reply, and checks that its tokens are all there, each once. An empty prompt is one not known."""

    def __init__(self, job: Job) -> None:
        self.finished = False
        self._job = job
        self._unfinished_line: list[bytes] = []
        self._count = 0
        self._last_id = -1
        self._cumulative_ids: list[int] | None = []  # None once the events have shown that they are deltas
        self._version: str | None = None
        self._first = True

    def feed(self, data: bytes) -> Iterator[Step]:
        """All that these bytes of a stream complete, as one step. A fault is raised after the tokens before it."""
        # Split on bytes: U+2028 and U+0085 stand unescaped in the JSON.
        lines = data.split(b"\n")
        if self._unfinished_line and len(lines) > 1:
            lines[0], self._unfinished_line = b"".join([*self._unfinished_line, lines[0]]), []
        if rest := lines.pop():
            self._unfinished_line.append(rest)
        steps, fault = [], None
        try:
            for line in lines:
                if line[:5] == b"data:" and not self.finished and (len(line) > 16 or b"[DONE]" not in line):
                    steps.append(self.read(line[5:]))
        except ApiError as error:
            fault = error
        if steps:
            yield steps[0] if len(steps) == 1 else merge(steps)
        if fault:
            raise fault

    def read(self, payload: bytes) -> Step:
        """One event, or a whole reply that was not streamed."""
        try:
            event = _decode(payload)
            if (info := event.meta_info) is None:
                error = event.error if isinstance(event.error, dict) else {"message": event.error}
                raise refusal(error.get("code", 400 if event.error else None), error.get("message"))
            finish = info.finish_reason
            if finish and finish.type == "abort" and finish.status_code:  # its token was never sampled
                raise refusal(finish.status_code, finish.message)
            ids = event.output_ids
            if self._cumulative_ids is not None or len(ids) != info.completion_tokens - self._count:
                ids = self._new_ids(ids, info)
            step = Step(ids)
            if ids:
                self._last_id = ids[-1]
                if self._job.logprobs:
                    self._score(step, info, len(event.output_ids))
            if finish:
                self._finish(step, finish)
            if info.weight_versions or info.weight_version != self._version:
                self._note_versions(step, info)
            if self._first or self._job.meta_info:
                step.meta = self._meta(info, payload)
        except msgspec.DecodeError as error:
            raise engine_fault(f"sent an event that cannot be read: {error}") from None
        self._count, self._first = info.completion_tokens, False
        return step

    def _new_ids(self, ids: list[int], info: _MetaInfo) -> list[int]:
        total, known = info.completion_tokens, self._cumulative_ids
        grown = total - self._count
        if len(ids) == grown and not (known and not grown):
            self._cumulative_ids = None if self._count else ids
            return ids
        # In incremental mode, the abort of a queued request sends the last ID once more.
        aborted = info.finish_reason is not None and info.finish_reason.type == "abort"
        repeats = aborted and len(ids) == grown + 1 > 0 and ids[-1] == (ids[-2] if grown else self._last_id)
        if known is not None and len(ids) == total >= self._count and ids[: self._count] == known:
            if not repeats or ids[:-1] == ids[self._count :] or len(info.output_token_logprobs or ()) == total:
                self._cumulative_ids = ids
                return ids[self._count :]
            if not info.output_token_logprobs:
                raise engine_fault("aborted with IDs that can be read in two ways")
        if repeats:
            return ids[:-1]
        if known and not ids and not grown:
            return ids
        raise engine_fault(f"skipped or contradicted tokens: after {self._count} it sent {len(ids)}, of {total} in all")

    def _score(self, step: Step, info: _MetaInfo, listed: int) -> None:
        """In every mode, the new tokens' logprobs are the last of the list."""
        ids, scored = step.ids, info.output_token_logprobs or []
        count = len(ids)
        if len(scored) < count or (len(scored) != listed and not info.finish_reason):
            raise engine_fault(f"sent {len(scored)} logprobs for {listed} tokens, after token {self._count}")
        logprobs = step.logprobs = []
        for logprob, token, _ in scored[-count:]:
            if token != ids[len(logprobs)]:
                raise engine_fault(f"sent the logprob of token {token} for token {ids[len(logprobs)]}")
            logprobs.append(NOT_FINITE if logprob is None else logprob)
        if self._job.alternatives:
            rows = info.output_top_logprobs or []
            if len(rows) != len(scored) or not all(rows):
                raise engine_fault(f"omitted top logprobs after token {self._count}")
            step.alternatives = [_alternatives(row) for row in rows[-count:]]

    def _finish(self, step: Step, finish: _FinishReason) -> None:
        self.finished = True
        if finish.type == "abort":
            step.finish = "abort"
        elif finish.type == "length" or self._job.sampling.get("max_new_tokens") == 0 == len(step.ids):
            step.finish = "length"
        elif finish.type == "stop" and step.ids and finish.matched in (step.ids[-1], None):
            step.finish = "stop"
        else:  # "NaN happened" comes with a made-up EOS
            raise engine_fault(
                f"ended with {finish.type} on {finish.matched!r}, which is not the token it sampled last"
            )

    def _note_versions(self, step: Step, info: _MetaInfo) -> None:
        self._version = info.weight_version
        if info.weight_versions:
            step.weight_versions = [(span.start, span.version) for span in info.weight_versions]
        elif info.weight_version is not None:
            step.weight_versions = [(self._count, info.weight_version)]

    def _meta(self, info: _MetaInfo, payload: bytes) -> dict[str, Any]:
        job = self._job
        meta: dict[str, Any] = {}
        if job.meta_info:
            report = msgspec.json.decode(payload)["meta_info"]
            meta["meta_info"] = {key: value for key, value in report.items() if not key.startswith("output_to")}
        if not self._first:
            return meta
        if job.prompt_ids and info.prompt_tokens is not None and info.prompt_tokens < len(job.prompt_ids):
            raise too_long(f"the engine cut the prompt from {len(job.prompt_ids)} to {info.prompt_tokens} tokens")
        meta |= {"prompt_tokens": info.prompt_tokens, "cached_tokens": info.cached_tokens or 0}
        if job.score_prompt:
            scored = msgspec.json.decode(info.input_token_logprobs, type=list[Scored] | None) or []
            rows = msgspec.json.decode(info.input_top_logprobs, type=list[list[Scored] | None] | None) or []
            ranked = len(rows) == len(scored) and all(rows[1:])
            if [token for _, token, _ in scored] != job.prompt_ids or (job.alternatives and not ranked):
                raise engine_fault("omitted logprobs of the prompt")
            meta["prompt_logprobs"] = [logprob for logprob, _ in _alternatives(scored[1:])]
            meta["prompt_alternatives"] = [_alternatives(row or []) for row in rows[1:]]
        return meta


def _alternatives(row: list[Scored]) -> list[tuple[float, int]]:
    return [(NOT_FINITE if logprob is None else logprob, token) for logprob, token, _ in row]
