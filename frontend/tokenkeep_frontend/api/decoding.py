"""From a body's bytes to a request, or to a 400 that names the field."""

import gc
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np

from ..core import limits
from ..core.messages import without_nulls
from ..errors import bad_request
from .spellings import respell, spelled_as

Request = TypeVar("Request", bound=msgspec.Struct)

_TOO_DEEP = f"the JSON is nested more than {limits.JSON_DEPTH} deep"
_BOM = b"\xef\xbb\xbf"
_BULK_BYTES = 1 << 16
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[{'))
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode_request(
    data: bytes, fields: Collection[str], flatten: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """As `decode_body`, for a route that reads these fields. Each array or object in a body costs some 100 bytes."""
    if _has_too_many_containers(data):
        data = _without_bulk(data, fields)
        if _has_too_many_containers(data):
            raise bad_request(None, f"the body has more than {limits.JSON_CONTAINERS:,} arrays and objects")
    return decode_body(data, flatten=flatten)


def decode_body(
    data: bytes, what: str = "body", flatten: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """A body that is too deep is given to `flatten` before it is refused."""
    try:
        body = msgspec.json.decode(data.removeprefix(_BOM))
    except RecursionError:
        raise bad_request(None, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        with suppress(ValueError, RecursionError):  # a more lenient parser can show where the bad text is
            for path in _bad_strings(json.loads(data.decode("utf-8-sig", "surrogateescape")), ""):
                raise bad_request(path, "this is not valid UTF-8, or holds a lone surrogate") from None
        raise bad_request(None, f"the {what} is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise bad_request(None, f"the {what} must be a JSON object")
    if not is_deeper(body, limits.JSON_DEPTH):
        return body
    if flatten:
        flatten(body)
    for name, value in body.items():
        if is_deeper(value, limits.JSON_DEPTH - 1):
            raise bad_request(name, _TOO_DEEP)
    return body


def parse(body: dict[str, Any], kind: type[Request]) -> Request:
    return convert(respell(without_nulls(body)), kind, lambda field: spelled_as(field, body))


def convert(fields: dict[str, Any], kind: type[Request], name_of: Callable[[str], str] = str) -> Request:
    try:
        return msgspec.convert(fields, kind, strict=False)  # takes 1.0 for 1, and "true", as SGLang does
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise bad_request(missing[1], "this field is required") from None
        raise bad_request(name_of(path.rstrip("`")) or None, problem) from None


def check_depth(name: str, text: str) -> None:
    """For JSON inside a string, which the body's own check does not see."""
    try:
        too_deep = is_deeper(msgspec.json.decode(text), limits.JSON_DEPTH)
    except RecursionError:
        too_deep = True
    except msgspec.DecodeError:
        return  # whoever reads it says so
    if too_deep:
        raise bad_request(name, _TOO_DEEP)


def is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):  # all that lists and dicts hold, with no step of Python for each
            return False
    return any(isinstance(each, dict | list) for each in level)


def _has_too_many_containers(data: bytes) -> bool:
    """Counts the arrays and objects in JSON without making them."""
    if len(data) <= 2 * limits.JSON_CONTAINERS:
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_MARKS)
    is_quote = np.frombuffer(marks, np.uint8) == ord('"')
    in_string = np.logical_xor.accumulate(is_quote) | is_quote
    return len(marks) - int(np.count_nonzero(in_string)) > limits.JSON_CONTAINERS


def _without_bulk(data: bytes, fields: Collection[str]) -> bytes:
    """Large values of other fields give way to a note, on which a field that is to be refused still is."""
    try:
        body = msgspec.json.decode(data.removeprefix(_BOM), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return data
    bulky = [name for name, value in body.items() if name not in fields and len(value) > _BULK_BYTES]
    return msgspec.json.encode(body | dict.fromkeys(bulky, "(too large to read)"))


def _bad_strings(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, str) and _SURROGATE.search(value):
        yield path
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _bad_strings(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}".lstrip(".").encode(errors="backslashreplace").decode()
            yield from _bad_strings(key, inner)
            yield from _bad_strings(item, inner)
