"""Learning how a call's arguments are written, from a call whose words are known."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tokenkeep.declarations import Body, Braces, Envelope, Json, NestedTags, Python, Tags, literals

from .phrases import Phrases, between, shared_end, without_end
from .turns import Call

_FLAG = re.compile(r"""(["']? \w+=["']?)(true|string)\b(.*)""", re.DOTALL)


class Found(NamedTuple):
    bodies: list[Body]
    """Variants that plain values do not tell apart, the strictest first."""
    start: int
    end: int


def find_body(text: str, call: Call, phrases: Phrases) -> Found | None:
    """`call` has two arguments, both words."""
    return _json(text, call) or _bracketed(text, call) or _nested_tags(text, call) or _tags(text, call, phrases)


def _json(text: str, call: Call) -> Found | None:
    for value, start, end in _objects(text):
        if value == call.arguments:
            return Found([Json()], start, end)
        name_key, key = (next((key for key in value if value[key] == part), None) for part in call)
        if name_key and key:
            first = next(iter(value))
            id_key = first if str(value[first]).isdigit() else ""
            return Found([Envelope(key, name_key, id_key, compact=" " not in text[start:end])], start, end)
    return None


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, brace.start(), end


def _bracketed(text: str, call: Call) -> Found | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    if found := re.search(rf"""\({key}=(["']){value}\1, ?{last_key}=\1{last_value}\1\)""", text):
        return Found([Python(found[1]), Python(found[1], all_quoted=True)], *found.span())
    if found := re.search(rf"\{{{key}:(\S+){value}\1,{last_key}:\1{last_value}\1\}}", text):
        return Found([Braces(found[1])], *found.span())
    return None


def _nested_tags(text: str, call: Call) -> Found | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    prefix = re.escape(between(text, value, f"</{key}>"))
    pattern = rf"({prefix})<{key}>{value}\1</{key}>\s*\1<{last_key}>{last_value}\1</{last_key}>"
    found = re.search(pattern, text)
    return Found([NestedTags(found[1])], *found.span()) if found else None


def _tags(text: str, call: Call, phrases: Phrases) -> Found | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    found = re.search(f"{call.name}(.*?){key}(.*?){value}(.*?){last_key}.*?{last_value}", text, re.DOTALL)
    if not found:
        return None
    after_name, after_key, between_arguments = found.groups()
    # What stands before both keys opens an argument, so the rest between the two closes one.
    before_key = shared_end(phrases.of(after_name), phrases.of(between_arguments))
    after_value = without_end(phrases.of(between_arguments), before_key)
    end = found.end() + len("".join(after_value).rstrip())
    if text.startswith("".join(after_value), found.end()):
        end = found.end() + len("".join(after_value))

    attribute = word = pad = ""
    if flag := _FLAG.fullmatch(after_key):
        attribute, word, after_key = flag.groups()
    before_value = phrases.of(after_key)
    if before_value[-1:] == after_value[:1] and "".join(after_value[:1]).isspace():
        pad, before_value, after_value = after_value[0], before_value[:-1], after_value[1:]
    if not all(map(literals, (before_key, before_value, after_value))):
        return None
    string_flag, type_flag = (attribute, "") if word == "true" else ("", attribute)
    bodies: list[Body] = [
        Tags(before_key, before_value, after_value, pad, string_flag, type_flag, python_values=python_values)
        for python_values in (False, True)
    ]
    return Found(bodies, found.end(1) - len("".join(before_key)), end)
