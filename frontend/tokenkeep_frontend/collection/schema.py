"""The rows' columns and their types, for `datasets`, with those that `--keep` copies from the input.

Without the types, `datasets` guesses from the first 10 MB, and fails on a kept column that has only nulls there. It
takes a column of several types for JSON, and then rounds every float in the file to ten decimals. So such a column is
written as JSON text.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.json import encode

from ..core.sample import SAMPLE_COLUMNS, SampleColumn
from ..errors import CommandError

ColumnType: TypeAlias = str | list["ColumnType"] | dict[str, "ColumnType"]
"""The name of an Arrow type, a list that holds one type, or a dict of types by field."""

MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")


def _type_of(column: SampleColumn) -> ColumnType:
    given: ColumnType = "float64" if issubclass(column.dtype, np.floating) else "int64"
    for _ in range(1 + column.depth):
        given = [given]
    return given


COLUMNS: dict[str, ColumnType] = {
    "sample_id": "string",
    "input_ids": ["int64"],
    "loss_mask": ["int64"],
    "output_ids": ["int64"],
    "prompt_tokens": "int64",
    "completion_tokens": "int64",
    "finish_reason": "string",
    "reasoning": "string",
    "content": "string",
    **{name: _type_of(column) for name, column in SAMPLE_COLUMNS.items()},
    "tool_calls": "string",
    "labels": ["int64"],
    "conversations": [dict.fromkeys(MESSAGE_KEYS, "string")],
    "tools": "string",
    "choice": "int64",
    "end_reason": "string",
    "tokenkeep": "string",
}

_MIXED = "mixed"
_LONG = "long"
"""An integer that a float cannot hold."""
_DATE = "timestamp[s]"
_DATE_TEXT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d(:\d\d){0,2}(Z|[+-]\d\d(:?\d\d)?)?)?", re.ASCII)
_WIDER = {
    frozenset({"int64", "float64"}): "float64",
    frozenset({"int64", _LONG}): _LONG,
    frozenset({_DATE, "string"}): "string",
}


def dataset_card(request: dict[str, Any], kept: dict[str, ColumnType]) -> bytes:
    """The dataset card that declares the columns' types. It is written as JSON, which is valid YAML."""
    settings = {field.removeprefix("return_") for field, value in request.items() if value}
    absent = {name for name, column in SAMPLE_COLUMNS.items() if column.setting not in settings}
    ours = {name: each for name, each in COLUMNS.items() if name not in absent}
    return msgspec.json.format(msgspec.json.encode({"dataset_info": {"features": _fields(ours | kept)}}))


def _fields(types: dict[str, ColumnType]) -> list[dict[str, Any]]:
    return [{"name": name, **_feature(each)} for name, each in types.items()]


def _feature(given: ColumnType) -> dict[str, Any]:
    if isinstance(given, list):
        return {"list": _feature(given[0])}
    if isinstance(given, dict):
        return {"struct": _fields(given)}
    return {"dtype": given}


class KeptColumns:
    """The input columns that `--keep` copies. Their types widen to fit every row that is passed to `add`."""

    def __init__(self, names: list[str]) -> None:
        self.keys = {name: f"source_{name}" if name in COLUMNS else name for name in names}
        """Each kept column's name in an output row."""
        self._types: dict[str, ColumnType] = dict.fromkeys(names, "null")
        for name, key in self.keys.items():
            if key != name and key in names:
                raise CommandError(f"--keep: {name} is written as {key}, so only one of the two can be kept")

    def add(self, row: dict[str, Any]) -> None:
        for name, known in self._types.items():
            self._types[name] = _widened(known, row.get(name))

    def as_json(self) -> list[str]:
        return sorted(name for name, known in self._types.items() if known == _MIXED)

    def types(self) -> dict[str, ColumnType]:
        return {self.keys[name]: _stored(known) for name, known in self._types.items()}

    def of(self, row: dict[str, Any]) -> dict[str, Any]:
        values = {}
        for name, key in self.keys.items():
            value = row.get(name)
            values[key] = encode(value).decode() if self._types[name] == _MIXED else value
        return values


def _widened(known: ColumnType, value: Any) -> ColumnType:
    """The type that holds this value too."""
    if value is None or known == _MIXED:
        return known
    if isinstance(value, list):
        return _widened_list(known, value)
    if isinstance(value, dict):
        return _widened_object(known, value)
    new = _scalar_type(value)
    if known in ("null", new):
        return new
    return _WIDER.get(frozenset({known, new}), _MIXED) if isinstance(known, str) else _MIXED


def _widened_list(known: ColumnType, items: list[Any]) -> ColumnType:
    if known == "null":
        known = ["null"]
    if not isinstance(known, list) or None in items:  # Arrow's reader misplaces the nulls in a list
        return _MIXED
    (inner,) = known
    for item in items:
        inner = _widened(inner, item)
    return _MIXED if inner == _MIXED else [inner]


def _widened_object(known: ColumnType, value: dict[str, Any]) -> ColumnType:
    if known == "null":
        known = dict.fromkeys(value, "null")
    if not (value and isinstance(known, dict) and known.keys() == value.keys()):
        return _MIXED
    fields = {key: _widened(inner, value[key]) for key, inner in known.items()}
    return _MIXED if _MIXED in fields.values() else fields


def _scalar_type(value: str | float) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, float):
        return "float64"
    if isinstance(value, int):
        if abs(value) <= 2**53:
            return "int64"
        return _LONG if abs(value) < 2**63 else _MIXED
    if _DATE_TEXT.fullmatch(value):  # Arrow reads such text as a time
        with suppress(ValueError):
            datetime.fromisoformat(value)
            return _DATE
    return "string"


def _stored(known: ColumnType) -> ColumnType:
    if isinstance(known, list):
        return [_stored(known[0])]
    if isinstance(known, dict):
        return {key: _stored(inner) for key, inner in known.items()}
    return {_MIXED: "string", _LONG: "int64"}.get(known, known)
