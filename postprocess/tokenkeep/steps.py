"""Merges steps and splits them again, without changing their tokens."""

from collections.abc import Iterable, Sequence

from .columns import Columns, as_fields, columns_of, cut, extend
from .events import Step, updated_versions


def merge(steps: Sequence[Step]) -> Step:
    """Combine these steps into one."""
    columns: Columns = {}
    for step in steps:
        extend(columns, columns_of(step))
    whole = Step(**as_fields(columns))
    for step in steps:
        whole.finish = step.finish
        if step.weight_versions:
            whole.weight_versions = updated_versions(whole.weight_versions, step.weight_versions)
        if step.meta:
            whole.meta = (whole.meta or {}) | step.meta
    return whole


def regroup(steps: Sequence[Step], cuts: Iterable[int]) -> list[Step]:
    """A new step starts at each position in `cuts`."""
    whole = merge(steps)
    columns, count = columns_of(whole), len(whole.ids)
    starts = [0, *(position for position in cuts if 0 < position < count)]
    ends = [*starts[1:], count]
    regrouped = [Step(**as_fields(cut(columns, start, end))) for start, end in zip(starts, ends, strict=True)]
    regrouped[0].weight_versions, regrouped[0].meta = whole.weight_versions, whole.meta
    regrouped[-1].finish = whole.finish
    return regrouped
