"""Grammars for "any reasoning, then this", as XGrammar's structural tags.

The reasoning is part of the grammar, so the engine needs no reasoning parser of its own. Markers are forced as the
tokens that they are, and calls in the layout that the parser reads.
"""

import json
import re
from typing import Any

from msgspec.json import encode

from tokenkeep import Vocabulary
from tokenkeep.formats import Block, Calls, Envelope, Harmony, Tags
from tokenkeep.parsing.bodies.schema import ANY, alternatives_of, properties_of, types_of

from ..errors import bad_request
from .definitions import with_definitions
from .messages import Tool

Rule = dict[str, Any]


def sequence(*rules: Rule) -> Rule:
    return {"type": "sequence", "elements": list(rules)}


def either(*rules: Rule) -> Rule:
    return {"type": "or", "elements": list(rules)}


def optional(rule: Rule) -> Rule:
    return {"type": "optional", "content": rule}


def regex(pattern: str) -> Rule:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Any) -> Rule:
    return {"type": "json_schema", "json_schema": schema}


def constant(text: str) -> Rule:
    return {"type": "const_string", "value": text}


def token(number: int) -> Rule:
    """One token, by its ID.

    XGrammar 0.2.7 caches masks by a rule's shape, and leaves token IDs out of the shape. Its own `token` element
    therefore gets the mask of whichever token an earlier request had in that place. The branch that can never
    match gives each ID a shape of its own.
    """
    return {"type": "grammar", "grammar": f'root ::= Token({number}) | never "{number}"\nnever ::= never "-"'}


def text_without(*markers: str) -> Rule:
    return {"type": "any_text", "excludes": list(markers)}


_LARGEST = 8 << 20
_RULE_OVERHEAD = 300  # bytes of the rules around a value
_FRAMING = regex(r"\n{0,2}")


class Writer:
    """Writes rules for one vocabulary. With `as_tokens` false, markers may be spelled out."""

    def __init__(self, vocabulary: Vocabulary, *, as_tokens: bool) -> None:
        added = vocabulary.added if as_tokens else ()
        self._size = 0
        self._ids = {vocabulary.pieces[each].decode(): each for each in added if vocabulary.pieces[each].strip()}

    def literal(self, *parts: str) -> Rule:
        text = "".join(parts)
        present = sorted((marker for marker in self._ids if marker in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        rules = [token(self._ids[piece]) if piece in self._ids else constant(piece) for piece in pieces if piece]
        return sequence(*rules) if rules else constant("")

    def reasoning(self, block: Block, *, opened: bool) -> Rule:
        rest = sequence(text_without(block.close), self.literal(block.close), _FRAMING)
        return rest if opened else optional(sequence(_FRAMING, self.literal(block.open), rest))

    def calls(self, calls: Calls, tools: list[Tool], *, parallel: bool, as_array: bool, with_ids: bool) -> Rule:
        if as_array:
            opening, between, closing = (*calls.head, "["), ", ", ("]",)
            one = either(*(self._envelope(tool, Envelope()) for tool in tools))
        else:
            opening, between, closing = calls.section_open, calls.between, calls.section_close  # type: ignore[assignment]
            one = either(*(self._call(calls, tool, with_id=with_ids) for tool in tools))
        # A bare call has no closer to show that another follows, and its templates render only one.
        more = (
            [{"type": "star", "content": sequence(self.literal(between), one)}] if parallel and not calls.bare else []
        )
        return sequence(self.literal(*opening), one, *more, self.literal(*closing))

    def text_before(self, calls: Calls) -> Rule:
        """An answer in which no call opens."""
        return regex(r"(\s*[^\s{<][\s\S]*)?") if calls.bare else text_without(calls.opener.decode())

    def analysis(self, harmony: Harmony) -> Rule:
        header = self.literal(harmony.channel, "analysis", harmony.message)
        return optional(
            sequence(header, text_without(harmony.end), self.literal(harmony.end, harmony.start, "assistant"))
        )

    def final(self, harmony: Harmony, answer: Rule | None) -> Rule:
        return sequence(self.literal(harmony.channel, "final", harmony.message), answer or text_without(harmony.end))

    def addressed(self, harmony: Harmony, tools: list[Tool]) -> Rule:
        """The closer is an EOS, which the engine allows once the grammar is complete."""
        rules = []
        for tool in tools:
            recipient = f"commentary to=functions.{tool['function']['name']} "
            header = self.literal(harmony.channel, recipient, harmony.constrain, "json", harmony.message)
            rules.append(sequence(header, json_value(_parameters(tool))))
        return either(*rules)

    def _call(self, calls: Calls, tool: Tool, *, with_id: bool) -> Rule:
        head, tail = self.literal(*() if calls.bare else calls.head), self.literal(*calls.tail)
        match calls.body:
            case Envelope():
                return sequence(head, self._envelope(tool, calls.body), tail)
            case Tags():
                body = self._tags(calls.body, _parameters(tool), calls.tail)
            case _:
                body = json_value(_parameters(tool))
        name = [constant(calls.numbered + tool["function"]["name"])]
        if calls.numbered:
            name.append(regex(":[0-9]{1,4}"))
        if with_id:
            name += [self.literal(calls.id_marker), regex("[a-zA-Z0-9]{9}")]
        return sequence(head, *name, self.literal(*calls.separator), body, tail)

    def _envelope(self, tool: Tool, envelope: Envelope) -> Rule:
        opening = f'{{"name": {json.dumps(tool["function"]["name"], ensure_ascii=False)}, "{envelope.key}": '
        return sequence(constant(opening), json_value(_parameters(tool)), constant("}"))

    def _tags(self, tags: Tags, schema: dict[str, Any], tail: tuple[str, ...]) -> Rule:
        arguments = [constant("")]
        for key, (value, required) in properties_of(schema).items():
            ways = []
            for option in alternatives_of(value, schema):
                types = types_of({"properties": {key: option}}, key)
                is_string = "string" in types or types == ANY
                flag = tags.string_flag and tags.string_flag + json.dumps(is_string)
                opening = self.literal(*tags.before_key, key, flag, *tags.before_value, tags.pad)
                closers = [tags.after_value[0], tail[-1]]
                rule = _string(option, closers) if is_string else json_value(with_definitions(option, schema))
                self._count(rule)
                ways.append(sequence(opening, rule))
            argument = sequence(either(*ways), self.literal(tags.pad, *tags.after_value))
            arguments.append(argument if required else optional(argument))
        return sequence(*arguments)

    def _count(self, rule: Rule) -> None:
        """Each argument needs its own copy of what it refers to, so a grammar can be far larger than its tools."""
        self._size += len(encode(rule)) + _RULE_OVERHEAD
        if self._size > _LARGEST:
            problem = f"their arguments share so many definitions that the grammar is over {_LARGEST >> 20} MiB"
            raise bad_request("tools", problem)


def _string(schema: dict[str, Any], closers: list[str]) -> Rule:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list) and choices:
        return either(*(constant(each if isinstance(each, str) else json.dumps(each)) for each in choices))
    if isinstance(schema.get("pattern"), str):
        return regex(schema["pattern"])
    return text_without(*closers) | {"max_chars": schema.get("maxLength")}


def _parameters(tool: Tool) -> dict[str, Any]:
    return tool["function"].get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
