"""Dialects are read as chat's fields, so errors name those. This gives them the client's own names back."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..errors import ApiError

Origins = Mapping[str, str]
"""Where in the client's body each of our fields, messages and tools came from: `messages[2]` from `input[5]`."""

_FIELD = re.compile(r"(\w+)(\[\d+\])?")


@contextmanager
def own_names(origins: Origins) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        field = _FIELD.match(error.param or "")
        theirs = field and (origins.get(field[0]) or origins.get(field[1]))
        if not theirs:
            raise
        problem = error.message.removeprefix(f"{error.param}: ")
        raise ApiError(error.status, error.code, f"{theirs}: {problem}", theirs, retryable=error.retryable) from None
