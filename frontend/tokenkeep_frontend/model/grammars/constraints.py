"""The one grammar that enforces both a request's own grammar and its choice of tools, after any reasoning."""

import json
from collections.abc import Sequence
from functools import partial

from tokenkeep import Options
from tokenkeep.parsing.series import find_start_in
from tokenkeep.parsing.start import Start, find_start

from ...core.conversation import Grammar, Tool, ToolChoice
from ...errors import bad_request
from ..model import Model
from .rules import Rule, constant, either, json_value, optional, regex, sequence
from .writer import Writer


def chat_grammar(
    model: Model, given: Grammar | None, choice: ToolChoice, options: Options, prompt: Sequence[int], tools_json: bytes
) -> Grammar | None:
    """The grammar for a chat request, if it needs one. `tools_json` is the cache key of the tools in `options`."""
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
    if format.series:
        start = find_start_in(model.vocabulary, format.series, prompt)
    else:
        start = find_start(model.vocabulary, options, format, prompt)
    tools_json = tools_json if options.tools else b""
    write = partial(_write, model, given, choice, options, start, prompt[-1])
    size = len(tools_json) + (len(given.source) if given else 0)
    key = "grammar", given, choice, tools_json, start, prompt[-1]
    return model.cache.get_or_make(key, write, lambda grammar: size + len(grammar.source))


def _write(
    model: Model, given: Grammar | None, choice: ToolChoice, options: Options, start: Start, last: int
) -> Grammar:
    """`last` is the prompt's last token."""
    tools, forced = _callable(choice, list(options.tools)), choice.mode == "required"
    format, writer = model.format, Writer(model)
    answer = _json_answer(given.source) if given else None
    if series := format.series:
        endings = [writer.addressed(series, tools, parallel=choice.parallel)] if tools else []
        if start.place == "answer":
            endings = [sequence(writer.next_message(series), each) for each in endings]
        if not forced:
            endings.append(writer.final(series, answer, opened=start.place == "answer"))
        if start.place == "answer":
            return _tag(either(*endings))
        # Some prompts end before the first message's start.
        header = (series.between, series.start, series.role) if model.vocabulary.pieces[last] in series.closers else ()
        thought = writer.thought(series, opened=start.place == "reasoning")
        return _tag(sequence(writer.literal(*header), thought, either(*endings)))
    block = format.block
    opener = block.answer_open if block and not start.in_wrapper else ""
    closers = [block.answer_close] if block and block.answer_close else []

    def wrapped(text: Rule, *, before_calls: bool = False) -> Rule:
        """Wrap text in the answer's markers, if there are any. Before calls, some families omit an empty answer."""
        if opener or closers:
            text = sequence(writer.literal(opener), text, writer.literal(*closers))
        return optional(text) if before_calls and not start.in_wrapper else text

    if tools and format.calls:
        calls = writer.calls(format.calls, tools, parallel=choice.parallel, sample=model.parsers.sample_call)
        text = writer.text_before(format.calls, list(options.tools), *closers)
        if forced:
            rule = sequence(wrapped(constant(""), before_calls=True), calls)
        elif answer:
            rule = either(sequence(wrapped(constant(""), before_calls=True), calls), wrapped(answer))
        elif format.calls.bare and not format.calls.is_list:  # such a call counts only at the answer's start
            rule = either(calls, text)
        else:
            rule = sequence(wrapped(text, before_calls=True), optional(calls))
    else:
        assert answer is not None
        rule = wrapped(answer)
    if block and block.turn_close:
        rule = sequence(rule, writer.literal(block.turn_close))
    if block and (start.place == "reasoning" or (start.place == "fresh" and not start.after_block)):
        return _tag(sequence(writer.reasoning(block, opened=start.place == "reasoning"), rule))
    return given if given and rule is answer else _tag(rule)


def _callable(choice: ToolChoice, tools: list[Tool]) -> list[Tool]:
    if choice.names:
        by_name = {tool["function"]["name"]: tool for tool in reversed(tools)}
        if unknown := [name for name in choice.names if name not in by_name]:
            raise bad_request("tool_choice", f"{unknown[0]!r} is not among the tools")
        return [by_name[name] for name in dict.fromkeys(choice.names)]
    if choice.mode == "required" and not tools:
        raise bad_request("tool_choice", "a call is required, but no tools are offered")
    return tools


def _after_open_reasoning(model: Model, given: Grammar, options: Options, prompt: Sequence[int]) -> Grammar:
    """Let open reasoning finish before a regex or EBNF grammar applies, or the whole match would count as reasoning."""
    block = model.format.block
    if given.kind == "structural_tag" or not block or block.close in given.source:
        return given
    if find_start(model.vocabulary, options, model.format, prompt).place != "reasoning":
        return given
    answer = regex(given.source) if given.kind == "regex" else {"type": "grammar", "grammar": given.source}
    return _tag(sequence(Writer(model).reasoning(block, opened=True), answer))


def _json_answer(schema: str) -> Rule:
    try:
        return json_value(json.loads(schema))
    except (ValueError, RecursionError) as error:
        raise bad_request("json_schema", f"this is not JSON: {error}") from None


def _tag(rule: Rule) -> Grammar:
    return Grammar("structural_tag", json.dumps({"type": "structural_tag", "format": rule}))
