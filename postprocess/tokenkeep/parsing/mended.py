"""Repairs mistakes in a call's name or arguments. They are not in the markup, so any format can have them."""

import re
from collections.abc import Mapping
from typing import Any

from .bodies.schema import lists_all_members
from .call import Call
from .wrapper import Wrapper

_END_OF_PREFIX = re.compile(r"[:./]")
_LONGEST_NAME = 256


class MendedCall(Call):
    has_typed_values = True
    """Whether the markup tells a string from a number, where no schema does."""
    _wrapper: Wrapper
    _held_until = 0

    def open(self, name: str, *, may_have_prefix: bool = True) -> None:
        if self.repairs and may_have_prefix and (offered := _without_prefix(name, self.schemas)):
            self.note(f"its name is written {name!r}")
            name = offered
        super().open(name)
        if self.repairs and lists_all_members(self.schema):
            self._wrapper = Wrapper(self.schema, typed=self.has_typed_values)
            self._filter = self._hold

    def close(self, *, cut_short: bool) -> None:
        if self._filter and self._wrapper.is_holding:
            self._filter = None
            unwrapped = self._wrapper.unwrapped() if self.valid else None
            if unwrapped:
                self.note("its arguments are inside one parameter that the tool does not have")
            self.add(unwrapped or self._wrapper.rest(), self._held_until)
        super().close(cut_short=cut_short)

    def _hold(self, arguments: str, end: int) -> str | None:
        passed, self._held_until = self._wrapper.feed(arguments), end
        if self._wrapper.ruled_out:
            self._filter = None
        return None if not passed and self._wrapper.is_holding else passed


def _without_prefix(name: str, offered: Mapping[str, Any]) -> str | None:
    """The offered name behind a prefix: `functions.search` gives `search`.

    Returns None if several names fit, or if an offered tool has the same prefix, which is then part of a real name.
    """
    if name in offered or len(name) > _LONGEST_NAME:
        return None
    cuts = [found.end() for found in _END_OF_PREFIX.finditer(name) if name[found.end() :] in offered]
    if len(cuts) != 1 or any(other.startswith(name[: cuts[0]]) for other in offered):
        return None
    return name[cuts[0] :]
