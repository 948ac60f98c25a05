"""Which route a request is for."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ..api.conventions import OPENAI, Conventions
from .http import Exchange

_PARAMETER = re.compile(r"\\\{(\w+)(:path)?\\\}")  # in an escaped template


@dataclass(frozen=True)
class Route:
    method: str
    template: str
    """A path, in which `{name}` stands for one segment and `{name:path}` for any number."""
    handle: Callable[[Exchange], Awaitable[None]]
    conventions: Conventions = OPENAI
    is_trainers: bool = False
    around: Callable[[Exchange], AbstractContextManager[object]] = nullcontext
    """A context that wraps every request with the right key, even one that is refused because the server is busy."""


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = [(_pattern(route.template), route) for route in routes]
        self.templates = list(dict.fromkeys(route.template for _, route in self._routes))

    def match(self, path: str) -> list[tuple[Route, dict[str, str]]]:
        """The routes at this path, whatever their methods, each with its parameters."""
        return [(route, found.groupdict()) for pattern, route in self._routes if (found := pattern.fullmatch(path))]


def _pattern(template: str) -> re.Pattern[str]:
    escaped = re.escape(template)
    return re.compile(_PARAMETER.sub(lambda found: f"(?P<{found[1]}>{'.+' if found[2] else '[^/]+'})", escaped))
