"""Markers in the assistant's text: reasoning that was delivered raw, and markers that are only text."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tokenkeep.declarations import Block, Series
from tokenkeep.formats import Format

from ...core.messages import Message, join_texts
from .needs import Needs
from .veil import veil_tags

Escape = Callable[[str], str]


class Parts(NamedTuple):
    reasoning: str
    answer: str


def read_markup(
    message: Message, needs: Needs, format: Format, escape: Escape, *, continued: bool, wary: bool
) -> Message:
    """The assistant's message with its reasoning apart, its text escaped, and no marker for the template to cut at.

    If `wary`, the template has failed once, so nothing is left to it, and any tag is taken for a marker.
    """
    content, reasoning = message["content"], message.get("reasoning_content", "")
    markers = format.block.pair if format.block else format.series.body_openers if format.series else ()
    if not wary and not any(marker.decode() in text for marker in markers for text in (content, reasoning)):
        return message | {"content": escape(content), "reasoning_content": escape(reasoning)}
    parts = None if reasoning else split(content, needs, format)
    if parts and (block := format.block):
        thought, closer, answer = content.partition(block.close)
        goes_on_reasoning = continued and not closer
        if goes_on_reasoning or (not wary and (not needs.shows_reasoning or (closer and needs.reads_markup(block)))):
            thought = block.open.join(map(escape, thought.split(block.open, 1)))
            return message | {"content": thought + closer + veil_tags(escape(answer))}
    elif parts and format.series and continued and not parts.answer:
        raw = _message_of(format.series).sub(
            lambda found: found["head"] + escape(found["body"]) + found["end"], content
        )
        return message | {"content": raw}
    reasoning, content = parts or (reasoning, content)
    return message | {"content": veil_tags(escape(content)), "reasoning_content": veil_tags(escape(reasoning))}


def split(content: str, needs: Needs, format: Format) -> Parts | None:
    """Nothing, unless `content` begins with reasoning as `separate_reasoning: false` delivers it."""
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
