"""Which experts each token went through. A long episode has tens of millions of these numbers."""

import base64
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec import DecodeError, Struct, convert
from msgspec.structs import replace

from tokenkeep import Step

from ...core.sample import Integers, smallest
from ...errors import ApiError, engine_fault
from ...pacing.pieces import LongValue, as_base64
from ..base import Job
from ..sglang.wire import MetaInfo

EXPERTS = "routed_experts"
"""The key of the routed experts in SGLang's `meta_info`, in a step's `meta`, and in a sample."""

_NUMBERS_AT_ONCE = 3 << 13


class Experts(Struct, frozen=True):
    """A token has its row once the model has read it, so the last token of an output has none."""

    start: int
    """The position of the first row's token, counted from the start of the prompt."""
    rows: Integers
    """An array of the shape (tokens, layers, experts per token)."""

    @classmethod
    def empty(cls, start: int, shape: Sequence[int]) -> Self:
        return cls(start, np.zeros((0, *shape), np.uint8))

    @property
    def end(self) -> int:
        return self.start + len(self.rows)

    def before(self, end: int) -> "Experts":
        return Experts(self.start, self.rows[: max(0, end - self.start)])

    def since(self, start: int) -> "Experts":
        return Experts(start, self.rows[start - self.start :]) if start > self.start else self

    def joined(self, later: "Experts") -> "Experts":
        return Experts(self.start, np.concatenate([self.before(later.start).rows, later.rows]))

    def for_reply(self) -> LongValue:
        """The rows in SGLang's format, which is int32 in base64."""
        numbers = self.rows.reshape(-1)
        slices = (numbers[start : start + _NUMBERS_AT_ONCE] for start in range(0, len(numbers), _NUMBERS_AT_ONCE))
        return as_base64(each.astype("<i4").tobytes() for each in slices)


def decode_experts(text: bytes) -> Integers:
    try:
        return smallest(np.frombuffer(base64.b64decode(text, validate=True), "<i4"))
    except ValueError as error:
        raise DecodeError(f"{EXPERTS} is not int32 in base64: {error}") from None


def experts_in(job: Job, info: MetaInfo, lists: dict[str, list[Any]]) -> Experts | None:
    """The routed experts in an event. Only the last event has them, unless the job was aborted in the queue."""
    start, shape = job.fetch.experts_start, job.experts_shape
    parts = lists.get(EXPERTS) or (info.routed_experts and [decode_experts(info.routed_experts.encode())])
    if start is None or shape is None or not parts:
        return None
    numbers = np.concatenate(parts)
    rows = max(0, (info.prompt_tokens or job.prompt.length) + info.completion_tokens - 1 - start)
    if numbers.size != rows * shape[0] * shape[1]:
        raise engine_fault(f"sent {numbers.size} routed experts, for {rows} tokens of {shape[0]} × {shape[1]}")
    return Experts(start, numbers.reshape(rows, *shape))


def to_record(step: Step) -> Step:
    if not step.meta or EXPERTS not in step.meta:
        return step
    experts = step.meta[EXPERTS]
    rows = {"dtype": experts.rows.dtype.str, "shape": list(experts.rows.shape), "data": experts.rows.tobytes()}
    return replace(step, meta=step.meta | {EXPERTS: {"start": experts.start, "rows": rows}})


def from_record(step: Step) -> Step:
    if not step.meta or EXPERTS not in step.meta or isinstance(step.meta[EXPERTS], Experts):
        return step  # A capture's steps were never stored, so their experts are already decoded.
    try:
        start, stored = step.meta[EXPERTS]["start"], step.meta[EXPERTS]["rows"]
        numbers = np.frombuffer(convert(stored["data"], bytes), convert(stored["dtype"], str))
        rows = numbers.reshape(convert(stored["shape"], list[int]))
    except (ValueError, TypeError, KeyError, DecodeError) as error:
        raise ApiError(502, "recording_damaged", f"the recording's routed experts are damaged: {error}") from None
    return replace(step, meta=step.meta | {EXPERTS: Experts(start, rows)})
