"""Slips that any format can have, since they are in a call's name or its arguments, and not in its markup."""

import re
from collections.abc import Mapping
from typing import Any

from .call import Call
from .wrapper import Wrapper

_END_OF_PREFIX = re.compile(r"[:./]")
_LONGEST_NAME = 256


class MendedCall(Call):
    _wrapper: Wrapper
    _held_until = 0

    def open(self, name: str, *, may_have_prefix: bool = True) -> None:
        if self.repairs and may_have_prefix and (offered := _without_prefix(name, self.schemas)):
            self.note(f"its name is written {name!r}")
            name = offered
        super().open(name)
        if self.repairs and name in self.schemas:
            self._wrapper = Wrapper(self.schema)
            self._divert = self._hold

    def close(self, *, cut_short: bool) -> None:
        if self._divert and self._wrapper.is_holding:
            unwrapped = self._wrapper.unwrapped() if self.valid else None
            if unwrapped:
                self.note("its arguments are inside one parameter that the tool does not have")
            self._divert = None
            self.add(unwrapped or self._wrapper.rest(), self._held_until)
        super().close(cut_short=cut_short)

    def _hold(self, arguments: str, end: int) -> None:
        """Stands in for `add` until the first key has ruled a wrapper out."""
        wrapper = self._wrapper
        arguments, self._held_until = wrapper.feed(arguments), end
        if arguments or not wrapper.is_holding:
            self._divert = None
            self.add(arguments, end)
            self._divert = None if wrapper.ruled_out else self._hold


def _without_prefix(name: str, offered: Mapping[str, Any]) -> str | None:
    """The one offered name that this ends in. A prefix that an offered tool has is meant, and names another tool."""
    if name in offered or len(name) > _LONGEST_NAME:
        return None
    cuts = [found.end() for found in _END_OF_PREFIX.finditer(name) if name[found.end() :] in offered]
    if len(cuts) != 1 or any(other.startswith(name[: cuts[0]]) for other in offered):
        return None
    return name[cuts[0] :]
