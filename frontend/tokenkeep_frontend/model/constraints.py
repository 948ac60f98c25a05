"""The one grammar that enforces both a request's own grammar and its choice of tools, after any reasoning."""

import json
from typing import Any

from tokenkeep import Options
from tokenkeep.formats import Calls
from tokenkeep.parsing.start import Start, find_start

from ..errors import bad_request
from .conversation import Grammar, ToolChoice
from .detection import render_sample_call
from .grammar import Rule, Writer, either, json_value, optional, regex, sequence
from .messages import Tool
from .model import Model


def chat_grammar(
    model: Model, given: Grammar | None, choice: ToolChoice, options: Options, prompt: list[int]
) -> Grammar | None:
    tools, forced = _callable(choice, list(options.tools)), choice.mode == "required"
    strict = any(tool["function"].get("strict") for tool in tools)
    restricted = bool(tools) and (forced or strict or not choice.parallel)
    if given and given.kind != "json_schema":
        if restricted:
            raise bad_request(given.kind, "this cannot be combined with a forced, strict or single tool call")
        return _after_open_reasoning(model, given, options, prompt)
    if not given and not restricted:
        return None
    format = model.format
    if format.undeclared_reasoning or (tools and format.undeclared_calls):
        problem = "no grammar can be written for this model's formats, which only SGLang's parsers know"
        raise bad_request("tool_choice" if restricted else "response_format", problem)

    writer = _writer(model)
    answer = json_value(_schema(given.source)) if given else None
    if format.harmony:
        endings = [writer.addressed(format.harmony, tools)] if tools else []
        if not forced:
            endings.append(writer.final(format.harmony, answer))
        return _tag(sequence(writer.analysis(format.harmony), either(*endings)))
    rule = answer
    if tools and format.calls:
        rule = _calls(model, writer, format.calls, tools, parallel=choice.parallel)
        if not forced:
            rule = _calls_or_answer(writer, format.calls, rule, answer)
    assert rule is not None
    if format.block:
        start = _start(model, options, prompt)
        if start.place == "reasoning" or (start.place == "fresh" and not start.after_block):
            return _tag(sequence(writer.reasoning(format.block, opened=start.place == "reasoning"), rule))
    return _tag(rule) if tools else given


def _callable(choice: ToolChoice, tools: list[Tool]) -> list[Tool]:
    if choice.name is not None:
        named = [tool for tool in tools if tool["function"]["name"] == choice.name]
        if not named:
            raise bad_request("tool_choice", f"{choice.name!r} is not among the tools")
        return named[:1]
    if choice.mode == "required" and not tools:
        raise bad_request("tool_choice", "a call is required, but no tools are offered")
    return tools


def _calls(model: Model, writer: Writer, calls: Calls, tools: list[Tool], *, parallel: bool) -> Rule:
    """Where a format has several spellings, the model's template shows which is its own."""
    sample = render_sample_call(model.template) if calls.array or calls.id_marker else ""
    as_array = f"{calls.opener.decode()}[" in sample
    with_ids = bool(calls.id_marker) and calls.id_marker in sample
    return writer.calls(calls, tools, parallel=parallel, as_array=as_array, with_ids=with_ids)


def _calls_or_answer(writer: Writer, calls: Calls, rule: Rule, answer: Rule | None) -> Rule:
    if answer:
        return either(rule, answer)
    if calls.bare:  # such a call counts only at the answer's start
        return either(rule, writer.text_before(calls))
    return sequence(writer.text_before(calls), optional(rule))


def _after_open_reasoning(model: Model, given: Grammar, options: Options, prompt: list[int]) -> Grammar:
    """A regex or EBNF grammar binds from the first token, unless that would make all that it matches reasoning."""
    block = model.format.block
    if given.kind == "structural_tag" or not block or block.close in given.source:
        return given
    if _start(model, options, prompt).place != "reasoning":
        return given
    answer = regex(given.source) if given.kind == "regex" else {"type": "grammar", "grammar": given.source}
    return _tag(sequence(_writer(model).reasoning(block, opened=True), answer))


def _start(model: Model, options: Options, prompt: list[int]) -> Start:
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
