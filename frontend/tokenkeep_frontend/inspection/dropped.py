"""Text, calls and arguments that the tokens have and the message lacks.

Another server does not say which format it parsed, so its model's output is read in each that we know.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tokenkeep import Completion, Keeper, Options, Step, Vocabulary
from tokenkeep.events import Span

from ..core.messages import parse_object
from ..files import without_nan
from .markup import CALL_MARKERS, TAG, TOOL_PARSER_MARKERS, without_markup, without_tags
from .received import ReceivedChoice

Problem = tuple[str, str]
"""A finding's code and message."""

_LONGEST_STOP = 32
_LONGEST_QUOTE = 60
# What stands for white space, or for part of a character, where a server sends tokens' names in place of their bytes.
_NOT_TEXT = "\ufffd▁ĠĊĉ"

_EOS, _OUTPUT = 0, 1


def dropped(choice: ReceivedChoice) -> list[Problem]:
    if choice.ours.resumed_tokens:  # some of its text and calls were in an earlier reply
        return []
    problems = _by_reading(choice)
    if choice.ours.spans is not None:
        # Spans are exact, but do not reach inside a call.
        in_calls = [problem for problem in problems if problem[0] == "arguments_dropped"]
        problems = [*_by_spans(choice, choice.ours.spans), *in_calls]
    if choice.finish_reason == "tool_calls" and not choice.calls and "call_dropped" not in dict(problems):
        problems.append(("call_dropped", "the finish_reason is tool_calls, but the message has no call"))
    return problems


def _by_spans(choice: ReceivedChoice, spans: list[Span]) -> Iterator[Problem]:
    output = b"".join(choice.pieces)
    for kind, text in ("reasoning", choice.reasoning), ("content", choice.content):
        ranges = [span.bytes for span in spans if span.kind == kind]
        written, sent = sum(end - start for start, end in ranges), len(text.encode())
        if sent < written:
            lacking = _quote(b"".join(output[start:end] for start, end in ranges).decode(errors="replace"), text)
            message = f"the tokens have {written} bytes of {kind}, and the message {sent}"
            yield "text_dropped", f"{message}: it lacks {lacking!r}" if lacking else message
    if len(choice.calls) < (written := len({span.index for span in spans if span.kind == "tool_call"})):
        yield "call_dropped", f"fewer calls in the message than in the tokens: {len(choice.calls)} for {written}"


def _by_reading(choice: ReceivedChoice) -> list[Problem]:
    """Parses the output in each known format, and finds no loss if any of these readings agrees with the message.

    Otherwise, it reports the losses of the reading that leaves the least text outside of calls.
    """
    if choice.finish_reason in (None, "abort") or not (output := _output(choice)):  # a parser may still hold text
        return []
    for text in choice.reasoning.strip(), choice.content.strip():
        if any(marker in text for marker in CALL_MARKERS):  # a call that was delivered as text, such as a draft
            output = output.replace(text.encode(), b"", 1)
    called: dict[str, list[str]] = {}
    for call in choice.calls.values():
        called.setdefault(call["name"], []).extend(_object(call["arguments"]))
    compared = [
        (reading, list(_lacking(reading, choice)))
        for reading in _readings(output, called, is_cut=choice.finish_reason == "length")
    ]
    if not all(problems for _, problems in compared):
        return []
    # A reading that misses one of the message's calls would take that call's markup for lost text.
    likely = [each for each in compared if _is_certain(each[0]) and len(each[0].calls) >= len(choice.calls)]
    return min(likely, key=lambda each: len(each[0].reasoning + each[0].content))[1] if likely else []


def _output(choice: ReceivedChoice) -> bytes:
    """The bytes that the message should account for."""
    if choice.answer_only and choice.content:  # the first and last may reach into a marker or a stop string
        return b"".join(choice.pieces[1:-1])
    output = b"".join(choice.pieces)
    if stop := choice.ours.stop:
        return output[: len(b"".join(choice.pieces[: stop.token])) + stop.byte]
    if not output or choice.finish_reason == "length":
        return output
    if isinstance(choice.matched, str) and choice.matched.encode() in output:
        return output.rpartition(choice.matched.encode())[0]
    last = choice.pieces[-1]
    is_matched = isinstance(choice.matched, int) and choice.last_id in (None, choice.matched)
    if is_matched or not last or TAG.fullmatch(last.decode(errors="replace")):
        return output.removesuffix(last)
    # With no EOS and no word of what stopped it, a little text after the content may be a stop string.
    if choice.finish_reason == "stop" and (ending := choice.content.strip().encode()[-_LONGEST_STOP:]):
        before, found, after = output.rpartition(ending)
        if found and len(after) <= _LONGEST_STOP:
            return before + found
    return output


