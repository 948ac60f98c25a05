"""From a body's bytes to checked values, or to a 400 that names the field."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw

from ..core import limits
from ..core.limits import is_deeper
from ..core.messages import without_nulls
from ..errors import bad_request

Fields = dict[str, Any]
Struct = TypeVar("Struct", bound=msgspec.Struct)

_TOO_DEEP = f"the JSON is nested more than {limits.JSON_DEPTH} deep"
_BOM = b"\xef\xbb\xbf"
_BULK_BYTES = 1 << 16
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[{'))
_SURROGATE = re.compile("[\ud800-\udfff]")
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode


def decode_request(data: bytes, reads: Collection[str], lists: Collection[str] = ()) -> Fields:
    """Decode the body for a route that reads the fields in `reads`.

    An array under a name in `lists` may stay undecoded, as `Raw`, so that `history.py` can skip items that it knows.
    """
    data = data.removeprefix(_BOM)
    if len(data) > 2 * limits.JSON_CONTAINERS and most_values(data) > limits.JSON_CONTAINERS:
        return decode_body(_within_limit(data, reads), unchecked=lists)
    if not lists:
        return decode_body(data)
    try:
        fields = _split_object(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return decode_body(data)  # This raises the error that says what is wrong.
    raw = {name: fields.pop(name) for name in lists if name in fields and memoryview(fields[name])[0] == ord("[")}
    return decode_body(msgspec.json.encode(fields)) | raw


def decode_body(data: bytes, what: str = "body", unchecked: Collection[str] = ()) -> Fields:
    """Decode a JSON object and limit its nesting. The fields in `unchecked` may be nested to any depth."""
    body = decode(data.removeprefix(_BOM), what)
    if not isinstance(body, dict):
        raise bad_request(None, f"the {what} must be a JSON object")
    if is_deeper(body, limits.JSON_DEPTH):
        for name in body.keys() - unchecked:
            check_depth(name, body[name], within=1)
    return body


def decode(
    data: bytes | Raw, what: str = "body", where: str = "", decoder: Callable[[Any], Any] = msgspec.json.decode
) -> Any:
    try:
        return decoder(data)
    except RecursionError:
        raise bad_request(where or None, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        with suppress(ValueError, RecursionError):  # a more lenient parser can show where the bad text is
            for path in _bad_strings(json.loads(bytes(data).decode(errors="surrogateescape")), where):
                raise bad_request(path, "this is not valid UTF-8, or holds a lone surrogate") from None
        raise bad_request(where or None, f"the {what} is not valid JSON: {error}") from None


def convert(fields: Fields, kind: type[Struct], name_of: Callable[[str], str] = str) -> Struct:
    try:
        return msgspec.convert(fields, kind, strict=False)  # takes 1.0 for 1, and "true", as SGLang does
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            raise bad_request(missing[1], "this field is required") from None
        raise bad_request(name_of(path.rstrip("`")) or None, problem) from None


def check_depth(name: str, value: Any, within: int = 0) -> None:
    """Refuse a value that is nested too deep. `within` is how many arrays and objects already enclose it."""
    if is_deeper(value, limits.JSON_DEPTH - within):
        raise bad_request(name, _TOO_DEEP)


def check_depth_of_text(name: str, text: str) -> None:
    """Limit the nesting of JSON that is given as a string, which the check of the body does not look into."""
    try:
        check_depth(name, msgspec.json.decode(text))
    except RecursionError:
        raise bad_request(name, _TOO_DEEP) from None
    except msgspec.DecodeError:
        return  # Invalid JSON is reported by the code that uses the text.


def string_in(fields: Fields, name: str, where: str = "", default: str | None = None) -> str:
    if not isinstance(value := fields.get(name, default), str):
        raise bad_request(_path(where, name), "expected a string")
    return value


def object_in(fields: Fields, name: str, where: str = "") -> Fields:
    """The object under `name`, without its nulls. An absent field gives an empty object."""
    if not isinstance(value := fields.get(name, {}), dict):
        raise bad_request(_path(where, name), "expected an object")
    return without_nulls(value)


def list_in(fields: Fields, name: str, where: str = "") -> list[Any]:
    """The list under `name`. An absent field gives an empty list."""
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


def most_values(data: bytes) -> int:
    """A quick upper bound on the number of JSON values: it counts every `[`, `{` and `,`, even inside strings."""
    characters, count = np.frombuffer(data, np.uint8), 0
    for start in range(0, len(data), _BULK_BYTES):  # in pieces that stay in the processor's cache
        piece = characters[start : start + _BULK_BYTES]
        count += sum(int(np.count_nonzero(piece == mark)) for mark in b"[{,")
    return count


def _within_limit(data: bytes, reads: Collection[str]) -> bytes:
    """Keep a body within the limit on arrays and objects, since each costs about 100 bytes once decoded.

    If there are too many, large fields that the route does not read are left out. If that is not enough, it is a 400.
    """
    if _count_containers(data) <= limits.JSON_CONTAINERS:
        return data
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        fields = _split_object(data)
        bulky = [name for name, value in fields.items() if name not in reads and len(value) > _BULK_BYTES]
        # The placeholder keeps the field set, so an unsupported field is still refused.
        data = msgspec.json.encode(fields | dict.fromkeys(bulky, "(left out)"))
    if _count_containers(data) > limits.JSON_CONTAINERS:
        raise bad_request(None, f"the body has more than {limits.JSON_CONTAINERS:,} arrays and objects")
    return data


def _count_containers(data: bytes) -> int:
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_MARKS)
    is_quote = np.frombuffer(marks, np.uint8) == ord('"')
    return len(marks) - int(np.count_nonzero(np.logical_xor.accumulate(is_quote) | is_quote))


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
