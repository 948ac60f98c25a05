"""The input's columns that `--keep` copies into the rows.

`datasets` takes a column of several types for JSON, and then rounds every float in the file to ten decimals. So such a
column is written as JSON text.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from msgspec.json import encode

from ..errors import CommandError
from .schema import COLUMNS, Type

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


class Kept:
    """Their types are those of all the rows that were shown to `add`."""

    def __init__(self, names: list[str]) -> None:
        self.keys = {name: f"source_{name}" if name in COLUMNS else name for name in names}
        """What each is called in a row."""
        self._types: dict[str, Type] = dict.fromkeys(names, "null")
        for name, key in self.keys.items():
            if key != name and key in names:
                raise CommandError(f"--keep: {name} is written as {key}, so only one of the two can be kept")

    def add(self, row: dict[str, Any]) -> None:
        for name, known in self._types.items():
            self._types[name] = _widened(known, row.get(name))

    def as_json(self) -> list[str]:
        return sorted(name for name, known in self._types.items() if known == _MIXED)

    def types(self) -> dict[str, Type]:
        return {self.keys[name]: _stored(known) for name, known in self._types.items()}

    def of(self, row: dict[str, Any]) -> dict[str, Any]:
        values = {}
        for name, key in self.keys.items():
            value = row.get(name)
            values[key] = encode(value).decode() if self._types[name] == _MIXED else value
        return values


def _widened(known: Type, value: Any) -> Type:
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


def _widened_list(known: Type, items: list[Any]) -> Type:
    if known == "null":
        known = ["null"]
    if not isinstance(known, list) or None in items:  # Arrow's reader misplaces the nulls in a list
        return _MIXED
    (inner,) = known
    for item in items:
        inner = _widened(inner, item)
    return _MIXED if inner == _MIXED else [inner]


def _widened_object(known: Type, value: dict[str, Any]) -> Type:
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


def _stored(known: Type) -> Type:
    if isinstance(known, list):
        return [_stored(known[0])]
    if isinstance(known, dict):
        return {key: _stored(inner) for key, inner in known.items()}
    return {_MIXED: "string", _LONG: "int64"}.get(known, known)
