"""A part of a JSON Schema, made to stand alone."""

from typing import Any
from urllib.parse import unquote

_SECTIONS = ("$defs", "definitions")


def with_definitions(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """`part`, with those of the root's definitions that it refers to, directly or not."""
    used: dict[str, dict[str, Any]] = {}
    waiting: list[Any] = [part]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            waiting += node.values()
            section, name = _target(node.get("$ref"))
            defined = root.get(section) if section in _SECTIONS else None
            if isinstance(defined, dict) and name in defined and name not in used.get(section, ()):
                used.setdefault(section, {})[name] = defined[name]
                waiting.append(defined[name])
    return used | part


def _target(reference: Any) -> tuple[str, str]:
    steps = unquote(reference).split("/") if isinstance(reference, str) else []
    if len(steps) < 3 or steps[0] != "#":
        return "", ""
    return steps[1], steps[2].replace("~1", "/").replace("~0", "~")
