"""Taking values out of the parts of a body that no struct describes."""

from collections.abc import Iterator
from typing import Any

from ..core.messages import without_nulls
from ..errors import bad_request

Fields = dict[str, Any]


def string_in(fields: Fields, name: str, where: str = "", default: str | None = None) -> str:
    if not isinstance(value := fields.get(name, default), str):
        raise bad_request(_path(where, name), "expected a string")
    return value


def object_in(fields: Fields, name: str, where: str = "") -> Fields:
    """Empty if it is absent."""
    if not isinstance(value := fields.get(name, {}), dict):
        raise bad_request(_path(where, name), "expected an object")
    return without_nulls(value)


def list_in(fields: Fields, name: str, where: str = "") -> list[Any]:
    """Empty if it is absent."""
    if not isinstance(value := fields.get(name, []), list):
        raise bad_request(_path(where, name), "expected a list")
    return value


def objects_in(fields: Fields, name: str, where: str = "") -> Iterator[tuple[Fields, str]]:
    """Each object of a list, with its path."""
    for index, item in enumerate(list_in(fields, name, where)):
        path = f"{_path(where, name)}[{index}]"
        if not isinstance(item, dict):
            raise bad_request(path, "expected an object")
        yield without_nulls(item), path


def _path(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name
