"""Hints are fields such as `verbosity` that state a preference. A reply that ignores one is still right."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import bad_request
from ..prompt.hints import KEEPS_REASONING, VERBOSITY
from .body import Fields


class Hint(NamedTuple):
    where: str
    variable: str
    value: Any
    """The template variable's value, or None if we have none for what the client asked."""


_VERBOSITIES = {"low": "low", "high": "high"}
_FIELDS: dict[str, tuple[str, dict[Any, Any], Any]] = {
    # field: (the template variable, the variable's value for each of the field's values, the field's neutral value)
    "verbosity": (VERBOSITY, _VERBOSITIES, "medium"),
    "text.verbosity": (VERBOSITY, _VERBOSITIES, "medium"),
    "reasoning.context": (KEEPS_REASONING, {"all_turns": True, "current_turn": False}, "auto"),
    "thinking.keep": (KEEPS_REASONING, {"all": True}, ""),
    "thinking.clear_thinking": (KEEPS_REASONING, {False: True, True: False}, ""),
}


def hints_in(fields: Fields) -> Iterator[Hint]:
    for where, (variable, values, neutral) in _FIELDS.items():
        name, _, key = where.partition(".")
        given = fields.get(name)
        if key:
            given = given.get(key) if isinstance(given, dict) else None
        if isinstance(given, list | dict):
            raise bad_request(where, f"expected {' or '.join(str(each).lower() for each in values)}")
        if given not in (None, "", neutral):
            yield Hint(where, variable, values.get(given))
