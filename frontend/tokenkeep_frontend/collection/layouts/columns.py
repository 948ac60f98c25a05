"""A row's columns, with a record of those that were used."""

from contextlib import suppress
from typing import Any

import msgspec

from ...errors import bad_request

ChatMessage = dict[str, Any]
"""A message as the body of a chat request has it, not yet checked."""


class RowColumns:
    """Names are matched in any case. An empty value is no value: a table has a cell for every column."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row
        self._names = {name.lower(): name for name in sorted(row) if row[name] not in (None, "", [], {})}
        self._used: set[str] = set()

    def among(self, *names: str) -> list[str]:
        """Those of `names` that have a value in this row."""
        return [name for name in names if name in self._names]

    def get(self, name: str) -> Any:
        return self.row[self._names[name]] if name in self._names else None

    def take(self, name: str) -> Any:
        self._used.add(self._names.get(name, name))
        return self.get(name)

    def take_path(self, path: str) -> Any:
        """Take the value at a path that the user gave: a column's name, or a dotted path such as `meta.question`."""
        column, *keys = [path] if path in self.row else path.split(".")
        try:
            value = self.row[column]
            for key in keys:
                value = maybe_json(value)
                value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            raise bad_request(None, f"there is no {path}; {self.listed()}") from None
        self._used.add(column)
        return value

    def unused(self) -> list[str]:
        return [name for name, value in self.row.items() if name not in self._used and value not in (None, "", [], {})]

    def listed(self) -> str:
        return f"the columns are: {', '.join(self.row) or 'none'}"


def from_json(value: Any, where: str) -> Any:
    """Tables often hold lists and objects as JSON strings."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise bad_request(where, f"this string is not JSON: {error}") from None


def maybe_json(value: Any) -> Any:
    """Decode a string that holds a JSON list or object. Any other value, such as plain text, is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
