"""Markers in the assistant's text: reasoning that was delivered raw, and markers that are only text."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from tokenkeep.declarations import Block, Series
from tokenkeep.formats import Format

from ...core.messages import Assistant, join_texts
from ..escaping import hide_tags
from .needs import Needs

Escape = Callable[[str], str]


class Parts(NamedTuple):
    reasoning: str
    answer: str


def read_markup(
    message: Assistant, needs: Needs, format: Format, escape: Escape, *, continued: bool, defensive: bool
) -> Assistant:
    """The message with its reasoning apart, its text escaped, and no marker for the template to cut at.

    `defensive` means that the template has failed once. No raw markup is then left to it, and every tag is hidden.
    """
    text, reasoning = message.text, message.reasoning
    markers = format.block.pair if format.block else format.series.body_openers if format.series else ()
    if not defensive and not any(marker.decode() in each for marker in markers for each in (text, reasoning)):
        return replace(message, text=escape(text), reasoning=escape(reasoning))
    parts = None if reasoning else split(text, needs, format)
    if parts and format.block:
        block = format.block
        thought, closer, answer = text.partition(block.close)
        goes_on_reasoning = continued and not closer
        can_stay_raw = not defensive and (not needs.shows_reasoning or (closer and needs.reads_markup(block)))
        if goes_on_reasoning or can_stay_raw:
            thought = block.open.join(map(escape, thought.split(block.open, 1)))
            return replace(message, text=thought + closer + hide_tags(escape(answer)))
    elif parts and format.series and continued and not parts.answer:
        raw = _message_of(format.series).sub(lambda found: found["head"] + escape(found["body"]) + found["end"], text)
        return replace(message, text=raw)
    reasoning, text = parts or (reasoning, text)
    return replace(message, text=hide_tags(escape(text)), reasoning=hide_tags(escape(reasoning)))


def split(content: str, needs: Needs, format: Format) -> Parts | None:
    """Split off reasoning that was delivered raw, under `separate_reasoning: false`. Returns None if there is none."""
    if format.block:
        return _split_block(content, format.block, needs)
    return _split_series(content, format.series) if format.series else None


def _split_block(content: str, block: Block, needs: Needs) -> Parts | None:
    before, closer, answer = content.partition(block.close)
    if before.lstrip().startswith(block.open):
        before = before.partition(block.open)[2]
    elif not closer or block.open in before or not needs.opens_block(block):
        return None
    return Parts(before.strip("\n"), answer.lstrip("\n"))


def _split_series(content: str, series: Series) -> Parts | None:
    message = _message_of(series)
    thoughts: list[str] = []
    answers: list[str] = []
    position = 0
    while found := message.match(content, position):
        (thoughts if found["thought"] else answers).append(found["body"])
        position = found.end()
    return Parts(join_texts(*thoughts), join_texts(*answers, content[position:])) if position else None


def _message_of(series: Series) -> re.Pattern[str]:
    thought, answer = (re.escape("".join(header).strip()) for header in (series.reasoning, series.answer))
    start, end = re.escape(series.start + series.role), re.escape(series.end)
    head = rf"\s*+(?:{start})?\s*+(?:(?P<thought>{thought})|{answer})"
    return re.compile(rf"(?P<head>{head})(?P<body>.*?)(?P<end>{end}|\Z)", re.DOTALL)
