"""From the events of SGLang's `/generate` to steps, in either streaming mode. Nothing here touches a socket."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from tokenkeep import Step
from tokenkeep.columns import Columns
from tokenkeep.steps import merge

from ...errors import ApiError, TooLong, engine_fault, images_miscounted
from ..base import NOT_FINITE, UNKNOWN_VERSION, Column, Job
from ..columns.routed_experts import EXPERTS, experts_in
from ..columns.token_scores import TokenScores
from . import wire
from .buffer import EventBuffer
from .info import ServerInfo
from .refusals import ABORTED_STATUS, refusal
from .repeats import Repeats
from .wire import FinishReason, Lists, MetaInfo, PackedRow

_id_of = itemgetter(1)
_NEWLINE = ord("\n")


class EventReader:
    """Reads one reply, and checks that it is the one to request `rid`, and that its tokens are all there, each once."""

    def __init__(self, job: Job, rid: str | None = None, engine: ServerInfo | None = None) -> None:
        """`engine` is None for a capture, which has no engine to wait for."""
        self.finished = False
        self.unfinished_event: EventBuffer | None = None
        self._job = job
        self._fetch = job.fetch
        self._rid = rid
        self._count = 0
        self._last_id = -1
        self._cumulative_ids: list[int] | None = []  # None once the events have shown that they are deltas
        self._repeats: Repeats | None = None
        self._version: str | None = None
        self._versions_come_last = engine is not None and engine.knows("weight_versions")
        self._distrusts_version = engine is not None and engine.misses_weight_updates
        self._first = True
        self._expects_plain = False
        self._column_lists = {name: each for column in job.fetch.columns for name, each in column.lists.items()}
        self._is_plain = not (job.fetch.columns or job.fetch.prompt_alternatives or job.fetch.meta_info)

    def read_token(self, data: bytes) -> tuple[float | None, int, None] | None:
        """A cheaper `read_plain` for one event of one token, with no alternatives. Returns its logprob and ID."""
        if not self._expects_plain or self._fetch.alternatives or data[:5] != b"data:" or data[-1] != _NEWLINE:
            return None
        try:
            event = wire.decode_token(data[5:])
        except msgspec.DecodeError:
            return None
        info, (token,) = event.meta_info, event.output_ids
        if info.completion_tokens != self._count + 1 or info.id != self._rid or info.weight_version != self._version:
            return None
        scored = info.output_token_logprobs if self._fetch.logprobs else ((None, token, None),)
        if len(scored) != 1 or scored[0][1] != token:
            return None
        self._count, self._last_id = info.completion_tokens, token
        return scored[0]

    def read_plain(self, data: bytes) -> Step | None:
        """A short cut past `feed`, for bytes that are whole events with nothing new but tokens. Others stay unread."""
        if not self._expects_plain or data[:5] != b"data:" or data[-1] != _NEWLINE:
            return None
        return self._read_plain(data[5:].replace(b"\ndata:", b"\n"))

    def _read_plain(self, payloads: bytes) -> Step | None:
        try:
            events = wire.decode_plain(payloads)
        except msgspec.DecodeError:
            return None
        ids: list[int] = []
        logprobs: list[float] = []
        scored_ids: list[int] = []
        rows: list[list[Any]] = []
        for event in events:
            info = event.meta_info
            ids += event.output_ids
            total = self._count + len(ids)
            if info.completion_tokens != total or info.id != self._rid or info.weight_version != self._version:
                return None
            for logprob, token, _ in info.output_token_logprobs:
                logprobs.append(logprob)
                scored_ids.append(token)
            rows += info.output_top_logprobs
            if rows and len(rows) != len(ids):
                return None
        fetch, step = self._fetch, Step(ids)
        if not ids or (fetch.logprobs and scored_ids != ids):
            return None
        if fetch.logprobs:
            step.logprobs = logprobs
        if fetch.logprobs and fetch.alternatives:
            if not rows or not all(rows):
                return None
            step.alternatives = list(map(PackedRow, rows))
        self._count, self._last_id = total, ids[-1]
        return step

    def feed(self, data: bytes) -> Iterator[Step]:
        """All that these bytes of a stream complete, as one step. A fault is raised after the tokens before it."""
        steps = []
        # Split on bytes: U+2028 and U+0085 stand unescaped in the JSON.
        lines = data.split(b"\n")
        rest = lines.pop()
        fault = None
        try:
            for line in lines:
                lists = None
                if self.unfinished_event:
                    self.add(line)
                    line, lists = self._take_event()  # noqa: PLW2901
                # The test of length spares a search of every event.
                if line[:5] == b"data:" and not self.finished and (len(line) > 16 or b"[DONE]" not in line):
                    steps.append(self._read_repeating(line[5:], lists) or self.read(line[5:], lists))
            if rest:
                self.add(rest)
        except ApiError as error:
            fault = error
        between_deltas = self._cumulative_ids is None and not self.unfinished_event and not self.finished
        self._expects_plain = between_deltas and self._is_plain
        if steps:
            yield steps[0] if len(steps) == 1 else merge(steps)
        if fault:
            raise fault

    def add(self, data: bytes) -> None:
        """More of an event that has not ended, or of a reply that is not streamed."""
        if self.unfinished_event is None:
            of_prompt = wire.PROMPT_LISTS if self._first else {}
            self.unfinished_event = EventBuffer(of_prompt | wire.OUTPUT_LISTS | self._column_lists)
        try:
            self.unfinished_event.add(data)
        except msgspec.DecodeError as error:
            raise _unreadable(error) from None

    def read_added(self) -> Step:
        """The whole of a reply that is not streamed."""
        return self.read(*self._take_event())

    def read(self, payload: bytes, lists: Lists | None = None) -> Step:
        """One event, with the lists that were taken out of it."""
        try:
            event = wire.decode_event(payload)
            info = event.meta_info
            if info is None:
                error = event.error if isinstance(event.error, dict) else {"message": event.error}
                if error.get("code") == ABORTED_STATUS:
                    self.finished = True
                    return Step([], finish="abort")
                raise refusal(error.get("code", 400 if event.error else None), error.get("message"))
            if info.id != self._rid:
                self._check_other_id(info.id)
            if lists:
                info.output_token_logprobs = lists.get("output_token_logprobs", info.output_token_logprobs)
                info.output_top_logprobs = lists.get("output_top_logprobs", info.output_top_logprobs)
            finish = info.finish_reason
            if finish and finish.type == "abort" and finish.status_code not in (None, 0, ABORTED_STATUS):
                raise refusal(finish.status_code, finish.message)  # its token was never sampled
            ids = event.output_ids
            if self._cumulative_ids is not None or len(ids) != info.completion_tokens - self._count:
                ids = self._new_ids(ids, info)
            step = Step(ids)
            if ids:
                self._last_id = ids[-1]
                if self._fetch.logprobs:
                    self._score(step, info, len(event.output_ids))
                if self._column_lists:
                    found = wire.lists_in(payload, self._column_lists) | (lists or {})
                    step.columns = _columns(self._fetch.columns, found, ids)
            if finish:
                self._finish(step, finish)
            if info.weight_versions or info.weight_version != self._version:
                self._note_versions(step, info)
            if self._first or self._fetch.meta_info:
                step.meta = self._meta(info, payload, lists or {})
            # Only the last event has the true weight versions, so a reply of several events must wait for it.
            if self._versions_come_last and self._first != self.finished:
                step.meta = (step.meta or {}) | {"versions_pending": not self.finished}
            if finish and (experts := experts_in(self._job, info, lists or {})):
                step.meta = (step.meta or {}) | {EXPERTS: experts}
        except msgspec.DecodeError as error:
            raise _unreadable(error) from None
        self._count, self._first = info.completion_tokens, False
        return step

    def _read_repeating(self, payload: bytes, lists: Lists | None) -> Step | None:
        """A short cut past `read`, for a cumulative engine's event that has nothing new but tokens."""
        # A large event has `lists`, which were decoded as they came so that its end cannot stall the worker.
        if not self._repeats or lists or self._cumulative_ids is None:
            return None
        step = self._read_plain(self._repeats.cut(payload))
        if step:
            self._cumulative_ids += step.ids
        return step

    def _take_event(self) -> tuple[bytes, Lists]:
        buffer, self.unfinished_event = self.unfinished_event, None
        return buffer.take() if buffer else (b"", {})

    def _check_other_id(self, theirs: Any) -> None:
        """A capture has no ID to compare with, and a proxy may leave the ID out or add to it."""
        if self._rid is not None and theirs is not None and not str(theirs).startswith(self._rid):
            raise engine_fault("sent an event of another request")

    def _new_ids(self, ids: list[int], info: MetaInfo) -> list[int]:
        """The events do not name their mode, but their running total shows it. With `a b` read, and `c` new:

        | Event                                         | `output_ids` | Total |
        |-----------------------------------------------|--------------|-------|
        | A delta                                       | c            | 3     |
        | Cumulative                                    | a b c        | 3     |
        | A queued request's abort, in incremental mode | b            | 2     |
        | The same, merged with a delta not yet sent    | c c          | 3     |
        | An end with nothing new, in cumulative mode   |              | 2     |
        """
        total, known = info.completion_tokens, self._cumulative_ids
        grown = total - self._count
        if known and not ids and not grown:
            return ids
        if len(ids) == grown:
            # The first tokens look the same in both modes.
            self._cumulative_ids = None if self._count else ids
            return ids

        aborted = info.finish_reason is not None and info.finish_reason.type == "abort"
        one_more = grown >= 0 and len(ids) == grown + 1
        fits_abort = aborted and one_more and ids[-1] == (ids[-2] if grown else self._last_id)
        fits_cumulative = known is not None and grown >= 0 and len(ids) == total and ids[: self._count] == known
        if fits_abort and fits_cumulative and ids[:-1] != ids[self._count :]:
            # After one token, both readings can fit. Only a cumulative event has as many logprobs as its total.
            if not info.output_token_logprobs:
                raise engine_fault("aborted with IDs that can be read in two ways")
            fits_cumulative = len(info.output_token_logprobs) == total
        if fits_cumulative:
            self._cumulative_ids = ids
            if self._is_plain and not self._repeats:
                self._repeats = Repeats()
            return ids[self._count :]
        if fits_abort:
            return ids[:-1]
        raise engine_fault(f"skipped or contradicted tokens: after {self._count} it sent {len(ids)}, of {total} in all")

    def _score(self, step: Step, info: MetaInfo, listed: int) -> None:
        """In every mode, the new tokens' logprobs are the last of the list."""
        ids, scored = step.ids, info.output_token_logprobs or []
        count = len(ids)
        if len(scored) < count or (len(scored) != listed and not info.finish_reason):
            raise engine_fault(f"sent {len(scored)} logprobs for {listed} tokens, after token {self._count}")
        new = scored[-count:]
        if list(map(_id_of, new)) != ids:
            theirs, ours = next((one, other) for (_, one, _), other in zip(new, ids, strict=True) if one != other)
            raise engine_fault(f"sent the logprob of token {theirs} for token {ours}")
        step.logprobs = [NOT_FINITE if entry[0] is None else entry[0] for entry in new]
        if self._fetch.alternatives:
            rows: list[Any] = info.output_top_logprobs or []
            if len(rows) != len(scored) or not all(rows):
                raise engine_fault(f"omitted top logprobs after token {self._count}")
            rows = [row if type(row) is PackedRow else PackedRow(row) for row in rows[-count:]]
            if self._fetch.prompt_alternatives > self._fetch.alternatives:  # the engine has one count for both
                rows = [row.first(self._fetch.alternatives) for row in rows]
            step.alternatives = rows

    def _finish(self, step: Step, finish: FinishReason) -> None:
        self.finished = True
        only_scoring = self._job.sampling.max_tokens == 0 and not step.ids
        if finish.type == "abort":
            step.finish = "abort"
        elif finish.type == "length" or only_scoring:
            step.finish = "length"
        elif finish.type == "stop" and step.ids and finish.matched in (step.ids[-1], None):
            step.finish = "stop"
        else:  # "NaN happened" comes with a made-up EOS
            ending = f"{finish.type} on {finish.matched!r}"
            raise engine_fault(f"ended with {ending}, which is not the token it sampled last")

    def _note_versions(self, step: Step, info: MetaInfo) -> None:
        self._version = info.weight_version
        if info.weight_versions:
            step.weight_versions = [(span.start, span.version) for span in info.weight_versions]
        elif self._distrusts_version:
            step.weight_versions = [(self._count, UNKNOWN_VERSION)]
        elif info.weight_version is not None:
            step.weight_versions = [(self._count, info.weight_version)]

    def _meta(self, info: MetaInfo, payload: bytes, lists: Lists) -> dict[str, Any]:
        length = self._job.prompt.length
        meta: dict[str, Any] = {}
        if self._fetch.meta_info:
            report = msgspec.json.decode(payload)["meta_info"]
            if "input_token_logprobs" in lists:
                report["input_token_logprobs"] = lists["input_token_logprobs"]
            report.pop(EXPERTS, None)
            meta["meta_info"] = {key: value for key, value in report.items() if not key.startswith("output_to")}
        if not self._first:
            return meta
        if self._fetch.prompt_ids:
            return meta | {"prompt_ids": msgspec.json.decode(payload).get("prompt_token_ids") or []}
        if self._job.prompt.images and info.prompt_tokens not in (None, length):
            raise images_miscounted(length, info.prompt_tokens)
        if info.prompt_tokens is not None and info.prompt_tokens < length:
            raise TooLong(length, info.prompt_tokens)  # the engine cut it
        meta |= {"prompt_tokens": info.prompt_tokens, "cached_tokens": info.cached_tokens or 0}
        if not self._fetch.prompt_scores:
            return meta
        try:
            return meta | _prompt_scores(self._job, wire.lists_in(payload, wire.PROMPT_LISTS) | lists)
        except ApiError:
            if info.finish_reason and info.finish_reason.type == "abort" and not info.completion_tokens:
                return meta  # the model never read the prompt, which is no fault of the engine's
            raise


