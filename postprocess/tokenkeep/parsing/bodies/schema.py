"""Giving a tagged value the type that the tool's JSON Schema asks for."""

import re
from collections.abc import Iterator
from functools import cache
from json.encoder import encode_basestring
from typing import Any
from urllib.parse import unquote

from .json import load

Types = frozenset[str]
STRING: Types = frozenset({"string"})
ANY: Types = frozenset({"null", "boolean", "integer", "number", "object", "array"})

_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
# Templates that print a value with Jinja's `string` filter use Python's words.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BEGINNINGS = {
    "null": rb"[nN][a-z]{0,3}\s*\Z",
    "boolean": rb"[tTfF][a-z]{0,4}\s*\Z",
    "integer": rb"[-\d][-+.\deE]*\s*\Z",
    "number": rb"[-\d][-+.\deE]*\s*\Z",
    "object": rb"\{",
    "array": rb"\[",
}
_LOOK_AHEAD = 64


def types_of(schema: Any, key: str) -> Types:
    """The types that an argument may have."""
    return types_in(member_of(schema, key, schema), schema)


def types_in(schema: Any, root: Any) -> Types:
    """The types that a schema allows. If it names none, the result is `ANY`."""
    types: set[str] = set()
    for option in _options(schema, root):
        types.update(name for name in _listed(option.get("type")) if isinstance(name, str))
        constants = [option["const"]] if "const" in option else _listed(option.get("enum", []))
        types.update(_NAMES.get(type(constant), "string") for constant in constants)
        types.update(["null"] if option.get("nullable") is True else [])
    return frozenset(types & (ANY | STRING)) or ANY


def member_of(schema: Any, key: str, root: Any) -> Any:
    """The schema of an object's value under this key."""
    found = []
    for option in _options(schema, root):
        properties = option.get("properties")
        known = isinstance(properties, dict) and key in properties
        found.append(option["properties"][key] if known else option.get("additionalProperties"))
    return {"anyOf": found}


def items_of(schema: Any, root: Any) -> Any:
    """The schema of any item of an array."""
    found = [option.get(key) for option in _options(schema, root) for key in ("items", "prefixItems")]
    return {"anyOf": [each for listed in found for each in _listed(listed)]}


def properties_of(schema: Any, root: Any = None) -> dict[str, tuple[Any, bool]]:
    """Each member's own schema, and whether it is required."""
    root = root or schema
    required = [key for option in _options(schema, root, ("allOf",)) for key in _listed(option.get("required"))]
    declared = [option["properties"] for option in _options(schema, root) if isinstance(option.get("properties"), dict)]
    return {key: (value, key in required) for properties in declared for key, value in properties.items()}


def lists_all_members(schema: Any) -> bool:
    """Whether the schema has `properties`, and does not explicitly allow other members."""
    options = list(_options(schema, schema))
    if any(each.get("additionalProperties", False) is not False or "patternProperties" in each for each in options):
        return False
    return any("properties" in each for each in options)


def alternatives_of(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The plain schemas, any one of which a value may fit."""
    combining = {"$ref", "anyOf", "oneOf", "allOf"}
    return [option for option in _options(schema, root) if combining.isdisjoint(option)] or [{}]


def may_be_typed(data: bytearray, start: int, end: int, types: Types) -> bool:
    """Whether a value that begins with these bytes can still be something other than a string."""
    return types != STRING and _beginning(types).match(data, start, min(end, start + _LOOK_AHEAD)) is not None


def to_json(text: str, types: Types) -> str:
    """The value as JSON: of one of the types if it fits, else a string."""
    spelled = PYTHON_WORDS.get(text.strip(), text.strip())
    value = load(spelled)
    fitting = {_NAMES.get(type(value))}
    if type(value) is int or (type(value) is float and value.is_integer()):
        fitting = {"integer", "number"}
    return spelled if fitting & types else encode_basestring(text)


@cache
def _beginning(types: Types) -> re.Pattern[bytes]:
    return re.compile(rb"\s*(?:%s)" % b"|".join([rb"\Z", *(_BEGINNINGS[name] for name in types & ANY)]))


def _options(
    schema: Any, root: Any, keywords: tuple[str, ...] = ("anyOf", "oneOf", "allOf")
) -> Iterator[dict[str, Any]]:
    """A schema and all that it refers to or combines, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(option := waiting.pop(), dict) and id(option) not in seen:
            seen.add(id(option))
            yield option
            waiting.append(resolve(option.get("$ref"), root))
            for keyword in keywords:
                waiting += _listed(option.get(keyword))


def path_of(reference: Any) -> list[str] | None:
    """The keys that lead from the root to what a `$ref` names, if that is within the schema."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    return [part.replace("~1", "/").replace("~0", "~") for part in unquote(reference).split("/")[1:]]


def resolve(reference: Any, root: Any) -> Any:
    path = path_of(reference)
    if path is None:
        return None
    for part in path:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(part) if isinstance(root, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
