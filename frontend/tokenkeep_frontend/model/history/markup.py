"""Markers in the assistant's text: reasoning that was delivered raw, and markers that are only text."""

import re
from typing import NamedTuple

from tokenkeep.declarations import Block, Series
from tokenkeep.formats import Format

from ..messages import Message, join_texts
from .needs import Needs
from .veil import veil_tags


class Parts(NamedTuple):
    reasoning: str
    answer: str


def read_markup(message: Message, needs: Needs, format: Format, *, continued: bool, wary: bool) -> Message:
    """The assistant's message with its reasoning apart, and no marker at which the template could cut the rest.

    If `wary`, the template has failed once, so nothing is left to it, and any tag is taken for a marker.
    """
    content, reasoning = message["content"], message.get("reasoning_content", "")
    markers = format.block.pair if format.block else format.series.body_openers if format.series else ()
    if not wary and not any(marker.decode() in text for marker in markers for text in (content, reasoning)):
        return message
    parts = None if reasoning else split(content, needs, format)
    if parts and (block := format.block):
        closed = block.close in content
        if continued and not closed:
            return message  # the model is to go on reasoning
        if not wary and (not needs.shows_reasoning or (closed and needs.reads_markup(block))):
            return message | {"content": content.removesuffix(parts.answer) + veil_tags(parts.answer)}
    elif parts and continued and not parts.answer:
        return message
    reasoning, content = parts or (reasoning, content)
    return message | {"content": veil_tags(content), "reasoning_content": veil_tags(reasoning)}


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
    thought, answer = (re.escape("".join(header).strip()) for header in (series.reasoning, series.answer))
    start, end = re.escape(series.start + series.role), re.escape(series.end)
    message = re.compile(rf"\s*(?:{start})?\s*(?:({thought})|{answer})(.*?)(?:{end}|\Z)", re.DOTALL)
    thoughts: list[str] = []
    answers: list[str] = []
    position = 0
    while found := message.match(content, position):
        (thoughts if found[1] else answers).append(found[2])
        position = found.end()
    return Parts(join_texts(*thoughts), join_texts(*answers, content[position:])) if position else None