def _unreadable(error: msgspec.DecodeError) -> ApiError:
    return engine_fault(f"sent an event that cannot be read: {error}")


def _columns(columns: Sequence[Column], lists: Lists, ids: list[int]) -> Columns:
    """For the event's new tokens, whose values are the last of each list in every mode."""
    found: Columns = {}
    for column in columns:
        if lacking := [name for name in column.lists if len(lists.get(name, ())) < len(ids)]:
            raise engine_fault(f"omitted {lacking[0]}")
        found |= column.read(ids, *(lists[name][-len(ids) :] for name in column.lists))
    return found


def _prompt_scores(job: Job, lists: Lists) -> dict[str, Any]:
    """The first token that is listed has no score, even if some come before it."""
    fetch, scored = job.fetch, lists.get("input_token_logprobs", [])

    def rows(name: str) -> list[Any]:
        found = lists.get(name, [])
        if len(found) != len(scored) or not all(found[1:]):
            raise engine_fault(f"omitted logprobs of the prompt: {name}")
        return found[1:]

    if not _are_the_prompts([token for _, token, _ in scored], job):
        raise engine_fault("omitted logprobs of the prompt")
    meta: dict[str, Any] = {"prompt_logprobs": [wire.finite(score) for score, _, _ in scored[1:]]}
    if fetch.prompt_alternatives:
        meta["prompt_alternatives"] = [row.first(fetch.prompt_alternatives) for row in rows("input_top_logprobs")]
    if scores := fetch.column(TokenScores):
        meta["prompt_token_scores"] = scores.checked(rows("input_token_ids_logprobs"))
    return meta


def _are_the_prompts(listed: list[int], job: Job) -> bool:
    """The engine lists an image's pads under another ID."""
    ids = job.prompt.ids[: job.fetch.scores_start] + listed
    for _, start, end in job.prompt.images:
        ids[start:end] = job.prompt.ids[start : min(end, len(ids))]
    return ids == job.prompt.ids