def _lacking(reading: Completion, choice: ReceivedChoice) -> Iterator[Problem]:
    ending = "\n" if choice.finish_reason == "length" else ""  # so that a header cut by the limit is still matched
    written = without_markup(f"{reading.content}{ending} {reading.reasoning}")
    sent = without_tags(f"{choice.reasoning} {choice.content}")
    # Servers differ in white space, and in what is reasoning and what content. So only the characters' numbers count.
    if any(not char.isspace() and char not in _NOT_TEXT for char in Counter(written) - Counter(sent)):
        yield "text_dropped", f"the tokens have text that the message lacks: {_quote(written, sent)!r}"
    if len(reading.calls) > len(choice.calls):
        lost = Counter(call.name for call in reading.calls) - Counter(call["name"] for call in choice.calls.values())
        yield "call_dropped", f"the tokens have a call that the message lacks: {', '.join(lost.elements())}"
    elif len(reading.calls) == len(choice.calls):
        for call, (index, delivered) in zip(reading.calls, choice.calls.items(), strict=True):
            if index not in choice.custom_calls and _has_more(_object(call.arguments), _object(delivered["arguments"])):
                arguments = call.arguments[:_LONGEST_QUOTE]
                yield "arguments_dropped", f"the call to {call.name} lacks some of the tokens' arguments: {arguments}"


def _object(arguments: str) -> dict[str, Any]:
    return parse_object(without_nan(arguments.encode()).decode()) or {}


def _has_more(written: Any, sent: Any) -> bool:
    """Values of different types are not compared, since the server had the tool's schema and we have not."""
    match written, sent:
        case dict(), dict():
            return any(key not in sent or _has_more(value, sent[key]) for key, value in written.items())
        case list(), list():
            return len(written) > len(sent) or any(map(_has_more, written, sent))
        case str(), str():
            return any(char.isalnum() for char in Counter(written) - Counter(sent))
        case _:
            return False


def _quote(written: str, sent: str) -> str:
    """The first words of `written` that `sent` has no match for."""
    unmatched, lacking = Counter(sent.split()), []
    for word in written.split():
        if unmatched[word]:
            unmatched[word] -= 1
        else:
            lacking.append(word)
    return " ".join(lacking)[:_LONGEST_QUOTE]


def _readings(output: bytes, called: dict[str, list[str]], *, is_cut: bool) -> Iterator[Completion]:
    """The output with no parser, and in each format that it shows a sign of. `called` has each tool's parameters."""
    vocabulary = Vocabulary({_EOS: b"", _OUTPUT: output}, special=[_EOS], eos=[_EOS])
    step = Step([_OUTPUT], finish="length") if is_cut else Step([_OUTPUT, _EOS], finish="stop")
    # Calls are parsed only if some tool is offered.
    tools = [_tool(name, keys) for name, keys in (called or {"_": []}).items()]

    def read(**options: Any) -> Completion:
        return Completion.of([Keeper(vocabulary, Options(markers="text", **options), []).feed(step)])

    yield read()
    for parser, markers in TOOL_PARSER_MARKERS.items():
        reading = read(tool_call_parser=parser, tools=tools)
        if reading.calls:
            fits = _is_certain(reading) or any(call.name in called for call in reading.calls)
        else:
            fits = any(marker.encode() in output for marker in markers)
        if fits:
            yield reading
            yield read(tool_call_parser=parser, tools=tools, parser_path="jail")  # here a broken call is text


def _tool(name: str, keys: list[str]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {key: {} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _is_certain(reading: Completion) -> bool:
    """A reading that needed a repair, or met junk, may be of the wrong format."""
    return all(warning.code in ("unknown_tool", "truncated_call") for warning in reading.finish.warnings)
