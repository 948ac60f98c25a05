"""A call's arguments, in each kind of body."""

import html
import json
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.json import encode

from tokenkeep.declarations import Braces, Calls, NestedTags, Python, Tags
from tokenkeep.parsing.bodies.schema import ANY, alternatives_of, items_of, path_of, properties_of, types_in

from ...errors import bad_request
from .rules import Rule, Speller, constant, either, json_value, optional, regex, sequence, star

_LARGEST = 8 << 20
_RULE_OVERHEAD = 300  # bytes of the rules around a value
_LEAF = 100  # bytes
_DEEPEST = 8  # a recursive schema is expanded to this depth
_SCALARS = frozenset({"null", "boolean", "integer", "number"})
_ANY_SCALAR = {"type": ["null", "boolean", "number"]}
_PYTHON_WORDS = {"boolean": either(constant("True"), constant("False")), "null": constant("None")}
_BRACES_KEY = regex(r"[A-Za-z0-9_.-]+")

Schema = dict[str, Any]


class Arguments:
    def __init__(self, literal: Speller) -> None:
        self._literal = literal
        self._size = 0

    def of(self, calls: Calls, root: Schema) -> Rule:
        match calls.body:
            case Tags() as tags:
                return _each(properties_of(root), lambda key, value: self._tag(tags, calls.tail[-1], key, value, root))
            case NestedTags() as nested:
                return self._nested_members(nested, root, root, 0)
            case Python() as python:
                rule = _joined(properties_of(root), ", ", lambda key, value: self._keyword(python, key, value, root))
                return sequence(constant("("), rule, constant(")"))
            case Braces() as braces:
                rule = self._braces_object(braces, root, root, 0)
                self._add_size(_LEAF * _leaves(rule, {}))
                return rule
            case _:
                return json_value(root)

    def _tag(self, tags: Tags, tail: str, key: str, schema: Any, root: Schema) -> Rule:
        ways = []
        for kind, option in _typed_alternatives(schema, root):
            is_string = kind in ("string", "any")
            is_raw = is_string and not tags.json_values
            flag = tags.string_flag and tags.string_flag + json.dumps(is_string)
            flag += tags.type_flag and tags.type_flag + ("string" if is_string else kind.replace("integer", "number"))
            name = html.escape(key, quote=False).replace('"', "&quot;") if tags.escaped else key
            opening = self._literal(*tags.before_key, name, flag, *tags.before_value, tags.pad)
            rule = self._raw_string(option, tags.after_value[0], tail) if is_raw else _json(option, root)
            ways.append(sequence(opening, self._counted(rule)))
        return sequence(either(*ways), self._literal(tags.pad, *tags.after_value))

    def _keyword(self, python: Python, key: str, schema: Any, root: Schema) -> Rule:
        ways = []
        for kind, option in _typed_alternatives(schema, root):
            if kind == "any":
                ways += [_json(option, root), _single_quoted({}), _PYTHON_WORDS["boolean"]]
            elif kind == "string" and python.quote == "'":
                ways.append(_single_quoted(option))
            elif kind in _PYTHON_WORDS and not python.json_words and not _choices(option):
                ways.append(_PYTHON_WORDS[kind])
            else:
                ways.append(_json(option, root))
        return sequence(constant(f"{key}="), self._counted(either(*ways)))

    def _nested_members(self, nested: NestedTags, schema: Schema, root: Schema, depth: int) -> Rule:
        return _each(properties_of(schema, root), lambda key, value: self._nested_tag(nested, key, value, root, depth))

    def _nested_tag(self, nested: NestedTags, key: str, schema: Any, root: Schema, depth: int) -> Rule:
        closer, ways = f"{nested.prefix}</{key}>", []
        for kind, option in _typed_alternatives(schema, root):
            if kind == "string":
                ways.append(self._raw_string(option, nested.prefix))
            elif kind in _SCALARS:
                ways.append(_json(option, root))
            elif kind == "array" and depth < _DEEPEST:
                item = self._nested_tag(nested, "item", items_of(option, root), root, depth + 1)
                ways.append(_repeated(item, option, ""))
            elif kind == "object" and properties_of(option, root) and depth < _DEEPEST:
                ways.append(self._nested_members(nested, option, root, depth + 1))
            else:  # no grammar can make a closer repeat a key of the model's choice
                ways.append(self._literal.text_without(closer))
        return sequence(self._counted(self._literal(f"{nested.prefix}<{key}>")), either(*ways), self._literal(closer))

    def _braces_object(self, braces: Braces, schema: Schema, root: Schema, depth: int) -> Rule:
        def member(key: str, value: Any) -> Rule:
            return sequence(constant(f"{key}:"), self._braces_value(braces, value, root, depth + 1))

        members = properties_of(schema, root)
        if members or schema.get("additionalProperties") is False:
            rule = _joined(dict(sorted(members.items())), ",", member)
        else:
            value = self._braces_value(braces, schema.get("additionalProperties"), root, depth + 1)
            rule = _repeated(sequence(_BRACES_KEY, constant(":"), value), {}, ",")
        return sequence(constant("{"), rule, constant("}"))

    def _braces_value(self, braces: Braces, schema: Any, root: Schema, depth: int) -> Rule:
        quote, ways = self._literal(braces.quote), []
        for kind, option in _typed_alternatives(schema, root):
            # Each level of a value that may be anything makes the grammar four times as large.
            below = max(depth, _DEEPEST - 2) if kind == "any" else depth
            if kind in ("string", "any"):
                ways.append(sequence(quote, self._counted(self._raw_string(option, braces.quote)), quote))
            if kind in _SCALARS or kind == "any":
                ways.append(self._counted(_json(_ANY_SCALAR if kind == "any" else option, root)))
            if kind in ("array", "any") and below < _DEEPEST:
                item = self._braces_value(braces, items_of(option, root), root, below + 1)
                ways.append(sequence(constant("["), _repeated(item, option, ","), constant("]")))
            if kind in ("object", "any") and below < _DEEPEST:
                ways.append(self._braces_object(braces, option, root, below))
            if kind in ("array", "object") and below >= _DEEPEST:
                ways.append(constant("[]" if kind == "array" else "{}"))
        return either(*ways)

    def _raw_string(self, schema: Schema, *closers: str) -> Rule:
        if choices := _choices(schema):
            return either(*map(constant, choices))
        if isinstance(schema.get("pattern"), str):
            return regex(schema["pattern"])
        return self._literal.text_without(*closers) | {"max_chars": schema.get("maxLength")}

    def _counted(self, rule: Rule) -> Rule:
        """Count a rule towards the size limit.

        Each argument copies what it refers to, so a grammar can grow very large.
        """
        self._add_size(len(encode(rule)) + _RULE_OVERHEAD)
        return rule

    def _add_size(self, size: int) -> None:
        self._size += size
        if self._size > _LARGEST:
            problem = f"their arguments share so many definitions that the grammar is over {_LARGEST >> 20} MiB"
            raise bad_request("tools", problem)


