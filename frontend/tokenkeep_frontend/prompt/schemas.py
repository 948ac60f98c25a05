"""A tool's JSON Schema in simpler forms, for the prompt alone. Parsers and grammars keep the client's."""

import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tokenkeep.parsing.bodies.schema import resolve

Schema = dict[str, Any]

UNIONS = ("anyOf", "oneOf")
COMBINING = ("$ref", "allOf", *UNIONS)

_DEFINITIONS = ("$defs", "definitions")
_ONE = ("items", "additionalProperties")
_SEVERAL = ("allOf", "prefixItems", *UNIONS)
_GROWTH = 8  # a few definitions that each use the next twice would otherwise fill any context
_DEEPEST = 8  # references within references


def parts_of(root: Schema) -> Iterator[Schema]:
    """A schema and all that it holds or refers to, each once."""
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [resolve(schema.get("$ref"), root), *_properties(schema).values(), *map(schema.get, _ONE)]
            for keyword in _SEVERAL:
                waiting += _list(schema, keyword)


def words_of(root: Schema) -> set[str]:
    """The names and fixed values that a model must see to write the arguments."""
    words = [word for each in parts_of(root) for word in (*_properties(each), *_list(each, "enum"), each.get("const"))]
    return {word for word in words if isinstance(word, str)}


def simplify(root: Schema, dropped: Collection[str]) -> Schema:
    """The schema without the `dropped` keywords of `COMBINING`, and with no such keyword at its top level."""
    simple = _Simplifier(root, dropped).simplify(root, (id(root),), COMBINING)
    still_refers = any("$ref" in each for each in parts_of(simple))
    return {key: value for key, value in simple.items() if still_refers or key not in _DEFINITIONS}


def spell_out(schema: Schema) -> Schema:
    """Add what templates take for granted: one type and a description everywhere, and only strings as defaults."""
    plain = _map_parts(schema, spell_out)
    plain["description"] = str(plain.get("description") or "")
    if not isinstance(plain.get("type"), str):
        plain["type"] = " | ".join(map(str, _list(plain, "type"))) or "any"
    if not isinstance(plain.get("default", ""), str):
        plain["description"] = f"{plain['description']} (default: {json.dumps(plain.pop('default'))})".lstrip()
    if plain["type"] == "object":
        plain.setdefault("properties", {})
    if plain["type"] == "array":
        plain.setdefault("items", spell_out({}))
    return plain


class _Simplifier:
    def __init__(self, root: Schema, dropped: Collection[str]) -> None:
        self._root = root
        self._dropped = dropped
        self._room = _GROWTH * len(json.dumps(root))
        self._sizes: dict[int, int] = {}

    def simplify(self, schema: Schema, within: tuple[int, ...], unwanted: Collection[str]) -> Schema:
        """`within` has the definitions that are being written out around this schema."""

        def options(keyword: str) -> list[Schema]:
            # An option that is merged into the top level must lose the same keywords as the top level.
            return [self.simplify(_as_schema(each), within, unwanted) for each in _list(schema, keyword)]

        kept = {key: value for key, value in schema.items() if key not in COMBINING or key not in unwanted}
        simple = _map_parts(kept, lambda part: self.simplify(part, within, self._dropped))
        if "$ref" in schema and "$ref" in unwanted:
            simple = _all_of([self._definition(schema["$ref"], within, unwanted), simple])
        if "allOf" in schema and "allOf" in unwanted:
            simple = _all_of([*options("allOf"), simple])
        for keyword in UNIONS:
            if keyword in schema and keyword in unwanted:
                shown = next((each for each in UNIONS if each not in unwanted), None)
                simple = _all_of([_any_of(options(keyword), shown), simple])
        return simple

    def _definition(self, reference: Any, within: tuple[int, ...], unwanted: Collection[str]) -> Schema:
        target = resolve(reference, self._root)
        if not isinstance(target, dict):
            return {}
        if id(target) not in self._sizes:
            self._sizes[id(target)] = len(json.dumps(target))
        if id(target) in within or len(within) > _DEEPEST or self._sizes[id(target)] > self._room:
            return {"type": target["type"]} if isinstance(target.get("type"), str) else {}
        self._room -= self._sizes[id(target)]
        return self.simplify(target, (*within, id(target)), unwanted)


def _all_of(schemas: list[Schema]) -> Schema:
    """Merge schemas into one. Where they differ, the later schema wins."""
    merged = {key: value for each in schemas for key, value in each.items()}
    if "properties" in merged:
        merged["properties"] = {name: part for each in schemas for name, part in _properties(each).items()}
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(str(name) for each in schemas for name in _list(each, "required")))
    return merged


def _any_of(options: list[Schema], shown_keyword: str | None) -> Schema:
    others = [each for each in options if each.get("type") != "null"] or options
    nullable = {"nullable": True} if len(others) < len(options) else {}
    if len(others) == 1:
        return others[0] | nullable
    if shown_keyword:
        return {shown_keyword: others} | nullable
    # One schema that every option fits.
    merged = _all_of(others)
    types = list(dict.fromkeys(str(each["type"]) for each in others if "type" in each))
    if types:
        merged["type"] = types[0] if len(types) == 1 else types
    if "required" in merged:
        required = [set(map(str, _list(each, "required"))) for each in others]
        merged["required"] = sorted(set.intersection(*required))
    merged.pop("const", None)
    if all("enum" in each for each in others):
        merged["enum"] = [value for each in others for value in _list(each, "enum")]
    else:
        merged.pop("enum", None)
    return merged | nullable


def _map_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    changed = dict(schema)
    if "properties" in schema:
        changed["properties"] = {name: change(_as_schema(part)) for name, part in _properties(schema).items()}
    for keyword in _ONE:
        if isinstance(schema.get(keyword), dict):
            changed[keyword] = change(schema[keyword])
    for keyword in _SEVERAL:
        if keyword in schema:
            changed[keyword] = [change(_as_schema(part)) for part in _list(schema, keyword)]
    return changed


def _as_schema(part: Any) -> Schema:
    return part if isinstance(part, dict) else {}  # `true` is a schema too


def _properties(schema: Schema) -> Schema:
    return _as_schema(schema.get("properties"))


def _list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
