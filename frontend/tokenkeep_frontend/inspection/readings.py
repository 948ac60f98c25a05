"""Another server does not say which format it parsed, so its model's output is read in each that we know."""

from collections.abc import Iterator
from typing import Any

from tokenkeep import Completion, Keeper, Options, Step, Vocabulary

from .markup import TOOL_PARSER_MARKERS

_EOS, _OUTPUT = 0, 1


def readings(output: bytes, called: dict[str, list[str]], *, is_cut: bool) -> Iterator[Completion]:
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
            fits = is_certain(reading) or any(call.name in called for call in reading.calls)
        else:
            fits = any(marker.encode() in output for marker in markers)
        if fits:
            yield reading
            yield read(tool_call_parser=parser, tools=tools, parser_path="jail")  # here a broken call is text


def _tool(name: str, keys: list[str]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {key: {} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def is_certain(reading: Completion) -> bool:
    """A reading that needed a repair, or met junk, may be of the wrong format."""
    return all(warning.code in ("unknown_tool", "truncated_call") for warning in reading.finish.warnings)
