"""Which grammar a request asks for, as one of SGLang's sampling parameters."""

import json
from typing import TYPE_CHECKING, Any

from tokenkeep import Options
from tokenkeep.formats import REASONING_FORMATS, TOOL_FORMATS, Block, Calls, Harmony, markers_of
from tokenkeep.parsing.start import find_start

from ..api.requests import ChatRequest, GenerationRequest
from ..errors import bad_request
from .detection import render_sample_call
from .grammar import Rule, Writer, either, json_value, optional, regex, sequence
from .messages import Tool

if TYPE_CHECKING:
    from ..model import Model


def plain_grammar(request: GenerationRequest) -> dict[str, str]:
    """The grammar that the request spells out, binding from the first token."""
    given: dict[str, tuple[str, str]] = {
        name: (name, value if isinstance(value, str) else json.dumps(value))
        for name in ("regex", "ebnf", "json_schema", "structural_tag")
        if (value := getattr(request, name))
    }
    match request.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            given["response_format"] = ("json_schema", '{"type": "object"}')
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            given["response_format"] = ("json_schema", json.dumps(schema))
        case {"type": "structural_tag"}:
            given["response_format"] = ("structural_tag", json.dumps(request.response_format))
        case _:
            raise bad_request("response_format", "expected type text, json_object, or json_schema with its schema")
    if len(given) > 1:
        raise bad_request(min(given), f"only one of {' and '.join(given)} can be enforced")
    return dict(given.values())


def chat_grammar(model: "Model", request: ChatRequest, options: Options, prompt: list[int]) -> dict[str, str]:
    plain = plain_grammar(request)
    tools, forced = _callable(request, list(options.tools))
    restricted = bool(tools) and (
        forced or not request.parallel_tool_calls or any(tool["function"].get("strict") for tool in tools)
    )
    if restricted and plain.keys() - {"json_schema"}:
        raise bad_request(min(plain), "this cannot be combined with a forced, strict or single tool call")
    block = REASONING_FORMATS.get(options.reasoning_parser or "")
    calls = TOOL_FORMATS.get(options.tool_call_parser or "")
    answer = json_value(_schema(plain["json_schema"])) if "json_schema" in plain else None
    if not restricted and not answer:
        return _after_open_reasoning(model, options, prompt, plain)
    if (tools and not calls) or (options.reasoning_parser and not block):
        problem = "no grammar can be written for this model's formats, which only SGLang's parsers know"
        raise bad_request("tool_choice" if restricted else "response_format", problem)

    writer = Writer(model.vocabulary, as_tokens=options.markers == "token")
    if isinstance(harmony := block or calls, Harmony):
        endings = [writer.addressed(harmony, tools)] if tools else []
        endings += [] if forced else [writer.final(harmony, answer)]
        return _tag(sequence(writer.analysis(harmony), either(*endings)))
    rule = answer
    if tools and isinstance(calls, Calls):
        sample = render_sample_call(model.template) if calls.array or calls.id_marker else ""
        as_array, with_ids = f"{calls.opener.decode()}[" in sample, bool(calls.id_marker) and calls.id_marker in sample
        rule = writer.calls(calls, tools, parallel=request.parallel_tool_calls, as_array=as_array, with_ids=with_ids)
        if not forced:
            text = writer.text_before(calls)
            rule = either(rule, answer or text) if answer or calls.bare else sequence(text, optional(rule))
    assert rule is not None
    if reasoning := _reasoning(model, options, prompt, writer):
        return _tag(sequence(reasoning, rule))
    return _tag(rule) if tools else plain


def _callable(request: ChatRequest, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    match request.tool_choice:
        case "auto" | "none":
            return tools, False
        case "required" if tools:
            return tools, True
        case "required":
            raise bad_request("tool_choice", "a call is required, but no tools are offered")
        case {"type": "function", "function": {"name": str(name)}}:
            if named := [tool for tool in tools if tool["function"]["name"] == name]:
                return named[:1], True
            raise bad_request("tool_choice", f"{name!r} is not among the tools")
    raise bad_request("tool_choice", "expected auto, none, required, or a function by name")


def _reasoning(model: "Model", options: Options, prompt: list[int], writer: Writer) -> Rule | None:
    """The reasoning that the prompt leaves room for."""
    block, calls = (
        REASONING_FORMATS.get(options.reasoning_parser or ""),
        TOOL_FORMATS.get(options.tool_call_parser or ""),
    )
    if not isinstance(block, Block) or isinstance(calls, Harmony):
        return None
    start = find_start(model.vocabulary, options, prompt, block, calls)
    if start.place == "reasoning" or (start.place == "fresh" and not start.after_block):
        return writer.reasoning(block, opened=start.place == "reasoning")
    return None


def _after_open_reasoning(model: "Model", options: Options, prompt: list[int], plain: dict[str, str]) -> dict[str, str]:
    """A regex or EBNF grammar binds from the first token, unless that would make all that it matches reasoning."""
    block = REASONING_FORMATS.get(options.reasoning_parser or "")
    source = plain.get("regex") or plain.get("ebnf")
    if not source or not isinstance(block, Block) or markers_of(block)[1].decode() in source:
        return plain
    reasoning = _reasoning(model, options, prompt, Writer(model.vocabulary, as_tokens=options.markers == "token"))
    if not reasoning or reasoning["type"] == "optional":
        return plain
    return _tag(sequence(reasoning, regex(source) if "regex" in plain else {"type": "grammar", "grammar": source}))


def _schema(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise bad_request("json_schema", f"this is not JSON: {error}") from None


def _tag(rule: Rule) -> dict[str, str]:
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": rule})}
