"""Learns how calls are written from two sample calls: their bodies, and the literals around the bodies."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tokenkeep.declarations import (
    Block,
    Body,
    Braces,
    Calls,
    Envelope,
    Json,
    Layout,
    NestedTags,
    Python,
    Tags,
    literals,
)

from .phrases import Phrases, between, shared_end, shared_start, without_end
from .turns import NUMBERED, Call, call_id, has_sample_words

_INDEX = re.compile(r"(.*\W)[01]\b(.*)", re.DOTALL)
_LEADING_ID = re.compile(rf"\b({call_id(0)}|{call_id(1)}|\d)\b(\D+)\Z")
_CDATA = "<![CDATA[", "]]>"
_FLAG = re.compile(r"""(["']? \w+=["']?)(true|string)\b(.*)""", re.DOTALL)


class _Place(NamedTuple):
    bodies: list[Body]
    """The kinds of body that fit the sample's plain values equally well, the strictest first."""
    start: int
    end: int
    after_name: str = ""


def learn_calls(text: str, calls: Sequence[Call], phrases: Phrases, *, short_ids: bool) -> Iterator[Calls]:
    """Yields candidate formats for the caller to test. `text` has one or two plain calls, and nothing else."""
    is_numbered = f"{NUMBERED}{calls[0].name}:0" in text
    if is_numbered:
        text = re.sub(rf"{re.escape(NUMBERED)}(\w+):\d", r"\1", text)
    places = [place for call in calls if (place := _find(text, call, phrases))]
    if len(places) < len(calls):
        return
    name_marker, places = _with_leading_ids(text, places)
    # Text that precedes both calls is the head, and text that follows both is the tail. What remains at either end
    # belongs to the section.
    first, last = places[0], places[-1]
    before, after = phrases.of(text[: first.start]), phrases.of(text[last.end :])
    head, tail, middle = before, after, ""
    if first is not last:
        joint = phrases.of(text[first.end : last.start])
        head = shared_end(before, joint)
        tail = shared_start(without_end(joint, head), after)
        middle = "".join(without_end(joint, head)[len(tail) :])
    section_open = _opening(without_end(before, head), phrases)
    separator, id_marker, index_marker = first.after_name, "", ""
    if call_id(0) in separator:
        id_marker, _, separator = separator.partition(call_id(0))
    elif index := _INDEX.fullmatch(separator):
        index_marker, separator = index.groups()
    after_name = phrases.of(separator)
    if head == ('{"',) and after_name[:1] == ('":',):  # the name is a key, and JSON allows white space around one
        head, after_name = ("{", '"'), ('"', ":", *after_name[1:])
    for body in first.bodies:
        with suppress(ValueError):  # no declaration has this shape
            learnt = Calls(
                section_open=section_open,
                head=head if section_open else _opening(head, phrases),
                separator=after_name,
                body=body,
                tail=tail,
                between=middle,
                section_close=after[len(tail) :],
                numbered=NUMBERED if is_numbered else "",
                id_marker=id_marker,
                name_marker=name_marker,
                index_marker=index_marker,
                short_ids=short_ids,
            )
            if not has_sample_words(learnt):
                yield learnt


def _with_leading_ids(text: str, places: list[_Place]) -> tuple[str, list[_Place]]:
    """If each call has an ID before its name, returns the marker after the ID, and places that start at the ID."""
    found = [_LEADING_ID.search(text, 0, place.start) for place in places]
    ids = [each for each in found if each]
    if len({each[1] for each in ids}) < len(places) or len({each[2] for each in ids}) > 1:
        return "", places
    return ids[0][2], [place._replace(start=each.start()) for place, each in zip(places, ids, strict=True)]


def without_block(text: str, block: Block | None) -> str:
    text = text.strip()
    if block:
        for marker in block.open, block.close, block.answer_open, block.answer_close:
            text = text.removeprefix(marker).lstrip()
        for marker in block.turn_close, block.answer_close:
            text = text.removesuffix(marker).rstrip()
    return text


def _find(text: str, call: Call, phrases: Phrases) -> _Place | None:
    """The call's body, with its name if that stands before it. `call` has two arguments, both words."""
    body = _json(text, call) or _bracketed(text, call) or _nested_tags(text, call) or _tags(text, call, phrases)
    if not body or body.bodies[0].holds_name:
        return body
    start = text.rfind(call.name, 0, body.start)
    return body._replace(start=start, after_name=text[start + len(call.name) : body.start]) if start >= 0 else None


def _opening(layout: Layout, phrases: Phrases) -> Layout:
    """Join an opening that begins with a plain word into one literal, or that word would open a call in prose."""
    return ("".join(layout),) if layout and not phrases.is_marker(layout[0]) else layout


def _json(text: str, call: Call) -> _Place | None:
    for start in (brace.start() for brace in re.finditer("{", text)):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        if value == call.arguments:
            return _Place([Json()], start, end)
        name_key = next((key for key in value if value[key] == call.name), None)
        key = next((key for key in value if value[key] in (call.arguments, json.dumps(call.arguments))), None)
        if name_key and key:
            first = next(iter(value))
            id_key = first if str(value[first]).isdigit() else ""
            return _Place([Envelope(key, name_key, id_key, compact=" " not in text[start:end])], start, end)
    return None


def _bracketed(text: str, call: Call) -> _Place | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    if found := re.search(rf"""\({key}=(["']){value}\1, ?{last_key}=\1{last_value}\1\)""", text):
        return _Place([Python(found[1]), Python(found[1], all_quoted=True)], *found.span())
    if found := re.search(rf"\{{{key}:(\S+){value}\1,{last_key}:\1{last_value}\1\}}", text):
        return _Place([Braces(found[1])], *found.span())
    return None


def _nested_tags(text: str, call: Call) -> _Place | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    prefix = re.escape(between(text, value, f"</{key}>"))
    pattern = rf"({prefix})<{key}>{value}\1</{key}>\s*\1<{last_key}>{last_value}\1</{last_key}>"
    found = re.search(pattern, text)
    return _Place([NestedTags(found[1])], *found.span()) if found else None


def _tags(text: str, call: Call, phrases: Phrases) -> _Place | None:
    (key, value), (last_key, last_value) = call.arguments.items()
    found = re.search(f"{call.name}(.*?){key}(.*?){value}(.*?){last_key}.*?{last_value}", text, re.DOTALL)
    if not found:
        return None
    after_name, after_key, between_arguments = found.groups()
    end = found.end()
    json_values = after_key.endswith('"') and between_arguments.startswith('"')
    if json_values:
        after_key, between_arguments, end = after_key[:-1], between_arguments[1:], end + 1
    # Text that precedes both keys opens an argument. The rest of the text between two arguments closes the first.
    before_key = shared_end(phrases.of(after_name), phrases.of(between_arguments))
    after_value = without_end(phrases.of(between_arguments), before_key)
    closer = "".join(after_value)
    end += len(closer if text.startswith(closer, end) else closer.rstrip())

    attribute = word = pad = ""
    if flag := _FLAG.fullmatch(after_key):
        attribute, word, after_key = flag.groups()
    before_value = phrases.of(after_key)
    if before_value[-1:] == after_value[:1] and "".join(after_value[:1]).isspace():
        pad, before_value, after_value = after_value[0], before_value[:-1], after_value[1:]
    if not all(map(literals, (before_key, before_value, after_value))):
        return None
    string_flag, type_flag = (attribute, "") if word == "true" else ("", attribute)
    tags = Tags(before_key, before_value, after_value, pad, string_flag, type_flag, json_values=json_values)
    bodies: list[Body] = [
        replace(tags, python_values=python_values, around_text=around_text)
        for around_text in ((), _CDATA)
        for python_values in (False, True)
    ]
    return _Place(bodies, found.end(1) - len("".join(before_key)), end)