def _json(part: Schema, root: Schema) -> Rule:
    """A rule for a JSON value that fits `part`, with copies of the root's definitions that `part` refers to."""
    used: dict[str, Schema] = {}
    waiting: list[Any] = [part]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            waiting += node.values()
            match path_of(node.get("$ref")):
                case ["$defs" | "definitions" as section, name, *_] if isinstance(root.get(section), dict):
                    if name in root[section] and name not in used.setdefault(section, {}):
                        used[section][name] = root[section][name]
                        waiting.append(root[section][name])
    return json_value(used | part)


def _leaves(rule: Rule, known: dict[int, int]) -> int:
    """How many leaves the rule has once it is serialised. A list's item rule appears twice at every depth."""
    if id(rule) not in known:
        inner = [*rule.get("elements", ()), *filter(None, [rule.get("content")])]
        known[id(rule)] = sum(_leaves(each, known) for each in inner) or 1
    return known[id(rule)]


def _typed_alternatives(schema: Any, root: Schema) -> Iterable[tuple[str, Schema]]:
    """Each type that a value may have, or `any`, with the schema for a value of that type."""
    for option in alternatives_of(schema, root):
        types = types_in(option, root)
        if types == ANY:
            yield "any", option
        elif _choices(option):
            for kind in sorted(types):
                fitting = [each for each in _choices(option) if kind in types_in({"const": each}, root)]
                if fitting:
                    yield kind, {"enum": fitting}
        else:
            yield from ((kind, option | {"type": kind}) for kind in sorted(types))


def _each(members: dict[str, tuple[Any, bool]], write: Callable[[str, Any], Rule]) -> Rule:
    rules = [constant("")]
    for key, (value, is_required) in members.items():
        rule = write(key, value)
        rules.append(rule if is_required else optional(rule))
    return sequence(*rules)


def _joined(members: dict[str, tuple[Any, bool]], comma: str, write: Callable[[str, Any], Rule]) -> Rule:
    """Members with commas between them: if only `b` is required, the rule is `(a,)? b (,c)?`.

    If no member is required, any members may come in any order.
    """
    rules = {key: write(key, value) for key, (value, _) in members.items()}
    required = [key for key, (_, is_required) in members.items() if is_required]
    if not required:
        return _repeated(either(*rules.values()), {}, comma) if rules else constant("")
    keys = list(rules)
    at = keys.index(required[0])
    parts = [optional(sequence(rules[key], constant(comma))) for key in keys[:at]]
    parts.append(rules[keys[at]])
    for key in keys[at + 1 :]:
        member = sequence(constant(comma), rules[key])
        parts.append(member if members[key][1] else optional(member))
    return sequence(*parts)


def _repeated(item: Rule, schema: Schema, comma: str) -> Rule:
    rule = sequence(item, star(sequence(constant(comma), item))) if comma else {"type": "plus", "content": item}
    return rule if schema.get("minItems") else optional(rule)


def _choices(schema: Schema) -> list[Any]:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else []


def _single_quoted(schema: Schema) -> Rule:
    if choices := _choices(schema):
        return either(*(constant(repr(each)) for each in choices))
    if isinstance(schema.get("pattern"), str) or "maxLength" in schema:
        return json_value(schema)  # a JSON string is valid Python too
    return regex(r"'([^'\\\n]|\\.)*'")
