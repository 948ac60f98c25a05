"""Whatever has one value for each token is a column. The ledger, sums and regrouping treat all columns alike."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .events import TokenError

Columns = dict[str, list[Any]]
"""Lists by name. `ids` is always there; any other is there only if it has values."""

NAMED = ("ids", "logprobs", "alternatives")
"""The columns that have a field of their own in a `Step`, a `Delta` and a `Completion`."""


class Tokens(Protocol):
    @property
    def ids(self) -> Sequence[int]: ...
    @property
    def logprobs(self) -> Sequence[float]: ...
    @property
    def alternatives(self) -> Sequence[Any]: ...
    @property
    def columns(self) -> Mapping[str, Sequence[Any]]: ...


def columns_of(tokens: Tokens) -> Columns:
    """Copies the columns, so that the caller may reuse its own lists."""
    ids, logprobs = tokens.ids, tokens.logprobs
    columns: Columns = {"ids": ids[:] if type(ids) is list else _as_list(ids)}
    if len(logprobs):  # an array has no truth value
        columns["logprobs"] = logprobs[:] if type(logprobs) is list else _as_list(logprobs)
    if len(tokens.alternatives):
        columns["alternatives"] = _as_list(tokens.alternatives)
    if not tokens.columns:
        return columns
    for name, values in tokens.columns.items():
        if name in NAMED:
            raise TokenError(f"{name} has a field of its own, and cannot be in `columns`")
        if len(values):
            columns[name] = list(values)  # rows of an array stay arrays
    return columns


def as_fields(columns: Columns) -> dict[str, Any]:
    """The arguments for a `Step`, a `Delta` or a `Completion`."""
    fields: dict[str, Any] = {name: columns.get(name, []) for name in NAMED}
    fields["columns"] = {name: values for name, values in columns.items() if name not in NAMED}
    return fields


def extend(columns: Columns, more: Columns) -> None:
    for name, values in more.items():
        columns.setdefault(name, []).extend(values)


def cut(columns: Columns, start: int, end: int | None = None) -> Columns:
    return {name: values[start:end] for name, values in columns.items()}


def _as_list(values: Any) -> list[Any]:
    # The items of an array or a tensor are not Python's own numbers, and JSON would refuse them.
    return list(values.tolist() if hasattr(values, "tolist") else values)
