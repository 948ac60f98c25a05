"""From a body's bytes to a request, or to a 400 that names the field."""

import gc
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from ..errors import bad_request
from ..model.messages import without_nulls
from ..turns import limits
from .spellings import respell, spelled_as

Request = TypeVar("Request", bound=msgspec.Struct)

_TOO_DEEP = f"the JSON is nested more than {limits.JSON_DEPTH} deep"
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode_body(data: bytes, what: str = "body") -> dict[str, Any]:
    try:
        body = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise bad_request(None, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        with suppress(ValueError, RecursionError):  # a more lenient parser can show where the bad text is
            for path in _bad_strings(json.loads(data.decode("utf-8-sig", "surrogateescape")), ""):
                raise bad_request(path, "this is not valid UTF-8, or holds a lone surrogate") from None
        raise bad_request(None, f"the {what} is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise bad_request(None, f"the {what} must be a JSON object")
    for name, value in body.items():
        if _is_deeper(value, limits.JSON_DEPTH - 1):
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
        too_deep = _is_deeper(msgspec.json.decode(text), limits.JSON_DEPTH)
    except RecursionError:
        too_deep = True
    except msgspec.DecodeError:
        return  # whoever reads it says so
    if too_deep:
        raise bad_request(name, _TOO_DEEP)


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        if not (level := gc.get_referents(*level)):  # all that lists and dicts hold, with no step of Python for each
            return False
    return any(isinstance(each, dict | list) for each in level)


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
