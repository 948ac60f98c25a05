"""Rules for the parts of a turn, in the layout that the parser reads.

The reasoning is part of a grammar, so the engine needs no reasoning parser of its own.
"""

import json
from typing import Any

from tokenkeep.declarations import Block, Calls, Envelope, Series

from ...core.conversation import Tool
from ..model import Model
from .arguments import Arguments
from .rules import Rule, Speller, constant, either, json_value, optional, regex, sequence, star

_FRAMING = regex(r"\n{0,2}")
_ID = regex("[a-zA-Z0-9_-]{1,40}")
_NUMBER = regex("[0-9]{1,4}")


class Writer:
    def __init__(self, model: Model) -> None:
        self.literal = Speller(model.vocabulary, as_tokens=model.options.markers == "token")
        self._arguments = Arguments(self.literal)
        self._after_reasoning = model.format.after_reasoning

    def reasoning(self, block: Block, *, opened: bool) -> Rule:
        ends = block.close, *(opener.decode() for opener in self._after_reasoning)
        rest = sequence(self.literal.text_without(*ends), self.literal(block.close), _FRAMING)
        if opened:
            return rest
        whole = sequence(_FRAMING, self.literal(block.open), rest)
        return optional(either(whole, self.literal(block.close)) if block.lone_close else whole)

    def calls(self, calls: Calls, tools: list[Tool], *, parallel: bool, sample: str = "") -> Rule:
        """A rule for calls.

        Where a format has several spellings, the template's `sample` shows which the model uses.
        """
        with_id = bool(calls.id_marker) and calls.id_marker in sample
        opening, between, closing = calls.section_open, calls.between, calls.section_close
        if calls.array and f"{calls.opener.decode()}[" in sample:
            opening, between, closing = (*calls.head, "["), ", ", ("]",)
            one = either(*(self._envelope(tool, Envelope()) for tool in tools))
        else:
            one = either(*(self._call(calls, tool, with_id=with_id) for tool in tools))
        if calls.bare:
            opening, closing = opening[1:], closing[:-1]
        # A bare envelope has no closer to show that another follows, and its templates render only one.
        has_more = parallel and (calls.is_list or not calls.bare)
        more = [star(sequence(self.literal(between), one))] if has_more else []
        return sequence(self.literal(*opening), one, *more, self.literal(*closing))

    def text_before(self, calls: Calls, tools: list[Tool], *closers: str) -> Rule:
        """An answer in which no call opens."""
        if calls.bare and not calls.is_list:
            return regex(r"(\s*[^\s{<][\s\S]*)?")
        names = [f"[{_name(tool)}(" for tool in tools] if calls.bare else []
        return self.literal.text_without(calls.opener.decode(), *names, *closers)

    def thought(self, series: Series, *, opened: bool) -> Rule:
        rest = self.literal.text_without(series.end, *series.header_markers), self.next_message(series)
        return sequence(*rest) if opened else optional(sequence(self.literal(*series.reasoning), *rest))

    def final(self, series: Series, answer: Rule | None, *, opened: bool) -> Rule:
        text = answer or self.literal.text_without(series.end, *series.turn_ends, *series.header_markers)
        return sequence(self.literal(*() if opened else series.answer), text, self._last(series))

    def addressed(self, series: Series, tools: list[Tool], *, parallel: bool) -> Rule:
        if series.unnamed and series.calls:
            one = self.calls(series.calls, tools, parallel=parallel and series.grouped)
        else:
            one = either(*(self._message_to(series, tool) for tool in tools))
        # Where the arguments are the whole body, the call's closer ends the turn.
        has_more = parallel and series.calls and not series.grouped
        more = [star(sequence(self.next_message(series), one))] if has_more else []
        return sequence(one, *more, self._last(series))

    def _message_to(self, series: Series, tool: Tool) -> Rule:
        header = sequence(self.literal(*series.before_name), constant(_name(tool)), self.literal(*series.after_name))
        body = self.calls(series.calls, [tool], parallel=False) if series.calls else json_value(_parameters(tool))
        return sequence(header, body)

    def next_message(self, series: Series) -> Rule:
        return self.literal(series.end, series.between, series.start, series.role)

    def _last(self, series: Series) -> Rule:
        """A marker that ends a turn is an EOS, which the engine allows once the grammar is complete."""
        return self.literal("" if series.turn_ends else series.end)

    def _call(self, calls: Calls, tool: Tool, *, with_id: bool) -> Rule:
        has_head = calls.is_list or not calls.bare
        head, tail = self.literal(*calls.head if has_head else ()), self.literal(*calls.tail)
        if calls.name_marker:
            head = sequence(head, _ID, self.literal(calls.name_marker))
        if isinstance(calls.body, Envelope):
            return sequence(head, self._envelope(tool, calls.body), tail)
        name = [constant(calls.numbered + _name(tool))]
        if calls.numbered:
            name += [constant(":"), _NUMBER]
        if calls.index_marker:
            name += [self.literal(calls.index_marker), _NUMBER]
        if with_id:
            name += [self.literal(calls.id_marker), regex("[a-zA-Z0-9]{9}")]
        return sequence(head, *name, self.literal(*calls.separator), self._arguments.of(calls, _parameters(tool)), tail)

    def _envelope(self, tool: Tool, envelope: Envelope) -> Rule:
        comma, colon = (",", ":") if envelope.compact else (", ", ": ")
        counter = [constant(f'"{envelope.id_key}"{colon}"'), _NUMBER, constant(f'"{comma}')] if envelope.id_key else []
        name = json.dumps(_name(tool), ensure_ascii=False)
        rest = constant(f'"{envelope.name_key}"{colon}{name}{comma}"{envelope.key}"{colon}')
        return sequence(constant("{"), *counter, rest, json_value(_parameters(tool)), constant("}"))


def _name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def _parameters(tool: Tool) -> dict[str, Any]:
    return tool["function"].get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
