"""The one grammar that enforces both a request's own grammar and its choice of tools, after any reasoning."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenkeep import Options
from tokenkeep.declarations import Block, Calls, Series
from tokenkeep.parsing.start import Start, find_start

from ...core.conversation import Grammar, Tool, ToolChoice
from ...errors import bad_request
from ..model import Model
from .rules import Rule, constant, either, json_value, optional, regex, sequence
from .writer import Writer


def chat_grammar(
    model: Model, given: Grammar | None, choice: ToolChoice, options: Options, prompt: Sequence[int], tools_json: bytes
) -> Grammar | None:
    """`tools_json` is what the tools of `options` are known by, if it has any."""
    tools, forced = _callable(choice, list(options.tools)), choice.mode == "required"
    strict = any(tool["function"].get("strict") for tool in tools)
    restricted = bool(tools) and (forced or strict or not choice.parallel or len(tools) < len(options.tools))
    if given and given.kind != "json_schema":
        if restricted:
            raise bad_request(given.kind, "this cannot be combined with a forced, strict or restricted tool call")
        return _after_open_reasoning(model, given, options, prompt)
    if not given and not restricted:
        return None
    format = model.format
    if format.undeclared_reasoning or (tools and format.undeclared_calls):
        problem = "no grammar can be written for this model's formats, which only SGLang's parsers know"
        raise bad_request("tool_choice" if restricted else "response_format", problem)
    start, tools_json = _start(model, options, prompt), tools_json if options.tools else b""
    write = partial(_write, model, given, choice, options, start, prompt[-1])
    size = len(tools_json) + (len(given.source) if given else 0)
    key = "grammar", given, choice, tools_json, start, prompt[-1]
    return model.cache.get_or_make(key, write, lambda grammar: size + len(grammar.source))


def _write(
    model: Model, given: Grammar | None, choice: ToolChoice, options: Options, start: Start, last: int
) -> Grammar:
    """`last` is the prompt's last token."""
    tools, forced = _callable(choice, list(options.tools)), choice.mode == "required"
    format, writer = model.format, _writer(model)
    answer = json_value(_schema(given.source)) if given else None
    if series := format.series:
        endings = [writer.addressed(series, tools, parallel=choice.parallel)] if tools else []
        if not forced:
            endings.append(writer.final(series, answer))
        return _tag(sequence(_before_header(model, writer, series, last), writer.thought(series), either(*endings)))
    block = format.block
    wrapper = _Wrapper(writer, block, start)
    if tools and format.calls:
        calls = _calls(model, writer, format.calls, tools, parallel=choice.parallel)
        text = writer.text_before(format.calls, list(options.tools), *wrapper.closers)
        if forced or answer:
            rule = sequence(wrapper.around_text(constant("")), calls)
            rule = either(rule, wrapper.around(answer)) if answer and not forced else rule
        elif format.calls.bare and not format.calls.is_list:  # such a call counts only at the answer's start
            rule = either(calls, text)
        else:
            rule = sequence(wrapper.around_text(text), optional(calls))
    else:
        assert answer is not None
        rule = wrapper.around(answer)
    if block and block.turn_close:
        rule = sequence(rule, writer.literal(block.turn_close))
    if block and (start.place == "reasoning" or (start.place == "fresh" and not start.after_block)):
        return _tag(sequence(writer.reasoning(block, opened=start.place == "reasoning"), rule))
    return given if given and rule is answer else _tag(rule)


class _Wrapper:
    """The markers around an answer, if the format has any."""

    def __init__(self, writer: Writer, block: Block | None, start: Start) -> None:
        self._writer = writer
        self._is_open = start.in_wrapper
        self._opener = block.answer_open if block and not start.in_wrapper else ""
        self.closers = (block.answer_close,) if block and block.answer_close else ()

    def around(self, answer: Rule) -> Rule:
        if not self._opener and not self.closers:
            return answer
        return sequence(self._writer.literal(self._opener), answer, self._writer.literal(*self.closers))

    def around_text(self, text: Rule) -> Rule:
        """Beside calls, some families leave an empty answer out."""
        return self.around(text) if self._is_open else optional(self.around(text))


def _before_header(model: Model, writer: Writer, series: Series, last: int) -> Rule:
    """Some prompts end before the first message's start."""
    is_between_messages = model.vocabulary.pieces[last] in series.closers
    return writer.literal(*(series.start, series.role) if is_between_messages else ())


def _callable(choice: ToolChoice, tools: list[Tool]) -> list[Tool]:
    if choice.names:
        by_name = {tool["function"]["name"]: tool for tool in reversed(tools)}
        if unknown := [name for name in choice.names if name not in by_name]:
            raise bad_request("tool_choice", f"{unknown[0]!r} is not among the tools")
        return [by_name[name] for name in dict.fromkeys(choice.names)]
    if choice.mode == "required" and not tools:
        raise bad_request("tool_choice", "a call is required, but no tools are offered")
    return tools


def _calls(model: Model, writer: Writer, calls: Calls, tools: list[Tool], *, parallel: bool) -> Rule:
    """Where a format has several spellings, the model's template shows which is its own."""
    sample = model.parsers.sample_call
    as_array = f"{calls.opener.decode()}[" in sample
    with_ids = bool(calls.id_marker) and calls.id_marker in sample
    return writer.calls(calls, tools, parallel=parallel, as_array=as_array, with_ids=with_ids)


def _after_open_reasoning(model: Model, given: Grammar, options: Options, prompt: Sequence[int]) -> Grammar:
    """A regex or EBNF grammar binds from the first token, unless that would make all that it matches reasoning."""
    block = model.format.block
    if given.kind == "structural_tag" or not block or block.close in given.source:
        return given
    if _start(model, options, prompt).place != "reasoning":
        return given
    answer = regex(given.source) if given.kind == "regex" else {"type": "grammar", "grammar": given.source}
    return _tag(sequence(_writer(model).reasoning(block, opened=True), answer))


def _start(model: Model, options: Options, prompt: Sequence[int]) -> Start:
    return find_start(model.vocabulary, options, model.format, prompt)


def _writer(model: Model) -> Writer:
    return Writer(model.vocabulary, as_tokens=model.options.markers == "token")


def _schema(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise bad_request("json_schema", f"this is not JSON: {error}") from None


def _tag(rule: Rule) -> Grammar:
    return Grammar("structural_tag", json.dumps({"type": "structural_tag", "format": rule}))
